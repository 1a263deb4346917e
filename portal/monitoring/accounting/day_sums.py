"""Sum claims by day, so that a report need not read a million of them.

A closed claim is added once. Where many are open, those are summed too, anew each time.
"""

from collections.abc import Iterable
from datetime import UTC, date, datetime, timedelta
from operator import attrgetter
from typing import Any
from zoneinfo import ZoneInfo

from django.db import transaction
from django.db.models import Max, Min, Q, QuerySet, Sum

from portal.cluster.models import ClusterOptions
from portal.jobs.models import GpuClaim
from portal.monitoring.accounting import periods
from portal.monitoring.accounting.models import DaySum, Summed, TeamDaySum

SETTLED_AFTER = timedelta(minutes=5)  # by then its tick has committed, and its readings are stored
BATCH = 5000
MANY_CLAIMS = 500  # with more open ones, reading them would be most of a report's work
_WHOSE = "worker__attempt__job__team", "worker__attempt__job__owner"
_FIGURES = "held_ns", "sampled_s", "used_s", "energy_j"
_NEVER = datetime(1970, 1, 1, tzinfo=UTC)

_Sums = dict[tuple[date, str, int, int], DaySum]
_key = attrgetter("day", "gpu_type", "team_id", "owner_id")
_figures = attrgetter(*_FIGURES)


def catch_up(now: datetime) -> None:
    while _add_a_batch(now):
        pass


def unsummed(through: datetime) -> QuerySet[GpuClaim]:
    return GpuClaim.objects.filter(Q(ended_at=None) | Q(closed_at__gt=through))


@transaction.atomic
def _add_a_batch(now: datetime) -> bool:
    """Returns whether there may be more to add."""
    options, marks = ClusterOptions.current(), Summed.objects.select_for_update(no_key=True)
    mark, _ = marks.get_or_create(pk=1, defaults={"through": _NEVER})
    if mark.time_zone != options.time_zone:
        DaySum.objects.all().delete()
        TeamDaySum.objects.all().delete()
        mark.through, mark.time_zone = _NEVER, options.time_zone
    claims = GpuClaim.objects.filter(closed_at__gt=mark.through, closed_at__lte=now - SETTLED_AFTER)
    ends = list(claims.order_by("closed_at").values_list("closed_at", flat=True)[:BATCH])
    if ends and (last := ends[-1]):
        _add(_by_day(claims.filter(closed_at__lte=last), options.zone, last))
        mark.through = last
    is_more, mark.provisional_at = len(ends) == BATCH, None
    if not is_more and GpuClaim.objects.filter(ended_at=None).count() > MANY_CLAIMS:
        _replace_provisional(_by_day(unsummed(mark.through), options.zone, now))
        mark.provisional_at = now
    mark.save()
    return is_more


def _by_day(claims: QuerySet[GpuClaim], zone: ZoneInfo, now: datetime) -> _Sums:
    span = claims.aggregate(start=Min("started_at"), end=Max("ended_at", default=now))
    # Readings may lie a day to either side: they are dated in the zone of their time.
    first = span["start"].date() - timedelta(2)
    days = [first + timedelta(n) for n in range((max(span["end"], now).date() - first).days + 4)]
    sums: _Sums = {}
    for usage in periods.of_claims(claims, _WHOSE, days, zone, now):
        kind, team, owner = usage.key
        if (key := (usage.day, kind, team, owner)) not in sums:
            sums[key] = DaySum(day=usage.day, gpu_type=kind, team_id=team, owner_id=owner)
        periods.add_to(sums[key], usage)
    return sums


def _add(sums: _Sums) -> None:
    days, owners = {day for day, *_ in sums}, {owner for *_, owner in sums}
    for row in DaySum.objects.filter(is_provisional=False, day__in=days, owner__in=owners):
        if _key(row) in sums:
            periods.add_to(sums[_key(row)], periods.PeriodUsage(row.day, (), *_figures(row)))
    _store(sums.values())
    _sum_teams(days)


def _replace_provisional(sums: _Sums) -> None:
    """A long job's earlier days stay as they are."""
    gone = {}
    for row in DaySum.objects.filter(is_provisional=True):
        if _key(row) not in sums:
            gone[row.pk] = row.day
        elif _figures(row) == _figures(sums[_key(row)]):
            del sums[_key(row)]
    DaySum.objects.filter(pk__in=gone).delete()
    for row in sums.values():
        row.is_provisional = True
    _store(sums.values())
    _sum_teams({*gone.values(), *(day for day, *_ in sums)})


def _store(rows: Iterable[DaySum]) -> None:
    DaySum.objects.bulk_create(
        rows,
        500,
        update_conflicts=True,
        unique_fields=["day", "team", "owner", "gpu_type", "is_provisional"],
        update_fields=_FIGURES,
    )


def _sum_teams(days: set[date]) -> None:
    columns = "day", "team_id", "gpu_type", "is_provisional"
    sums: list[Any] = [Sum(name) for name in _FIGURES]
    rows = DaySum.objects.filter(day__in=days).values_list(*columns).annotate(*sums)
    TeamDaySum.objects.filter(day__in=days).delete()
    TeamDaySum.objects.bulk_create(
        (TeamDaySum(**dict(zip((*columns, *_FIGURES), row, strict=True))) for row in rows), 500
    )
