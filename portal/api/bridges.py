"""What the REST API says of Slurm: its bridges, and its part of a node."""

from typing import Any

from django.utils.functional import cached_property
from drf_spectacular.utils import extend_schema
from rest_framework import serializers, viewsets
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response

from portal.api.conventions import AdminsWrite
from portal.backends.slurm import bridges
from portal.backends.slurm.models import SLURM_BACKEND, Bridge
from portal.cluster.models import Node, OutsideJob
from scheduler.gpu_shares import as_gpus


class SlurmJobSerializer(serializers.Serializer[OutsideJob]):
    """One that was submitted to Slurm directly. Where Slurm hides jobs, it has no id or names."""

    id = serializers.CharField(help_text="Slurm's.")
    name = serializers.CharField()
    account = serializers.CharField(help_text="Its owner's Unix account.")
    gpus = serializers.ListField(child=serializers.IntegerField(), help_text="Their indices.")
    gpu_share = serializers.SerializerMethodField(help_text="Of each: 1, or less for shards.")

    def get_gpu_share(self, job: OutsideJob) -> float:
        return as_gpus(job.share)


class SlurmNodeSerializer(serializers.Serializer[Node]):
    bridge = serializers.SerializerMethodField()
    state = serializers.CharField(
        source="pool_state.state", default="", help_text="Slurm's own words."
    )
    reason = serializers.CharField(source="pool_state.reason", default="")
    partitions = serializers.ListField(
        source="pool_state.partitions", child=serializers.CharField(), default=list
    )
    jobs = SlurmJobSerializer(source="outside_jobs", many=True)

    @cached_property
    def _names(self) -> dict[str, str]:
        return {bridge.pool: bridge.name for bridge in Bridge.objects.all()}

    def of(self, node: Node) -> dict[str, Any] | None:
        return self.to_representation(node) if node.backend == SLURM_BACKEND else None

    def get_bridge(self, node: Node) -> str:
        return self._names[node.pool]


class PartitionSerializer(serializers.Serializer[object]):
    name = serializers.CharField()
    longest_s = serializers.IntegerField(allow_null=True)
    is_default = serializers.BooleanField()


class BridgeSerializer(serializers.ModelSerializer[Bridge]):
    state = serializers.CharField(help_text="online, silent or retired.")
    version = serializers.CharField(help_text="Slurm's.")
    agent_is_behind = serializers.BooleanField()
    partitions = PartitionSerializer(many=True)
    cautions = serializers.ListField(child=serializers.CharField())

    class Meta:
        model = Bridge
        fields = (
            *("name", "state", "version", "last_seen_at", "partitions", "cautions"),
            *("agent_version", "agent_is_behind"),
        )


class BridgeViewSet(viewsets.ReadOnlyModelViewSet[Bridge]):
    """One for each Slurm cluster."""

    queryset = Bridge.objects.all()
    serializer_class = BridgeSerializer
    permission_classes = (AdminsWrite,)
    lookup_field = "name"
    lookup_value_regex = "[^/]+"

    @extend_schema(request=None)
    @action(detail=True, methods=["post"])
    def retire(self, request: Request, name: str) -> Response:
        """Revoke its token, retire its nodes, and treat their jobs as lost."""
        bridges.retire(self.get_object())
        return self.retrieve(request)
