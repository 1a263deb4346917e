"""Record where Slurm has placed an attempt: move its workers there, and claim the GPUs."""

from collections.abc import Iterator, Sequence
from datetime import datetime

from agents.protocol.slurm import Share, share_held
from portal.backends.slurm.handovers import HANDED, PENDING
from portal.backends.slurm.models import Handover
from portal.cluster.models import Gpu, Node, NodeState
from portal.jobs.models import Attempt, GpuClaim, Job, State, Worker
from portal.monitoring.speeds.models import AttemptSpeed
from scheduler import model
from scheduler.gpu_shares import WHOLE_GPU
from scheduler.model import Reason, Request

# Slurm's reasons that need a word more. Its own word is always shown.
MEANINGS = {
    "Resources": "It is next, once enough is free.",
    "Priority": "Other jobs in Slurm's queue come first.",
    "PartitionDown": "Slurm's admin has stopped its partition.",
    "PartitionTimeLimit": "Its time limit is above the partition's.",
    "JobHeldAdmin": "Slurm's admin holds it.",
    "JobHeldUser": "It is held. `scontrol release` lets it go.",
}


def follow(job: Job, attempt: Attempt, workers: Sequence[Worker], now: datetime) -> None:
    """In the tick, before the attempt is judged. `workers` are updated in place."""
    handover = Handover.objects.select_related("bridge").filter(attempt=attempt).first()
    if handover is None or handover.is_placed:
        return
    if started_at := workers[0].started_at:
        at = min(max(started_at, attempt.placed_at), now)
        _record(handover, job.resources.request(""), attempt, workers, at, now)
    elif job.state == State.STARTING and workers[0].node.state == NodeState.ONLINE:
        reason = _reason(handover)
        if reason.text != job.reason_text:
            job.reason_code, job.reason_text = reason.code, reason.text
            job.save(update_fields=["reason_code", "reason_text"])


def _reason(handover: Handover) -> Reason:
    said, slurm_id = handover.waits_for, handover.slurm_id
    if problem := handover.bridge.problem:
        return Reason(PENDING, f"Waiting for Slurm to answer. {problem}")
    if slurm_id is None:
        return Reason(PENDING, f"Slurm has not taken it yet: {said}") if said else HANDED
    if handover.has_nodes:
        return Reason(PENDING, f"Slurm is starting it on {said}, as its job {slurm_id}.")
    why = f": {said}. {MEANINGS.get(said, '')}" if said else "."
    return Reason(PENDING, f"Pending in Slurm as job {slurm_id}{why}".strip())


def _record(
    handover: Handover,
    request: Request,
    attempt: Attempt,
    workers: Sequence[Worker],
    at: datetime,
    now: datetime,
) -> None:
    shares = [Share.model_validate(share) for share in handover.shares][: len(workers)]
    nodes = handover.bridge.nodes.in_bulk([share.node for share in shares], field_name="name")
    is_known = len(nodes) == len(workers)  # else the plan must stand in
    if not is_known:
        shares = [Share(node=worker.node.name) for worker in workers]
    if sum(len(share.gpus) for share in shares) < sum(handover.gpus):
        counts = handover.gpus
    else:
        counts = [len(share.gpus) for share in shares]
    types = set()
    for worker, share, count in zip(workers, shares, counts, strict=True):
        worker.node = nodes[share.node] if is_known else worker.node
        worker.cpus = share.cpus or worker.cpus
        worker.memory_mib = share.memory_mib or worker.memory_mib
        worker.save(update_fields=["node", "cpus", "memory_mib"])
        for gpu in list(_gpus_given(worker.node, share, handover))[:count]:
            size = _thousandths(request, worker.node, gpu, share)
            _claim(GpuClaim(worker=worker, gpu=gpu, share=size, started_at=at), now)
            types.add(gpu.type)
    attempt.placed_at, handover.is_placed = at, True
    attempt.save(update_fields=["placed_at"])
    handover.save(update_fields=["is_placed"])
    AttemptSpeed.objects.filter(attempt=attempt).update(
        node=workers[0].node if len(workers) == 1 else None,
        gpu_type=types.pop() if len(types) == 1 else "",
    )


def _gpus_given(node: Node, share: Share, handover: Handover) -> Iterator[Gpu]:
    """Those that Slurm named. If it no longer could, any that we know of no other holder for."""
    gpus = list(node.gpus.filter(removed=False))
    yield from (gpu for gpu in gpus if gpu.index in share.gpus)
    held = set(GpuClaim.objects.filter(gpu__node=node, ended_at=None).values_list("gpu", flat=True))
    rest = (g for g in gpus if g.index not in share.gpus and g.pk not in held)
    yield from sorted(
        rest, key=lambda g: (g.type not in handover.gpu_types, g.index in node.outside_jobs_by_gpu)
    )


def _thousandths(request: Request, node: Node, gpu: Gpu, share: Share) -> int:
    """What the scheduler has counted for it. A script may also have asked Slurm for shards."""
    if request.is_shared:
        return min(request.share_of(model.Gpu(gpu.uuid, gpu.type, gpu.memory_mib)), WHOLE_GPU)
    return share_held(share.parts, len(share.gpus), node.pool_state.get("gpu_parts", {}).values())


def _claim(claim: GpuClaim, now: datetime) -> None:
    """Slurm gives out no more than a GPU has, but we may hear of its jobs in any order.

    So where they do not all fit, some had ended by the time that the last one began.
    """
    others = GpuClaim.objects.filter(gpu=claim.gpu, ended_at=None).select_related("worker__attempt")
    *earlier, last = sorted([*others, claim], key=lambda each: each.started_at)
    earlier.sort(key=lambda c: (not c.worker.ended_at, not c.worker.attempt.stop_requested_at))
    while sum(each.share for each in earlier) + last.share > WHOLE_GPU:
        over = earlier.pop(0)
        ended_at = max(over.worker.ended_at or last.started_at, over.started_at)
        over.ended_at, over.closed_at = min(ended_at, last.started_at), now
        if over is not claim:
            over.save(update_fields=["ended_at", "closed_at"])
    claim.save()
