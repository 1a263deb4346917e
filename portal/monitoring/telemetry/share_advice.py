"""Which share of a GPU a job should ask for, going by what it has used."""

import math
from dataclasses import dataclass
from datetime import timedelta

from django.db.models import F, Max, Min, QuerySet, Sum

from agents.protocol.messages import GPU_SHARES
from portal.cluster.models import Node, Sharing
from portal.jobs.models import GpuClaim, Job, Outcome
from portal.monitoring.telemetry.claim_meter import KNOWN_SHARE
from portal.monitoring.telemetry.models import Reading
from scheduler.gpu_shares import WHOLE_GPU, as_gpus, share_for

HEADROOM = 1.2  # samples miss short peaks, and the next run may need a little more
STEP = 50  # thousandths
LEAST_SAMPLED_S = 30


@dataclass(frozen=True)
class Suggestion:
    """Two ways to ask for it. The first holds for cards of the size that the job had."""

    gpus: float
    shared_gpu_memory_gib: int


def share_with_headroom(memory_mib: float, card_mib: int, utilization: float = 0) -> int:
    for_memory = share_for(math.ceil(memory_mib * HEADROOM), card_mib)
    for_work = utilization / 100 * WHOLE_GPU * HEADROOM
    return max(math.ceil(max(for_memory, for_work) / STEP), 1) * STEP


def gib_with_headroom(memory_mib: float) -> int:
    return max(math.ceil(memory_mib * HEADROOM / 1024), 1)


def for_job(job: Job, claims: QuerySet[GpuClaim]) -> Suggestion | None:
    """None unless half of what it held, or less, would have done, and it could have had that."""
    asked = job.resources
    if not job.has_ended or asked.gpu_counts != (1,) or asked.exclusive:
        return None
    used = Reading.objects.filter(claim__in=claims).aggregate(
        sampled=Sum("sampled_s"), used=Sum("used_s"), peak=Max("peak_memory_mib")
    )
    # A job that never touched its GPU needs none, and not a share.
    if not used["peak"] or used["sampled"] < LEAST_SAMPLED_S:
        return None
    held = claims.aggregate(
        card=Min("gpu__memory_mib"),
        share=Min("share"),
        time=Sum(F("ended_at") - F("worker__started_at")),
    )
    if (
        not held["card"]
        or used["sampled"] < KNOWN_SHARE * (held["time"] or timedelta()).total_seconds()
    ):
        return None
    utilization = 100 * used["used"] / used["sampled"]
    share = share_with_headroom(used["peak"], held["card"], utilization)
    if share > held["share"] / 2 or not _ran_its_course(job, claims) or not _may_share(claims):
        return None
    return Suggestion(as_gpus(share), gib_with_headroom(used["peak"]))


def _ran_its_course(job: Job, claims: QuerySet[GpuClaim]) -> bool:
    """One that broke off may not have come to its peak. A session ends by being ended."""
    whole_runs = [Outcome.SUCCEEDED]
    whole_runs += [Outcome.CANCELLED, Outcome.TIMED_OUT] * job.resources.interactive
    jobs = job.tasks.all() if job.is_sweep else Job.objects.filter(pk=job.pk)
    has_broken_off = jobs.exclude(attempts__outcome__in=whole_runs).exists()
    return not has_broken_off and not claims.filter(worker__cause="gpu_memory").exists()


def _may_share(claims: QuerySet[GpuClaim]) -> bool:
    nodes = Node.objects.filter(pk__in=claims.values("worker__node"), retired_at=None)
    offered = nodes.exclude(sharing=Sharing.NEVER).values_list("features", flat=True)
    return any(GPU_SHARES in features for features in offered)
