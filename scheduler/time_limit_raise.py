"""How far a running job's time limit may be raised without breaking what others were promised."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from scheduler.fairness.bookings import BookingWindows, reason_code
from scheduler.fairness.guarantees import Guarantees
from scheduler.job_lengths import Lengths
from scheduler.mechanisms.reservations import is_guest
from scheduler.model import Policy, Reason, Reservation, Run, Slot, Snapshot
from scheduler.placement.cluster import index
from scheduler.placement.options import option_finder


@dataclass(frozen=True, slots=True)
class Ceiling:
    time_limit_s: float
    reason: Reason


def lowest_ceiling(snapshot: Snapshot, policy: Policy, run: Run) -> Ceiling | None:
    """The run's longest possible time limit, which may lie below its present one.

    None if only the admins' longest run limits it.
    """
    ceilings = (
        *_budget(snapshot, run),
        *_calendar(snapshot, run),
        *_borrowing(snapshot, policy, run),
        *_waiting_jobs(snapshot, run),
    )
    return min(ceilings, key=lambda ceiling: ceiling.time_limit_s, default=None)


def _budget(snapshot: Snapshot, run: Run) -> Iterator[Ceiling]:
    payers = snapshot.team(run.job.team), snapshot.user(run.job.user)
    if run.gpus and any(payer.out_of_budget for payer in payers):
        yield Ceiling(0, Reason("budget_spent", "This month's budget is spent."))


def _calendar(snapshot: Snapshot, run: Run) -> Iterator[Ceiling]:
    if run.job.interruptible or run.job.resumable:  # it is stopped when the time comes
        return
    for window in BookingWindows(snapshot).all:
        if window.team != run.job.team and window.covers(run.slots):
            reason = Reason(reason_code(window), f"It would run into {window.label}.")
            yield Ceiling(window.start - run.started_at, reason)


def _borrowing(snapshot: Snapshot, policy: Policy, run: Run) -> Iterator[Ceiling]:
    """A short job may hold GPUs that a longer one would never have got."""
    cluster, longer = index(snapshot.nodes), replace(run.job, time_limit_s=None)
    guarantees = Guarantees(snapshot, policy, cluster)
    if guarantees.is_firm(run.job):
        return
    if guarantees.barring_on(longer, run.slots) is not None:
        text = "It borrows GPUs that are guaranteed to another team, which only a short job may."
        yield Ceiling(policy.short_s, Reason("borrowing", text))


def _waiting_jobs(snapshot: Snapshot, run: Run) -> Iterator[Ceiling]:
    """A run in a reservation's way may stay as long as the other runs in its way are known to."""
    queued = {job.id for job in snapshot.queue}
    lengths = Lengths(option_finder(index(snapshot.nodes)), snapshot.now)
    for reservation in snapshot.memory.reservations:
        if reservation.job in queued and _delays(snapshot, run, reservation):
            others = set(reservation.after) - {run.job.id}
            ends_s = (lengths.run_ends_in_s(r) for r in snapshot.running if r.job.id in others)
            until = snapshot.now + max(filter(None, ends_s), default=0.0)
            text = f"Job {reservation.job} waits for what it holds, which is reserved for that job."
            yield Ceiling(until - run.started_at, Reason("reserved", text))


def _delays(snapshot: Snapshot, run: Run, reservation: Reservation) -> bool:
    def must_leave(other: Run) -> bool:
        return other.job.id in reservation.after or is_guest(other, reservation)

    def lacks_room(slot: Slot) -> bool:
        node = index(snapshot.nodes).by_name.get(slot.node)
        staying = (other for other in snapshot.running if not must_leave(other))
        there = [slot, *(s for other in staying for s in other.slots if s.node == slot.node)]
        cpus, memory_mib = sum(s.cpus for s in there), sum(s.memory_mib for s in there)
        return node is not None and (cpus > node.cpus or memory_mib > node.memory_mib)

    nodes = {slot.node for slot in run.slots}
    return must_leave(run) or any(lacks_room(s) for s in reservation.slots if s.node in nodes)
