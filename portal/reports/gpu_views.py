"""Who holds each GPU, and the state that is shown for it."""

import time
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from django.db.models import QuerySet
from django.utils import timezone

from agents.protocol.messages import Sample
from portal.cluster.models import Gpu, Node, NodeState, Sharing
from portal.jobs.models import GpuClaim, Job, Worker
from portal.reports.overview import GpuView, Holder, Holders, unclaimed
from portal.scheduling.bookings import queries as bookings
from scheduler.explanations import fragmentation
from scheduler.gpu_shares import WHOLE_GPU
from scheduler.model import BookingWindow

MANY_CLAIMS = 500
_BLANK = Sample()


def holders_by_gpu(nodes: Iterable[Node] | None = None) -> dict[int, Holders]:
    held = GpuClaim.objects.filter(ended_at=None).order_by()
    if nodes is not None:
        held = held.filter(gpu__in=[gpu.pk for node in nodes for gpu in node.cards])
    claims = list(held.values_list("gpu", "worker", "share"))
    # The join is the costly part, and among many jobs only a new name would change its answer.
    known = _known_holders(int(time.monotonic() // 60)) if len(claims) > MANY_CLAIMS else {}
    unknown = {worker: share for _, worker, share in claims if worker not in known}
    for worker, job, name, index, owner, team in _holders(list(unknown)) if unknown else ():
        name = Job.display_name(job, name, index)
        known[worker] = Holder(job, name, owner, team, unknown[worker])
    found: dict[int, Holders] = {}
    for gpu, worker, _ in sorted(claims):
        found[gpu] = (*found.get(gpu, ()), known[worker])
    return found


@lru_cache(maxsize=1)
def _known_holders(_minute: int) -> dict[int, Holder]:
    return {}


def _holders(workers: list[int]) -> QuerySet[Worker, Any]:
    names = "id", "given_name", "task_index", "owner__username", "team__name"
    rows = Worker.objects.filter(pk__in=workers).order_by()
    return rows.values_list("pk", *(f"attempt__job__{name}" for name in names))


def reserved_gpus(windows: Iterable[BookingWindow] | None = None) -> dict[str, str]:
    """For what each is reserved now."""
    now = timezone.now()
    coming = bookings.windows(now) if windows is None else windows
    return {uuid: w.label for w in coming if w.start <= now.timestamp() for uuid in w.gpus}


def gpu_view(
    node: Node,
    gpu: Gpu,
    holders: Holders,
    sample: Sample | None,
    reserved_for: str,
    stranded: fragmentation.Stranded | None = None,
) -> GpuView:
    outside_jobs = node.outside_jobs_on(gpu.index) if node.pool else ()
    if holders:  # a job that cannot be there beside ours has ended, or is ours
        room = unclaimed(holders, ())
        outside_jobs = tuple(job for job in outside_jobs if job.share <= room)
    is_shunned = bool(node.pool) and node.as_scheduled[True].is_shunned
    is_drained = gpu.drain_reason or node.is_out or is_shunned
    not_ready = "" if is_drained else gpu.not_ready
    states = {
        "missing": gpu.missing_since,
        "quarantined": gpu.quarantined_for,
        "faulty": gpu.fault,
        "held": holders or outside_jobs,
        "unreachable": node.shown_state not in (NodeState.ONLINE, "drained") or not_ready,
        "drained": is_drained,
        "occupied": gpu.outsiders or node.unknown_workers,
        "reserved": reserved_for,
        "free": True,
    }
    state = next(name for name, applies in states.items() if applies)
    free_share = WHOLE_GPU * (state == "free")
    if state == "held" and node.sharing != Sharing.NEVER:
        if_idle = next(name for name, applies in states.items() if applies and name != "held")
        free_share = unclaimed(holders, outside_jobs) * (if_idle == "free")
    outside = "A process that no job started is on it." if gpu.outsiders else ""
    booked = reserved_for and f"For {reserved_for}."
    note = gpu.fault or gpu.drain_reason or not_ready or outside or booked
    if node.pool and state in ("drained", "unreachable") and not note:
        shunned = f"{node.scheduler_name} cannot avoid the GPU beside it that is out."
        note = node.out_because or shunned * is_shunned
    return GpuView(
        *(
            gpu.uuid,
            gpu.index,
            gpu.type,
            gpu.model,
            gpu.memory_mib,
            bool(gpu.parent_uuid),
            gpu.link_group,
        ),
        *(
            state,
            note,
            holders,
            stranded if free_share else None,
            sample or _BLANK,
            outside_jobs,
            free_share,
        ),
    )
