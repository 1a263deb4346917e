"""How well a job used the GPUs that it held."""

from dataclasses import dataclass
from datetime import timedelta

from django.db.models import F, Max, Min, QuerySet, Sum, Value
from django.db.models.functions import Coalesce
from django.utils import timezone

from agents.protocol.messages import SHARES_BY_WATCHDOG
from portal.jobs.models import GpuClaim, Job
from portal.monitoring.telemetry import share_advice
from portal.monitoring.telemetry.claim_meter import STORE_EVERY_S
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
    last = _last_share(claims) if job.resources.is_shared else None
    sampled_s, peak_mib = found["sampled"], found["peak"]
    if last and last.worker.over_share_mib:  # it may have been stopped between two samples
        peak_mib = max(peak_mib or 0, last.worker.over_share_mib)
    # Before its first process, a share is known to use nothing. That must not stand for the rest.
    if last and sampled_s and sampled_s < _stored_s(claims) / 2:
        sampled_s = None
    if last and not peak_mib and SHARES_BY_WATCHDOG not in last.worker.node.enforced:
        peak_mib = None
    return Efficiency(
        utilization=100 * found["used"] / sampled_s if sampled_s else None,
        peak_memory_mib=peak_mib,
        gpu_memory_mib=found["size"],
        energy_kwh=found["energy"] and found["energy"] / JOULES_A_KWH,
        share=_described(last) if last else None,
        suggested_share=share_advice.for_job(job, claims) if peak_mib else None,
    )


def _last_share(claims: QuerySet[GpuClaim]) -> GpuClaim | None:
    return claims.filter(share__lt=WHOLE_GPU).select_related("gpu", "worker__node").last()


def _stored_s(claims: QuerySet[GpuClaim]) -> float:
    """The time for which their samples have been stored by now."""
    stored_until = Value(timezone.now() - timedelta(seconds=STORE_EVERY_S))
    spans = Sum(Coalesce("ended_at", stored_until) - F("worker__started_at"))
    total: timedelta = claims.aggregate(total=spans)["total"] or timedelta()
    return total.total_seconds()


def _described(claim: GpuClaim) -> Share:
    node, kept_by = claim.worker.node, claim.worker.share_kept_by
    if kept_by == "watchdog" and not claim.ended_at and SHARES_BY_WATCHDOG not in node.enforced:
        kept_by = "nothing"
    return Share(as_gpus(claim.share), claim.memory_limit_mib or 0, kept_by or None, node.simulated)
