"""The usage report: GPU time, energy and cost by period."""

from bisect import bisect_right
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from typing import Any

from django.db.models import Case, F, FloatField, Q, QuerySet, Sum, Value, When
from django.db.models.functions import Cast, TruncMonth, TruncWeek

from portal.cluster.models import ClusterOptions
from portal.jobs.models import GpuClaim
from portal.monitoring.accounting import day_sums, periods
from portal.monitoring.accounting.models import DaySum, Summed, Sums, TeamDaySum
from portal.monitoring.telemetry.efficiency import JOULES_A_KWH

JOB = "worker__attempt__job"
GROUPS = {"team": f"{JOB}__team__name", "user": f"{JOB}__owner__username", "type": "gpu__type"}
PERIODS = ("day", "week", "month", "all")
OTHERS = "all others"
SECOND_NS = 10**9
HOUR_NS = 3600 * SECOND_NS
PROVISIONAL_FOR = timedelta(minutes=3)  # such sums are renewed every minute, unless no worker runs
_NAMES = {"team": "team__name", "user": "owner__username", "type": "gpu_type"}
Whose = Callable[[str], Q]  # a filter on jobs, given the prefix of their "team" and "owner" lookups


@dataclass(slots=True)
class Line:
    period: date  # its first day
    names: dict[str, str]  # by group
    held_ns: int = 0
    priced_ns: float = 0.0
    sampled_s: float = 0.0
    used_s: float = 0.0
    energy_j: float | None = None

    @property
    def held_gpu_hours(self) -> float:
        return self.held_ns / HOUR_NS

    @property
    def cost(self) -> float:
        return self.priced_ns / HOUR_NS

    @property
    def used_gpu_hours(self) -> float | None:
        return self.used_s / 3600 if self.sampled_s else None

    @property
    def utilization(self) -> float | None:
        return 100 * self.used_s / self.sampled_s if self.sampled_s else None

    @property
    def energy_kwh(self) -> float | None:
        return self.energy_j and self.energy_j / JOULES_A_KWH

    def add(self, other: "Line") -> None:
        periods.add_to(self, other)
        self.priced_ns += other.priced_ns


def lines(
    whose: Whose,
    days: Sequence[date],
    by: Sequence[str],
    now: datetime,
    gpu_type: str = "",
    named: Collection[str] | None = None,
) -> list[Line]:
    """The report's lines. `days` are the periods' first days, then the day after the last.

    With `named`, all other names are counted together, as `OTHERS`.
    """
    options = ClusterOptions.current()
    needs_users = "user" in by or "owner" in whose("").referenced_base_fields
    table: type[Sums] = DaySum if needs_users else TeamDaySum
    sums = table._default_manager.filter(whose(""), Q(gpu_type=gpu_type) if gpu_type else Q())
    marks = Summed.objects.filter(time_zone=options.time_zone)
    marks_read = marks.values_list("through", "provisional_at")
    mark, is_complete, parts = None, False, list[Line]()
    while mark != (mark := marks_read.first()):  # until nothing was added in between
        is_complete = bool(mark and mark[1] and abs(now - mark[1]) < PROVISIONAL_FOR)
        usable = sums if is_complete else sums.filter(is_provisional=False)
        parts = list(_from_sums(usable, days, by, named, options)) if mark else []
    if not is_complete:
        start, end = (periods.midnight(day, options.zone) for day in (days[0], days[-1]))
        claims = day_sums.unsummed(max(start, mark[0] if mark else start))
        claims = claims.filter(whose(f"{JOB}__"), started_at__lt=end)
        claims = claims.filter(gpu__type=gpu_type) if gpu_type else claims
        parts += _from_claims(claims, days, by, options, now)
    found: dict[tuple[Any, ...], Line] = {}
    for part in parts:
        part.period = days[max(bisect_right(days, part.period) - 1, 0)]
        if named is not None:
            part.names = {group: n if n in named else OTHERS for group, n in part.names.items()}
        if (line := found.setdefault((part.period, *part.names.values()), part)) is not part:
            line.add(part)
    return [found[key] for key in sorted(found)]


def grand_total(parts: Iterable[Line], since: date) -> Line:
    total = Line(since, {})
    for part in parts:
        total.add(part)
    return total


def _from_sums(
    sums: QuerySet[Sums],
    days: Sequence[date],
    by: Sequence[str],
    named: Collection[str] | None,
    options: ClusterOptions,
) -> Iterator[Line]:
    """The database makes one row for each line, however many users, types and days it covers."""
    prices = (When(gpu_type=kind, then=options.price(kind)) for kind in options.prices)
    in_span = sums.filter(day__gte=days[0], day__lt=days[-1]).annotate(period=_period(days))
    rows = in_span.values_list("period", *(_name(_NAMES[group], named) for group in by)).annotate(
        # In two parts, since 18 days of 6,000 GPUs would overflow SQLite's sum.
        seconds=Sum(F("held_ns") / SECOND_NS),
        rest_ns=Sum(F("held_ns") % SECOND_NS),
        priced_ns=Sum(Cast("held_ns", FloatField()) * Case(*prices, default=1.0)),
        sampled=Sum("sampled_s"),
        used=Sum("used_s"),
        energy=Sum("energy_j"),
    )
    for day, *names, seconds, rest_ns, priced_ns, sampled_s, used_s, energy_j in rows:
        if seconds is not None:  # with nothing to group by, even no sums make a row
            figures = seconds * SECOND_NS + rest_ns, priced_ns, sampled_s, used_s, energy_j
            yield Line(day, dict(zip(by, names, strict=True)), *figures)


def _name(column: str, named: Collection[str] | None) -> Any:
    if named is None:
        return column
    return Case(When(Q(**{f"{column}__in": named}), then=column), default=Value(OTHERS))


def _period(days: Sequence[date]) -> Any:
    """For each day of one period the same date, in that period or before the first."""
    if not (later := days[1:-1]):
        return Value(days[0])
    if list(days) == first_days(days[0], days[-1] - timedelta(1), "day"):
        return F("day")
    is_monthly = all(day.day == 1 for day in later)
    return TruncMonth("day") if is_monthly else TruncWeek("day")


def _from_claims(
    claims: QuerySet[GpuClaim],
    days: Sequence[date],
    by: Sequence[str],
    options: ClusterOptions,
    now: datetime,
) -> Iterator[Line]:
    for usage in periods.of_claims(
        claims, [GROUPS[group] for group in by], days, options.zone, now
    ):
        kind, *names = usage.key
        line = Line(usage.day, dict(zip(by, names, strict=True)))
        periods.add_to(line, usage)
        line.priced_ns = usage.held_ns * options.price(kind)
        yield line


def first_days(since: date, until: date, period: str) -> list[date]:
    """The first day of each period from `since` through `until`, then the day after `until`."""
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
