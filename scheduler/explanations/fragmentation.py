"""Stranded GPUs, which are free but of no use to any waiting job, and why each one is.

A sliver is the stranded part of a shared GPU.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from scheduler.fairness.amounts import thousandths
from scheduler.fairness.bookings import BookingWindows, outside
from scheduler.fairness.guarantees import Guarantees
from scheduler.fairness.quota import Quotas
from scheduler.mechanisms.reservations import beyond
from scheduler.model import (
    BookingWindow,
    Gpu,
    Job,
    Node,
    Policy,
    Request,
    Reservation,
    Slots,
    Snapshot,
)
from scheduler.placement.cluster import ANY, index
from scheduler.placement.fit import Shape, on_each_type, types_for
from scheduler.placement.ledger import Ledger, Room
from scheduler.placement.options import option_finder

# Ordered by how near a job comes to using the GPU. Of all jobs' causes, a GPU gets the first.
CAUSES = (
    *("paused", "policy_order", "booked_soon", "short_of_cpus", "short_of_memory"),
    *("scattered", "other_team", "too_small", "over_quota", "admins_only", "not_shared"),
    *("wrong_type", "reserved"),
)
_USABLE = "usable"  # by a job that the next round starts
_NEARNESS = {cause: number for number, cause in enumerate((_USABLE, *CAUSES))}


@dataclass(frozen=True, slots=True)
class Stranded:
    cause: str
    job: int  # the waiting job that comes nearest to using it


@dataclass(frozen=True, slots=True)
class Opening:
    """The largest job of one GPU type that could start now, with default CPUs and memory."""

    gpu_type: str
    on_one_node: int
    node: str
    spread: int


@dataclass(frozen=True, slots=True)
class Fragmentation:
    stranded: Mapping[str, Stranded]  # by GPU UUID
    openings: tuple[Opening, ...]
    slivers: Mapping[str, Stranded]  # by the UUID of the shared GPU


class _Demand(NamedTuple):
    """What a waiting job needs. Jobs that could use the same GPUs have equal demands."""

    request: Request
    shape: Shape  # its smallest; a job that takes whole nodes has a demand for each
    barring: tuple[BookingWindow, ...]
    over_quota: frozenset[str]  # GPU types; ANY for a shape that mixes them


def measure(
    snapshot: Snapshot, policy: Policy, paused: bool = False, passed_over: Collection[int] = ()
) -> Fragmentation:
    """Find stranded GPUs and slivers, and the largest job of each GPU type that could start now.

    `passed_over` are the jobs that the policy left waiting although they fitted. A GPU in a booking
    that has begun is not free, so it is never stranded.
    """
    idle, windows = Ledger.free(snapshot), BookingWindows(snapshot, policy.min_run_s)
    shared = {uuid for room in idle.rooms.values() for uuid in room.shared}
    kept = _set_aside(snapshot, idle)
    free = outside(idle, windows.open)
    rooms = [room for room in free.rooms.values() if _not_full(room)]
    nearest: dict[str, tuple[int, int]] = {}
    clear: dict[tuple[BookingWindow, ...], Ledger] = {}
    for demand, job in _demands(snapshot, policy, windows).items() if rooms else ():
        if demand.barring not in clear:
            clear[demand.barring] = outside(idle, demand.barring)
        if_it_fits = "paused" if paused else "policy_order" if job in passed_over else _USABLE
        for uuid, cause in _misses(demand, rooms, idle, clear[demand.barring], if_it_fits):
            if uuid not in nearest or _NEARNESS[cause] < nearest[uuid][0]:
                nearest[uuid] = _NEARNESS[cause], job
    stranded = {uuid: Stranded(CAUSES[n - 1], job) for uuid, (n, job) in nearest.items() if n}
    for uuid, miss in kept.items():
        if not any(uuid in window.gpus for window in windows.open):
            stranded[uuid] = miss
    slivers = {uuid: stranded.pop(uuid) for uuid in sorted(shared.intersection(stranded))}
    return Fragmentation(stranded, () if paused else _openings(free), slivers)


def _not_full(room: Room) -> list[Gpu]:
    return room.gpus + [card.gpu for card in room.shared.values() if card.free]


def _set_aside(snapshot: Snapshot, free: Ledger) -> dict[str, Stranded]:
    """The free GPUs that are reserved or promised for waiting jobs. Takes them out of `free`."""
    memory, queued = snapshot.memory, {job.id for job in snapshot.queue}
    promised = (Reservation(p.job, p.slots, (), snapshot.now) for p in memory.promises)
    kept = [each for each in (*promised, *memory.reservations) if each.job in queued]
    runs_on = defaultdict(list)
    for run in snapshot.running if kept else ():
        for slot in run.slots:
            runs_on[slot.node].append(run)
    found = {}
    for each in kept:
        for slot in (slot for slot in each.slots if slot.node in free.rooms):
            leaving = [
                run
                for run in runs_on[slot.node]
                if run.job.id in each.after
                or any(uuid in slot.gpus for held in run.slots for uuid in held.gpus)
            ]
            part = free.rooms[slot.node].part_of(beyond(slot, leaving))
            found.update(dict.fromkeys(part.gpus, Stranded("reserved", each.job)))
            free.take((part,))
    return found


def _demands(snapshot: Snapshot, policy: Policy, windows: BookingWindows) -> dict[_Demand, int]:
    """Each distinct demand for GPUs in the queue, with the oldest job that has it."""
    cluster = index(snapshot.nodes)
    shapes, quotas = option_finder(cluster).shapes, Quotas(snapshot)
    guarantees = Guarantees(snapshot, policy, cluster)

    def over_quota(job: Job, shape: Shape) -> Iterator[str]:
        for kind in types_for(job.request, shape, cluster):
            amount = thousandths(cluster, job.request, shape.gpus, kind)
            is_barred = guarantees.barring(job, amount, kind) is not None
            if is_barred or not quotas.permits(job, amount, kind):
                yield kind

    is_ruled = quotas.in_force or guarantees.in_force
    demands: dict[_Demand, int] = {}
    for job in sorted(snapshot.queue, key=lambda job: job.id):
        request = job.request
        # A job that no longer fits the cluster still waits, and can use nothing.
        possible = shapes(request) or [Shape(request.least, request.nodes or 1)]
        for shape in possible if request.whole_nodes else possible[-1:]:
            if shape.gpus:
                barred = frozenset(over_quota(job, shape) if is_ruled else ())
                demands.setdefault(_Demand(request, shape, windows.barring(job), barred), job.id)
    return demands


def _misses(
    demand: _Demand, rooms: list[Room], idle: Ledger, clear: Ledger, if_it_fits: str
) -> Iterator[tuple[str, str]]:
    """For each GPU with room, why this job is not on it. `clear` is `idle` less what is booked."""
    request, shape = demand.request, demand.shape
    fits = _Fits(idle, on_each_type(request, shape, clear))
    unbooked = _Fits(idle, on_each_type(request, shape, idle)) if demand.barring else fits

    def cause(node: Node, gpu: Gpu) -> str:
        left = clear.rooms.get(node.name)
        if not (request.accepts(gpu) and request.may_use(node)):
            return _why_unsuitable(request, node, gpu)
        if not demand.over_quota.isdisjoint((gpu.type, ANY)):
            return "over_quota"
        if left is None or (demand.barring and not left.left_of(gpu.uuid)):
            return "booked_soon"
        if gpu.uuid in left.shared or request.is_shared:
            return _obstacle_on_gpu(request, left, gpu) or if_it_fits
        if gpu.uuid in fits.gpus or (gpu.type in fits.types and not _obstacle(demand, left, gpu)):
            return if_it_fits
        obstacle = _obstacle(demand, idle.rooms[node.name], gpu)
        if not obstacle and gpu.type in unbooked.types:
            return "booked_soon"  # not this GPU, but others that the job needs with it
        return obstacle or "scattered"

    return ((gpu.uuid, cause(room.node, gpu)) for room in rooms for gpu in _not_full(room))


def _why_unsuitable(request: Request, node: Node, gpu: Gpu) -> str:
    if not request.accepts(gpu):
        return "wrong_type"
    if node.admins_only and request.by_member:
        return "admins_only"
    return "not_shared" if request.is_shared and node.sharing == "never" else "wrong_type"


def _obstacle_on_gpu(request: Request, room: Room, gpu: Gpu) -> str | None:
    """For a share, or for a whole job on a shared GPU."""
    if room.left_of(gpu.uuid) < request.share_of(gpu):
        return "too_small"
    return _shortage(request, room, 1) if room.free_of(gpu.uuid, request.team) else "other_team"


class _Fits:
    def __init__(self, ledger: Ledger, placements: list[Slots]) -> None:
        self.gpus = {uuid for slots in placements for slot in slots for uuid in slot.gpus}
        self.types = {ledger.cluster.type_of[uuid] for uuid in self.gpus}


def _obstacle(demand: _Demand, room: Room, gpu: Gpu) -> str | None:
    """Why this node cannot take its part of the job on GPUs like this one, if it cannot."""
    request, shape = demand.request, demand.shape
    wanted = shape.gpus // (shape.nodes or 1)
    if (request.distributed and request.nodes is None) or not shape.even:
        wanted = 1
    alike = [other for other in room.gpus if shape.mixed or other.type == gpu.type]
    if len(alike) < wanted or (wanted > 1 and sum(map(request.accepts, alike)) < wanted):
        return "scattered"
    if request.whole_nodes and sum(map(request.accepts, room.node.gpus)) != wanted:
        return "scattered"
    return _shortage(request, room, wanted)


def _shortage(request: Request, room: Room, gpus: int) -> str | None:
    cpus, memory_mib = room.least(request, gpus)
    if cpus > room.cpus:
        return "short_of_cpus"
    return "short_of_memory" if memory_mib > room.memory_mib else None


def _openings(free: Ledger) -> tuple[Opening, ...]:
    by_type = defaultdict(list)
    for room in free.rooms.values():
        for gpu_type in {gpu.type for gpu in room.gpus}:
            number = sum(gpu.type == gpu_type for gpu in room.gpus)
            by_type[gpu_type].append((room.usable_gpus(Request(), number), room.node.name))
    openings = []
    for gpu_type, rooms in sorted(by_type.items()):
        most, node = max(rooms, key=lambda room: room[0])
        openings.append(Opening(gpu_type, most, node, spread=sum(usable for usable, _ in rooms)))
    return tuple(openings)
