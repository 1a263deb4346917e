"""REST: GPU hours and costs by period, and what is left of one's quotas."""

from typing import Any

from django.http import HttpResponse
from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from portal.api.conventions import caller
from portal.api.csv_downloads import as_csv
from portal.api.gpu_amounts import GpusField
from portal.core.validation import parameters
from portal.monitoring.accounting import allowances, report, report_request

FIGURES = ("held_gpu_hours", "used_gpu_hours", "energy_kwh", "cost")


class LineSerializer(serializers.Serializer[Any]):
    period = serializers.DateField(help_text="Its first day.")
    team = serializers.CharField(source="names.team", required=False)
    user = serializers.CharField(source="names.user", required=False)
    type = serializers.CharField(source="names.type", required=False)
    held_gpu_hours = serializers.FloatField()
    used_gpu_hours = serializers.FloatField(allow_null=True, help_text="Weighed by utilization.")
    energy_kwh = serializers.FloatField(allow_null=True)
    cost = serializers.FloatField(help_text="The hours held, each at its type's price.")


class ReportSerializer(serializers.Serializer[Any]):
    since = serializers.DateField()
    until = serializers.DateField(help_text="The last day.")
    results = LineSerializer(many=True)
    total = LineSerializer(help_text="The sum of the results.")


class AccountingView(APIView):
    @extend_schema(parameters=[report_request.ReportRequest], responses=ReportSerializer)
    def get(self, request: Request) -> Response:
        """GPU-hours, energy and cost by period. Only admins see other teams."""
        asked = parameters(report_request.ReportRequest, request)
        lines = report_request.answer(caller(request), asked)
        total = report.grand_total(lines, asked["since"])
        return Response(ReportSerializer({**asked, "results": lines, "total": total}).data)


class AccountingCsvView(APIView):
    @extend_schema(parameters=[report_request.ReportRequest], responses={(200, "text/csv"): str})
    def get(self, request: Request) -> HttpResponse:
        """The same, for a spreadsheet."""
        asked = parameters(report_request.ReportRequest, request)
        rows = map(_row, report_request.answer(caller(request), asked))
        return as_csv("accounting.csv", ["period", *asked["by"], *FIGURES], rows)


def _row(line: report.Line) -> list[object]:
    figures = (getattr(line, name) for name in FIGURES)
    return [line.period, *line.names.values(), *("" if n is None else f"{n:.6f}" for n in figures)]


class BudgetSerializer(serializers.Serializer[Any]):
    amount = serializers.FloatField()
    spent = serializers.FloatField()
    left = serializers.FloatField()


class AllowanceSerializer(serializers.Serializer[Any]):
    kind = serializers.CharField(help_text="user or team.")
    name = serializers.CharField(source="holder")
    held_gpus = GpusField()
    held_by_type = serializers.DictField(child=GpusField())
    queued_jobs = serializers.IntegerField()
    guaranteed_gpus = serializers.IntegerField()
    max_gpus = serializers.IntegerField(source="holder.max_gpus", allow_null=True)
    max_by_type = serializers.DictField(source="holder.max_by_type")
    max_time_limit_s = serializers.IntegerField(source="holder.max_time_limit_s", allow_null=True)
    max_queued_jobs = serializers.IntegerField(source="holder.max_queued_jobs", allow_null=True)
    budget = BudgetSerializer(allow_null=True, help_text="This month's.")


class QuotasSerializer(serializers.Serializer[Any]):
    results = AllowanceSerializer(many=True)


class QuotasView(APIView):
    @extend_schema(responses=QuotasSerializer)
    def get(self, request: Request) -> Response:
        """Your own quotas and your teams', with what is used of each."""
        return Response(QuotasSerializer({"results": allowances.of(caller(request))}).data)
