"""Schedule jobs for a pool: nodes that have a scheduler and a queue of their own, as Slurm's do.

On a busy pool no GPU is ever seen free: it goes straight to the next job in the pool's queue. So a
job that waits only for outside jobs is handed over too, and waits its turn there.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain

from scheduler.cycle import decide
from scheduler.fairness.bookings import BookingWindows
from scheduler.fairness.quota import Quotas
from scheduler.gpu_shares import WHOLE_GPU
from scheduler.model import Memory, Node, Placement, Plan, Policy, Reason, Run, Slot, Snapshot
from scheduler.placement.cluster import index
from scheduler.placement.fit import place
from scheduler.placement.ledger import Ledger
from scheduler.placement.options import option_finder

MOST_WAITING = 50  # in one pool's queue; the rest keep their turn here, where order can change
ENOUGH_WAIT = Reason(
    "slurm_busy",
    f"Jobs that were submitted to Slurm directly hold what it needs, and {MOST_WAITING} of this "
    "portal's jobs wait in Slurm's queue already.",
)


@dataclass(frozen=True, slots=True)
class HandedJob:
    """A job that was handed to a pool's scheduler, which has not placed it yet."""

    pool: str
    gpus: Sequence[int]  # on each node
    gpu_types: frozenset[str]
    waited_s: float = 0.0  # if that scheduler says that it must wait


def with_stand_in_gpus(
    runs: Sequence[Run], handed: Mapping[int, HandedJob], nodes: Sequence[Node]
) -> tuple[Run, ...]:
    """The runs, with stand-in GPUs for the handed jobs, so that those count toward caps.

    A run in a pool is never moved, since its next place would not be ours to choose.
    """
    pooled = {node.name: node for node in nodes if node.pool}
    taken = Counter[str]()  # thousandths of each GPU
    for slot in (slot for run in runs for slot in run.slots):
        for uuid in slot.gpus:
            taken[uuid] += slot.share
    found = []
    for run in runs:
        if (handed_job := handed.get(run.job.id)) and len(handed_job.gpus) == len(run.slots):
            job = replace(run.job, resumable=False, interruptible=False)
            run = replace(run, job=job, slots=_stand_ins(run, handed_job, pooled, taken))
        elif run.job.resumable and run.slots[0].node in pooled:
            run = replace(run, job=replace(run.job, resumable=False, interruptible=True))
        found.append(run)
    return tuple(found)


def _stand_ins(
    run: Run, handed_job: HandedJob, nodes: Mapping[str, Node], taken: Counter[str]
) -> tuple[Slot, ...]:
    """Stand-in GPUs where the job was planned or, if those are taken, elsewhere in the pool."""
    gpus: dict[str, list[str]] = defaultdict(list)
    request, share = run.job.request, WHOLE_GPU
    for slot, wanted in zip(run.slots, handed_job.gpus, strict=True):
        planned = [nodes[slot.node]] if slot.node in nodes else []
        for node in chain(
            planned, (n for n in nodes.values() if n.pool == handed_job.pool and n.online)
        ):
            if not wanted:
                break
            outside = node.outside.gpus if node.outside else frozenset()
            unclaimed = [
                gpu
                for gpu in node.gpus
                if gpu.type in handed_job.gpu_types
                and taken[gpu.uuid] + request.share_of(gpu) <= WHOLE_GPU
            ]
            unclaimed.sort(key=lambda gpu: (gpu.uuid in outside, -taken[gpu.uuid]))
            for gpu in unclaimed[:wanted]:
                gpus[node.name].append(gpu.uuid)
                taken[gpu.uuid] += (share := request.share_of(gpu))
                wanted -= 1
    if not gpus:
        return run.slots
    cpus, memory_mib = sum(s.cpus for s in run.slots), sum(s.memory_mib for s in run.slots)
    total = sum(handed_job.gpus)
    return tuple(
        Slot(
            node,
            tuple(stand_ins),
            cpus * len(stand_ins) // total,
            memory_mib * len(stand_ins) // total,
            share,
        )
        for node, stand_ins in gpus.items()
    )


def without_outside(snapshot: Snapshot) -> Snapshot:
    nodes = tuple(replace(n, outside=None) if n.outside else n for n in snapshot.nodes)
    return replace(snapshot, nodes=nodes)


def with_queued_starts(
    snapshot: Snapshot, plan: Plan, policy: Policy, handed: Mapping[int, HandedJob]
) -> Plan:
    """The plan, plus the jobs that would start next if outside jobs held nothing.

    Recheck the result against `without_outside(snapshot)`.
    """
    if not plan.waiting or not any(node.outside for node in snapshot.nodes):
        return plan
    after = _after(snapshot, plan)
    free, cluster = Ledger.free(after), index(snapshot.nodes)
    hoped = decide(without_outside(after), policy)
    room = dict.fromkeys({node.pool for node in snapshot.nodes if node.pool}, MOST_WAITING)
    for handed_job in handed.values():
        room[handed_job.pool] = room.get(handed_job.pool, 0) - bool(handed_job.waited_s)
    starts, waiting = list(plan.starts), {**plan.waiting, **hoped.waiting}
    for start in hoped.starts:
        pool = cluster.by_name[start.slots[0].node].pool
        if pool and not free.holds(start.slots):  # what is free was passed over for a reason
            if room[pool] > 0:
                room[pool] -= 1
                starts.append(start)
                waiting.pop(start.job, None)
            else:
                waiting[start.job] = ENOUGH_WAIT
    return replace(plan, starts=tuple(starts), waiting=waiting)


def to_withdraw(
    snapshot: Snapshot, plan: Plan, handed: Mapping[int, HandedJob], after_s: float
) -> list[int]:
    """Jobs that have long waited in a pool, and could start now in another or on another type."""
    if not any(handed_job.waited_s > after_s for handed_job in handed.values()):
        return []
    after, cluster = _after(snapshot, plan), index(snapshot.nodes)
    free, windows, found = Ledger.free(after), BookingWindows(after), []
    for kept in plan.memory.reservations:
        free.take(tuple(free.rooms[s.node].part_of(s) for s in kept.slots if s.node in free.rooms))
    caps = Quotas(after)
    for run in snapshot.running:
        if (
            not (handed_job := handed.get(run.job.id))
            or handed_job.waited_s <= after_s
            or run.stopping
        ):
            continue
        same = (n for n in cluster.nodes if n.pool == handed_job.pool)
        alike = {n.name for n in same if _has_any(n, handed_job.gpu_types)}
        request = replace(run.job.request, excluded_nodes=run.job.request.excluded_nodes | alike)
        fits = (
            place(request, shape, free) for shape in option_finder(cluster).shapes(run.job.request)
        )
        if slots := next(filter(None, fits), None):
            caps.add(run.job, run.slots, -1)
            if is_better := caps.allows(run.job, slots) and not windows.in_the_way(run.job, slots):
                free.take(slots)
                found.append(run.job.id)
            caps.add(run.job, slots if is_better else run.slots, 1)
    return found


def _has_any(node: Node, gpu_types: frozenset[str]) -> bool:
    return not gpu_types or any(gpu.type in gpu_types for gpu in node.gpus)


def _after(snapshot: Snapshot, plan: Plan) -> Snapshot:
    """The snapshot once the plan is carried out, with no run that may be preempted."""
    queued = {job.id: job for job in snapshot.queue}
    placements: list[Placement] = [*plan.starts, *plan.memory.promises]
    new = [Run(queued.pop(p.job), p.slots, snapshot.now) for p in placements if p.job in queued]
    return replace(
        snapshot,
        queue=tuple(queued.values()),
        running=tuple(map(_fixed, (*snapshot.running, *new))),
        memory=Memory(),
    )


def _fixed(run: Run) -> Run:
    if not (run.job.resumable or run.job.interruptible):
        return run
    return replace(run, job=replace(run.job, resumable=False, interruptible=False))
