"""REST: what only admins see of a node or do to many: its doctor, variables and sharing."""

from typing import TypeVar

import pydantic
from django.shortcuts import get_object_or_404
from django.urls import path
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from agents.protocol.doctor import Beginning, Check, Findings
from agents.protocol.messages import Message
from portal.api.authentication import NodeAuthentication
from portal.api.conventions import AdminsOnly
from portal.api.files import IsNode
from portal.cluster import sharing
from portal.cluster.models import Node
from portal.jobs.environment import node_defaults
from portal.jobs.environment.node_defaults import NodeVariablesSerializer
from portal.monitoring.health import doctor

Sent = TypeVar("Sent", bound=Message)


class CheckSerializer(serializers.Serializer[Check]):
    name = serializers.CharField()
    status = serializers.CharField(help_text="passed, warning, failed or skipped.")
    text = serializers.CharField()
    remedy = serializers.CharField()


class DoctorSerializer(serializers.Serializer[doctor.Result]):
    is_running = serializers.BooleanField(help_text="The rest is of the run before.")
    finished_at = serializers.DateTimeField(allow_null=True)
    passed = serializers.BooleanField(allow_null=True, help_text="Null if it has never run.")
    checks = CheckSerializer(many=True)


class DoctorView(APIView):
    permission_classes = (AdminsOnly,)

    @extend_schema(responses=DoctorSerializer)
    def get(self, request: Request, name: str) -> Response:
        """What the node's doctor last found."""
        return Response(DoctorSerializer(doctor.result(get_object_or_404(Node, name=name))).data)

    @extend_schema(request=None, responses={202: DoctorSerializer})
    def post(self, request: Request, name: str) -> Response:
        """Run it again. Its findings are there once `is_running` is false."""
        doctor.ask(node := get_object_or_404(Node, name=name))
        return Response(DoctorSerializer(doctor.result(node)).data, status=202)


@extend_schema(request=NodeVariablesSerializer, responses=NodeVariablesSerializer)
class VariablesView(APIView):
    permission_classes = (AdminsOnly,)

    def get(self, request: Request, name: str) -> Response:
        """The variables that every job on the node gets, unless it has its own."""
        return Response({"variables": get_object_or_404(Node, name=name).variables})

    def patch(self, request: Request, name: str) -> Response:
        """Change some of them. Null removes one."""
        node = get_object_or_404(Node, name=name)
        return Response({"variables": node_defaults.change(node, request.data)})


class SharingResultSerializer(serializers.Serializer[sharing.Result]):
    sharing = serializers.CharField()
    nodes = serializers.ListField(child=serializers.CharField(), help_text="All that were meant.")
    changed = serializers.ListField(child=serializers.CharField(), help_text="Those that differed.")


class SharingView(APIView):
    permission_classes = (AdminsOnly,)

    @extend_schema(request=sharing.NodeSharingSerializer, responses=SharingResultSerializer)
    def post(self, request: Request) -> Response:
        """Choose for many nodes at once whose jobs may share a GPU. Running jobs go on."""
        return Response(SharingResultSerializer(sharing.choose(request.data)).data)


class AgentDoctorView(APIView):
    """Part of the agents' protocol."""

    authentication_classes = (NodeAuthentication,)
    permission_classes = (IsNode,)
    schema = None

    def post(self, request: Request) -> Response:
        return Response(doctor.brief(_node(request), _read(Beginning, request)).model_dump())

    def put(self, request: Request) -> Response:
        doctor.record(_node(request), _read(Findings, request))
        return Response(status=204)


def _node(request: Request) -> Node:
    assert isinstance(request.auth, Node)
    if request.auth.pool:  # an agent that only watches
        raise serializers.ValidationError({"node": [doctor.refusal(request.auth)]})
    return request.auth


def _read(kind: type[Sent], request: Request) -> Sent:
    try:
        return kind.model_validate(request.data)
    except pydantic.ValidationError as error:
        first = error.errors(include_input=False)[0]
        where = ".".join(map(str, first["loc"])) or "body"
        raise serializers.ValidationError({where: [first["msg"]]}) from None


urlpatterns = [
    path("nodes/<str:name>/doctor/", DoctorView.as_view()),
    path("nodes/<str:name>/variables/", VariablesView.as_view()),
    path("node-sharing/", SharingView.as_view()),
    path("agent/doctor/", AgentDoctorView.as_view()),
]
