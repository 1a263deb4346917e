from collections.abc import Callable
from operator import attrgetter
from typing import Any

from django.shortcuts import get_object_or_404
from django.utils.functional import cached_property
from drf_spectacular.utils import extend_schema, extend_schema_field
from rest_framework import permissions, serializers, viewsets
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from agents.protocol.messages import Sample
from portal.api.authentication import JoinAuthentication
from portal.api.bridges import SlurmJobSerializer, SlurmNodeSerializer
from portal.api.conventions import AdminsWrite, caller
from portal.api.gpu_amounts import ThousandthsField
from portal.api.view_mixins import UpdatesUnderLock
from portal.backends import base as backends
from portal.cluster import agent_versions, queries, services
from portal.cluster.models import Gpu, JoinToken, Node
from portal.core.validation import StrictSerializer, validate_name
from portal.monitoring.speeds.queries import server_speeds
from portal.monitoring.telemetry import live
from portal.reports import gpu_views, overview
from scheduler.gpu_shares import as_gpus


def _reading(name: str) -> serializers.FloatField:
    return serializers.FloatField(source=f"sample.{name}", allow_null=True)


class GpuShareSerializer(serializers.Serializer[Any]):
    job = serializers.IntegerField()
    gpu_share = serializers.FloatField(help_text="Such as 0.25.")
    memory_mib = serializers.IntegerField(allow_null=True, help_text="What the job may use.")


class GpuSerializer(serializers.Serializer[overview.GpuView]):
    uuid = serializers.CharField()
    index = serializers.IntegerField()
    type = serializers.CharField()
    model = serializers.CharField()
    memory_mib = serializers.IntegerField(allow_null=True)
    is_mig = serializers.BooleanField()
    link_group = serializers.CharField(help_text="Shared by the GPUs of a node that NVLink joins.")
    state = serializers.CharField(help_text=f"{overview.STATES}.")
    note = serializers.CharField(help_text="Why it takes no new jobs.")
    jobs = serializers.SerializerMethodField(help_text="Its job, or all that share it.")
    shares = serializers.SerializerMethodField(help_text="Empty unless it is held in shares.")
    free_share = ThousandthsField(help_text="The part of it that a new job could get: 0 to 1.")
    slurm_jobs = SlurmJobSerializer(
        source="outside_jobs", many=True, help_text="Slurm's own job on it, or all that share it."
    )
    slurm_job = SlurmJobSerializer(
        source="outside_job", allow_null=True, help_text="The first of `slurm_jobs`."
    )
    utilization = _reading("utilization")
    memory_used_mib = _reading("memory_used_mib")
    temperature_c = _reading("temperature_c")
    power_w = _reading("power_w")

    def to_representation(self, instance: overview.GpuView) -> dict[str, Any]:
        """A page has 800 GPUs, and the usual way takes half of its time."""
        return {name: read(instance) for name, read in self._readers.items()}

    @cached_property
    def _readers(self) -> dict[str, Callable[[overview.GpuView], Any]]:
        def reader(
            field: serializers.Field[Any, Any, Any, Any],
        ) -> Callable[[overview.GpuView], Any]:
            if field.source == "*":
                return field.to_representation
            get = attrgetter(str(field.source))
            return lambda gpu: (
                None if (value := get(gpu)) is None else field.to_representation(value)
            )

        return {name: reader(field) for name, field in self.fields.items()}

    def get_jobs(self, gpu: overview.GpuView) -> list[int]:
        return [holder.job for holder in gpu.holders]

    @extend_schema_field(GpuShareSerializer(many=True))
    def get_shares(self, gpu: overview.GpuView) -> list[dict[str, Any]]:
        return [
            {"job": holder.job, "gpu_share": as_gpus(holder.share), "memory_mib": memory_mib}
            for holder, memory_mib in (gpu.holders_with_memory if gpu.is_shared else ())
        ]


class NodeSerializer(StrictSerializer, serializers.ModelSerializer[Node]):
    state = serializers.CharField(
        source="shown_state",
        read_only=True,
        help_text="online, silent or retired; for Slurm's nodes also drained or down.",
    )
    slurm = serializers.SerializerMethodField(help_text="Null unless the node is Slurm's.")
    enforced = serializers.ListField(child=serializers.CharField(), read_only=True)
    gpus = serializers.SerializerMethodField()
    agent_is_behind = serializers.SerializerMethodField(
        help_text="Whether its agent differs from the one that the portal hands out."
    )
    speed = serializers.SerializerMethodField(help_text="Against its type; null if unknown.")

    class Meta:
        model = Node
        read_only_fields = (
            *("name", "simulated", "cpus", "memory_mib", "problem", "last_seen_at"),
            *("fault", "drain_reason", "agent_version"),
        )
        fields = (
            *read_only_fields,
            "state",
            "rack",
            "trusted",
            "sharing",
            "enforced",
            "agent_is_behind",
            "speed",
            "slurm",
            "gpus",
        )

    @cached_property
    def _holders(self) -> dict[int, overview.Holders]:
        return gpu_views.holders_by_gpu(self._nodes)

    @cached_property
    def _samples(self) -> dict[str, Sample]:
        return live.latest(node.pk for node in self._nodes)

    @cached_property
    def _gpu(self) -> GpuSerializer:
        return GpuSerializer()

    @cached_property
    def _slurm(self) -> SlurmNodeSerializer:
        return SlurmNodeSerializer()

    @property
    def _nodes(self) -> list[Node]:
        shown: Any = self.root.instance
        return [shown] if isinstance(shown, Node) else list(shown)

    @cached_property
    def _speeds(self) -> dict[str, float]:
        return {name: speed.factor for name, speed in server_speeds().items()}

    @cached_property
    def _reserved(self) -> dict[str, str]:
        return gpu_views.reserved_gpus()

    @extend_schema_field(SlurmNodeSerializer(allow_null=True))
    def get_slurm(self, node: Node) -> Any:
        return self._slurm.of(node)

    def get_agent_is_behind(self, node: Node) -> bool:
        return agent_versions.is_behind(node)

    def get_speed(self, node: Node) -> float | None:
        return self._speeds.get(node.name)

    @extend_schema_field(GpuSerializer(many=True))
    def get_gpus(self, node: Node) -> Any:
        gpus = (gpu for gpu in node.gpus.all() if not gpu.removed)
        views = [
            gpu_views.gpu_view(
                node,
                g,
                self._holders.get(g.pk, ()),
                self._samples.get(g.uuid),
                self._reserved.get(g.uuid, ""),
            )
            for g in gpus
        ]
        return [self._gpu.to_representation(view) for view in views]

    def to_representation(self, instance: Node) -> dict[str, Any]:
        shown: dict[str, Any] = super().to_representation(instance)
        return shown | {"sharing": instance.shown_sharing.value}

    def update(self, instance: Node, validated_data: dict[str, Any]) -> Node:
        services.set_options(instance, **validated_data)
        return instance


class NodeViewSet(UpdatesUnderLock, viewsets.ReadOnlyModelViewSet[Node]):
    """The list leaves out retired nodes."""

    serializer_class = NodeSerializer
    permission_classes = (AdminsWrite,)
    lookup_field = "name"
    lookup_value_regex = "[^/]+"

    def get_queryset(self) -> Any:
        nodes = queries.with_gpus()
        return nodes.filter(retired_at=None) if self.action == "list" else nodes

    @extend_schema(request=None)
    @action(detail=True, methods=["post"])
    def retire(self, request: Request, name: str) -> Response:
        """Revoke the node's token, and treat its jobs as lost."""
        services.retire(self.get_object())
        return self.retrieve(request)

    @extend_schema(request=None)
    @action(detail=True, methods=["post"], url_path="gpus/(?P<uuid>.+)/clear-fault")
    def clear_fault(self, request: Request, name: str, uuid: str) -> Response:
        """Lift a GPU's quarantine or fault, or stop expecting a missing one back."""
        services.clear_fault(self._gpu(uuid))
        return self.retrieve(request)

    @extend_schema(request=services.DrainSerializer)
    @action(detail=True, methods=["post"])
    def drain(self, request: Request, name: str) -> Response:
        """Drain a node: its jobs run on, and it gets no new ones."""
        services.drain(self.get_object(), request.data)
        return self.retrieve(request)

    @extend_schema(request=None)
    @action(detail=True, methods=["post"])
    def resume(self, request: Request, name: str) -> Response:
        """Lift a node's drain; a fault stays. If it is faulty and not drained, lift the fault."""
        node = self.get_object()
        was_resumed = node.resumed_at and node.out_since and node.resumed_at > node.out_since
        if node.drain_reason or was_resumed:  # so that a repeat does not go on to the fault
            services.resume(node)
        else:
            services.clear_fault(node)
        return self.retrieve(request)

    @extend_schema(request=None)
    @action(detail=True, methods=["post"], url_path="clear-fault")
    def clear_node_fault(self, request: Request, name: str) -> Response:
        """Lift the node's own fault. A drain stays."""
        services.clear_fault(self.get_object())
        return self.retrieve(request)

    @extend_schema(request=services.DrainSerializer)
    @action(detail=True, methods=["post"], url_path="gpus/(?P<uuid>.+)/drain")
    def drain_gpu(self, request: Request, name: str, uuid: str) -> Response:
        """Drain one GPU: its jobs run on, and it gets no new one."""
        services.drain(self._gpu(uuid), request.data)
        return self.retrieve(request)

    @extend_schema(request=None)
    @action(detail=True, methods=["post"], url_path="gpus/(?P<uuid>.+)/resume")
    def resume_gpu(self, request: Request, name: str, uuid: str) -> Response:
        """Lift a GPU's drain. A fault stays until `clear-fault`."""
        services.resume(self._gpu(uuid))
        return self.retrieve(request)

    @extend_schema(request=None)
    @action(detail=True, methods=["post"], url_path="gpus/(?P<uuid>.+)/allow")
    def allow(self, request: Request, name: str, uuid: str) -> Response:
        """Hand a GPU out again, beside the outside processes that are on it now."""
        services.allow_outsiders(self._gpu(uuid))
        return self.retrieve(request)

    def _gpu(self, uuid: str) -> Gpu:
        return get_object_or_404(Gpu, node=self.get_object(), uuid=uuid)


class JoinTokenSerializer(StrictSerializer, serializers.ModelSerializer[JoinToken]):
    token = serializers.CharField(read_only=True)

    class Meta:
        model = JoinToken
        fields = ("rack", "trusted", "expires_at", "token")
        read_only_fields = ("expires_at",)


class JoinTokenView(APIView):
    permission_classes = (AdminsWrite,)

    @extend_schema(request=JoinTokenSerializer, responses={201: JoinTokenSerializer})
    def post(self, request: Request) -> Response:
        """A token with which one node can join."""
        given = JoinTokenSerializer(data=request.data)
        given.is_valid(raise_exception=True)
        invitation, secret = services.invite(caller(request), **given.validated_data)
        return Response({**JoinTokenSerializer(invitation).data, "token": secret}, status=201)


class HoldsJoinToken(permissions.BasePermission):
    def has_permission(self, request: Request, view: APIView) -> bool:
        return isinstance(request.auth, JoinToken)


class JoiningView(APIView):
    """Part of the agents' protocol, not of the public API."""

    authentication_classes = (JoinAuthentication,)
    permission_classes = (HoldsJoinToken,)
    schema = None


class JoinSerializer(StrictSerializer):
    name = serializers.CharField(max_length=64, validators=[validate_name])
    role = serializers.CharField(default="node")

    def validate_role(self, role: str) -> str:
        if role not in backends.roles():
            raise serializers.ValidationError(f"Choose one of {', '.join(backends.roles())}.")
        return role


class JoinView(JoiningView):
    def post(self, request: Request) -> Response:
        given = JoinSerializer(data=request.data)
        given.is_valid(raise_exception=True)
        name, invitation = given.validated_data["name"], request.auth
        assert isinstance(invitation, JoinToken)
        role = given.validated_data["role"]
        token = services.join(invitation, name, role, backends.roles()[role])
        return Response({"name": name, "token": token}, status=201)
