from django_filters import FilterSet
from drf_spectacular.utils import extend_schema
from rest_framework import mixins, serializers, viewsets
from rest_framework.request import Request
from rest_framework.response import Response

from portal.api.conventions import AdminsWrite
from portal.filters import MomentFilter
from portal.reservations import queries, services
from portal.reservations.models import Reservation


class ReservationSerializer(serializers.ModelSerializer[Reservation]):
    team = serializers.CharField(allow_null=True, help_text="Null for maintenance.")
    nodes = serializers.ListField(source="node_names", child=serializers.CharField())
    gpus = serializers.SerializerMethodField(help_text="UUIDs.")

    class Meta:
        model = Reservation
        fields = ("id", "team", "reason", "starts_at", "ends_at", "nodes", "gpus")

    def get_gpus(self, row: Reservation) -> list[str]:
        return [gpu.uuid for gpu in row.all_gpus]


class Period(FilterSet):  # type: ignore[misc]
    since = MomentFilter("ends_at", "gt", label="Those that end after this time")
    until = MomentFilter("starts_at", "lt", label="Those that start before this time")


class ReservationViewSet(mixins.DestroyModelMixin, viewsets.ReadOnlyModelViewSet[Reservation]):
    """GPUs for a team, or maintenance, over a time window."""

    queryset = queries.with_devices()
    serializer_class = ReservationSerializer
    permission_classes = (AdminsWrite,)
    filterset_class = Period
    lookup_value_regex = r"[0-9]{1,18}"

    @extend_schema(request=services.WishSerializer, responses={201: ReservationSerializer})
    def create(self, request: Request) -> Response:
        return Response(ReservationSerializer(services.reserve(request.data)).data, status=201)

    def perform_destroy(self, instance: Reservation) -> None:
        services.remove(instance)
