"""REST: teams, their members, and users."""

from collections import Counter
from typing import Any, ClassVar

from django.shortcuts import get_object_or_404
from django.utils.functional import cached_property
from drf_spectacular.utils import extend_schema
from rest_framework import generics, mixins, serializers, viewsets
from rest_framework.decorators import action
from rest_framework.exceptions import PermissionDenied
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from portal.api.conventions import AdminsWrite, caller
from portal.api.view_mixins import UpdatesUnderLock
from portal.core import links
from portal.core.validation import StrictSerializer
from portal.people import guarantees, invitations, members, services
from portal.people.models import Membership, Team, User
from portal.people.serializers import TeamFields, UserFields
from portal.reports import shared_overview
from scheduler.gpu_shares import as_gpus


class HoldingSerializer(StrictSerializer):
    """A team or a user, with what it holds now."""

    counted_by: ClassVar[str]
    held_gpus = serializers.SerializerMethodField()

    @cached_property
    def _held(self) -> Counter[str]:
        held: Counter[str] = getattr(shared_overview.held_by(), self.counted_by)
        return held

    def get_held_gpus(self, holder: Team | User) -> float:
        return as_gpus(self._held[str(holder)])


class TeamSerializer(TeamFields, HoldingSerializer):
    counted_by = "team"
    warnings = serializers.SerializerMethodField(
        help_text="Where all teams' guarantees together exceed the cluster."
    )

    class Meta(TeamFields.Meta):
        fields = (*TeamFields.Meta.fields, "held_gpus", "warnings")

    @cached_property
    def _warnings(self) -> list[str]:
        return guarantees.warnings()

    def get_warnings(self, team: Team) -> list[str]:
        return self._warnings


class UserSerializer(UserFields, HoldingSerializer):
    counted_by = "owner"

    class Meta(UserFields.Meta):
        fields = (*UserFields.Meta.fields, "held_gpus")
        extra_kwargs: ClassVar = {"email": {"help_text": "Shown to admins and to the user."}}

    def to_representation(self, instance: User) -> dict[str, Any]:
        shown: dict[str, Any] = super().to_representation(instance)
        reader = caller(self.context["request"])
        if not reader.is_admin and reader != instance:
            del shown["email"]
        return shown


class TeamViewSet(UpdatesUnderLock, viewsets.ModelViewSet[Team]):
    """Teams, with their members, guarantees and caps. Only admins change them."""

    queryset = Team.objects.prefetch_related("members", "memberships__user")
    serializer_class = TeamSerializer
    permission_classes = (AdminsWrite,)
    lookup_field = "name"
    lookup_value_regex = "[^/]+"

    def perform_destroy(self, instance: Team) -> None:
        services.delete_team(instance)


class MembershipSerializer(StrictSerializer, serializers.ModelSerializer[Membership]):
    username = serializers.CharField(source="user.username", read_only=True)

    class Meta:
        model = Membership
        fields = ("username", "is_lead", "from_directory")
        read_only_fields = ("from_directory",)


class MemberView(APIView):
    """For the team's leads, and for admins. Only admins appoint or remove a lead."""

    def _team(self, name: str) -> Team:
        team = get_object_or_404(Team, name=name)
        if not members.may_manage(caller(self.request), team):
            raise PermissionDenied(members.NOT_A_LEAD)
        return team

    @extend_schema(request=MembershipSerializer, responses=MembershipSerializer)
    def put(self, request: Request, name: str, username: str) -> Response:
        team, serializer = self._team(name), MembershipSerializer(data=request.data)
        serializer.is_valid(raise_exception=True)
        user = get_object_or_404(User, username=username)
        added = members.add(caller(request), team, user, serializer.validated_data.get("is_lead"))
        return Response(MembershipSerializer(added).data)

    @extend_schema(responses={204: None})
    def delete(self, request: Request, name: str, username: str) -> Response:
        membership = get_object_or_404(self._team(name).memberships, user__username=username)
        members.remove(caller(request), membership)
        return Response(status=204)


class InvitationSerializer(StrictSerializer):
    by_email = serializers.BooleanField(default=False, write_only=True)
    link = serializers.CharField(read_only=True)
    mailed_to = serializers.CharField(read_only=True)
    problem = serializers.CharField(read_only=True, help_text="Why no mail went, if none did.")


class UserViewSet(mixins.CreateModelMixin, UpdatesUnderLock, viewsets.ReadOnlyModelViewSet[User]):
    """Users are deactivated rather than deleted, since their jobs stay on record."""

    queryset = User.objects.prefetch_related("teams")
    serializer_class = UserSerializer
    permission_classes = (AdminsWrite,)
    lookup_field = "username"
    lookup_value_regex = "[^/]+"

    @action(detail=True, methods=["post"], serializer_class=InvitationSerializer)
    def invite(self, request: Request, username: str) -> Response:
        """A link with which they choose a password, once, within three days."""
        serializer = InvitationSerializer(data=request.data)
        serializer.is_valid(raise_exception=True)
        made = invitations.invite(
            self.get_object(), links.absolute(""), **serializer.validated_data
        )
        return Response(InvitationSerializer(made).data)


class MeView(generics.RetrieveAPIView[User]):
    """Whose token this is. `is_admin` is false if the token lacks that scope."""

    serializer_class = UserSerializer

    def get_object(self) -> User:
        return caller(self.request)
