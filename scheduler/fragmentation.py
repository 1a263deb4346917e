"""Free GPUs that waiting jobs cannot use, and the largest job that could start."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from scheduler.cluster import index
from scheduler.guarantees import Guarantees
from scheduler.ledger import Ledger, Room
from scheduler.model import Policy, Request, Slot, Snapshot
from scheduler.options import menu
from scheduler.placement import Shape, place, types_for
from scheduler.quota import Quotas
from scheduler.windows import Windows, closed

# From the nearest miss to the farthest: a GPU is listed under the nearest that any job has.
CAUSES = ("short_of_cpus", "short_of_memory", "scattered", "over_quota", "wrong_type", "reserved")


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


def measure(snapshot: Snapshot, policy: Policy) -> Fragmentation:
    free = Ledger.free(snapshot)
    reserved = _set_aside(snapshot, free)
    with closed(free, Windows(snapshot).open):
        return Fragmentation(_stranded(snapshot, policy, free) | reserved, _openings(free))


def _set_aside(snapshot: Snapshot, free: Ledger) -> dict[str, Stranded]:
    """The free GPUs that are kept for waiting jobs. They are taken out of `free`."""
    memory, queued = snapshot.memory, {job.id for job in snapshot.queue}
    found = {}
    for job, slots in [(p.job, p.slots) for p in memory.promises] + [
        (r.job, r.slots) for r in memory.reservations
    ]:
        for slot in slots if job in queued else ():
            if room := free.rooms.get(slot.node):
                gpus = room.part_of(slot).gpus
                found.update(dict.fromkeys(gpus, Stranded("reserved", job)))
                free.take((Slot(slot.node, gpus, 0, 0),))
    return found


def _stranded(snapshot: Snapshot, policy: Policy, free: Ledger) -> dict[str, Stranded]:
    rooms = [room for room in free.rooms.values() if room.gpus]
    found: dict[str, Stranded] = {}
    about_to_start: set[str] = set()
    for (request, shape, capped), job in _demands(snapshot, policy).items() if rooms else ():
        if not capped and (slots := place(request, shape, free)):
            about_to_start.update(uuid for slot in slots for uuid in slot.gpus)
            continue
        for room in rooms:
            cause = "over_quota" if capped else _obstacle(request, shape, room)
            for gpu in room.gpus:
                suits = request.may_use(room.node) and request.accepts(gpu)
                miss = Stranded(cause if suits else "wrong_type", job)
                found[gpu.uuid] = min(
                    found.get(gpu.uuid, miss), miss, key=lambda miss: CAUSES.index(miss.cause)
                )
    return {uuid: miss for uuid, miss in found.items() if uuid not in about_to_start}


def _demands(snapshot: Snapshot, policy: Policy) -> dict[tuple[Request, Shape, bool], int]:
    """The oldest job of each kind that waits for GPUs, and whether a quota holds it."""
    cluster = index(snapshot.nodes)
    shapes, quotas = menu(cluster).shapes, Quotas(snapshot)
    guarantees = Guarantees(snapshot, policy, cluster)
    demands: dict[tuple[Request, Shape, bool], int] = {}
    for job in sorted(snapshot.queue, key=lambda job: job.id):
        for smallest in shapes(job.request)[-1:]:
            if smallest.gpus:
                capped = (quotas.in_force or guarantees.in_force) and all(
                    not quotas.permits(job, smallest.gpus, kind)
                    or guarantees.barring(job, smallest.gpus, kind) is not None
                    for kind in types_for(job.request, smallest, cluster)
                )
                demands.setdefault((job.request, smallest, capped), job.id)
    return demands


def _obstacle(request: Request, shape: Shape, room: Room) -> str:
    wanted = shape.gpus // (shape.nodes or 1)
    if request.distributed and request.nodes is None:
        wanted = 1
    if sum(map(request.accepts, room.gpus)) >= wanted:
        cpus, memory_mib = room.least(request, wanted)
        if cpus > room.cpus:
            return "short_of_cpus"
        if memory_mib > room.memory_mib:
            return "short_of_memory"
    return "scattered"


def _openings(free: Ledger) -> tuple[Opening, ...]:
    by_type = defaultdict(list)
    for room in free.rooms.values():
        for gpu_type in {gpu.type for gpu in room.gpus}:
            number = sum(gpu.type == gpu_type for gpu in room.gpus)
            by_type[gpu_type].append((room.most_fed(Request(), number), room.node.name))
    openings = []
    for gpu_type, rooms in sorted(by_type.items()):
        most, node = max(rooms, key=lambda room: room[0])
        openings.append(Opening(gpu_type, most, node, spread=sum(usable for usable, _ in rooms)))
    return tuple(openings)
