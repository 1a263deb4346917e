"""A worker builds the overview every second while it is read. Each web process fetches it once."""

import json
import threading
import time
from dataclasses import dataclass

from django.core.cache import cache
from django.db.models import QuerySet
from django.utils.functional import cached_property

from portal.cluster.queries import LARGE_FROM_NODES, recent_nodes
from portal.core import bus
from portal.jobs.models import JobEvent
from portal.monitoring.telemetry import history
from portal.reports import gpu_views, overview_builder
from portal.reports.overview import HeldBy, Overview, added_up

FRESH_S = 2
SLOW_FACTOR = 10  # an overview that took long to build stands in for longer, if no other comes
MOST_MOVED = 300
COSTLY_S, SKIP_ONE_S = 0.06, 1.5  # an overview that takes so much CPU is built every other second
WANTED_FOR_S = 60  # after it was last read
_OVERVIEW, _STAMP, _WANTED = "overview", "overview-stamp", "overview-wanted"


@dataclass(frozen=True)
class SharedOverview:
    overview: Overview
    head: str  # JSON fields that every browser gets

    @cached_property
    def stamp(self) -> float:
        return self.overview.at.timestamp()


class _Kept:
    shared: SharedOverview | None = None
    good_until = 0.0  # for one that this process built, as no worker did
    rests_until = 0.0
    wanted_until = 0.0  # as this process has told the others
    unread_until = 0.0
    lock = threading.Lock()


def current() -> Overview:
    return latest().overview


def held_by() -> HeldBy:
    """As it is now. On a large cluster that takes too long, and it is as old as the overview."""
    if len(recent_nodes()) >= LARGE_FROM_NODES:
        return current().held_by
    return added_up(gpu_views.holders_by_gpu().values())


def latest() -> SharedOverview:
    """On a small cluster at most FRESH_S old."""
    stamp, kept = cache.get(_STAMP), _Kept.shared
    if not stamp or time.monotonic() > _Kept.wanted_until - WANTED_FOR_S / 2:
        cache.set(_WANTED, True, WANTED_FOR_S)
        _Kept.wanted_until = time.monotonic() + WANTED_FOR_S
    if stamp and kept and kept.stamp == stamp[0]:
        return kept
    with _Kept.lock:
        if _Kept.shared and (_Kept.shared is not kept or time.monotonic() < _Kept.good_until):
            return _Kept.shared
        found: SharedOverview | None = cache.get(_OVERVIEW) if stamp else None
        if found is None:
            found = _with_head(overview_builder.build(), since=None)
            is_large = len(found.overview.nodes) >= LARGE_FROM_NODES
            _Kept.good_until = time.monotonic() + FRESH_S * is_large
        _Kept.shared = found
        return found


def at_hand(stamp: float) -> SharedOverview | None:
    """Without waiting for anything."""
    kept = _Kept.shared
    return kept if kept and kept.stamp >= stamp else None


def is_due() -> bool:
    """While nobody reads it, a small cluster needs it only for each point of its charts."""
    return not 0 < _Kept.unread_until - time.time() <= history.STEP_S or bool(cache.get(_WANTED))


def publish() -> None:
    began, before = time.monotonic(), cache.get(_STAMP)
    if began < _Kept.rests_until:
        return
    spent_s, built = time.thread_time(), overview_builder.build()
    is_large = len(built.nodes) >= LARGE_FROM_NODES
    _Kept.rests_until = began + SKIP_ONE_S * (is_large and time.thread_time() - spent_s > COSTLY_S)
    next_point_at = (time.time() // history.STEP_S + 1) * history.STEP_S
    _Kept.unread_until = 0 if is_large else next_point_at
    shared = _with_head(built, since=before and before[1])
    keep_s = (
        FRESH_S
        + (began < _Kept.rests_until) * FRESH_S
        + int(SLOW_FACTOR * (time.monotonic() - began))
    )
    cache.set(_OVERVIEW, shared, keep_s + 1)
    cache.set(_STAMP, (shared.stamp, built.last_event), keep_s)
    history.record(history.CLUSTER, shared.stamp, {history.CLUSTER: built.totals})
    bus.publish({bus.CLUSTER: repr(shared.stamp)})


def _with_head(built: Overview, since: int | None) -> SharedOverview:
    last = built.last_event
    moved = list(_moved(since, last)) if since is not None and since < last else []
    head = {
        "at": built.at.timestamp(),
        "version": built.version,
        "totals": built.totals | {"running_jobs": built.running_jobs},
        "stranded": built.stranded,
        "moved": {
            "jobs": sorted({pk for job, sweep, _ in moved for pk in (job, sweep) if pk}),
            "owners": sorted({owner for _, _, owner in moved}),
        },
    }
    return SharedOverview(built, json.dumps(head, separators=(",", ":"))[1:-1])


def _moved(after: int, last: int) -> QuerySet[JobEvent, tuple[int, int | None, str]]:
    events = JobEvent.objects.filter(pk__gt=after, pk__lte=last)
    return events.values_list("job", "job__parent", "job__owner__username")[:MOST_MOVED]
