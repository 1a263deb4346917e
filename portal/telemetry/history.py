"""Values over time: the last hour in the cache, then 5-minute and hourly roll-ups in SQL."""

from array import array
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import groupby, product
from math import isfinite, nan
from operator import itemgetter
from statistics import fmean

from django.core.cache import cache

from portal.cache import put
from portal.telemetry.models import Rollup

CLUSTER = "cluster"
STEP_S = 5
RECENT_MINUTES = 60
FINE_S, COARSE_S = 300, 3600
KEEP_S = {FINE_S: 14 * 86400, COARSE_S: 366 * 86400}

Values = dict[str, dict[str, float | None]]  # by subject, then by metric
# When; the subjects and metrics; and four bytes for each value, as an hour of them is in memory.
_Packed = tuple[float, tuple[tuple[str, ...], tuple[str, ...]], bytes]


@dataclass(frozen=True)
class Point:
    at: float
    span_s: int
    values: Values


def node_source(node_id: int) -> str:
    return f"node:{node_id}"


class Recorder:
    """Each source has one writer. Its keys form a ring, so the cache does not grow."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._minute: list[_Packed] | None = None

    def add(
        self, at: float, metrics: tuple[str, ...], values: Mapping[str, Iterable[float | None]]
    ) -> None:
        """`values` are by subject, under `metrics`."""
        key = _key(self._source, int(at // 60))
        known = cache.get(key) if self._minute is None else self._minute
        minute = self._minute = [point for point in known or () if point[0] // 60 == at // 60]
        if minute and minute[-1][0] // STEP_S >= at // STEP_S:
            return
        layout = tuple(values), metrics
        if minute and minute[-1][1] == layout:
            layout = minute[-1][1]  # one object is stored once
        numbers = (nan if value is None else value for each in values.values() for value in each)
        minute.append((at, layout, array("f", numbers).tobytes()))
        put(key, minute, RECENT_MINUTES * 60)


def record(source: str, at: float, values: Values) -> None:
    """All of the subjects have the same metrics."""
    metrics = tuple(next(iter(values.values()), ()))
    Recorder(source).add(at, metrics, {name: each.values() for name, each in values.items()})


def between(source: str, start: float, end: float, now: float) -> list[Point]:
    """The finest points that suit the period. A roll-up counts only if it lies wholly inside."""
    span_s = FINE_S if end - start <= 7 * 86400 and now - start <= KEEP_S[FINE_S] else COARSE_S
    rollups = _stored(source, span_s, start, end)
    if end - start <= RECENT_MINUTES * 60 or not rollups:
        recent = _recent(source, max(start, now - RECENT_MINUTES * 60), end)
        return [p for p in rollups if not recent or p.at + span_s <= recent[0].at] + recent
    return rollups + _recent(source, max(rollups[-1].at + span_s, now - RECENT_MINUTES * 60), end)


def series(
    points: list[Point], subject: str, metric: str
) -> tuple[list[float], list[float | None]]:
    """Times and values. A gap is a null, never a zero or a straight line."""
    times: list[float] = []
    values: list[float | None] = []
    expected = float("inf")
    for point in points:
        if point.at > expected:
            times.append(expected)
            values.append(None)
        times.append(point.at)
        values.append(point.values.get(subject, {}).get(metric))
        expected = point.at + point.span_s + 2 * STEP_S
    return times, values


def roll_up(sources: Iterable[str], now: float) -> None:
    """Store the spans that have ended lately and have no row yet, and drop the old ones."""
    sources = list(sources)
    for span_s, catch_up in ((FINE_S, 6), (COARSE_S, 3)):
        starts = [(int(now) // span_s - back) * span_s for back in range(catch_up, 0, -1)]
        rows = Rollup.objects.filter(span_s=span_s)
        done = set(rows.filter(start__gte=_time(starts[0])).values_list("source", "start"))
        missing = [
            (source, at) for source in sources for at in starts if (source, _time(at)) not in done
        ]
        new = [
            Rollup(source=source, span_s=span_s, start=_time(at), means=means)
            for source, at in missing
            if (means := _means(source, at, span_s)) is not None
        ]
        Rollup.objects.bulk_create(new, 500, ignore_conflicts=True)
        rows.filter(start__lt=_time(now - KEEP_S[span_s])).delete()


def _means(source: str, start: int, span_s: int) -> Values | None:
    """None for a gap."""
    known: dict[tuple[str, str], list[float]] = defaultdict(list)
    if span_s == FINE_S:
        for layout, points in groupby(_packed(source, start, start + span_s), itemgetter(1)):
            columns = zip(*(array("f", numbers) for _, _, numbers in points), strict=True)
            for name, column in zip(product(layout[0], layout[1]), columns, strict=True):
                known[name] += filter(isfinite, column)
    else:
        for point in _stored(source, FINE_S, start, start + span_s):
            for subject, metrics in point.values.items():
                for metric, value in metrics.items():
                    known[subject, metric] += [] if value is None else [value]
    means: Values = {}
    for (subject, metric), values in known.items():
        if values:
            means.setdefault(subject, {})[metric] = round(fmean(values), 2)
    return means if known else None


def _recent(source: str, start: float, end: float) -> list[Point]:
    points = []
    for at, (subjects, metrics), packed in _packed(source, start, end):
        numbers = (round(number, 2) if isfinite(number) else None for number in array("f", packed))
        values = {subject: dict(zip(metrics, numbers, strict=False)) for subject in subjects}
        points.append(Point(at, STEP_S, values))
    return points


def _packed(source: str, start: float, end: float) -> list[_Packed]:
    minutes = range(int(start // 60), int(end // 60) + 1)
    found = cache.get_many({_key(source, minute) for minute in minutes})
    return sorted(point for minute in found.values() for point in minute if start <= point[0] < end)


def _stored(source: str, span_s: int, start: float, end: float) -> list[Point]:
    rows = Rollup.objects.filter(
        source=source, span_s=span_s, start__range=(_time(start), _time(end - span_s))
    )
    return [Point(row.start.timestamp(), span_s, row.means) for row in rows.order_by("start")]


def _key(source: str, minute: int) -> str:
    return f"minute:{source}:{minute % (RECENT_MINUTES + 1)}"


def _time(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)
