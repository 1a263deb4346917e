"""Admins' bookings: which GPUs a job may not start on, and which are kept for its team."""

import math
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from scheduler.model import BookingWindow, Job, Reason, Run, Slot, Slots, Snapshot
from scheduler.placement.ledger import Ledger, Room

# A job without a time limit keeps off a booking only in the last days before it. Otherwise a
# booking for next summer would hold up nearly every job today.
LAST_DAYS = 3
LAST_DAYS_S = LAST_DAYS * 86400.0


class BookingWindows:
    """The bookings that have not ended (`all`), and those that have begun (`open`)."""

    def __init__(self, snapshot: Snapshot, min_run_s: float = 0.0) -> None:
        self._now, self._min_run_s = snapshot.now, min_run_s
        coming = [window for window in snapshot.windows if window.end > self._now]
        self.all = sorted(coming, key=lambda window: (window.start, window.label))
        self.open = [window for window in self.all if window.start <= self._now]

    def barring(self, job: Job) -> tuple[BookingWindow, ...]:
        """Others' bookings that the job might run into if it started now.

        A job that may be preempted needs only its minimum run time: it is stopped when they begin.
        """
        if not self.all:
            return ()
        stays_s = job.time_limit_s or math.inf
        if job.interruptible or job.resumable:
            stays_s = min(stays_s, self._min_run_s)
        elif not job.has_own_limit:
            stays_s = min(stays_s, LAST_DAYS_S)
        return tuple(w for w in self.all if w.team != job.team and w.start <= self._now + stays_s)

    def own(self, job: Job) -> list[BookingWindow]:
        return [window for window in self.open if window.team == job.team]

    def in_the_way(self, job: Job, slots: Slots) -> BookingWindow | None:
        return next((window for window in self.barring(job) if window.covers(slots)), None)

    def reason(self, job: Job, window: BookingWindow) -> Reason:
        if window.start <= self._now:
            text = f"What it needs is set aside for {window.label}."
        elif job.interruptible or job.resumable:
            text = f"It would be stopped within minutes by {window.label}."
        else:
            cause = (
                "Its time limit reaches into"
                if job.has_own_limit
                else "It asked for no time limit, so it might run into"
            )
            text = (
                f"{cause} {window.label}. If it can finish before then, give it a time limit that "
                "says so. If it may be stopped then, mark it interruptible."
            )
        return Reason(reason_code(window), text)


def reason_code(window: BookingWindow) -> str:
    return "maintenance" if window.team is None else "reserved_for_others"


def may_overrun(run: Run, window: BookingWindow) -> bool:
    """Whether a run that cannot be preempted may still hold booked GPUs when the booking begins."""
    job = run.job
    if run.stopping or job.interruptible or job.resumable or job.team == window.team:
        return False
    ends_at = run.started_at + (job.time_limit_s or math.inf)
    return ends_at > window.start and window.covers(run.slots)


def outside(ledger: Ledger, windows: Collection[BookingWindow]) -> Ledger:
    """A ledger without the booked GPUs and nodes. With no bookings, the same ledger."""
    if not windows:
        return ledger
    gpus = frozenset[str]().union(*(window.gpus for window in windows))
    whole = frozenset[str]().union(*(window.nodes for window in windows))
    rooms = {name: room.without(gpus) for name, room in ledger.rooms.items() if name not in whole}
    return Ledger(ledger.cluster, rooms)


@contextmanager
def closed(ledger: Ledger, windows: Collection[BookingWindow]) -> Iterator[int]:
    """Take the booked GPUs out of the ledger for this block. Yields the nodes that remain."""
    gpus = frozenset[str]().union(*(window.gpus for window in windows))
    whole = ledger.cluster.mask(name for window in windows for name in window.nodes)
    with _hidden(ledger, gpus):
        yield ~whole


@contextmanager
def only(ledger: Ledger, gpus: Collection[str]) -> Iterator[int]:
    """Yields the nodes of these GPUs. Their other GPUs are out of the ledger for this block."""
    nodes = ledger.cluster.nodes_of(gpus)
    there = {gpu.uuid for node in ledger.cluster.each(nodes) for gpu in node.gpus}
    with _hidden(ledger, there.difference(gpus)):
        yield nodes


@contextmanager
def _hidden(ledger: Ledger, gpus: Collection[str]) -> Iterator[None]:
    """Take these GPUs out of the ledger for this block."""
    rooms = ledger.each(ledger.cluster.nodes_of(gpus))
    slots = tuple(room.part_of(Slot(room.node.name, _among(room, gpus), 0, 0)) for room in rooms)
    ledger.take(slots)
    try:
        yield
    finally:
        ledger.give(slots)


def _among(room: Room, gpus: Collection[str]) -> tuple[str, ...]:
    return tuple([gpu.uuid for gpu in room.node.gpus if gpu.uuid in gpus])
