"""Hand an attempt to Slurm, or take it back. Until Slurm starts it, it has no claim."""

from collections.abc import Iterable
from datetime import datetime
from typing import Any

from django.db.models import QuerySet

from portal.backends.base import Queued, Start
from portal.backends.slurm import shares
from portal.backends.slurm.models import Handover
from portal.core.prepared import prepared
from portal.jobs.models import Worker
from scheduler import model
from scheduler.fairness.bookings import BookingWindows
from scheduler.placement.cluster import Cluster, index

PENDING = "slurm_pending"
HANDED = model.Reason(PENDING, "Handed to Slurm.")


def new(start: Start, state: model.Snapshot) -> Handover:
    """Not saved."""
    cluster, planned = index(state.nodes), start.placement
    job = next(job for job in state.queue if job.id == planned.job)
    types = sorted(set(cluster.types_in(planned.slots)))
    avoided = _nodes_to_avoid(job, planned, cluster, state)
    if job.request.is_shared:
        avoided |= shares.nodes_unlike(start.workers[0].node, job.request, types)
    return Handover(
        attempt=start.attempt,
        bridge_id=int(start.workers[0].node.pool),
        gpus=[len(slot.gpus) for slot in planned.slots],
        gpu_types=types,
        excluded_nodes=sorted(avoided),
    )


def queued(now: datetime) -> dict[int, Queued]:
    found = {}
    for job, bridge, gpus, types, since, excluded, is_withdrawn, *rights in _unplaced():
        is_local, trusts_members, is_admin, is_trusted = rights
        found[job] = Queued(
            pool=str(bridge),
            gpus=gpus,
            gpu_types=frozenset(types),
            waited_s=(now - since).total_seconds() if since else 0,
            excluded_nodes=excluded,
            is_withdrawn=is_withdrawn,
            is_forbidden=is_local and not (trusts_members or is_admin or is_trusted),
        )
    return found


def withdraw(jobs: Iterable[int]) -> set[int]:
    """Returns the nodes whose bridges must be told."""
    wanted = Handover.objects.filter(attempt__job__in=jobs, is_placed=False, is_withdrawn=False)
    attempts = list(wanted.filter(attempt__ended_at=None).values_list("attempt", flat=True))
    Handover.objects.filter(attempt__in=attempts).update(is_withdrawn=True)
    return set(Worker.objects.filter(attempt__in=attempts).values_list("node", flat=True))


def _nodes_to_avoid(
    job: model.Job, start: model.Placement, cluster: Cluster, state: model.Snapshot
) -> set[str]:
    """The nodes that Slurm would think fit, and we do not. It cannot avoid a single GPU."""
    pool = cluster.by_name[start.slots[0].node].pool
    windows = BookingWindows(state).barring(job)
    reserved = {node.name for w in windows for node in cluster.each(cluster.nodes_of(w.gpus))}
    reserved.update(name for window in windows for name in window.nodes)
    return {
        node.name
        for node in cluster.nodes
        if node.pool == pool
        and (node.is_shunned or node.name in reserved or not _suits(node, job.request))
    } - {slot.node for slot in start.slots}


def _suits(node: model.Node, request: model.Request) -> bool:
    is_named = not request.only_nodes or node.name in request.only_nodes
    # Slurm knows no sizes, and might hand out the node's smallest card.
    smallest_mib = min((gpu.memory_mib or 0 for gpu in node.gpus), default=0)
    has_memory = smallest_mib >= request.min_gpu_memory_mib * model.GPU_MEMORY_TOLERANCE
    return is_named and has_memory and node.name not in request.excluded_nodes


@prepared
def _unplaced() -> QuerySet[Handover, Any]:
    return Handover.objects.filter(is_placed=False, attempt__ended_at=None).values_list(
        *("attempt__job", "bridge", "gpus", "gpu_types", "pending_since", "excluded_nodes"),
        *("is_withdrawn", "bridge__local", "bridge__trusted"),
        *("attempt__job__owner__is_admin", "attempt__job__stored_resources__trusted"),
    )
