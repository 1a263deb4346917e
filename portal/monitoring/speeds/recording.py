"""Record where each attempt runs and how fast it goes."""

from collections.abc import Iterable
from datetime import datetime

from django.db.models import Q, QuerySet

from agents.protocol.messages import Progress
from portal.cluster.models import Node
from portal.core.prepared import prepared, update
from portal.jobs.models import Attempt, Outcome
from portal.monitoring.speeds.models import AttemptSpeed, Prediction
from scheduler.gpu_shares import WHOLE_GPU
from scheduler.learned_speeds import RUNS_KEPT
from scheduler.model import Slots
from scheduler.placement.cluster import Cluster
from scheduler.speeds import Measurement


def predicted(workload: str, predictions: Iterable[Measurement]) -> None:
    """Store a plan's predictions, in steps a second.

    A plan never changes, so repeats are ignored.
    """
    rows = (
        Prediction(
            workload=workload, gpu_type=p.gpu_type, gpus=p.gpus, tier=p.tier, steps_per_s=p.rate
        )
        for p in predictions
    )
    Prediction.objects.bulk_create(rows, ignore_conflicts=True)


def new_attempt_speed(
    attempt: Attempt, workload: str, slots: Slots, hosts: list[Node], cluster: Cluster
) -> AttemptSpeed:
    """The unsaved row for an attempt that has just been placed.

    On a shared GPU its speed depends on its neighbours, so it stands for no workload or type.
    """
    types = cluster.types_in(slots)
    is_shared = any(slot.share < WHOLE_GPU for slot in slots)
    return AttemptSpeed(
        attempt=attempt,
        workload="" if is_shared else workload,
        gpu_type=types[0] if len(set(types)) == 1 and not is_shared else "",
        gpus=len(types),
        tier=cluster.tier(slots),
        node=hosts[0] if len(hosts) == 1 else None,
    )


def progressed(attempt_id: int, rank: int, progress: Progress, at: datetime) -> None:
    """Store a worker's progress. Of several workers, the lowest rank that shows any counts."""
    seen = {"seen_at": at, **progress.model_dump()}
    if not update(AttemptSpeed, {"attempt": attempt_id, "rank": rank}, **seen):
        AttemptSpeed.objects.filter(Q(rank=None) | Q(rank__gt=rank), pk=attempt_id).update(
            rank=rank, **seen
        )


def ended(attempt: Attempt, workload: str, resumed: bool) -> None:
    if (
        attempt.outcome == Outcome.SUCCEEDED
        and attempt.started_at
        and attempt.ended_at
        and not resumed
    ):
        run_s = (attempt.ended_at - attempt.started_at).total_seconds()
        update(AttemptSpeed, {"attempt": attempt.pk}, whole_run_s=max(run_s, 0.1))
    for old in _ended_runs(workload)[RUNS_KEPT:] if workload else ():
        update(AttemptSpeed, {"attempt": old}, workload="")


@prepared
def _ended_runs(workload: str) -> QuerySet[AttemptSpeed, int]:
    runs = AttemptSpeed.objects.filter(workload=workload, attempt__ended_at__isnull=False)
    return runs.order_by("-pk").values_list("pk", flat=True)
