from typing import Any

from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from portal.api.conventions import AdminsWrite
from portal.api.forecast import AccuracySerializer
from portal.control import options
from portal.forecast import estimates
from scheduler.model import POLICIES


class SchedulerSerializer(serializers.Serializer[Any]):
    policy = serializers.ChoiceField(list(POLICIES))
    policies = serializers.DictField(child=serializers.CharField(), help_text="What each one does.")
    solver_runs = serializers.IntegerField()
    solver_fallbacks = serializers.IntegerField(help_text="It failed or timed out; greedy stood.")
    accuracy = AccuracySerializer()


class SchedulerView(APIView):
    permission_classes = (AdminsWrite,)

    @extend_schema(responses=SchedulerSerializer)
    def get(self, request: Request) -> Response:
        """The live policy, how its solver has fared, and how good start estimates were."""
        facts = {**vars(options.status()), "policies": POLICIES, "accuracy": estimates.accuracy()}
        return Response(SchedulerSerializer(facts).data)

    @extend_schema(request=options.ChoiceSerializer, responses=SchedulerSerializer)
    def patch(self, request: Request) -> Response:
        """Choose the live policy."""
        options.choose(request.data)
        return self.get(request)
