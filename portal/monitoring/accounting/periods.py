"""Cut claims at the edges of periods, in integers, so that no time is lost.

Times are whole microseconds and shares whole thousandths, so what is held is whole GPU-nanoseconds.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import UTC, date, datetime, time, timedelta
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

from django.db.models import F, QuerySet, Sum

from portal.jobs.models import GpuClaim
from scheduler.gpu_shares import WHOLE_GPU

MICROSECOND = timedelta(microseconds=1)
_READINGS = {
    # Weighed by the share, so that utilization is of what was held.
    "sampled": Sum(F("readings__sampled_s") * F("share") / WHOLE_GPU),
    "used": Sum("readings__used_s"),
    "energy": Sum("readings__energy_j"),
}


class PeriodUsage(NamedTuple):
    """GPU time and energy that fall into one period, for one GPU type and group."""

    day: date  # any day of its period
    key: tuple[Any, ...]  # the GPU type, then the columns asked for
    held_ns: int = 0
    sampled_s: float = 0.0
    used_s: float = 0.0
    energy_j: float | None = None


def of_claims(
    claims: QuerySet[GpuClaim],
    columns: Sequence[str],
    days: Sequence[date],
    zone: ZoneInfo,
    now: datetime,
) -> Iterator[PeriodUsage]:
    """Cut the claims by period. `days` are the periods' first days, then the day after the last."""
    edges, columns = [midnight(day, zone) for day in days], ["gpu__type", *columns]
    held_ns = Counter[tuple[int, tuple[Any, ...]]]()
    alike = claims.order_by().values_list("started_at", "ended_at", *columns).annotate(Sum("share"))
    for start, end, *key, share in alike.iterator(5000):
        for period, span in _cut(start, end or now, edges):
            held_ns[period, tuple(key)] += span // MICROSECOND * share
    for (period, whose), amount in held_ns.items():
        yield PeriodUsage(days[period], whose, amount)
    read = claims.order_by().filter(readings__day__gte=days[0], readings__day__lt=days[-1])
    rows = read.values_list("readings__day", *columns).annotate(**_READINGS)
    for day, *key, sampled_s, used_s, energy_j in rows:
        yield PeriodUsage(day, tuple(key), 0, sampled_s, used_s, energy_j)


def _cut(start: datetime, end: datetime, edges: list[datetime]) -> Iterator[tuple[int, timedelta]]:
    for period in range(max(bisect_right(edges, start) - 1, 0), len(edges) - 1):
        span = min(end, edges[period + 1]) - max(start, edges[period])
        if span <= timedelta():
            return
        yield period, span


def midnight(day: date, zone: ZoneInfo) -> datetime:
    """In UTC, since Python subtracts two times of one zone as if its clocks never changed."""
    return datetime.combine(day, time(), zone).astimezone(UTC)


def add_to(total: Any, usage: Any) -> None:
    """Each is a `PeriodUsage`, a `DaySum` or a report's line."""
    total.held_ns += usage.held_ns
    total.sampled_s += usage.sampled_s
    total.used_s += usage.used_s
    if usage.energy_j is not None:
        total.energy_j = (total.energy_j or 0) + usage.energy_j
