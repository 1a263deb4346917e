"""How a job looks in REST."""

from collections import Counter
from typing import Any

from django.utils.functional import cached_property
from drf_spectacular.utils import extend_schema_field
from rest_framework import serializers

from portal.api.conventions import caller
from portal.api.files import SnapshotSerializer
from portal.api.forecast import (
    IN_RANGE,
    AdviceSerializer,
    ExpectedLengthSerializer,
    ReasonSerializer,
)
from portal.api.gpu_amounts import ThousandthsField
from portal.jobs import (
    access,
    external_jobs,
    queries,
    sweeps,
)
from portal.jobs.field_validation import SubmissionSerializer
from portal.jobs.models import Attempt, Job, State, Worker
from portal.scheduling.forecast import estimates


class PlacementSerializer(serializers.Serializer[Worker]):
    node = serializers.CharField(source="node.name")
    gpus = serializers.SerializerMethodField(help_text="UUIDs.")
    gpu_share = ThousandthsField(help_text="What it holds of each: 1, or a share such as 0.25.")
    cpus = serializers.IntegerField()
    memory_mib = serializers.IntegerField()

    def get_gpus(self, worker: Worker) -> list[str]:
        return [claim.gpu.uuid for claim in worker.all_claims]


_PLACEMENT = PlacementSerializer()


class AttemptSerializer(serializers.ModelSerializer[Attempt]):
    placement = serializers.SerializerMethodField(help_text="Empty until Slurm has placed it.")
    slurm_job_id = serializers.IntegerField(
        source="handover.slurm_id", allow_null=True, help_text="If it runs through Slurm."
    )
    failed_worker = serializers.SerializerMethodField(
        help_text="The rank of the node that failed first, whose log has the cause."
    )

    class Meta:
        model = Attempt
        fields = (
            "number",
            "outcome",
            "exit_code",
            "started_at",
            "ended_at",
            "placement",
            "slurm_job_id",
            "failed_worker",
        )

    def get_failed_worker(self, attempt: Attempt) -> int | None:
        worker = queries.first_to_fail(attempt)
        return worker.rank if worker else None

    @extend_schema_field(PlacementSerializer(many=True))
    def get_placement(self, attempt: Attempt) -> Any:
        workers = attempt.all_workers if external_jobs.is_placed(attempt) else []
        return [*map(_PLACEMENT.to_representation, workers)]


class DirectiveSerializer(serializers.Serializer[Any]):
    line = serializers.IntegerField(allow_null=True, help_text="Null for a flag in `sbatch`.")
    text = serializers.CharField()
    status = serializers.CharField(help_text="applied, ignored or refused.")
    note = serializers.CharField()


class PublicJobSerializer(serializers.ModelSerializer[Job]):
    name = serializers.CharField()
    owner = serializers.CharField(source="owner.username")
    team = serializers.CharField(source="team.name")
    estimated_start = serializers.SerializerMethodField(
        help_text="Null unless it is queued and an estimate is possible."
    )
    estimated_start_earliest = serializers.SerializerMethodField(help_text=IN_RANGE)
    estimated_start_latest = serializers.SerializerMethodField()
    elapsed_s = serializers.SerializerMethodField(
        help_text="The time that it has run, over all attempts. Null until it starts."
    )
    attempts = AttemptSerializer(many=True, source="all_attempts")
    continuations_used = serializers.IntegerField(help_text="Of those that its `spec` allows.")

    class Meta:
        model = Job
        fields: tuple[str, ...] = (
            *("id", "name", "owner", "team", "state", "exit_code", "parent", "task_index"),
            *("submitted_at", "started_at", "ended_at", "elapsed_s", "estimated_start", "attempts"),
            *("estimated_start_earliest", "estimated_start_latest", "continuations_used"),
        )

    def get_elapsed_s(self, job: Job) -> float | None:
        return None if job.elapsed is None else job.elapsed.total_seconds()

    @extend_schema_field(serializers.DateTimeField(allow_null=True))
    def get_estimated_start(self, job: Job) -> str | None:
        return _estimated(job, "at")

    @extend_schema_field(serializers.DateTimeField(allow_null=True))
    def get_estimated_start_earliest(self, job: Job) -> str | None:
        return _estimated(job, "earliest")

    @extend_schema_field(serializers.DateTimeField(allow_null=True))
    def get_estimated_start_latest(self, job: Job) -> str | None:
        return _estimated(job, "latest")


def _estimated(job: Job, name: str) -> str | None:
    at = None if job.is_new else getattr(estimates.stored(job), name)
    return serializers.DateTimeField().to_representation(at) if at else None


# Making a serializer's fields takes longer than using them, and these are alike for every reader.
_PUBLIC = PublicJobSerializer()


class JobSerializer(PublicJobSerializer):
    reason = ReasonSerializer(read_only=True)
    spec = SubmissionSerializer(read_only=True)
    tasks = serializers.DictField(
        child=serializers.IntegerField(),
        read_only=True,
        allow_null=True,
        help_text="A sweep's, counted by state; else null.",
    )
    snapshot = SnapshotSerializer(read_only=True, allow_null=True)
    warnings = serializers.ListField(child=serializers.CharField(), read_only=True)
    directives = DirectiveSerializer(many=True, read_only=True)

    class Meta(PublicJobSerializer.Meta):
        fields = (
            *PublicJobSerializer.Meta.fields,
            *("reason", "spec", "tasks", "snapshot", "warnings", "directives"),
        )

    def to_representation(self, job: Job) -> dict[str, Any]:
        payload = access.payload_for(caller(self.context["request"]), job)
        snapshot = payload and (job.parent or job).snapshot
        tasks = {s: self._task_counts[job.pk][s] for s in State.values} if job.is_sweep else None
        return _PUBLIC.to_representation(job) | {
            "reason": reason_of(job, with_detail=payload is not None),
            "spec": job.spec_with(payload),
            "tasks": tasks,
            "snapshot": SnapshotSerializer(snapshot).data if snapshot else None,
            "warnings": payload.warnings if payload else [],
            "directives": payload.directives if payload else [],
        }

    @cached_property
    def _task_counts(self) -> dict[int, Counter[str]]:
        jobs: Any = self.root.instance
        return sweeps.counts([jobs] if isinstance(jobs, Job) else jobs)


def reason_of(job: Job, with_detail: bool) -> dict[str, str]:
    detail = job.reason_detail if with_detail else ""
    return {"code": job.reason_code, "text": f"{job.reason_text} {detail}".strip()}


class EditedSerializer(JobSerializer):
    change = serializers.CharField(help_text="What changed, and whether it keeps its place.")

    class Meta(JobSerializer.Meta):
        fields = (*JobSerializer.Meta.fields, "change")


class WhySerializer(AdviceSerializer):
    id = serializers.IntegerField()
    state = serializers.CharField()


class DryRunSerializer(AdviceSerializer):
    expected_length = ExpectedLengthSerializer(allow_null=True)
    spec = SubmissionSerializer()
    warnings = serializers.ListField(child=serializers.CharField())
    directives = DirectiveSerializer(many=True)
