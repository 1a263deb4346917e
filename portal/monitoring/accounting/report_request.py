"""Validate and answer a request for a usage report, from a page or through REST."""

from datetime import date
from typing import Any

from django.db.models import Q
from django.utils import timezone
from rest_framework import serializers

from portal.core.validation import StrictSerializer
from portal.monitoring.accounting import named_spans, report
from portal.people.models import User

EARLIEST, LATEST = date(2000, 1, 1), date(2200, 1, 1)
MAX_PERIODS = 1000


class ReportRequest(StrictSerializer):
    since = serializers.DateField(default=None, help_text="Default: the first of this month.")
    until = serializers.DateField(default=None, help_text="The last day. Default: today.")
    during = serializers.ChoiceField(
        named_spans.NAMES, default=None, help_text="In place of both. Weeks begin on Monday."
    )
    period = serializers.ChoiceField(report.PERIODS, default="month")
    by = serializers.CharField(
        default="team", allow_blank=True, help_text="Any of team, user and type, with commas."
    )
    team = serializers.CharField(default="", allow_blank=True)
    user = serializers.CharField(default="", allow_blank=True)
    type = serializers.CharField(default="", allow_blank=True)

    def validate_by(self, text: str) -> list[str]:
        groups = list(dict.fromkeys(text.replace(",", " ").split()))
        if not report.GROUPS.keys() >= set(groups):
            raise serializers.ValidationError("Give any of team, user and type, with commas.")
        return groups

    def validate(self, attrs: dict[str, Any]) -> dict[str, Any]:
        if attrs["during"]:
            if attrs["since"] or attrs["until"]:
                raise serializers.ValidationError({"during": ["Give this or days, not both."]})
            days = named_spans.days_of(attrs["during"], report.today(timezone.now()))
            attrs["since"], attrs["until"] = days
        until = attrs["until"] or report.today(timezone.now())
        since = attrs["since"] or until.replace(day=1)
        if not EARLIEST <= since <= until <= LATEST:
            text = f"Give a first day from {EARLIEST}, and a last day no earlier, up to {LATEST}."
            raise serializers.ValidationError({"since": [text]})
        if len(report.first_days(since, until, attrs["period"])) > MAX_PERIODS + 1:
            text = f"That makes more than {MAX_PERIODS:,} periods. Choose longer ones."
            raise serializers.ValidationError({"period": [text]})
        return attrs | {"since": since, "until": until}


def answer(user: User, asked: dict[str, Any], named: list[str] | None = None) -> list[report.Line]:
    """The report's lines. Only admins see other teams."""

    def whose(job: str) -> Q:
        names = {f"{job}team__name": asked["team"], f"{job}owner__username": asked["user"]}
        own = Q(**{f"{job}team__in": user.own_teams}) | Q(**{f"{job}owner": user})
        return Q(**{k: name for k, name in names.items() if name}) & (Q() if user.is_admin else own)

    days = report.first_days(asked["since"], asked["until"], asked["period"])
    return report.lines(whose, days, asked["by"], timezone.now(), asked["type"], named)
