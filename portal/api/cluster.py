"""REST: the cluster as a whole. What is free, what was used, and its options."""

from array import array
from functools import partial

from django.db.models import Q
from django.http.response import HttpResponseBase
from django.utils import timezone
from drf_spectacular.utils import extend_schema
from rest_framework import generics, serializers
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from portal.api.conventions import AdminsWrite, caller
from portal.api.csv_downloads import as_long_csv
from portal.api.gpu_amounts import ThousandthsField
from portal.cluster.models import ClusterOptions
from portal.cluster.options import OptionsSerializer
from portal.core.validation import StrictSerializer, parameters
from portal.jobs.models import Attempt
from portal.monitoring.telemetry import usage
from portal.reports import overview, shared_overview


class GpuTypeSerializer(serializers.Serializer[overview.TypeView]):
    type = serializers.CharField()
    memory_mib = serializers.IntegerField(allow_null=True)
    total = serializers.IntegerField(help_text="The sum of the next four.")
    free = serializers.IntegerField(help_text="Stranded ones included.")
    held = serializers.IntegerField(help_text="Whole or in part.")
    reserved = serializers.IntegerField(help_text="Idle, in a reservation that has begun.")
    out_of_service = serializers.IntegerField(
        help_text="Faulty, drained, on a silent node, or used outside the portal."
    )
    drained = serializers.IntegerField(help_text="Of those, the idle ones that an admin took out.")
    occupied = serializers.IntegerField(help_text="Of those, the ones used outside the portal.")
    shared = serializers.IntegerField(help_text="Of the held ones, those held in shares.")
    free_in_shared = ThousandthsField(help_text="What new jobs could get of those, in GPUs.")
    largest_on_one_node = serializers.IntegerField(
        help_text="The largest job that could start now."
    )
    largest_spread = serializers.IntegerField(help_text="The same for a distributed job.")


class ClusterSerializer(serializers.Serializer[overview.Overview]):
    at = serializers.DateTimeField()
    gpu_types = GpuTypeSerializer(source="types", many=True)
    queued_jobs = serializers.IntegerField()
    running_jobs = serializers.IntegerField()
    stranded_gpus = serializers.DictField(
        source="stranded",
        child=serializers.IntegerField(),
        help_text="Free GPUs that no waiting job can use, by cause.",
    )
    stranded_in_slivers = serializers.DictField(
        source="in_slivers",
        child=ThousandthsField(),
        help_text="The same for the free parts of shared GPUs, added up in GPUs.",
    )


class ClusterView(APIView):
    @extend_schema(responses=ClusterSerializer)
    def get(self, request: Request) -> Response:
        """What is free, and what is stranded. At most two seconds old."""
        return Response(ClusterSerializer(shared_overview.current()).data)


class UsageParameters(StrictSerializer):
    since = serializers.DateTimeField(
        default=None, help_text="Attempts placed at or after this time."
    )
    until = serializers.DateTimeField(default=None, help_text="Attempts placed before this time.")
    owner = serializers.CharField(default=None)
    team = serializers.CharField(default=None)


class UsageView(APIView):
    @extend_schema(parameters=[UsageParameters], responses={(200, "text/csv"): str})
    def get(self, request: Request) -> HttpResponseBase:
        """One row an attempt. Only admins see other teams' rows."""
        user, wanted = caller(request), parameters(UsageParameters, request)
        lookups = {"since": "placed_at__gte", "until": "placed_at__lt"}
        lookups |= {"owner": "job__owner__username", "team": "job__team__name"}
        attempts = Attempt.objects.filter(
            **{lookups[name]: value for name, value in wanted.items() if value}
        )
        if not user.is_admin:
            attempts = attempts.filter(Q(job__team__in=user.own_teams) | Q(job__owner=user))
        pks, now = array("q", attempts.values_list("pk", flat=True).iterator()), timezone.now()
        return as_long_csv("usage.csv", usage.COLUMNS, pks, partial(usage.rows, now=now))


class OptionsView(generics.RetrieveUpdateAPIView[ClusterOptions]):
    """Prices, the time zone, and the rules for waste and for pruning."""

    serializer_class = OptionsSerializer
    permission_classes = (AdminsWrite,)

    def get_object(self) -> ClusterOptions:
        return ClusterOptions.current()
