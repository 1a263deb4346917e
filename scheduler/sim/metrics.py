"""The figures by which policies are compared."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import ceil
from statistics import fmean

from scheduler.gpu_shares import WHOLE_GPU
from scheduler.sim.model import JobResult, Moment, Result


@dataclass(frozen=True, slots=True)
class Summary:
    policy: str
    jobs: int  # those that finished; every other figure is over them
    skipped: int
    avg_jct_s: float
    p99_jct_s: float
    makespan_s: float  # from the first arrival to the last completion
    avg_wait_s: float
    max_wait_s: float
    max_slowdown: float
    max_latency_ratio: float
    avg_fragments: float  # GPUs idle while a job waits, averaged over the makespan
    utilization: float  # the share of the cluster's GPU time that jobs held, from 0 to 1
    restarts: int  # starts after a job's first


def summarise(result: Result) -> Summary:
    jobs = result.jobs
    if not jobs:
        return Summary(result.policy, 0, result.skipped, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0)
    jcts = sorted(map(jct_s, jobs))
    makespan_s = end_s(result) - min(each.job.arrival_s for each in jobs)
    idle = sum(now.free_gpus * span_s for now, span_s in spans(result) if now.waiting_jobs)
    return Summary(
        policy=result.policy,
        jobs=len(jobs),
        skipped=result.skipped,
        avg_jct_s=fmean(jcts),
        p99_jct_s=percentile(jcts, 99),
        makespan_s=makespan_s,
        avg_wait_s=fmean(map(wait_s, jobs)),
        max_wait_s=max(map(wait_s, jobs)),
        max_slowdown=max(map(slowdown, jobs)),
        max_latency_ratio=max(map(latency_ratio, jobs)),
        avg_fragments=_ratio(idle, makespan_s),
        utilization=_ratio(sum(map(gpu_seconds, jobs)), result.gpus * makespan_s),
        restarts=sum(len(each.attempts) - 1 for each in jobs),
    )


def jct_s(job: JobResult) -> float:
    """Job completion time: from arrival to the end of the last attempt."""
    return job.attempts[-1].end_s - job.job.arrival_s


def wait_s(job: JobResult) -> float:
    """All its time in the queue, also between attempts."""
    return max(0.0, jct_s(job) - sum(attempt.end_s - attempt.start_s for attempt in job.attempts))


def slowdown(job: JobResult) -> float:
    """Completion time over the time alone on its fastest type."""
    return _ratio(jct_s(job), job.alone_s)


def latency_ratio(job: JobResult) -> float:
    """Time in the queue over the run time expected on an average GPU of the cluster."""
    return _ratio(wait_s(job), job.expected_s)


def gpu_seconds(job: JobResult) -> float:
    return sum(
        (attempt.end_s - attempt.start_s) * (gpus * attempt.share / WHOLE_GPU)
        for attempt in job.attempts
        for _, gpus in attempt.placement
    )


def end_s(result: Result) -> float:
    return max((each.attempts[-1].end_s for each in result.jobs), default=0.0)


def spans(result: Result) -> Iterator[tuple[Moment, float]]:
    """Each moment, and the seconds for which it lasted."""
    for now, later in pairwise(result.timeline):
        yield now, later.at_s - now.at_s
    for last in result.timeline[-1:]:
        yield last, max(0.0, end_s(result) - last.at_s)


def percentile(ordered: Sequence[float], percent: float) -> float:
    """By nearest rank, so it is always some job's own figure."""
    return ordered[max(ceil(len(ordered) * percent / 100), 1) - 1]


def _ratio(part: float, whole: float) -> float:
    return part / whole if whole else 0.0
