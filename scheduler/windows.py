"""Admins' reservations: which GPUs a job may not start on, and which are kept for its team."""

import math
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from scheduler.ledger import Ledger
from scheduler.model import Job, Reason, Slot, Slots, Snapshot, Window


class Windows:
    def __init__(self, snapshot: Snapshot, min_run_s: float = 0.0) -> None:
        self._now, self._min_run_s = snapshot.now, min_run_s
        coming = (window for window in snapshot.windows if window.end > self._now)
        self.all = sorted(coming, key=lambda window: (window.start, window.label))
        self.open = [window for window in self.all if window.start <= self._now]

    def barring(self, job: Job) -> tuple[Window, ...]:
        """Those of others into which it might run. An interruptible job is stopped instead."""
        if not self.all:
            return ()
        stays_s = job.time_limit_s or math.inf
        if job.interruptible or job.resumable:
            stays_s = min(stays_s, self._min_run_s)
        return tuple(w for w in self.all if w.team != job.team and w.start <= self._now + stays_s)

    def own(self, job: Job) -> list[Window]:
        return [window for window in self.open if window.team == job.team]

    def in_the_way(self, job: Job, slots: Slots) -> Window | None:
        for window in self.barring(job):
            if any(s.node in window.nodes or not window.gpus.isdisjoint(s.gpus) for s in slots):
                return window
        return None

    def reason(self, window: Window) -> Reason:
        code = "maintenance" if window.team is None else "reserved_for_others"
        if window.start <= self._now:
            return Reason(code, f"What it needs is set aside for {window.label}.")
        return Reason(
            code,
            f"It might run into {window.label}. To start sooner, give it a time limit "
            "that ends before then, or mark it interruptible.",
        )


@contextmanager
def closed(ledger: Ledger, windows: Collection[Window]) -> Iterator[int]:
    """Take their GPUs out of the ledger for a while. Yields the nodes that remain."""
    gpus = frozenset[str]().union(*(window.gpus for window in windows))
    whole = ledger.cluster.mask(name for window in windows for name in window.nodes)
    with hidden(ledger, gpus):
        yield ~whole


@contextmanager
def hidden(ledger: Ledger, gpus: Collection[str]) -> Iterator[None]:
    rooms = ledger.each(ledger.cluster.nodes_of(gpus))
    slots = tuple(
        Slot(room.node.name, free, 0, 0)
        for room in rooms
        if (free := tuple(gpu.uuid for gpu in room.gpus if gpu.uuid in gpus))
    )
    ledger.take(slots)
    try:
        yield
    finally:
        ledger.give(slots)
