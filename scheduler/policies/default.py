"""The default policy: guarantees, fair shares, reservations, the ILP and backfill."""

import weakref
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain
from math import inf

from scheduler.draft import Draft
from scheduler.gpu_shares import WHOLE_GPU
from scheduler.ilp import rebalance
from scheduler.job_lengths import waited_s
from scheduler.mechanisms import exploration, overtaking, patience, pauses, preemption, reclaim
from scheduler.mechanisms.delay import Delays
from scheduler.mechanisms.reservations import Hold, Reservations
from scheduler.mechanisms.slow_gpus import SlowGpus
from scheduler.model import Job, Request
from scheduler.placement.cluster import EVERYWHERE
from scheduler.placement.options import Option

RESERVATIONS_TRIED = 2  # blocked jobs for which room is sought
GUESTS_TRIED = 100  # for each reservation


def schedule(draft: Draft) -> None:
    cycle = _Cycle(draft)
    # 1. Teams get their guarantees back.
    if draft.uses("reclaim"):
        reclaim.for_guarantees(draft, cycle.order, cycle.reservations)
    # 2. Jobs that hold a reservation start, or keep it.
    cycle.reservations.renew()
    # 3. Those far above their share give way to those below it.
    if draft.uses("moves"):
        reclaim.for_shares(draft, cycle.order)
    # 4. Free GPUs are handed out in fair order; a blocked job reserves some once that is worth it.
    if draft.uses("overtaking"):
        cycle.overtake()
    cycle.allocate(may_reserve=draft.uses("reservation"))
    # 5. Long runs pause for short jobs, the ILP improves on it all, and what is left is filled.
    if (draft.uses("ilp") or draft.uses("moves")) and rebalance.is_due(draft):
        cycle.improve()
    # 6. Reserved GPUs are lent to jobs that should not delay their owner.
    for hold in cycle.reservations.holds.values() if draft.uses("backfill") else ():
        cycle.backfill(hold)
    cycle.reservations.remember()
    cycle.delays.remember()


class _Cycle:
    def __init__(self, draft: Draft) -> None:
        self.draft = draft
        self.reservations = Reservations(draft)
        # A loop of references would leave each round's draft to a full garbage collection.
        window = partial(_Cycle.window, weakref.proxy(self))
        self.delays = Delays(draft, for_type_s=SlowGpus(draft, window).patience_s)
        self._requests = draft.shares.requests
        self._tries = Counter[bool]()  # by whether the job was overdue
        self._found_no_room: dict[Request, set[str]] = defaultdict(set)  # for these users
        self._patience_s = patience.limit_s(draft.cluster.gpus) if draft.uses("patience") else inf

    def order(self, job: Job) -> tuple[float, ...]:
        """The sort key of one user's jobs."""
        draft, gpus = self.draft, job.request.least
        starving = gpus if gpus > 1 and self._is_overdue(job) else 0
        has_shares = gpus == 1 and draft.shares.has_waiting_share((job.team, job.user))
        if has_shares and self._is_overdue(job):  # by arrival, or one size might starve the others
            return -job.priority, -1, 0, job.submitted_at, job.id
        ratio = draft.lengths.latency_ratio(job) if draft.uses("latency_ratio") else 0
        return -job.priority, -starving, -ratio, job.submitted_at, job.id

    def options(self, job: Job) -> list[Option]:
        return self.delays.acceptable(job, exploration.exploring_options(self.draft, job))

    def window(self) -> Iterator[Job]:
        """The waiting jobs of whole GPUs, in fair order."""

        def skip(job: Job) -> bool:
            is_whole = job.request.least and not job.request.is_shared
            return job.id in placed or job.id in kept or not is_whole

        placed, kept = self.draft.placed, self.draft.kept
        return self.draft.shares.in_fair_order(self.order, skip, pretend=True)

    def overtake(self) -> None:
        def start(job: Job) -> bool:
            return self._start(job, self.options(job), spare=0)

        if self.draft.free.has_free_gpu():
            overtaking.overtake(self.draft, self.order, start)

    def improve(self) -> None:
        draft, lifted = self.draft, len(self.draft.lifted)
        if draft.uses("pauses") and draft.uses("moves") and draft.holdings.resumable:
            pauses.for_shorter_jobs(draft, self.order)
        if rebalance.rebalance(draft, self.window(), self.options) or len(draft.lifted) > lifted:
            draft.settle(list(draft.lifted))
            if draft.uses("fill"):
                self.allocate(may_reserve=False)

    def allocate(self, may_reserve: bool) -> None:
        """Start jobs on free GPUs in fair order. With `may_reserve`, blocked jobs reserve some."""
        draft, free_gpus, least = self.draft, self.draft.free.free_gpus, self.draft.shares.least
        # Room only shrinks here, so a request that did not fit once is not tried again, except to
        # let each user's first job with that request reserve.
        live = self._could_use(self._requests)
        self._found_no_room.clear()
        live -= self._hopeless_shares(live, may_reserve)
        barred: set[object] = set()  # the rule keys of jobs that a cap, guarantee or booking stops
        wanted = sum(least(request) * self._requests[request] for request in live)
        window = draft.cluster.gpus * WHOLE_GPU

        def is_ruled_out(job: Job) -> bool:
            if job.request not in live or job.user in self._found_no_room.get(job.request, ()):
                return True
            return bool(barred) and self._rules_key(job) in barred

        in_order = draft.shares.in_fair_order(self.order, self._is_futile, skip_alike=is_ruled_out)
        for job in in_order if live else ():
            request, options = job.request, self.options(job)
            wanted, window = wanted - least(request), window - least(request)
            free = sum(free_gpus.values())
            spare = (free * WHOLE_GPU - wanted) // WHOLE_GPU
            if self._start(job, options, spare):
                live -= self._left_without_room(live, free, may_reserve)
            elif not any(draft.permits(job, o.gpus, o.gpu_type) for o in draft.options(job)):
                barred.add(self._rules_key(job))
            elif not self._pass_over(job, options, may_reserve):
                live.discard(request)
            elif draft.windows.barring(job) and not draft.choose(job, draft.options(job)):
                barred.add(self._rules_key(job))
            if may_reserve and self._are_tries_spent():
                may_reserve = False
                live = draft.finder.fitting(live - self._found_no_room.keys(), draft.free)
            if not live or (window < 0 and not draft.uses("fill")):
                break

    def _left_without_room(
        self, requests: set[Request], free_before: int, may_reserve: bool
    ) -> set[Request]:
        """The requests that are hopeless since a job took the last of the free GPUs."""
        free = self.draft.free
        if not free.has_free_gpu():
            return {request for request in requests if request.least}
        if free_before and not any(free.free_gpus.values()):
            return self._hopeless_shares(requests, may_reserve)
        return set()

    def _hopeless_shares(self, requests: set[Request], may_reserve: bool) -> set[Request]:
        """Note which shares find no room. Returns them, if they cannot reserve any either.

        Each team's shares are requests of their own, too many to try one by one.
        """
        shares = {request for request in requests if request.is_shared}
        blocked = shares - self.draft.finder.fitting(shares, self.draft.free)
        self._found_no_room = defaultdict(set, {r: set() for r in blocked} | self._found_no_room)
        return set() if may_reserve and not self.reservations.are_all_taken() else blocked

    def _rules_key(self, job: Job) -> object:
        """A key that is equal for jobs to which the same caps, guarantees and bookings apply."""
        draft = self.draft
        user = job.user if draft.caps.in_force else ""
        return (
            job.request,
            job.team,
            user,
            draft.guarantees.is_firm(job),
            draft.windows.barring(job),
        )

    def _is_overdue(self, job: Job) -> bool:
        return waited_s(job, self.draft.now) >= self._patience_s

    def _has_tries_left(self, job: Job) -> bool:
        return self._tries[self._is_overdue(job)] < RESERVATIONS_TRIED

    def _are_tries_spent(self) -> bool:
        """Whether no waiting job will be tried for a reservation any more."""
        if self._tries[False] < RESERVATIONS_TRIED:
            return False
        return self._tries[True] >= RESERVATIONS_TRIED or self.draft.oldest_s < self._patience_s

    def _is_futile(self, job: Job) -> bool:
        """Whether it is out, or its request is known not to fit and it would not reserve."""
        is_blocked = job.request in self._found_no_room and not self._has_tries_left(job)
        return is_blocked or self._is_out(job)

    def _is_out(self, job: Job) -> bool:
        draft = self.draft
        if job.id in draft.placed or job.id in draft.kept:
            return True
        return draft.caps.in_force and draft.shares.least(job.request) > draft.caps.room(job)

    def _could_use(self, requests: Iterable[Request], within: int = EVERYWHERE) -> set[Request]:
        """Those that could use the free GPUs. One answers for all that accept the same GPUs."""
        alike = defaultdict(list)
        for request in requests:
            alike[request.suitability, request.least].append(request)
        able = (each for each in alike.values() if self._could_use_free_gpus(each[0], within))
        return set(chain.from_iterable(able))

    def _could_use_free_gpus(self, request: Request, within: int = EVERYWHERE) -> bool:
        """A part of a GPU counts for a whole job too, which must reserve it to get the rest."""
        free = self.draft.free
        if not request.least or free.open_to(request) & within:
            return True
        if not any(free.with_part.values()):
            return False
        suitable = free.cluster.suitable(request)
        return any(nodes & suitable.get(kind, 0) & within for kind, nodes in free.with_part.items())

    def _start(self, job: Job, options: list[Option], spare: int) -> bool:
        """Start the job.

        It prefers more than its fewest GPUs only if later jobs leave them spare.
        """
        modest = [option for option in options if option.gpus <= max(job.request.least, spare)]
        if self.draft.start(job, modest):
            return True
        return len(modest) < len(options) and self.draft.start(job, options)

    def _pass_over(self, job: Job, options: list[Option], may_reserve: bool) -> bool:
        """Delay or reserve for a job that did not start. True if others like it have hope."""
        draft, every = self.draft, self.draft.options(job)
        if declined := draft.choose(job, every) if options != every else None:
            self.delays.decline(job, declined[0])
            if job.request.most == 1:
                return True  # it has no GPUs to gather, and a place whenever it wants one
        # Its turn has come, and smaller jobs are about to take the GPUs that it waits for.
        if (
            may_reserve
            and self._has_tries_left(job)
            and self._could_use_free_gpus(job.request)
            and self.reservations.admit(job)
        ):
            self._tries[self._is_overdue(job)] += 1
            if not reclaim.for_long_wait(draft, job, options, self.reservations):
                self.reservations.reserve(job, preemption.smallest(options))
        if draft.finder.has_room(job.request, draft.free):
            return True
        self._found_no_room[job.request].add(job.user)
        return may_reserve and not self.reservations.are_all_taken()

    def backfill(self, hold: Hold) -> None:
        """Lend the free part of a reservation to jobs that should not delay it."""
        draft, owner = self.draft, self.draft.queued[hold.reservation.job]
        kept = draft.kept[owner.id]
        if not any(slot.gpus for slot in kept):
            return
        draft.free.give(kept)
        nodes = draft.cluster.mask(slot.node for slot in kept)
        live = self._could_use((request for request in self._requests if request.least), nodes)
        live = draft.finder.fitting(live, draft.free, nodes)
        guesses = draft.uses("likely_guests")

        def is_ruled_out(job: Job) -> bool:
            could_leave = guesses or job.resumable or job.time_limit_s or job.profile.total
            return not could_leave or job.request not in live

        guests = draft.shares.in_fair_order(self.order, self._is_out, skip_alike=is_ruled_out)
        for tried, job in enumerate(guests if live else ()):
            brief = [o for o in self.options(job) if self.reservations.suits_as_guest(hold, job, o)]
            if draft.start(job, preemption.smallest(brief), nodes):
                live = self._could_use(live, nodes)
            if not live or tried == GUESTS_TRIED:
                break
        draft.keep(owner, kept)
