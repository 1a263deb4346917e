"""Hops (Wang, Wang and Zheng, SoCC 2024): latency ratio, a window, an ILP, and filled fragments."""

from collections.abc import Iterator
from itertools import islice

from scheduler.draft import Draft
from scheduler.gpu_shares import WHOLE_GPU
from scheduler.ilp import assignment
from scheduler.ilp.candidates import IlpJob
from scheduler.model import Job
from scheduler.placement.options import Option
from scheduler.policies import baselines
from scheduler.speeds import SENSITIVE_ABOVE

MOST_JOBS = 200  # in one ILP


def schedule(draft: Draft) -> None:
    ratio = draft.lengths.latency_ratio
    queue = sorted(baselines.waiting(draft), key=lambda job: (-ratio(job), job.id))
    window = list(islice(_window(draft, queue), MOST_JOBS))
    for job in window:
        draft.start(job, _options(draft, job))
    whole = (job for job in window if job.request.least and not job.request.is_shared)
    ilp_jobs = [_ilp_job(draft, job) for job in whole if _options(draft, job)]
    nodes = draft.cluster.mask(slot.node for b in ilp_jobs for slot in b.now or ())
    for kind in draft.cluster.types:
        nodes |= draft.free.with_at_least(kind, 1)
    if nodes:
        assignment.improve(draft, ilp_jobs, nodes, {})
    for job in queue:
        if job.id not in draft.placed and (not job.request.least or draft.free.has_free_gpu()):
            draft.start(job, _options(draft, job))


def _window(draft: Draft, queue: list[Job]) -> Iterator[Job]:
    left = draft.cluster.gpus * WHOLE_GPU
    for job in queue:
        yield job
        if (left := left - draft.shares.least(job.request)) <= 0:
            return


def _options(draft: Draft, job: Job) -> list[Option]:
    return [option for option in draft.options(job) if option.penalty <= SENSITIVE_ABOVE]


def _ilp_job(draft: Draft, job: Job) -> IlpJob:
    """The job's worth is its latency ratio x its speed over that of its slowest option."""
    options, slots = _options(draft, job), draft.placed.get(job.id)
    worth = draft.lengths.latency_ratio(job) / options[-1].rate
    worth_now = worth * draft.finder.rate(job.profile.speeds, slots) if slots else 0.0
    return IlpJob(job, options, worth, slots, worth_now)
