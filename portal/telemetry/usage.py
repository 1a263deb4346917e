"""GPU time, always derived from claims."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from django.core.cache import cache
from django.db.models import QuerySet

from portal.jobs.models import Attempt, GpuClaim
from scheduler import fairshare
from scheduler.model import Policy
from scheduler.speeds import price

HALF_LIVES_KEPT = 6
RECOUNT_EVERY = timedelta(hours=1)
COLUMNS = (
    *("job", "name", "attempt", "owner", "team", "outcome"),
    *("gpus", "gpu_types", "started_at", "ended_at", "gpu_hours"),
    # What was asked for, so that the simulator can replay it.
    *("submitted_at", "asked_gpu_types", "min_gpu_memory_gib", "nodes", "distributed"),
    *("time_limit_s", "priority", "resumable", "interruptible"),
)


@dataclass
class Book:
    """Decayed GPU-seconds of the closed claims, by (team id, user id). Only a saving of work."""

    counted_at: datetime
    as_of: datetime
    totals: dict[tuple[int, int], float] = field(default_factory=dict)


def decayed_usage(
    now: datetime, policy: Policy, in_tick: bool = True
) -> dict[tuple[int, int], float]:
    """Priced by GPU type. Only the tick keeps the book: under its lock no claim closes unseen."""
    book: Book | None = cache.get("usage-book")
    if book is None or not book.as_of <= now < book.counted_at + RECOUNT_EVERY:
        book = Book(now, now - timedelta(seconds=HALF_LIVES_KEPT * policy.half_life_s))
    kept = fairshare.decay((now - book.as_of).total_seconds(), policy)
    totals = defaultdict(float, {who: seconds * kept for who, seconds in book.totals.items()})
    _add(totals, GpuClaim.objects.filter(closed_at__gt=book.as_of, closed_at__lte=now), now, policy)
    if in_tick:
        cache.set("usage-book", Book(book.counted_at, now, dict(totals)), None)
    _add(totals, GpuClaim.objects.filter(ended_at=None), now, policy)
    return dict(totals)


def _add(
    totals: dict[tuple[int, int], float], claims: QuerySet[GpuClaim], now: datetime, policy: Policy
) -> None:
    job = "worker__attempt__job"
    for team, user, kind, start, end in claims.values_list(
        f"{job}__team", f"{job}__owner", "gpu__type", "started_at", "ended_at"
    ):
        times = start.timestamp(), (end or now).timestamp(), now.timestamp()
        totals[team, user] += price(kind) * fairshare.decayed_seconds(*times, policy)


def rows(attempts: QuerySet[Attempt], now: datetime) -> Iterator[tuple[object, ...]]:
    """One for each attempt, under COLUMNS."""
    for attempt in attempts.select_related("job__owner", "job__team").prefetch_related(
        "workers__claims__gpu"
    ):
        job, asked = attempt.job, attempt.job.resources
        claims = [claim for worker in attempt.workers.all() for claim in worker.claims.all()]
        held = sum(((claim.ended_at or now) - claim.started_at for claim in claims), timedelta())
        yield (
            *(
                job.pk,
                job.name,
                attempt.number,
                job.owner.username,
                job.team.name,
                attempt.outcome or "",
            ),
            len(claims),
            " ".join(sorted({claim.gpu.type for claim in claims})),
            attempt.placed_at.isoformat(),
            attempt.ended_at.isoformat() if attempt.ended_at else "",
            f"{held / timedelta(hours=1):.6f}",
            job.submitted_at.isoformat(),
            " ".join(asked.gpu_types),
            *(asked.min_gpu_memory_gib, asked.nodes, asked.distributed),
            *(asked.time_limit_s, asked.priority, asked.resumable, asked.interruptible),
        )
