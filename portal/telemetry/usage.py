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

HALF_LIVES_KEPT = 6
RECOUNT_EVERY = timedelta(hours=1)
COLUMNS = (
    *("job", "name", "attempt", "owner", "team", "outcome"),
    *("gpus", "gpu_types", "started_at", "ended_at", "gpu_hours"),
)


@dataclass
class Book:
    """Decayed GPU-seconds of the closed claims, by (team id, user id). Only a saving of work."""

    counted_at: datetime
    as_of: datetime
    totals: dict[tuple[int, int], float] = field(default_factory=dict)


def decayed_usage(now: datetime, policy: Policy) -> dict[tuple[int, int], float]:
    """For the tick alone, under its lock: no claim can close behind the book's back."""
    book: Book | None = cache.get("usage-book")
    if book is None or not book.as_of <= now < book.counted_at + RECOUNT_EVERY:
        book = Book(now, now - timedelta(seconds=HALF_LIVES_KEPT * policy.half_life_s))
    kept = fairshare.decay((now - book.as_of).total_seconds(), policy)
    totals = defaultdict(float, {who: seconds * kept for who, seconds in book.totals.items()})
    _add(totals, GpuClaim.objects.filter(closed_at__gt=book.as_of, closed_at__lte=now), now, policy)
    cache.set("usage-book", Book(book.counted_at, now, dict(totals)), None)
    _add(totals, GpuClaim.objects.filter(ended_at=None), now, policy)
    return dict(totals)


def _add(
    totals: dict[tuple[int, int], float], claims: QuerySet[GpuClaim], now: datetime, policy: Policy
) -> None:
    job = "worker__attempt__job"
    for team, user, start, end in claims.values_list(
        f"{job}__team", f"{job}__owner", "started_at", "ended_at"
    ):
        times = start.timestamp(), (end or now).timestamp(), now.timestamp()
        totals[team, user] += fairshare.decayed_seconds(*times, policy)


def rows(attempts: QuerySet[Attempt], now: datetime) -> Iterator[tuple[object, ...]]:
    """One for each attempt, under COLUMNS."""
    for attempt in attempts.select_related("job__owner", "job__team").prefetch_related(
        "workers__claims__gpu"
    ):
        job = attempt.job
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
        )
