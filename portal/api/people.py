from functools import cached_property
from typing import Any, ClassVar

from drf_spectacular.utils import extend_schema
from rest_framework import generics, mixins, serializers, viewsets
from rest_framework.request import Request
from rest_framework.response import Response

from portal.accounts import services, tokens
from portal.accounts.models import MAX_GPUS, Team, Token, User
from portal.api.conventions import AdminsWrite, caller
from portal.inventory import queries as inventory
from portal.jobs import queries
from portal.validation import NameField, StrictSerializer


class HoldingSerializer(StrictSerializer, serializers.ModelSerializer[Any]):
    """A team or a user, with what it holds now."""

    counted_by: ClassVar[str]
    held_gpus = serializers.SerializerMethodField()

    @cached_property
    def _held(self) -> dict[int, int]:
        return queries.held_gpus(self.counted_by)

    def get_held_gpus(self, holder: Team | User) -> int:
        return self._held[holder.pk]


def _assign(instance: object, values: dict[str, Any]) -> None:
    for name, value in values.items():
        setattr(instance, name, value)


class TeamSerializer(HoldingSerializer):
    counted_by = "team"
    members = NameField("username", many=True, required=False, queryset=User.objects.all())
    guaranteed_by_type = serializers.DictField(
        child=serializers.IntegerField(min_value=0, max_value=MAX_GPUS),
        required=False,
        help_text="GPUs by type. They count towards `guaranteed_gpus`.",
    )

    class Meta:
        model = Team
        fields = (
            *("name", "weight", "guaranteed_gpus", "guaranteed_by_type"),
            *("max_gpus", "members", "held_gpus"),
        )

    def validate_guaranteed_by_type(self, gpus: dict[str, int]) -> dict[str, int]:
        before = self.instance.guaranteed_by_type if isinstance(self.instance, Team) else {}
        inventory.known_types(gpus, also=before)
        return gpus

    def create(self, validated_data: dict[str, Any]) -> Team:
        return self.update(Team(), validated_data)

    def update(self, instance: Team, validated_data: dict[str, Any]) -> Team:
        members = validated_data.pop("members", None)
        _assign(instance, validated_data)
        return services.save_team(instance, members)


class UserSerializer(HoldingSerializer):
    counted_by = "owner"
    teams = NameField("name", many=True, required=False, queryset=Team.objects.all())

    class Meta:
        model = User
        fields = (
            "username",
            "is_admin",
            "is_active",
            "teams",
            "max_gpus",
            "unix_account",
            "held_gpus",
        )

    def create(self, validated_data: dict[str, Any]) -> User:
        return self.update(User(), validated_data)

    def update(self, instance: User, validated_data: dict[str, Any]) -> User:
        teams = validated_data.pop("teams", None)
        _assign(instance, validated_data)
        return services.save_user(instance, teams)


class TeamViewSet(viewsets.ModelViewSet[Team]):
    queryset = Team.objects.prefetch_related("members")
    serializer_class = TeamSerializer
    permission_classes = (AdminsWrite,)
    lookup_field = "name"
    lookup_value_regex = "[^/]+"

    def perform_destroy(self, instance: Team) -> None:
        services.delete_team(instance)


class UserViewSet(
    mixins.CreateModelMixin, mixins.UpdateModelMixin, viewsets.ReadOnlyModelViewSet[User]
):
    """Users are deactivated rather than deleted, since their jobs stay on record."""

    queryset = User.objects.prefetch_related("teams")
    serializer_class = UserSerializer
    permission_classes = (AdminsWrite,)
    lookup_field = "username"
    lookup_value_regex = "[^/]+"


class MeView(generics.RetrieveAPIView[User]):
    """Whose token this is."""

    serializer_class = UserSerializer

    def get_object(self) -> User:
        return caller(self.request)


class TokenSerializer(StrictSerializer, serializers.ModelSerializer[Token]):
    class Meta:
        model = Token
        fields: tuple[str, ...] = ("id", "name", "created_at", "last_used_at")
        read_only_fields = ("last_used_at",)


class NewTokenSerializer(TokenSerializer):
    token = serializers.CharField(read_only=True, help_text="Shown this once.")

    class Meta(TokenSerializer.Meta):
        fields = (*TokenSerializer.Meta.fields, "token")


class TokenViewSet(mixins.ListModelMixin, mixins.DestroyModelMixin, viewsets.GenericViewSet[Token]):
    """Your own API tokens. Deleting one revokes it."""

    queryset = Token.objects.all()
    serializer_class = TokenSerializer
    lookup_value_regex = r"[0-9]{1,18}"

    def filter_queryset(self, queryset: Any) -> Any:
        return super().filter_queryset(queryset.filter(user=caller(self.request)))

    @extend_schema(responses={201: NewTokenSerializer})
    def create(self, request: Request) -> Response:
        wish = self.get_serializer(data=request.data)
        wish.is_valid(raise_exception=True)
        token, secret = tokens.issue(caller(request), wish.validated_data["name"])
        return Response({**TokenSerializer(token).data, "token": secret}, status=201)
