"""Two kinds of job may take free GPUs ahead of their turn, while their owner is below their share.

Fair order alone favours whoever has used least, however lately they came. Their small jobs then
break up the few gaps in which a job of several nodes could start. Neither rule asks how long a job
is, so splitting work or seeming short earns no earlier turn.
"""

from collections.abc import Callable, Iterator

from scheduler.draft import Draft
from scheduler.fairness.fairshare import Member
from scheduler.gpu_shares import WHOLE_GPU
from scheduler.job_lengths import waited_s
from scheduler.model import Job, Request

LONG_WAIT_S = 6 * 3600.0

Order = Callable[[Job], tuple[float, ...]]
Start = Callable[[Job], bool]


def overtake(draft: Draft, order: Order, start: Start) -> None:
    """Start the jobs that have waited long, and then the gangs."""
    waiting = draft.shares.waiting
    if len(waiting) < 2 or any(_lacks_guarantee(draft, member) for member in waiting):
        return

    def has_waited_long(job: Job) -> bool:
        return waited_s(job, draft.now) > LONG_WAIT_S

    def is_gang(request: Request) -> bool:
        """It needs several nodes, and leaves half of the cluster to those whom it passes."""
        return draft.cluster.widest < request.least <= draft.cluster.gpus / 2

    requests, may_be_long = draft.shares.requests, draft.oldest_s > LONG_WAIT_S
    if not may_be_long and not draft.finder.fitting(filter(is_gang, requests), draft.free):
        return
    fitting = draft.finder.fitting((request for request in requests if request.least), draft.free)
    if fitting and may_be_long:
        _start_each(draft, order, start, fitting, has_waited_long)
    if any(map(is_gang, fitting)):
        _start_each(draft, order, start, fitting, lambda job: is_gang(job.request))


def _start_each(
    draft: Draft, order: Order, start: Start, fitting: set[Request], may_pass: Callable[[Job], bool]
) -> None:
    """No job passes one of its owner's that could start."""
    shares = draft.shares

    def skip(job: Job) -> bool:
        return job.id in draft.placed or job.id in draft.kept

    def in_order(members: list[Member]) -> Iterator[Job]:
        return shares.in_fair_order(
            order, skip, members, skip_alike=lambda job: job.request not in fitting
        )

    def is_below_share(member: Member) -> bool:
        return shares.held[member] < shares.due[member]

    def first_of(member: Member) -> Job | None:
        return next(in_order([member]), None)

    members = [member for member, jobs in shares.waiting.items() if any(map(may_pass, jobs))]
    while members := [
        member
        for member in filter(is_below_share, members)
        if (job := first_of(member)) and may_pass(job)
    ]:
        job = next(in_order(members))
        if start(job):
            fitting &= draft.finder.fitting(fitting, draft.free)
        else:
            members.remove((job.team, job.user))


def _lacks_guarantee(draft: Draft, member: Member) -> bool:
    team, user = member
    is_below_own = draft.shares.held[member] < draft.snapshot.user(user).guaranteed_gpus * WHOLE_GPU
    return is_below_own or bool(draft.guarantees.owed(team))
