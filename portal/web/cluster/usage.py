"""The usage page: what is left of one's quotas, and what has been used."""

from typing import Any
from urllib.parse import urlencode

from django import forms
from django.http import HttpResponse
from django.shortcuts import render
from django.utils import timezone

from portal.cluster.models import ClusterOptions
from portal.monitoring.accounting import allowances, budgets, named_spans, report, report_request
from portal.web.common import SignedIn, errors_into

CHARTS = {"held_gpu_hours": "Held, GPU-hours", "used_gpu_hours": "Used, GPU-hours"}
CHARTS |= {"energy_kwh": "Energy, kWh"}
MOST_SERIES = 7
_DAY = {"type": "date"}


class ReportForm(forms.Form):
    since = forms.CharField(label="From", required=False, widget=forms.DateInput(_DAY))
    until = forms.CharField(label="Through", required=False, widget=forms.DateInput(_DAY))
    by = forms.ChoiceField(required=False, choices=[(name, name) for name in report.GROUPS])
    period = forms.ChoiceField(
        label="Each", required=False, choices=[(name, name) for name in report.PERIODS[:-1]]
    )


def page(request: SignedIn) -> HttpResponse:
    form = ReportForm(request.GET)
    context: dict[str, Any] = {}
    if form.is_valid():
        with errors_into(form):
            typed = {name: value for name, value in form.cleaned_data.items() if value}
            typed |= {"during": during} if (during := request.GET.get("during")) else {}
            wanted = report_request.ReportRequest(data={"period": "day", **typed})
            wanted.is_valid(raise_exception=True)
            asked = wanted.validated_data
            shown = {name: asked[name] for name in form.fields} | {"by": asked["by"][0]}
            form = ReportForm(initial=shown)
            totals = report_request.answer(request.user, asked | {"period": "all"})
            totals.sort(key=lambda line: -line.held_ns)
            largest = [line.names[shown["by"]] for line in totals[:MOST_SERIES]]
            lines = report_request.answer(request.user, asked, largest) if totals else []
            context = {
                "group": shown["by"],
                "totals": totals,
                "total": report.grand_total(totals, asked["since"]),
                "days": (asked["since"], asked["until"]),
                "bars": _bars(lines, shown["by"], largest),
                "query": urlencode(shown),
            }
    context |= {"form": form, "charts": CHARTS, "options": ClusterOptions.current()}
    today = report.today(timezone.now())
    context["spans"] = [
        (name, name.replace("-", " ").capitalize(), named_spans.days_of(name, today))
        for name in named_spans.NAMES
    ]
    context |= {"allowances": allowances.of(request.user), "rule": budgets.RULE}
    return render(request, "cluster/usage.html", context, status=400 if form.errors else 200)


def _bars(
    lines: list[report.Line], group: str, largest: list[str]
) -> dict[str, dict[str, dict[str, float]]]:
    """The bars' values by chart, name and period. All but the largest are drawn as one."""
    bars: dict[str, dict[str, dict[str, float]]] = {c: {n: {} for n in largest} for c in CHARTS}
    for line in lines:
        name, period = line.names[group], str(line.period)
        for chart, series in bars.items():
            values = series.setdefault(name, {})
            if (value := getattr(line, chart)) is not None:
                values[period] = value
    return {chart: series for chart, series in bars.items() if any(series.values())}
