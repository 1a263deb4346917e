"""Values over time: the last hour in the cache, then 5-minute and hourly roll-ups in SQL."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from statistics import fmean

from django.core.cache import cache

from portal.telemetry.models import Rollup

CLUSTER = "cluster"
STEP_S = 5
RECENT_MINUTES = 60
FINE_S, COARSE_S = 300, 3600
KEEP_S = {FINE_S: 14 * 86400, COARSE_S: 366 * 86400}

Values = dict[str, dict[str, float | None]]  # by subject, then by metric


@dataclass(frozen=True)
class Point:
    at: float
    span_s: int
    values: Values


def node_source(node_id: int) -> str:
    return f"node:{node_id}"


def record(source: str, at: float, values: Values) -> None:
    """Each source has one writer. Its keys form a ring, so the cache does not grow."""
    key = _key(source, int(at // 60))
    minute: list[Point] = [point for point in cache.get(key) or [] if point.at // 60 == at // 60]
    if not minute or minute[-1].at // STEP_S < at // STEP_S:
        cache.set(key, [*minute, Point(at, STEP_S, values)], RECENT_MINUTES * 60)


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
            Rollup(source=source, span_s=span_s, start=_time(at), means=_means(points))
            for source, at in missing
            if (points := _finer(source, at, span_s))
        ]
        Rollup.objects.bulk_create(new, ignore_conflicts=True)
        rows.filter(start__lt=_time(now - KEEP_S[span_s])).delete()


def _finer(source: str, start: int, span_s: int) -> list[Point]:
    if span_s == FINE_S:
        return _recent(source, start, start + span_s)
    return _stored(source, FINE_S, start, start + span_s)


def _means(points: list[Point]) -> Values:
    known: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for point in points:
        for subject, metrics in point.values.items():
            for metric, value in metrics.items():
                if value is not None:
                    known[subject][metric].append(value)
    return {
        subject: {metric: round(fmean(values), 2) for metric, values in metrics.items()}
        for subject, metrics in known.items()
    }


def _recent(source: str, start: float, end: float) -> list[Point]:
    minutes = range(int(start // 60), int(end // 60) + 1)
    found = cache.get_many({_key(source, minute) for minute in minutes})
    points = (point for minute in found.values() for point in minute if start <= point.at < end)
    return sorted(points, key=lambda point: point.at)


def _stored(source: str, span_s: int, start: float, end: float) -> list[Point]:
    rows = Rollup.objects.filter(
        source=source, span_s=span_s, start__range=(_time(start), _time(end - span_s))
    )
    return [Point(row.start.timestamp(), span_s, row.means) for row in rows.order_by("start")]


def _key(source: str, minute: int) -> str:
    return f"recent:{source}:{minute % (RECENT_MINUTES + 1)}"


def _time(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)
