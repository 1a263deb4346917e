"""One job's speed on each type and server, where each figure comes from, and the time left."""

from dataclasses import dataclass, replace

from django.utils import timezone

from portal.cluster import queries as inventory
from portal.jobs.models import Job, State
from portal.monitoring.speeds import queries
from portal.monitoring.speeds.models import AttemptSpeed
from scheduler.learned_speeds import Workload
from scheduler.predicted_speeds import Predicted
from scheduler.speeds import Tier

SERVERS_LISTED = 12


@dataclass(frozen=True)
class Figure:
    gpu_type: str
    node: str | None  # None: a typical server of the type
    relative: float  # to its fastest type
    steps_per_s: float | None
    run_time_s: float | None
    basis: str  # "report", "output" or "run_time" if measured; else "scaled", "plan" or "prior"


@dataclass(frozen=True)
class Summary:
    gpus: int  # for which the figures hold
    done: float | None
    total: float | None
    steps_per_s: float | None
    time_left_s: float | None
    basis: str | None  # of the time left
    speeds: tuple[Figure, ...]


def of(job: Job) -> Summary:
    known = queries.workloads([job.workload])
    workload = known.get(job.workload) or Workload()
    history = queries.job_histories([job.pk], known).get(job.pk) or queries.JobHistory()
    profile = replace(history.profile(workload), total=history.total or workload.total)
    speed = AttemptSpeed.objects.filter(attempt__job=job).order_by("pk").last() or AttemptSpeed(
        gpus=job.resources.gpu_counts[-1], tier=Tier.MACHINE
    )
    left_s, source = None, None
    if job.resources.is_shared:  # no other run says how fast it goes beside these neighbours
        left_s = _left_at_its_own_rate(speed) if job.state == State.RUNNING else None
        source = None if left_s is None else speed.source
    elif job.state == State.RUNNING and profile.total is not None:
        is_own = workload.counts_steps and speed.source == workload.source and speed.rate
        rate = (
            speed.rate
            if is_own
            else profile.speeds.rate(speed.gpu_type, speed.gpus, Tier(speed.tier))
        )
        since_s = timezone.now().timestamp() - history.measured_at
        if rate and (expected_s := (profile.total - profile.done) / rate - since_s) >= 0:
            left_s, source = expected_s, speed.source if is_own and speed.total else "run_time"
    figures = _figures(job, workload, speed, profile.total)
    return Summary(speed.gpus, speed.done, speed.total, speed.rate, left_s, source, figures)


def _left_at_its_own_rate(speed: AttemptSpeed) -> float | None:
    if not (speed.rate and speed.total and speed.seen_at):
        return None
    since_s = (timezone.now() - speed.seen_at).total_seconds()
    left_s = (speed.total - (speed.done or 0)) / speed.rate - since_s
    return left_s if left_s >= 0 else None


def _figures(
    job: Job, workload: Workload, speed: AttemptSpeed, total: float | None
) -> tuple[Figure, ...]:
    speeds, gpus, tier = workload.speeds, speed.gpus, Tier(speed.tier)
    types = (job.resources.gpu_types or inventory.gpu_types()) if gpus else ()
    rates = {kind: speeds.rate(kind, gpus, tier) for kind in types}
    best = max(rates.values(), default=0) or 1

    def figure(kind: str, node: str | None, rate: float) -> Figure:
        basis: str = speeds.source(kind, gpus, tier, node or "")
        if basis == "prior" and isinstance(speeds, Predicted):
            basis = "plan"
        return Figure(
            gpu_type=kind,
            node=node,
            relative=rate / best,
            steps_per_s=rate if workload.counts_steps else None,
            run_time_s=total / rate if total and rate else None,
            basis=workload.source if basis in ("server", "type") else basis,
        )

    found = []
    for kind in sorted(rates, key=lambda kind: -rates[kind]):
        found.append(figure(kind, None, rates[kind]))
        nodes = speeds.measured_nodes(kind, gpus) if tier is Tier.MACHINE else []
        found += [figure(kind, n, speeds.rate_on(n, 1, kind, gpus)) for n in nodes[:SERVERS_LISTED]]
    return tuple(found)
