"""Tiresias (Gu et al., NSDI 2019): two queues by GPU time used, blind to GPU types.

A job that would be much slower spread over nodes is kept together. The others take any GPUs.
"""

from scheduler.draft import Draft
from scheduler.gpu_shares import WHOLE_GPU
from scheduler.model import Job
from scheduler.placement.options import Option
from scheduler.policies import baselines
from scheduler.speeds import SENSITIVE_ABOVE

FIXES_GPU_COUNT = True
WITHOUT = frozenset({"speeds"})

DEMOTED_AFTER_GPU_S = 3200.0


def schedule(draft: Draft) -> None:
    allocation = baselines.Reallocation(draft)

    def options(job: Job) -> list[Option]:
        close = [o for o in draft.options(job) if o.penalty <= SENSITIVE_ABOVE]
        own = allocation.type_of(job)
        return sorted(close, key=lambda option: option.gpu_type != own) if own else close

    def demoted_in_s(job: Job) -> float:
        run, ways = draft.runs.get(job.id), draft.options(job)
        ran_s = job.ran_s + (draft.now - run.started_at if run else 0)
        gpus = draft.amount(job, ways[0]) / WHOLE_GPU if ways else 0
        return DEMOTED_AFTER_GPU_S / (gpus or 1) - ran_s

    def order(job: Job) -> tuple[bool, bool, float, int]:
        """Within a queue, those that have run go first, which spares preemptions."""
        is_new = not job.attempts and job.id not in draft.runs
        return demoted_in_s(job) <= 1e-6, is_new, job.submitted_at, job.id

    jobs = sorted(allocation.jobs, key=order)
    for job in jobs:
        ways = options(job)
        if job.id in draft.queued:  # free GPUs first, so that it displaces as few as it can
            ways = sorted(ways, key=lambda o: draft.free.free_gpus.get(o.gpu_type, 0) < o.gpus)
        allocation.offer(job, ways)
    list(allocation.apply())
    for job in jobs:
        if job.id in draft.queued and job.id not in draft.placed:
            draft.start(job, options(job))
    for job in jobs if baselines.waiting(draft) or draft.lifted else ():
        if job.resumable and (job.id in draft.placed or job.id in draft.runs):
            draft.wake(draft.now + demoted_in_s(job))
