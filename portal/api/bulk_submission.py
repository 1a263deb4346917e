"""REST: submit many distinct jobs at once."""

from typing import Any

from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from gpuyard.batches import MAX_JOBS
from portal.api.conventions import caller
from portal.api.job_serializers import JobSerializer
from portal.api.jobs import IDEMPOTENCY_KEY, SubmitParameters, is_dry_run
from portal.jobs import bulk_submission
from portal.jobs.field_validation import SubmissionSerializer


class SubmissionsSerializer(serializers.Serializer[Any]):
    jobs = serializers.ListField(child=SubmissionSerializer(), min_length=1, max_length=MAX_JOBS)


class SubmittedSerializer(serializers.Serializer[Any]):
    results = JobSerializer(many=True, help_text="In the order given.")


class BatchView(APIView):
    @extend_schema(
        operation_id="jobs_create_many",
        request=SubmissionsSerializer,
        parameters=[SubmitParameters, IDEMPOTENCY_KEY],
        responses={201: SubmittedSerializer, 204: None},
    )
    def post(self, request: Request) -> Response:
        """Submit up to 1,000 distinct jobs: all of them, or none."""
        key, dry_run = request.headers.get("Idempotency-Key", ""), is_dry_run(request)
        jobs = bulk_submission.submit(caller(request), request.data, key, dry_run)
        if dry_run:
            return Response(status=204)
        shown = JobSerializer(jobs, many=True, context={"request": request})
        return Response({"results": shown.data}, status=201)
