"""Pause resumable runs of unknown length for jobs that are likely to end much sooner.

The longer such a run has lasted, the longer it is likely to go on. Nobody is pushed below their
fair share for it, so seeming short only reorders one's own jobs and what others hold in excess.
"""

from bisect import bisect_left
from collections.abc import Callable
from functools import cache

from scheduler.draft import Draft
from scheduler.fairness.fairshare import Member
from scheduler.gpu_shares import WHOLE_GPU
from scheduler.job_lengths import age_s
from scheduler.mechanisms import preemption
from scheduler.model import Job, Run

CLEARLY_LESS = 4.0  # a run must cost so many times more, so that two jobs seldom swap
MOST_TRIED = 64
FAILURES_PER_ROUND = 3

Order = Callable[[Job], tuple[float, ...]]


def for_shorter_jobs(draft: Draft, order: Order) -> None:
    runs = [run for run in draft.runs.values() if _may_pause(draft, run)] if draft.queued else []
    hopeless: set[object] = set()
    failures = 0

    @cache
    def run_cost(number: int) -> float:
        return _run_cost(draft, draft.runs[number])

    @cache  # until a job is placed
    def giving_way(taker: Member, priority: int) -> list[Run]:
        """The costliest first."""
        found = [run for run in runs if _gives_way(draft, run, taker, priority)]
        return sorted(found, key=lambda run: (-run_cost(run.job.id), run.job.id))

    def skip(job: Job) -> bool:
        return job.id in draft.placed or job.id in draft.kept or job.id in draft.why

    def is_ruled_out(job: Job) -> bool:
        return not job.request.least or _kind(job) in hopeless

    jobs = draft.shares.in_fair_order(order, skip, skip_alike=is_ruled_out)
    for tried, job in enumerate(jobs if runs else ()):
        if tried == MOST_TRIED or failures == FAILURES_PER_ROUND:
            break
        victims = giving_way((job.team, job.user), job.priority)
        least = CLEARLY_LESS * _cost(draft, job) if victims else 0.0
        victims = victims[: bisect_left(victims, -least, key=lambda run: -run_cost(run.job.id))]
        if victims and _displace(draft, job, victims):
            giving_way.cache_clear()
        else:
            hopeless.add(_kind(job))
            failures += bool(victims)


def _displace(draft: Draft, job: Job, victims: list[Run]) -> bool:
    options = [option for option in preemption.smallest(draft.options(job)) if option.is_tightest]
    taker = (job.team, job.user), job.priority
    room = preemption.find_room(
        draft, job, options, victims, lambda r: _gives_way(draft, r, *taker)
    )
    if room:
        preemption.take_room(draft, job, room, preemption.FOR_BREVITY)
    return room is not None


def _kind(job: Job) -> object:
    return job.team, job.user, job.request, job.workload, job.ran_s


def _may_pause(draft: Draft, run: Run) -> bool:
    """Runs of known length are the ILP's to weigh."""
    if not run.job.resumable or run.job.profile.total is not None or run.stopping or not run.gpus:
        return False
    return draft.preemptible_at(run) <= draft.now and draft.is_in_place(run)


def _gives_way(draft: Draft, run: Run, taker: Member, priority: int) -> bool:
    held, due = draft.shares.held, draft.shares.due
    giver = run.job.team, run.job.user
    if giver == taker:
        return run.job.priority <= priority
    if held[taker] >= due[taker] or held[giver] <= due.get(giver, 0):
        return False
    keeps_guarantee = giver[0] == taker[0] or draft.guarantees.can_spare(run)
    return keeps_guarantee and draft.shares.can_spare(run)


def _cost(draft: Draft, job: Job, run: Run | None = None) -> float:
    """The GPU-seconds that it takes to see the job end."""
    seconds = draft.lengths.seconds_for_an_end(job, run) + draft.policy.restart_cost_s
    return seconds * ((run.thousandths if run else draft.shares.least(job.request)) / WHOLE_GPU)


def _run_cost(draft: Draft, run: Run) -> float:
    """It is discounted by the share of its life that the job has waited, so that none starves."""
    running = age_s(run.job, run, draft.now) / max(draft.now - run.job.submitted_at, 1)
    return _cost(draft, run.job, run) * running
