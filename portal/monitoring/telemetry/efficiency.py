"""How well a job used the GPUs that it held."""

from dataclasses import dataclass

from django.db.models import Max, Min, QuerySet, Sum

from agents.protocol.messages import SHARES_BY_WATCHDOG
from portal.jobs.models import GpuClaim, Job
from portal.monitoring.telemetry import share_advice
from portal.monitoring.telemetry.models import Reading
from scheduler.gpu_shares import WHOLE_GPU, as_gpus

JOULES_A_KWH = 3.6e6


@dataclass(frozen=True)
class Share:
    """The share of a GPU that a job had last."""

    gpus: float
    memory_mib: int
    kept_by: str | None  # "driver", "watchdog" or "nothing". None if its node has not said
    is_simulated: bool


@dataclass(frozen=True)
class Efficiency:
    """A figure is None if it is unknown."""

    utilization: float | None  # the mean, in percent
    peak_memory_mib: float | None  # on any one GPU
    gpu_memory_mib: int | None  # of its smallest GPU
    energy_kwh: float | None
    share: Share | None
    suggested_share: share_advice.Suggestion | None


def of(job: Job) -> Efficiency:
    """Over all of its attempts, and a sweep's over all of its tasks."""
    claims = GpuClaim.objects.filter(**{f"worker__attempt__job{'__parent' * job.is_sweep}": job})
    found = Reading.objects.filter(claim__in=claims).aggregate(
        sampled=Sum("sampled_s"),
        used=Sum("used_s"),
        energy=Sum("energy_j"),
        peak=Max("peak_memory_mib"),
        size=Min("claim__gpu__memory_mib"),
    )
    return Efficiency(
        utilization=100 * found["used"] / found["sampled"] if found["sampled"] else None,
        peak_memory_mib=found["peak"],
        gpu_memory_mib=found["size"],
        energy_kwh=found["energy"] and found["energy"] / JOULES_A_KWH,
        share=_last_share(claims) if job.resources.is_shared else None,
        suggested_share=share_advice.for_job(job, claims) if found["peak"] else None,
    )


def _last_share(claims: QuerySet[GpuClaim]) -> Share | None:
    claim = claims.filter(share__lt=WHOLE_GPU).select_related("gpu", "worker__node").last()
    if claim is None:
        return None
    node, kept_by = claim.worker.node, claim.worker.share_kept_by
    if kept_by == "watchdog" and not claim.ended_at and SHARES_BY_WATCHDOG not in node.enforced:
        kept_by = "nothing"
    return Share(as_gpus(claim.share), claim.memory_limit_mib or 0, kept_by or None, node.simulated)
