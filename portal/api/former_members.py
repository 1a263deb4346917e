"""What a deactivated user, or one who has left a team, still holds."""

from django.shortcuts import get_object_or_404
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from portal.api.conventions import AdminsOnly, caller
from portal.api.gpu_amounts import GpusField
from portal.jobs import former_members
from portal.jobs.former_members import Leftovers
from portal.people.models import User


class LeftoversSerializer(serializers.Serializer[Leftovers]):
    teams = serializers.ListField(child=serializers.CharField(), help_text="Of those jobs.")
    running = serializers.IntegerField()
    queued = serializers.IntegerField()
    held_gpus = GpusField()


class CancelledLeftoversSerializer(serializers.Serializer[object]):
    cancelled = serializers.IntegerField(help_text="A sweep counts as one.")


class LeftoversView(APIView):
    permission_classes = (AdminsOnly,)

    @extend_schema(responses=LeftoversSerializer)
    def get(self, request: Request, username: str) -> Response:
        """Their jobs in teams that they have left; all of their jobs if they are deactivated."""
        user = get_object_or_404(User, username=username)
        (left,) = former_members.leftovers(user) or [Leftovers(username, True, [], 0, 0, 0)]
        return Response(LeftoversSerializer(left).data)


class CancelLeftoversView(APIView):
    permission_classes = (AdminsOnly,)

    @extend_schema(request=None, responses=CancelledLeftoversSerializer)
    def post(self, request: Request, username: str) -> Response:
        """Cancel those jobs."""
        user = get_object_or_404(User, username=username)
        return Response({"cancelled": former_members.cancel_all(user, caller(request))})
