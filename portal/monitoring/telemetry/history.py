"""Values over time: the last hour in the cache, then 5-minute and hourly roll-ups in SQL."""

from array import array
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import groupby, islice, product
from math import isfinite, nan
from operator import itemgetter
from statistics import fmean
from weakref import WeakSet

from django.core.cache import cache
from django.db.models import QuerySet

from portal.core.cache import put
from portal.monitoring.telemetry.models import Rollup

CLUSTER = "cluster"
STEP_S = 5
RECENT_MINUTES = 60
# A node's minute takes 2 kB, so an hour of 1,000 nodes would be 120 MB. Many nodes get less time.
NODE_MINUTES, LEAST_MINUTES = 20_000, 20
FINE_S, COARSE_S = 300, 3600
KEEP_S = {FINE_S: 14 * 86400, COARSE_S: 366 * 86400}
SOURCES_AT_ONCE = 50

Values = dict[str, dict[str, float | None]]  # by subject, then by metric
# The time, the subjects and metrics, and the values as 4-byte floats: an hour of them is in memory.
_Packed = tuple[float, tuple[tuple[str, ...], tuple[str, ...]], bytes]
_Known = dict[tuple[str, str], list[float]]  # by subject and metric


@dataclass(frozen=True)
class Point:
    at: float
    span_s: int
    values: Values


def node_source(node_id: int) -> str:
    return f"node:{node_id}"


class Recorder:
    """The one writer of a source's recent values. It reuses its keys, so the cache stays small."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._minute: list[_Packed] | None = None
        _recorders.add(self)

    def add(
        self, at: float, metrics: tuple[str, ...], values: Mapping[str, Iterable[float | None]]
    ) -> None:
        """`values` has each subject's figures, in the order of `metrics`."""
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
        put(key, minute, _keep_s(at))


_recorders = WeakSet[Recorder]()  # one for each node that this process serves


def _keep_s(at: float) -> int:
    """A roll-up's minutes expire together, so that a chart has no gap where it takes over."""
    minutes = max(NODE_MINUTES // len(_recorders), LEAST_MINUTES)
    return min(minutes * 60 - int(at % FINE_S), RECENT_MINUTES * 60)


def record(source: str, at: float, values: Values) -> None:
    """Record one point. All subjects must have the same metrics."""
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
        for at in starts:
            start = _time(at)
            missing = (source for source in sources if (source, start) not in done)
            while batch := list(islice(missing, SOURCES_AT_ONCE)):
                found = (_from_recent if span_s == FINE_S else _from_fine)(batch, at)
                new = (
                    Rollup(source=source, span_s=span_s, start=start, means=_means(known))
                    for source, known in found.items()
                    if known
                )
                Rollup.objects.bulk_create(new, ignore_conflicts=True)
        rows.filter(start__lt=_time(now - KEEP_S[span_s])).delete()


def _from_recent(sources: list[str], start: int) -> dict[str, _Known]:
    found: dict[str, _Known] = defaultdict(lambda: defaultdict(list))
    for source, packed in _packed(sources, start, start + FINE_S).items():
        for layout, points in groupby(packed, itemgetter(1)):
            columns = zip(*(array("f", numbers) for _, _, numbers in points), strict=True)
            for name, column in zip(product(layout[0], layout[1]), columns, strict=True):
                found[source][name] += filter(isfinite, column)
    return found


def _from_fine(sources: list[str], start: int) -> dict[str, _Known]:
    found: dict[str, _Known] = defaultdict(lambda: defaultdict(list))
    for source, _, means in _rows(sources, FINE_S, _time(start), _time(start + COARSE_S - FINE_S)):
        for subject, metrics in means.items():
            for metric, value in metrics.items():
                found[source][subject, metric] += [] if value is None else [value]
    return found


def _means(known: _Known) -> Values:
    means: Values = {}
    for (subject, metric), values in known.items():
        if values:
            means.setdefault(subject, {})[metric] = round(fmean(values), 2)
    return means


def _recent(source: str, start: float, end: float) -> list[Point]:
    points = []
    for at, (subjects, metrics), packed in _packed([source], start, end)[source]:
        numbers = (round(number, 2) if isfinite(number) else None for number in array("f", packed))
        values = {subject: dict(zip(metrics, numbers, strict=False)) for subject in subjects}
        points.append(Point(at, STEP_S, values))
    return points


def _packed(sources: list[str], start: float, end: float) -> dict[str, list[_Packed]]:
    minutes = range(int(start // 60), int(end // 60) + 1)
    keys = {_key(source, minute): source for source in sources for minute in minutes}
    found: dict[str, list[_Packed]] = {source: [] for source in sources}
    for key, minute in cache.get_many(list(keys)).items():
        found[keys[key]] += (point for point in minute if start <= point[0] < end)
    return {source: sorted(points) for source, points in found.items()}


def _stored(source: str, span_s: int, start: float, end: float) -> list[Point]:
    rows = _rows([source], span_s, _time(start), _time(end - span_s))
    return [Point(at.timestamp(), span_s, means) for _, at, means in rows]


def _rows(
    sources: list[str], span_s: int, first: datetime, last: datetime
) -> QuerySet[Rollup, tuple[str, datetime, Values]]:
    rows = Rollup.objects.filter(source__in=sources, span_s=span_s)
    rows = rows.filter(start__gte=first, start__lte=last).order_by("start")
    return rows.values_list("source", "start", "means")


def _key(source: str, minute: int) -> str:
    return f"minute:{source}:{minute % (RECENT_MINUTES + 1)}"


def _time(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)
