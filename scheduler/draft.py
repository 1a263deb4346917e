"""The draft of a plan: a copy of the cluster on which a policy places and stops jobs."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from itertools import chain, groupby
from operator import attrgetter
from statistics import median_low

from scheduler import wording
from scheduler.fairness.amounts import thousandths
from scheduler.fairness.bookings import BookingWindows, closed, only
from scheduler.fairness.fairshare import Shares
from scheduler.fairness.guarantees import Guarantees
from scheduler.fairness.quota import Quotas
from scheduler.job_lengths import Lengths
from scheduler.model import (
    Job,
    Placement,
    Plan,
    Policy,
    Reason,
    Run,
    Slot,
    Slots,
    Snapshot,
    Stop,
    gpu_count,
    gpu_thousandths,
)
from scheduler.placement import slower_types
from scheduler.placement.cluster import ANY, EVERYWHERE, index
from scheduler.placement.holdings import holdings
from scheduler.placement.mix import Mix
from scheduler.placement.options import Option, option_finder, rank
from scheduler.placement.slower_types import Place

PREEMPTING = "preempting"


class Draft:
    """A policy can `lift` a run off its GPUs and `assign` a job to GPUs, and undo either.

    Nothing is final until `plan`, which puts back each lifted run that still fits and stops the
    rest.
    """

    def __init__(self, snapshot: Snapshot, policy: Policy, fixes_gpu_count: bool = False) -> None:
        self.snapshot, self.policy, self.now = snapshot, policy, snapshot.now
        self.fixes_gpu_count = fixes_gpu_count
        self.cluster = index(snapshot.nodes)
        self.finder = option_finder(self.cluster, self.uses("speeds"), policy.delay != "blind")
        self.lengths = Lengths(self.finder, self.now, snapshot.history)
        self.holdings = holdings(self.cluster, snapshot.running, policy.short_s)
        self.runs = self.holdings.runs.copy()
        self.finder.forget_ended(self.runs)
        self.queued = {job.id: job for job in snapshot.queue}
        self.placed: dict[int, Slots] = {}
        self.lifted: dict[int, str] = {}  # why, as in "Preempted {why} job 7."
        self.pinned: set[int] = set()  # jobs that nothing later in this round may move
        self.why: dict[int, Reason] = {}  # reasons for waiting that only the policy knows
        self.kept: dict[int, Slots] = {}  # free, but reserved for a job that waits for more
        self.memory = snapshot.memory
        if self.memory.reservations:  # the policy renews them
            self.memory = replace(self.memory, reservations=())
        self.wake_at: float | None = None
        self.solver_runs = self.solver_fallbacks = 0

        leaving = [r for r in snapshot.running if r.stopping] if self.holdings.stopping else []
        self.free = self.holdings.free.copy()
        self._all_answer = self.holdings.on_node.keys() <= self.free.rooms.keys()
        self.caps = Quotas(snapshot)
        self.shares = Shares(snapshot, policy, self.cluster)
        self.mix = Mix(self.cluster, self.holdings.requests, self.shares.requests)
        self.guarantees = Guarantees(snapshot, policy, self.cluster)
        self.windows = BookingWindows(snapshot, policy.min_run_s)
        for window in self.windows.all:
            self.wake(window.start if window.start > self.now else window.end)
        if leaving or self.memory.promises:
            self._keep_promises(sorted(leaving, key=lambda run: run.job.id))

    def uses(self, mechanism: str) -> bool:
        return mechanism not in self.policy.without

    def job(self, number: int) -> Job:
        return self.queued.get(number) or self.runs[number].job

    @cached_property
    def oldest_s(self) -> float:
        """The age of the oldest queued job. None has waited longer."""
        submitted = map(attrgetter("submitted_at"), self.snapshot.queue)
        return self.now - min(submitted, default=self.now)

    def is_edited(self, job: Job) -> bool:
        """Whether it has changed since slots were promised to it or reserved for it."""
        return job.revision != self.memory.revisions.get(job.id, 0)

    def wake(self, at: float) -> None:
        """Ask for another round at this time, at the latest."""
        if self.now < at < (self.wake_at or math.inf):
            self.wake_at = at

    def preemptible_at(self, run: Run) -> float:
        """When the run has had its minimum run time."""
        return run.started_at + self.policy.min_run_s

    def is_in_place(self, run: Run) -> bool:
        """Whether the run is neither lifted nor pinned, and all of its nodes are online."""
        number, rooms = run.job.id, self.free.rooms
        if number in self.lifted or number in self.pinned:
            return False
        return self._all_answer or all(slot.node in rooms for slot in run.slots)

    def runs_on(self, nodes: Iterable[str]) -> list[Run]:
        numbers = {number for node in nodes for number in self.holdings.on_node.get(node, ())}
        return [self.runs[number] for number in sorted(numbers) if number not in self.lifted]

    def options(self, job: Job) -> list[Option]:
        """The ways in which the policy may run the job, fastest first."""
        request = job.request
        options = self.finder.options(request, job.profile.speeds)
        # The counts of a job that takes whole nodes follow from the nodes: they are no choice.
        if self.fixes_gpu_count and request.least < request.most and not request.whole_nodes:
            gpus = median_low({option.gpus for option in options} or {0})
            return [option for option in options if option.gpus == gpus]
        return options

    def relative_speed(self, run: Run) -> float:
        """The run's speed as a share of the best that it could have."""
        rate, best = self.finder.rates_of(run)
        return rate / best

    def permits(self, job: Job, gpus: int, gpu_type: str) -> bool:
        """Whether caps and other teams' guarantees let the job take so many GPUs of this type."""
        if not (self.caps.in_force or self.guarantees.in_force):
            return True
        amount = thousandths(self.cluster, job.request, gpus, gpu_type)
        within_caps = not self.caps.in_force or self.caps.permits(job, amount, gpu_type)
        return within_caps and self.guarantees.barring(job, amount, gpu_type) is None

    def permits_on(self, job: Job, slots: Slots) -> bool:
        """What `permits` cannot tell without the slots: a mix of types, and a share's card."""
        is_barred = job.request.is_shared and self.guarantees.barring_on(job, slots) is not None
        return not is_barred and self.caps.allows(job, slots)

    def amount(self, job: Job, option: Option) -> int:
        """The thousandths of a GPU that the job holds with this option."""
        return thousandths(self.cluster, job.request, option.gpus, option.gpu_type)

    def may_hold(self, job: Job, slots: Slots) -> bool:
        """Whether caps and bookings let the job hold these slots."""
        return self.caps.allows(job, slots) and not self.windows.in_the_way(job, slots)

    def choose(
        self, job: Job, options: Iterable[Option], within: int = EVERYWHERE
    ) -> tuple[Option, Slots] | None:
        """Find a place for the job, without taking it.

        It avoids others' bookings, and prefers its own team's.
        """
        if not self.windows.all:
            return self._choose(job, options, within)
        options, found = list(options), None
        with closed(self.free, self.windows.barring(job)) as remaining:
            if own := {uuid for window in self.windows.own(job) for uuid in window.gpus}:
                with only(self.free, own) as nodes:
                    found = self._choose(job, options, within & remaining & nodes)
            return found or self._choose(job, options, within & remaining)

    def _choose(
        self, job: Job, options: Iterable[Option], within: int
    ) -> tuple[Option, Slots] | None:
        if not (job.request.is_shared and self.guarantees.in_force):
            return self._first_fit(job, options, within)
        options = list(options)
        found = self._first_fit(job, options, within)
        if not found and (begun := set(self._joinable(job))):
            with only(self.free, begun) as nodes:
                return self._first_fit(job, options, within & nodes)
        return found

    def _joinable(self, job: Job) -> Iterator[str]:
        """For a share that others' guarantees keep off free GPUs, those that it may join."""
        begun, request = set(self.guarantees.must_join(job)), job.request
        for room in self.free.each(self.cluster.nodes_of(begun)):
            for gpu in room.open_to(request):
                slot = Slot(room.node.name, (gpu.uuid,), 0, 0, request.share_of(gpu))
                if gpu.uuid in begun and self.permits_on(job, (slot,)):
                    yield gpu.uuid

    def _first_fit(
        self, job: Job, options: Iterable[Option], within: int
    ) -> tuple[Option, Slots] | None:
        """The first option that fits. Among options of equal rank, the best packed.

        A job whose speeds are only guessed may take a later one, as `slower_types` says.
        """
        request = job.request
        possible = (
            option
            for option in options
            if (not option.gpu_type or self.free.may_hold(request, option.gpu_type, option.gpus))
            and self.permits(job, option.gpus, option.gpu_type)
        )
        by_rank = (list(equals) for _, equals in groupby(possible, key=rank))
        for equals in by_rank:
            if places := self._places(job, equals, within):
                best = min(places, key=lambda place: place[1].cost)
                if self._may_go_slower(job, best[0]):
                    best = self._or_slower(job, best, equals, chain.from_iterable(by_rank), within)
                return best[0], best[1].slots(request)
        return None

    def _places(self, job: Job, options: Iterable[Option], within: int) -> list[Place]:
        """The best fit of each option that has one."""
        request = job.request
        fits = ((o, self.finder.fit(request, o, self.free, within, self.mix)) for o in options)
        places = [(option, fit) for option, fit in fits if fit]
        if self.caps.by_type or request.is_shared:
            return [place for place in places if self.permits_on(job, place[1].slots(request))]
        return places

    def _may_go_slower(self, job: Job, best: Option) -> bool:
        """Whether it takes whole GPUs of one node, and its speeds are only guessed."""
        if job.profile.speeds.measured_types or job.request.is_shared or best.shape.nodes != 1:
            return False
        return bool(best.gpu_type) and len(self.cluster.types) > 1 and not self.mix.says_nothing

    def _or_slower(
        self, job: Job, best: Place, equals: list[Option], rest: Iterable[Option], within: int
    ) -> Place:
        free = slower_types.free_part(equals, self.free)
        if free >= slower_types.ROOM_TO_SPARE:
            return best
        slower = self._places(job, slower_types.instead_of(best[0], equals, rest), within)
        return slower_types.best_for_all(best, slower, free)

    def start(self, job: Job, options: Iterable[Option], within: int = EVERYWHERE) -> bool:
        """Place the job if one of the options fits. Returns whether one did."""
        if found := self.choose(job, options, within):
            self.assign(job, found[1])
            if found[0].gives_way:
                self.pinned.add(job.id)  # or the ILP, which sees only speed, would move it
        return found is not None

    def assign(self, job: Job, slots: Slots) -> None:
        self.placed[job.id] = slots
        self._book(job, slots, 1)

    def unassign(self, job: Job) -> None:
        self._book(job, self.placed.pop(job.id), -1)

    def lift(self, run: Run, why: str) -> None:
        self.lifted[run.job.id] = why
        self._book(run.job, run.slots, -1, run.stopping)

    def put_back(self, run: Run) -> None:
        del self.lifted[run.job.id]
        self._book(run.job, run.slots, 1, run.stopping)

    def keep(self, job: Job, slots: Slots) -> None:
        """Set the free part of these slots aside for a waiting job."""
        self.kept[job.id] = tuple(self.free.rooms[slot.node].part_of(slot) for slot in slots)
        self.free.take(self.kept[job.id])

    def _book(self, job: Job, slots: Slots, sign: int, stopping: bool = False) -> None:
        (self.free.take if sign > 0 else self.free.give)(slots)
        if not stopping:  # a stopping run still counts toward caps, but not toward shares
            self.caps.add(job, slots, sign)
            self.shares.add(job, sign * gpu_thousandths(slots))
            self.guarantees.add(job, slots, sign)

    def _keep_promises(self, leaving: list[Run]) -> None:
        """Give jobs the slots that earlier rounds promised them. Stopping runs hold the rest."""
        heard = [run for run in leaving if self.is_in_place(run)]
        moving = {run.job.id for run in heard}
        for run in heard:
            self.caps.add(run.job, run.slots, -1)
        for promise in self.memory.promises:
            if promise.job in self.queued or promise.job in moving:
                job, slots = self.job(promise.job), promise.slots
                if not self.is_edited(job) and self._can_keep(job, slots):
                    self.assign(job, slots)
                    self.pinned.add(job.id)
        for run in heard:
            if run.job.id not in self.placed:
                self.caps.add(run.job, run.slots, 1)
        for run in leaving:
            rooms_left = self.free.rooms
            rest = [rooms_left[s.node].part_of(s) if s.node in rooms_left else s for s in run.slots]
            self.runs[run.job.id] = replace(run, slots=tuple(rest))
            self.free.take(tuple(rest))

    def _can_keep(self, job: Job, slots: Slots) -> bool:
        serving = self.cluster.suitable(job.request)[ANY]
        is_served = not self.cluster.mask(slot.node for slot in slots) & ~serving
        return is_served and self.free.holds(slots) and self.may_hold(job, slots)

    def plan(self) -> Plan:
        """The starts and stops that the draft adds up to. Its only reasons are those in `why`."""
        stops = tuple(self._stops())
        starts, promises = self._starts_and_promises()
        kept_for = [each.job for each in promises] + [each.job for each in self.memory.reservations]
        revisions = {n: revision for n in kept_for if (revision := self.job(n).revision)}
        memory = self.memory
        if (promises, revisions) != (memory.promises, memory.revisions):
            memory = replace(memory, promises=promises, revisions=revisions)
        return Plan(
            starts, self.why, stops, memory, self.wake_at, self.solver_runs, self.solver_fallbacks
        )

    def settle(self, numbers: Iterable[int]) -> None:
        """Put back each of these lifted runs whose place was not needed after all."""
        for number in numbers:
            run = self.runs[number]
            if number in self.placed and set(self.placed[number]) == set(run.slots):
                self.unassign(run.job)
            if (
                number in self.lifted
                and number not in self.placed
                and self._displaced_by(run) is None
            ):
                self.put_back(run)

    def _stops(self) -> Iterator[Stop]:
        self.settle(list(self.lifted)[::-1])
        for number, why in sorted(self.lifted.items()):
            run = self.runs[number]
            if run.stopping:
                continue
            if slots := self.placed.get(number):
                where = ", ".join(slot.node for slot in slots)
                gpus = wording.amount(gpu_thousandths(slots))
                yield Stop(number, number, f"Moved to {gpus} on {where}.")
            elif (other := self._displaced_by(run)) is not None:
                yield Stop(number, other, f"Preempted {why} job {other}.")

    def _displaced_by(self, run: Run) -> int | None:
        """The newly placed job that took this run's slots, or its room under a cap."""
        job, nodes = run.job, {slot.node for slot in run.slots}
        if not self.free.holds(run.slots):
            gpus = {uuid for slot in run.slots for uuid in slot.gpus}
            near = [
                (gpus.isdisjoint(slot.gpus), number)
                for number, slots in self.placed.items()
                for slot in slots
                if slot.node in nodes
            ]
            if near:
                return min(near)[1]
        if not run.stopping and not self.caps.allows(job, run.slots):
            others = (self.job(n) for n, slots in sorted(self.placed.items()) if gpu_count(slots))
            return next((o.id for o in others if job.team == o.team or job.user == o.user), None)
        return None

    def _starts_and_promises(self) -> tuple[tuple[Placement, ...], tuple[Placement, ...]]:
        """A placement starts now if its slots are really free. If not, it is only promised."""
        placements = [Placement(number, slots) for number, slots in self.placed.items()]
        if not placements or not (self.lifted or self.snapshot.memory.promises):
            return tuple(placements), ()
        free = self.holdings.free.copy()
        for name in {slot.node for slots in self.placed.values() for slot in slots}:
            free.reset(name, self.holdings.on_node.get(name, {}).values())
        caps = Quotas(self.snapshot)
        starts, promises = [], []
        for placement in placements:
            job, slots = self.job(placement.job), placement.slots
            if job.id in self.queued and free.holds(slots) and caps.allows(job, slots):
                free.take(slots)
                caps.add(job, slots, 1)
                starts.append(placement)
                continue
            promises.append(placement)
            if job.id in self.queued:
                where = ", ".join(slot.node for slot in slots)
                gets = wording.amount(gpu_thousandths(slots))
                text = f"It gets {gets} on {where} once the jobs there have stopped."
                self.why[job.id] = Reason(PREEMPTING, text)
        return tuple(starts), tuple(promises)
