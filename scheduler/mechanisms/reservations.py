"""Reservations: keep GPUs for a blocked job as they come free, so that it cannot starve.

Meanwhile they are lent to guests: jobs that should be gone in time, or can be told to go.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from scheduler import wording
from scheduler.draft import Draft
from scheduler.gpu_shares import WHOLE_GPU
from scheduler.job_lengths import GUESS_S
from scheduler.mechanisms import patience, preemption
from scheduler.model import Job, Reason, Reservation, Run, Slot, Slots, gpu_count, gpu_thousandths
from scheduler.placement.options import Option
from scheduler.speeds import SENSITIVE_ABOVE

RESERVED = "reserved"
RESERVE_AFTER_S = 15.0  # jobs that are submitted together first get the chance to pack
GPUS_FOR_ANOTHER = 64  # there is one reservation for each type, and one more for so many GPUs
NODES_SEARCHED = 32
STALLED_AFTER_S = 6 * 3600.0
# A guest of unknown length must be this likely to end by the time that the wait is this likely to.
GUEST_ENDS, WAIT_ENDS = 0.6, 0.8


@dataclass(frozen=True, slots=True)
class Hold:
    """A reservation in this round, and what is known of when it will be ready."""

    reservation: Reservation
    known_for_s: float  # it cannot be ready sooner
    open_ended: bool  # it waits for a job whose end is unknown
    awaited: Sequence[Run]


class Reservations:
    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self.holds: dict[int, Hold] = {}
        self._nodes = 0

    def renew(self) -> None:
        """Carry earlier reservations over. They keep their nodes, or those would never empty."""
        draft = self._draft
        for reservation in draft.snapshot.memory.reservations:
            job = draft.queued.get(reservation.job)
            if job and job.id not in draft.placed and job.id not in draft.kept:
                current = self._refit(job, reservation) if draft.is_edited(job) else reservation
                if current:
                    self._renew(job, current)

    def _refit(self, job: Job, reservation: Reservation) -> Reservation | None:
        """What an edited job now needs on the same nodes. None if it has lost its place."""
        if job.submitted_at > reservation.made_at:
            return None
        draft, names = self._draft, [slot.node for slot in reservation.slots]
        nodes = draft.cluster.mask(names)
        options = [option._replace(within=option.within & nodes) for option in draft.options(job)]
        runs = [run for run in draft.runs_on(names) if draft.is_in_place(run)]
        guests = {run.job.id for run in runs if is_guest(run, reservation)}
        runs.sort(key=lambda run: (run.job.id not in guests, self._expected_s(run)))
        if room := preemption.find_room(draft, job, options, runs, soonest=True):
            after = tuple(sorted({run.job.id for run in room[1]} - guests))
            return replace(reservation, slots=room[0], after=after)
        return None

    def _renew(self, job: Job, reservation: Reservation) -> None:
        draft = self._draft
        there = draft.runs_on(slot.node for slot in reservation.slots)
        awaited = [run for run in there if run.job.id in reservation.after]
        guests = [run for run in there if is_guest(run, reservation)]
        options = [o for o in draft.options(job) if o.gpus == gpu_count(reservation.slots)]
        leaving = [run for run in guests if draft.is_in_place(run) and _can_leave(draft, run)]
        if room := preemption.find_room(draft, job, self._as_tight(options, reservation), leaving):
            preemption.take_room(draft, job, room, preemption.FOR_WAITING)
        elif self._has_stalled(job, reservation, awaited + guests):
            self.reserve(job, self._as_tight(options, reservation), is_earned=True)
        elif self._is_still_possible(job, reservation.slots, awaited + guests):
            self._hold(job, reservation, awaited, guests)

    def _has_stalled(self, job: Job, reservation: Reservation, holders: list[Run]) -> bool:
        """Whether it has waited too long for a job that may never end, and should move.

        Each new reservation is kept longer than the last, so one of them succeeds in the end.
        """
        draft, made_at = self._draft, reservation.made_at
        is_old = draft.now - made_at > max(STALLED_AFTER_S, made_at - job.submitted_at)
        lasting = (run for run in holders if draft.now - run.started_at > STALLED_AFTER_S)
        return is_old and any(draft.lengths.run_ends_in_s(run) is None for run in lasting)

    def _as_tight(self, options: Sequence[Option], reservation: Reservation) -> list[Option]:
        tier = self._draft.cluster.tier(reservation.slots)
        return [
            option for option in options if option.tier <= tier or option.penalty <= SENSITIVE_ABOVE
        ]

    def _is_still_possible(self, job: Job, slots: Slots, holders: list[Run]) -> bool:
        draft = self._draft
        types = set(draft.cluster.types_in(slots))
        if not all(draft.permits(job, gpu_count(slots), kind) for kind in types):
            return False
        if draft.windows.in_the_way(job, slots):
            return False
        if job.request.is_shared and not draft.permits_on(job, slots):
            return False
        for run in holders:
            draft.free.give(run.slots)
        possible = draft.free.holds(slots)
        for run in holders:
            draft.free.take(run.slots)
        return possible

    def are_all_taken(self) -> bool:
        cluster = self._draft.cluster
        return len(self.holds) > len(cluster.types) + cluster.gpus // GPUS_FOR_ANOTHER

    def admit(self, job: Job) -> bool:
        """Whether the job may get a reservation. A user gets several only within their share."""
        draft = self._draft
        if self.are_all_taken():
            return False
        member = job.team, job.user
        own = [
            gpu_thousandths(hold.reservation.slots)
            for number, hold in self.holds.items()
            if (draft.queued[number].team, draft.queued[number].user) == member
        ]
        wanted = draft.shares.held[member] + sum(own) + draft.shares.least(job.request)
        if own and (
            len(own) > draft.cluster.gpus // GPUS_FOR_ANOTHER or wanted > draft.shares.due[member]
        ):
            return False
        return draft.now >= job.submitted_at + RESERVE_AFTER_S

    def reserve(self, job: Job, options: Sequence[Option], is_earned: bool = False) -> None:
        """Reserve the place where the job could start soonest, if that is worth what it idles."""
        draft = self._draft
        options = [option._replace(within=option.within & ~self._nodes) for option in options]
        runs = self.runs_near(job, options)
        if not is_earned and not (runs := patience.worth_awaiting(draft, job, runs)):
            return
        runs.sort(key=self._expected_s)
        if room := preemption.find_room(draft, job, options, runs, soonest=True):
            slots, awaited = room
            after = tuple(sorted(run.job.id for run in awaited))
            self._hold(job, Reservation(job.id, slots, after, draft.now), awaited, [])

    def await_borrowers(self, job: Job, room: preemption.Clearance) -> None:
        """Keep the GPUs for their team until the borrowers have had their minimum run time.

        No new borrower may start on them meanwhile.
        """
        draft, (slots, borrowers) = self._draft, room
        draft.keep(job, tuple(beyond(slot, borrowers) for slot in slots))
        draft.pinned.update(run.job.id for run in borrowers)
        draft.guarantees.add(job, slots, 1)
        draft.wake(max(map(draft.preemptible_at, borrowers), default=draft.now))
        draft.why[job.id] = Reason(
            "reclaiming",
            f"Its team's guarantee covers it. It gets "
            f"{wording.amount(gpu_thousandths(slots))} back "
            f"once the jobs that borrow there have run for {draft.policy.min_run_s:,.0f} s.",
        )

    def runs_near(self, job: Job, options: Sequence[Option]) -> list[Run]:
        draft = self._draft
        return [
            run for run in draft.runs_on(self._emptiest(job, options)) if draft.is_in_place(run)
        ]

    def _emptiest(self, job: Job, options: Sequence[Option]) -> list[str]:
        """Enough nodes of each type for the job and some to spare, the emptiest first."""
        draft, names = self._draft, []
        suitable, cluster = draft.cluster.suitable(job.request), draft.cluster
        for kind, gpus in sorted({(option.gpu_type, option.gpus) for option in options}):
            usable = suitable[kind] & cluster.online & ~self._nodes
            by_room = draft.free.with_free[kind][:0:-1] if kind else []
            masks = [mask & usable for mask in by_room] + [usable & ~sum(by_room)]
            nodes = (node for mask in masks for node in cluster.each(mask))
            if (shape := next(o.shape for o in options if o.gpu_type == kind)).nodes and gpus:
                nodes = (node for node in nodes if len(node.gpus) >= gpus // shape.nodes)
            names += [node.name for node in islice(nodes, NODES_SEARCHED + gpus)]
        return names

    def _expected_s(self, run: Run) -> float:
        """Seconds until the run ends. Without history, an older run is taken to last longer."""
        if self._draft.uses("patience"):
            return patience.expected_s(self._draft, run)
        known_s = self._draft.lengths.run_ends_in_s(run)
        return GUESS_S + self._draft.now - run.started_at if known_s is None else known_s

    def _hold(
        self, job: Job, reservation: Reservation, awaited: list[Run], guests: list[Run]
    ) -> None:
        draft = self._draft
        draft.keep(job, tuple(beyond(slot, awaited + guests) for slot in reservation.slots))
        kept = draft.kept[job.id]
        draft.pinned.update(run.job.id for run in awaited + guests)
        self._nodes |= draft.cluster.mask(slot.node for slot in kept)
        ends_s = [draft.lengths.run_ends_in_s(run) for run in awaited]
        known_for_s = max(filter(None, ends_s), default=0.0)
        self.holds[job.id] = Hold(reservation, known_for_s, None in ends_s, awaited)
        for run in guests:
            draft.wake(draft.preemptible_at(run))
        where = ", ".join(slot.node for slot in kept)
        draft.why[job.id] = Reason(
            RESERVED,
            f"Room on {where} is reserved for it, where "
            f"{wording.count(len(awaited + guests), 'job')} must end first.",
        )

    def suits_as_guest(self, hold: Hold, job: Job, option: Option) -> bool:
        """Whether the job may use reserved GPUs: it ends in time, or can be preempted.

        Only the jobs that the reservation waits for set the deadline, so guests never extend it.
        """
        draft = self._draft
        takes_s = draft.lengths.at_most_s(job, option.rate)
        if takes_s is not None and takes_s <= hold.known_for_s:
            return True
        if hold.open_ended and (job.time_limit_s or math.inf) <= draft.policy.short_s:
            return True  # or the GPUs might idle for a week to save their owner minutes
        is_far = hold.open_ended or hold.known_for_s > draft.policy.min_run_s
        if is_far and job.resumable and draft.uses("moves") and option.gpus > 0:
            return True
        return draft.uses("likely_guests") and self._should_end_in_time(hold, job, option)

    def _should_end_in_time(self, hold: Hold, job: Job, option: Option) -> bool:
        """Going by earlier runs. Those can mislead, so its owner must be below their share."""
        draft, member = self._draft, (job.team, job.user)
        lengths = draft.lengths
        if not hold.awaited or not lengths.has_evidence(job):
            return False
        slower = draft.finder.best_rate(job.request, job.profile.speeds) / option.rate
        takes_s = lengths.likely_left_s(job, chance=GUEST_ENDS) * slower
        staying = (run for run in hold.awaited if not run.stopping)
        if all(lengths.likely_left_s(run.job, run, WAIT_ENDS) < takes_s for run in staying):
            return False
        return draft.shares.held[member] < draft.shares.due[member]

    def remember(self) -> None:
        reservations = tuple(hold.reservation for hold in self.holds.values())
        self._draft.memory = replace(self._draft.memory, reservations=reservations)


def is_guest(run: Run, reservation: Reservation) -> bool:
    """Whether it came onto the reserved GPUs later. A share leaves room for earlier neighbours."""
    if run.job.id in reservation.after:
        return False
    if reservation.slots[0].share < WHOLE_GPU and run.started_at < reservation.made_at:
        return False
    gpus = {uuid for slot in reservation.slots for uuid in slot.gpus}
    return any(not gpus.isdisjoint(slot.gpus) for slot in run.slots)


def _can_leave(draft: Draft, run: Run) -> bool:
    is_old_enough = run.job.resumable and draft.preemptible_at(run) <= draft.now
    return run.stopping or (is_old_enough and draft.uses("moves"))


def beyond(slot: Slot, holders: Iterable[Run]) -> Slot:
    """The slot, less the CPUs and memory that these runs will give back on its node."""
    coming = [held for run in holders for held in run.slots if held.node == slot.node]
    cpus = slot.cpus - sum(held.cpus for held in coming)
    memory_mib = slot.memory_mib - sum(held.memory_mib for held in coming)
    return replace(slot, cpus=cpus, memory_mib=memory_mib)
