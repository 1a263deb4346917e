"""Recheck a plan before it is committed. This shares no search with the policies."""

from scheduler.fairness.bookings import BookingWindows
from scheduler.fairness.quota import Quotas
from scheduler.gpu_shares import WHOLE_GPU
from scheduler.model import (
    Job,
    Node,
    Placement,
    Plan,
    Slot,
    Slots,
    Snapshot,
    Stop,
    gpu_count,
)
from scheduler.placement.ledger import Ledger

_Holders = dict[str, list[tuple[Job, int]]]  # by UUID, the jobs on a GPU and their thousandths


def violations(snapshot: Snapshot, plan: Plan) -> dict[int, str]:
    """The starts and stops that must not happen, by job. The rest of the plan is safe."""
    free, quotas = Ledger.free(snapshot), Quotas(snapshot)
    windows = BookingWindows(snapshot)
    queued = {job.id: job for job in snapshot.queue}
    found, holders = {}, _Holders()
    for run in snapshot.running if plan.starts else ():
        _note(holders, run.job, run.slots)
    for start in plan.starts:
        job = queued.pop(start.job, None)
        if job is None:
            found[start.job] = "it is not queued"
        elif problem := _bad_start(job, start, free, quotas, holders):
            found[start.job] = problem
        elif window := windows.in_the_way(job, start.slots):
            found[start.job] = f"it might run into {window.label}"
        else:
            free.take(start.slots)
            quotas.add(job, start.slots, 1)
            _note(holders, job, start.slots)
    running = {run.job.id: run.job for run in snapshot.running} if plan.stops else {}
    placed = {placement.job for placement in (*plan.starts, *plan.memory.promises)}
    for stop in plan.stops:
        if problem := _bad_stop(running.get(stop.job), stop, placed):
            found[stop.job] = problem
    return found


def _note(holders: _Holders, job: Job, slots: Slots) -> None:
    for slot in slots:
        for uuid in slot.gpus:
            holders.setdefault(uuid, []).append((job, slot.share))


def _bad_stop(job: Job | None, stop: Stop, placed: set[int]) -> str | None:
    if job is None:
        return "it is not running"
    if not (job.resumable or (job.interruptible and stop.for_job != job.id)):
        return "its owner has not allowed that"
    return None if stop.for_job in placed else "no job gains by it"


def _bad_start(
    job: Job, start: Placement, free: Ledger, quotas: Quotas, holders: _Holders
) -> str | None:
    request, nodes = job.request, {slot.node for slot in start.slots}
    if gpu_count(start.slots) not in request.gpu_counts:
        return "it did not ask for that many GPUs"
    if not nodes or len(nodes) != len(start.slots) or request.nodes not in (None, len(nodes)):
        return "the gang is not whole"
    if len({room.node.pool for name in nodes if (room := free.rooms.get(name))}) > 1:
        return "its nodes do not belong to one scheduler"
    if not quotas.allows(job, start.slots):
        return "it would break a cap or a budget"
    return next(filter(None, (_bad_slot(job, slot, free, holders) for slot in start.slots)), None)


def _bad_slot(job: Job, slot: Slot, free: Ledger, holders: _Holders) -> str | None:
    request, room = job.request, free.rooms.get(slot.node)
    if room is None or not request.may_use(room.node):
        return f"{slot.node} does not take it"
    outside = room.node.outside.gpus if room.node.outside else ()
    gpus = [gpu for gpu in room.node.gpus if gpu.uuid in slot.gpus and gpu.uuid not in outside]
    if sum(gpu.in_service and request.accepts(gpu) for gpu in gpus) != len(slot.gpus):
        return f"a GPU on {slot.node} is taken or unsuitable"
    for gpu in gpus:
        if slot.share != request.share_of(gpu):
            return "it did not ask for that share of a GPU"
        if problem := _bad_company(job, slot.share, room.node, holders.get(gpu.uuid, [])):
            return problem
    if request.whole_nodes and len(slot.gpus) != sum(map(request.accepts, room.node.gpus)):
        return f"it would not get all of {slot.node}"
    if slot.cpus > room.cpus or slot.memory_mib > room.memory_mib:
        return f"{slot.node} is short of CPUs or memory"
    if slot.cpus < (request.cpus or 1) or slot.memory_mib < (request.memory_mib or 1):
        return "it would get less than it asked for"
    return None


def _bad_company(job: Job, share: int, node: Node, others: list[tuple[Job, int]]) -> str | None:
    """This adds the shares up itself, and does not trust the ledger's sums."""
    if share + sum(held for _, held in others) > WHOLE_GPU:
        return f"a GPU on {node.name} is taken, or has too little left"
    if node.sharing != "anyone" and any(other.team != job.team for other, _ in others):
        return f"{node.name} does not let teams share a GPU"
    return None
