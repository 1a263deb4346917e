"""GPU time derived from claims: the decayed usage for fair share, and the rows of usage.csv."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any

from django.core.cache import cache
from django.db.models import QuerySet

from portal.core.prepared import prepared
from portal.jobs.models import Attempt, GpuClaim
from scheduler.fairness import fairshare
from scheduler.gpu_shares import WHOLE_GPU, as_gpus
from scheduler.model import Policy
from scheduler.speeds import price

HALF_LIVES_KEPT = 6
RECOUNT_EVERY = timedelta(hours=6)
MANY_CLAIMS = 500  # with more open claims, the sums are reused: a second for each so many
COLUMNS = (
    *("job", "name", "attempt", "owner", "team", "outcome"),
    *("gpus", "gpu_types", "started_at", "ended_at", "gpu_hours"),
    # What was asked for, so that the simulator can replay it.
    *("submitted_at", "asked_gpu_types", "min_gpu_memory_gib", "nodes", "distributed"),
    *("time_limit_s", "priority", "resumable", "interruptible"),
)


@dataclass
class ClosedUsage:
    """A cache of the closed claims' decayed GPU-seconds, by (team id, user id)."""

    counted_at: datetime
    as_of: datetime
    totals: dict[tuple[int, int], float] = field(default_factory=dict)


def decayed_usage(
    now: datetime, policy: Policy, in_tick: bool = True
) -> dict[tuple[int, int], float]:
    """Decayed GPU-seconds by (team id, user id), priced by GPU type.

    Only the tick updates the cache, since under its lock no claim can close unseen.
    """
    cached = cache.get_many(["usage-book", "usage-sums"])
    if "usage-sums" in cached:
        return dict(cached["usage-sums"])
    closed: ClosedUsage | None = cached.get("usage-book")
    if closed is None or not closed.as_of <= now < closed.counted_at + RECOUNT_EVERY:
        closed = ClosedUsage(now, now - timedelta(seconds=HALF_LIVES_KEPT * policy.half_life_s))
    kept = fairshare.decay((now - closed.as_of).total_seconds(), policy)
    totals = defaultdict(float, {who: seconds * kept for who, seconds in closed.totals.items()})
    _add(totals, _closed(closed.as_of, now), now, policy)
    if in_tick:
        cache.set("usage-book", ClosedUsage(closed.counted_at, now, dict(totals)), None)
    _add(totals, held := _open(), now, policy)
    if in_tick and len(held) > MANY_CLAIMS:
        cache.set("usage-sums", dict(totals), len(held) // MANY_CLAIMS)
    return dict(totals)


def _spans(claims: QuerySet[GpuClaim]) -> QuerySet[GpuClaim, Any]:
    whose = (f"worker__attempt__job__{name}" for name in ("team", "owner"))
    return claims.order_by().values_list(*whose, "gpu__type", "share", "started_at", "ended_at")


@prepared
def _closed(after: datetime, until: datetime) -> QuerySet[GpuClaim, Any]:
    return _spans(GpuClaim.objects.filter(closed_at__gt=after, closed_at__lte=until))


@prepared
def _open() -> QuerySet[GpuClaim, Any]:
    return _spans(GpuClaim.objects.filter(ended_at=None))


def _add(
    totals: dict[tuple[int, int], float], spans: list[Any], now: datetime, policy: Policy
) -> None:
    for team, user, kind, share, start, end in spans:
        times = start.timestamp(), (end or now).timestamp(), now.timestamp()
        seconds = fairshare.decayed_seconds(*times, policy)
        totals[team, user] += price(kind) * seconds * share / WHOLE_GPU


def rows(pks: Sequence[int], now: datetime) -> Iterator[tuple[object, ...]]:
    """A row for each of these attempts, in the order of COLUMNS."""
    attempts = Attempt.objects.filter(pk__in=list(pks)).select_related("job__owner", "job__team")
    for attempt in attempts.defer("job__stored_payload").prefetch_related("workers__claims__gpu"):
        job, asked = attempt.job, attempt.job.resources
        claims = [claim for worker in attempt.workers.all() for claim in worker.claims.all()]
        spans = (((claim.ended_at or now) - claim.started_at) * claim.share for claim in claims)
        yield (
            *(
                job.pk,
                job.name,
                attempt.number,
                job.owner.username,
                job.team.name,
                attempt.outcome or "",
            ),
            as_gpus(sum(claim.share for claim in claims)),
            " ".join(sorted({claim.gpu.type for claim in claims})),
            attempt.placed_at.isoformat(),
            attempt.ended_at.isoformat() if attempt.ended_at else "",
            f"{sum(spans, timedelta()) / timedelta(hours=WHOLE_GPU):.6f}",
            job.submitted_at.isoformat(),
            " ".join(asked.gpu_types),
            *(asked.min_gpu_memory_gib, asked.nodes, asked.distributed),
            *(asked.time_limit_s, asked.priority, asked.resumable, asked.interruptible),
        )
