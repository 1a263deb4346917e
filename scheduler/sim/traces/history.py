"""Read the portal's own `usage.csv`, which has one row for each attempt."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from scheduler.gpu_shares import WHOLE_GPU
from scheduler.model import Request
from scheduler.sim.traces.recorded import Record
from scheduler.sim.traces.table import MAX_GPUS, Row, Table, TraceError

MAX_ID = 10**15


@dataclass(frozen=True, slots=True)
class Attempt:
    outcome: str
    gpu_seconds: float
    job: Record


def recognises(table: Table) -> bool:
    return table.has("job", "attempt")


def records(table: Table, gpu_types: frozenset[str]) -> Iterator[Record | None]:
    table.require("owner", "team", "outcome", "gpus", "gpu_hours", "submitted_at or started_at")
    jobs: dict[int, dict[int, Attempt]] = defaultdict(dict)
    for row in table.rows():
        job, number = row.whole("job", high=MAX_ID), row.whole("attempt", high=MAX_ID)
        attempt = _attempt(row, gpu_types)
        if jobs[job].setdefault(number, attempt) != attempt:
            raise TraceError(f"line {row.line}: job {job} has a second attempt {number}")
    for _, attempts in sorted(jobs.items()):
        yield _job([attempts[number] for number in sorted(attempts)])


def _job(attempts: list[Attempt]) -> Record | None:
    """Join a job's attempts into one run at its last GPU count.

    Work that a preemption threw away is left out, since the replay preempts anew.
    """
    last = attempts[-1]
    gpus = last.job.request.share / WHOLE_GPU or last.job.request.least
    if not gpus or last.outcome in ("", "preempted"):
        return None
    kept = (each for each in attempts if last.job.resumable or each.outcome != "preempted")
    return replace(
        last.job,
        submitted_at=attempts[0].job.submitted_at,
        duration_s=sum(each.gpu_seconds for each in kept) / gpus,
        succeeded=last.outcome == "succeeded",
    )


def _share(row: Row) -> int:
    """In thousandths, if it held a part of one GPU. Else 0."""
    if not 0 < (gpus := row.number("gpus", high=MAX_GPUS)) < 1:
        return 0
    if (share := round(gpus * WHOLE_GPU)) / WHOLE_GPU != gpus:
        raise row.bad("gpus", "a whole number, or a share with at most three decimals")
    return share


def _attempt(row: Row, gpu_types: frozenset[str]) -> Attempt:
    def optional(column: str, low: int = 0, high: int = 10**9) -> float:
        return row.number(column, low, high) if row.text(column) else 0

    share = _share(row)
    job = Record(
        submitted_at=row.time("submitted_at" if row.has("submitted_at") else "started_at"),
        duration_s=0,
        request=Request(
            gpu_counts=(1 if share else row.whole("gpus"),),
            share=share,
            nodes=int(optional("nodes", 1, MAX_GPUS)) or None,
            distributed=row.flag("distributed"),
            gpu_types=gpu_types.intersection(row.text("asked_gpu_types").lower().split()),
            min_gpu_memory_mib=round(optional("min_gpu_memory_gib") * 1024),
        ),
        team=row.name("team"),
        user=row.name("owner"),
        time_limit_s=optional("time_limit_s") or None,
        resumable=row.flag("resumable"),
        interruptible=row.flag("interruptible"),
        priority=int(optional("priority", -(10**9))),
    )
    return Attempt(row.text("outcome").lower(), row.number("gpu_hours", high=1e7) * 3600, job)
