"""GPU time by period. Claims are cut at the edges in whole microseconds, so none is lost."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from zoneinfo import ZoneInfo

from django.db.models import Q, QuerySet, Sum

from portal.inventory.models import ClusterOptions
from portal.jobs.models import GpuClaim
from portal.telemetry.efficiency import JOULES_A_KWH
from portal.telemetry.models import Reading

JOB = "worker__attempt__job"
GROUPS = {"team": f"{JOB}__team__name", "user": f"{JOB}__owner__username", "type": "gpu__type"}
PERIODS = ("day", "week", "month", "all")
HOUR = timedelta(hours=1)


@dataclass
class Line:
    period: date  # its first day
    names: dict[str, str]  # by group
    held: timedelta = timedelta()
    cost: float = 0.0
    sampled_s: float = 0.0
    used_s: float = 0.0
    energy_j: float | None = None

    @property
    def held_gpu_hours(self) -> float:
        return self.held / HOUR

    @property
    def used_gpu_hours(self) -> float | None:
        return self.used_s / 3600 if self.sampled_s else None

    @property
    def utilization(self) -> float | None:
        return 100 * self.used_s / self.sampled_s if self.sampled_s else None

    @property
    def energy_kwh(self) -> float | None:
        return self.energy_j and self.energy_j / JOULES_A_KWH


def lines(
    claims: QuerySet[GpuClaim], days: Sequence[date], by: Sequence[str], now: datetime
) -> list[Line]:
    """`days` begin the periods, in the cluster's zone. The last one only ends the last period."""
    options, columns = ClusterOptions.current(), [GROUPS[group] for group in by]
    edges = [midnight(day, options.zone) for day in days]
    found: dict[tuple[int, tuple[str, ...]], Line] = {}

    def line(period: int, names: Sequence[str]) -> Line:
        if (key := (period, tuple(names))) not in found:
            found[key] = Line(days[period], dict(zip(by, names, strict=True)))
        return found[key]

    held: dict[tuple[int, str, tuple[str, ...]], timedelta] = defaultdict(timedelta)
    there = claims.filter(Q(closed_at=None) | Q(closed_at__gt=edges[0]), started_at__lt=edges[-1])
    rows = there.order_by().values_list("started_at", "ended_at", "gpu__type", *columns)
    for start, end, kind, *names in rows.iterator(5000):
        for period, span in _cut(start, end or now, edges):
            held[period, kind, tuple(names)] += span
    for (period, kind, whose), span in held.items():
        line(period, whose).held += span
        line(period, whose).cost += span / HOUR * options.price(kind)

    readings = Reading.objects.filter(claim__in=there, day__gte=days[0], day__lt=days[-1])
    sums = readings.values_list("day", *(f"claim__{column}" for column in columns))
    for day, *names, sampled_s, used_s, energy_j in sums.annotate(
        Sum("sampled_s"), Sum("used_s"), Sum("energy_j")
    ):
        total = line(bisect_right(days, day) - 1, names)
        total.sampled_s, total.used_s = total.sampled_s + sampled_s, total.used_s + used_s
        if energy_j is not None:
            total.energy_j = (total.energy_j or 0) + energy_j
    return [found[key] for key in sorted(found)]


def _cut(start: datetime, end: datetime, edges: list[datetime]) -> Iterator[tuple[int, timedelta]]:
    for period in range(max(bisect_right(edges, start) - 1, 0), len(edges) - 1):
        span = min(end, edges[period + 1]) - max(start, edges[period])
        if span <= timedelta():
            return
        yield period, span


def midnight(day: date, zone: ZoneInfo) -> datetime:
    """In UTC, since Python subtracts two times of one zone as if its clocks never changed."""
    return datetime.combine(day, time(), zone).astimezone(UTC)


def first_days(since: date, until: date, period: str) -> list[date]:
    """From `since` through `until`."""
    days = (since + timedelta(n) for n in range(1, (until - since).days + 1))
    begins = {
        "day": lambda _: True,
        "week": lambda day: day.weekday() == 0,
        "month": lambda day: day.day == 1,
        "all": lambda _: False,
    }
    return [since, *filter(begins[period], days), until + timedelta(1)]


def today(now: datetime) -> date:
    return now.astimezone(ClusterOptions.current().zone).date()
