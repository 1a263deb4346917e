"""REST: submitting, reading and acting on jobs."""

from typing import Any

from django.db.models import QuerySet
from django.http import StreamingHttpResponse
from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import OpenApiParameter, extend_schema
from rest_framework import mixins, serializers, viewsets
from rest_framework.decorators import action
from rest_framework.exceptions import APIException, NotFound, PermissionDenied
from rest_framework.request import Request
from rest_framework.response import Response

from portal.api import job_pages
from portal.api.conventions import AdminsOnly, caller
from portal.api.efficiency import EfficiencySerializer
from portal.api.files import OutputSerializer, download
from portal.api.forecast import AdviceSerializer, length_of
from portal.api.job_serializers import (
    DryRunSerializer,
    EditedSerializer,
    JobSerializer,
    WhySerializer,
    reason_of,
)
from portal.api.scheduler import ReleasedSerializer
from portal.api.speeds import SpeedSerializer
from portal.core.validation import StrictSerializer, parameters
from portal.jobs import (
    access,
    copies,
    logs,
    outputs,
    queries,
    services,
    submission,
)
from portal.jobs.field_validation import SubmissionSerializer
from portal.jobs.models import Job
from portal.monitoring.health import idle_jobs
from portal.monitoring.speeds import summary
from portal.monitoring.telemetry import efficiency
from portal.scheduling import extensions
from portal.scheduling.actions import bulk, editing
from portal.scheduling.forecast import advice, expected_length

IDEMPOTENCY_KEY = OpenApiParameter(
    "Idempotency-Key", location="header", description="Repeating it returns the same job."
)


class GoneError(APIException):
    status_code = 410


class SubmitParameters(StrictSerializer):
    dry_run = serializers.BooleanField(default=False, help_text="Check it, and store nothing.")


class AttemptParameters(StrictSerializer):
    attempt = serializers.IntegerField(
        min_value=1, default=None, help_text="From 1. Default: the latest."
    )


class LogParameters(AttemptParameters):
    worker = serializers.IntegerField(min_value=0, default=0, help_text="The node's rank, from 0.")
    offset = serializers.IntegerField(min_value=0, max_value=2**62, default=0)


def is_dry_run(request: Request) -> bool:
    return bool(request.query_params and parameters(SubmitParameters, request)["dry_run"])


def _dry_run(job: Job, given: advice.Advice | None = None, **more: object) -> Response:
    answer = {"spec": job.spec(private=True), **more}
    answer |= AdviceSerializer(given or advice.for_submission(job)).data
    answer |= length_of(expected_length.of(job, job.owner))
    payload = job.payload
    return Response(answer | {"warnings": payload.warnings, "directives": payload.directives})


class JobViewSet(mixins.ListModelMixin, mixins.RetrieveModelMixin, viewsets.GenericViewSet[Job]):
    """Every member's jobs. What is inside a job is shown only to those who may look."""

    serializer_class = JobSerializer
    filterset_class = queries.JobFilter
    lookup_value_regex = r"[0-9]{1,18}"

    def get_queryset(self) -> QuerySet[Job]:
        return queries.with_placements()

    def list(self, request: Request, *args: Any, **kwargs: Any) -> Any:
        return job_pages.respond(self)

    @extend_schema(
        request=SubmissionSerializer,
        parameters=[SubmitParameters, IDEMPOTENCY_KEY],
        responses={201: JobSerializer, 200: DryRunSerializer},
    )
    def create(self, request: Request) -> Response:
        """Submit a job."""
        if is_dry_run(request):
            return _dry_run(submission.check(caller(request), request.data).job)
        job = services.submit(
            caller(request), request.data, request.headers.get("Idempotency-Key", "")
        )
        return Response(self.get_serializer(job).data, status=201)

    @extend_schema(
        request=SubmissionSerializer, parameters=[SubmitParameters], responses=EditedSerializer
    )
    def partial_update(self, request: Request, pk: str) -> Response:
        """Change these fields of a waiting job, or the sharing of any. For the owner."""
        if is_dry_run(request):
            edit = editing.check(self._own_job(request), caller(request), request.data)
            return _dry_run(edit.new, advice.for_edit(edit), keeps_place=edit.keeps_place)
        said = editing.edit(self.get_object(), caller(request), request.data)
        return Response(self.retrieve(request).data | {"change": said})

    @extend_schema(request=None)
    @action(detail=True, methods=["post"])
    def hold(self, request: Request, pk: str) -> Response:
        """Keep a waiting job from starting. For the owner or an admin."""
        bulk.one("hold", self.get_object(), caller(request))
        return self.retrieve(request)

    @extend_schema(request=None, responses=ReleasedSerializer)
    @action(detail=True, methods=["post"])
    def release(self, request: Request, pk: str) -> Response:
        """Let a job start that a person or a restore has held. For the owner or an admin."""
        return Response({"released": bulk.release(self.get_object(), caller(request))})

    @extend_schema(responses=WhySerializer)
    @action(detail=True)
    def why(self, request: Request, pk: str) -> Response:
        """Why it waits, until when, and the smallest changes that would start it sooner."""
        job = self.get_object()
        answer = AdviceSerializer(advice.for_job(job)).data
        reason = reason_of(job, with_detail=access.may_look_inside(caller(request), job))
        return Response({"id": job.pk, "state": job.state, **answer, "reason": reason})

    @extend_schema(responses=SpeedSerializer)
    @action(detail=True)
    def speed(self, request: Request, pk: str) -> Response:
        """Its progress, the time left, and its speed on each GPU type and server."""
        job = self._open_job(request)
        length = expected_length.of(job, caller(request))
        return Response(SpeedSerializer(summary.of(job)).data | length_of(length))

    @extend_schema(request=None)
    @action(detail=True, methods=["post"])
    def cancel(self, request: Request, pk: str) -> Response:
        """For the owner or an admin. It may be repeated."""
        job = self.get_object()
        if not access.may_cancel(caller(request), job):
            raise PermissionDenied(access.NOT_YOURS)
        services.cancel(job, by=caller(request))
        return self.retrieve(request)

    @extend_schema(
        request=SubmissionSerializer,
        parameters=[SubmitParameters, IDEMPOTENCY_KEY],
        responses={201: JobSerializer, 200: DryRunSerializer},
    )
    @action(detail=True, methods=["post"])
    def rerun(self, request: Request, pk: str) -> Response:
        """Submit the same again as a new job, with any fields changed."""
        earlier, user = self._own_job(request), caller(request)
        if is_dry_run(request):
            return _dry_run(submission.check(user, copies.changed(earlier, user, request.data)).job)
        key = request.headers.get("Idempotency-Key", "")
        job = copies.run_again(earlier, user, key, request.data)
        return Response(self.get_serializer(job).data, status=201)

    @extend_schema(request=None, parameters=[IDEMPOTENCY_KEY])
    @action(detail=True, methods=["post"], url_path="retry-failed")
    def retry_failed(self, request: Request, pk: str) -> Response:
        """Queue a sweep's failed tasks again, under their ids."""
        key = request.headers.get("Idempotency-Key", "")
        services.retry_failed(self._own_job(request), caller(request), key)
        return self.retrieve(request)

    @extend_schema(parameters=[AttemptParameters], responses=OutputSerializer(many=True))
    @action(detail=True, pagination_class=None, filter_backends=[])
    def outputs(self, request: Request, pk: str) -> Response:
        """The files that came back. They are all here once the job has ended."""
        found = outputs.of(self._open_job(request), **parameters(AttemptParameters, request))
        return Response(OutputSerializer(found, many=True).data)  # type: ignore[arg-type]

    @extend_schema(
        operation_id="jobs_output_download",
        parameters=[AttemptParameters],
        responses={(200, "application/octet-stream"): OpenApiTypes.BINARY},
    )
    def output(self, request: Request, pk: str, path: str) -> StreamingHttpResponse:
        """One of the files that came back."""
        for found in outputs.of(self._open_job(request), **parameters(AttemptParameters, request)):
            if found.path == path:
                return download(
                    found.archive, path.rpartition("/")[2], found.offset, found.size_bytes
                )
        raise NotFound("The job has no such output.")

    @extend_schema(
        parameters=[LogParameters],
        responses={(200, "application/octet-stream"): OpenApiTypes.BINARY},
    )
    @action(detail=True)
    def log(self, request: Request, pk: str) -> StreamingHttpResponse:
        """The output's raw bytes. The header X-Next-Offset says where to go on."""
        job = self._open_job(request)
        wanted = parameters(LogParameters, request)
        worker = queries.find_worker(job, wanted["attempt"], wanted["worker"])
        # The first worker's log is empty until it exists, which may be at this very moment.
        if worker is None and (wanted["attempt"] or (wanted["worker"] and job.attempts.exists())):
            raise NotFound("The job has no such attempt or worker.")
        if worker and worker.attempt.is_pruned:
            raise GoneError(logs.PRUNED)
        log = logs.log_of(worker.key) if worker else None
        end = max(log.end() if log else 0, wanted["offset"])
        return StreamingHttpResponse(
            logs.stream(log, wanted["offset"], end) if log else (),
            content_type="application/octet-stream",
            headers={
                "X-Next-Offset": end,
                "Content-Disposition": f'attachment; filename="job-{job.pk}.log"',
            },
        )

    @extend_schema(responses=EfficiencySerializer)
    @action(detail=True)
    def efficiency(self, request: Request, pk: str) -> Response:
        """How well it has used its GPUs."""
        job = self.get_object()
        found = {**vars(efficiency.of(job)), "idle": idle_jobs.of(job)}
        return Response(EfficiencySerializer(found).data)

    @extend_schema(request=idle_jobs.ExtensionSerializer, responses=EfficiencySerializer)
    @action(detail=True, methods=["post"])
    def extend(self, request: Request, pk: str) -> Response:
        """Let an idle job keep its GPUs for a while. For the owner or an admin."""
        job = self.get_object()
        if not access.may_cancel(caller(request), job):
            raise PermissionDenied(access.NOT_YOURS)
        idle_jobs.extend(job, caller(request), request.data)
        return self.efficiency(request, pk)

    @extend_schema(request=extensions.TimeLimitSerializer)
    @action(detail=True, methods=["post"], url_path="time-limit")
    def time_limit(self, request: Request, pk: str) -> Response:
        """Raise a running job's time limit. For the owner or an admin."""
        extensions.extend(self.get_object(), caller(request), request.data)
        return self.retrieve(request)

    @extend_schema(request=None)
    @action(detail=True, methods=["post"], permission_classes=[AdminsOnly])
    def reclaim(self, request: Request, pk: str) -> Response:
        """Cancel an idle job, and tell its owner why."""
        idle_jobs.reclaim(self.get_object(), caller(request))
        return self.retrieve(request)

    def _open_job(self, request: Request) -> Job:
        job = self.get_object()
        if not access.may_look_inside(caller(request), job):
            raise PermissionDenied(access.PRIVATE)
        return job

    def _own_job(self, request: Request) -> Job:
        job = self.get_object()
        if not access.owns(caller(request), job):
            raise PermissionDenied(access.OWNER_ONLY)
        return job
