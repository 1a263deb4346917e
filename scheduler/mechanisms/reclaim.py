"""Take GPUs back: for a guarantee, for a fair share, and for a job that has waited too long."""

from collections.abc import Callable, Sequence

from scheduler.draft import Draft
from scheduler.gpu_shares import WHOLE_GPU
from scheduler.mechanisms import preemption
from scheduler.mechanisms.reservations import Reservations
from scheduler.model import Job, Request, Run
from scheduler.placement.cluster import ANY
from scheduler.placement.options import Option

# Limits on the searches for room. Other jobs wait for the next round, which the stops bring on.
MOST_PER_ROUND = 64
FAILURES_PER_ROUND = 3
STARVED = 2.0  # a job is starved at this many times the slowdown of the runs in its way

Order = Callable[[Job], tuple[float, ...]]


def for_guarantees(draft: Draft, order: Order, reservations: Reservations) -> None:
    """Start the jobs of teams below their guarantee, preempting borrowers where needed."""
    guarantees, least = draft.guarantees, draft.shares.least
    teams = {team for team, _ in draft.shares.waiting} if guarantees.in_force else set()
    owed = {team: short for team in teams if (short := guarantees.owed(team))}
    if not owed:
        return
    loose = (r for r in draft.runs.values() if r.stopping or r.job.interruptible or r.job.resumable)
    victims = preemption.least_loss_first(run for run in loose if draft.is_in_place(run))
    hopeless: set[tuple[str, Request]] = set()

    def is_ruled_out(job: Job) -> bool:
        too_large = not 0 < least(job.request) <= max(owed[job.team].values(), default=0)
        return too_large or (job.team, job.request) in hopeless

    members = [member for member in draft.shares.waiting if member[0] in owed]
    jobs = draft.shares.in_fair_order(
        order, lambda job: job.id in draft.placed, members, skip_alike=is_ruled_out
    )
    for count, job in enumerate(jobs if victims else ()):
        if count == MOST_PER_ROUND:
            break
        if not _reclaim(draft, job, owed[job.team], victims, reservations):
            hopeless.add((job.team, job.request))
        owed[job.team] = guarantees.owed(job.team)


def _reclaim(
    draft: Draft, job: Job, owed: dict[str, int], victims: list[Run], reservations: Reservations
) -> bool:
    for kind, amount in owed.items():
        of_kind = (option for option in draft.options(job) if kind in (ANY, option.gpu_type))
        options = [option for option in of_kind if draft.amount(job, option) <= amount]
        if draft.start(job, options):
            return True

        def borrows(run: Run, kind: str = kind) -> bool:
            is_other = run.job.team != job.team and run.gpus > 0
            return is_other and draft.guarantees.borrows(run, kind)

        def is_old_enough(run: Run) -> bool:
            return draft.preemptible_at(run) <= draft.now and borrows(run)

        options = preemption.smallest(options)
        if room := preemption.find_room(draft, job, options, victims, is_old_enough):
            preemption.take_room(draft, job, room, preemption.FOR_GUARANTEE)
            return True
        by_age = sorted(victims, key=lambda run: (not run.stopping, run.started_at))
        if room := preemption.find_room(draft, job, options, by_age, borrows, soonest=True):
            reservations.await_borrowers(job, room)
            return True
    return False


def for_shares(draft: Draft, order: Order) -> None:
    """Preempt for users below their fair share, but push no other user below theirs."""
    shares = draft.shares
    if (
        not shares.waiting
        or not draft.holdings.resumable
        or len({*shares.held, *shares.waiting}) < 2
    ):
        return
    rich = {member for member, held in shares.held.items() if held > shares.due.get(member, 0)}
    resumable = [
        run
        for run in (draft.runs.values() if rich else ())
        if run.job.resumable and run.gpus and (run.job.team, run.job.user) in rich
    ]
    poor = [
        member
        for member in shares.waiting
        if shares.lacks(member) >= (1 if shares.has_waiting_share(member) else WHOLE_GPU)
    ]
    if not resumable or not poor:
        return
    victims = preemption.least_loss_first(run for run in resumable if draft.is_in_place(run))

    def skip(job: Job) -> bool:
        return job.id in draft.placed or job.id in draft.why

    def is_ruled_out(job: Job) -> bool:
        return not 0 < shares.least(job.request) <= shares.lacks((job.team, job.user))

    failures = 0
    for count, job in enumerate(shares.in_fair_order(order, skip, poor, skip_alike=is_ruled_out)):
        if count == MOST_PER_ROUND or failures == FAILURES_PER_ROUND:
            break
        lacks = shares.lacks((job.team, job.user))
        options = [option for option in draft.options(job) if draft.amount(job, option) <= lacks]
        if draft.choose(job, options) is None and not _even_out(draft, job, options, victims):
            failures += 1
        elif job.id not in draft.placed:
            break  # free GPUs are handed out first


def _even_out(draft: Draft, job: Job, options: Sequence[Option], victims: list[Run]) -> bool:
    def may_take(run: Run) -> bool:
        if not draft.shares.can_spare(run):
            return False
        if run.job.team != job.team and not draft.guarantees.can_spare(run):
            return False
        draft.wake(draft.preemptible_at(run))
        return draft.preemptible_at(run) <= draft.now

    room = preemption.find_room(draft, job, preemption.smallest(options), victims, may_take)
    if room:
        preemption.take_room(draft, job, room, preemption.FOR_SHARE)
    return room is not None


def for_long_wait(
    draft: Draft, job: Job, options: Sequence[Option], reservations: Reservations
) -> bool:
    """Preempt resumable runs for a starved job. Returns whether it needs no reservation.

    A job with only resumable runs in its way needs none: the ILP weighs it against them, and they
    are stopped here once it is far worse off than they are. The ILP weighs no shares of a GPU.
    """
    if job.profile.total is None or not draft.uses("moves"):
        return False
    options = preemption.smallest(options)
    runs = [run for run in reservations.runs_near(job, options) if _yields(draft, run, job)]
    slowdowns = {run.job.id: draft.lengths.slowdown_and_left_s(run.job, run)[0] for run in runs}
    runs.sort(key=lambda run: slowdowns[run.job.id])
    room = preemption.find_room(draft, job, options, runs, soonest=True)
    if room is None:
        return False
    worst = max((slowdowns[run.job.id] for run in room[1]), default=0)
    if draft.lengths.slowdown_and_left_s(job)[0] < STARVED * worst:
        return not any(each.request.is_shared for each in (job, *(run.job for run in room[1])))
    is_old_enough = all(draft.preemptible_at(run) <= draft.now for run in room[1])
    if is_old_enough:
        preemption.take_room(draft, job, room, preemption.FOR_WAITING)
    return is_old_enough


def _yields(draft: Draft, run: Run, job: Job) -> bool:
    """Whether this run may be preempted to end the job's long wait."""
    other = run.job
    if not other.resumable or other.profile.total is None or run.stopping:
        return False
    if other.team != job.team:
        return draft.guarantees.can_spare(run)
    return other.user != job.user or other.priority <= job.priority
