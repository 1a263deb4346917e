"""Free GPUs that waiting jobs cannot use, and the largest job that could start."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from scheduler.ledger import Ledger, Room
from scheduler.model import Request, Snapshot
from scheduler.placement import Shape, Shapes, place
from scheduler.quota import Quotas

# From the nearest miss to the farthest: a GPU is listed under the nearest that any job has.
CAUSES = ("short_of_cpus", "short_of_memory", "scattered", "over_quota", "wrong_type")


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


def measure(snapshot: Snapshot) -> Fragmentation:
    free = Ledger.free(snapshot)
    return Fragmentation(_stranded(snapshot, free), _openings(free))


def _stranded(snapshot: Snapshot, free: Ledger) -> dict[str, Stranded]:
    rooms = [room for room in free.rooms.values() if room.gpus]
    found: dict[str, Stranded] = {}
    about_to_start: set[str] = set()
    for (request, shape, capped), job in _demands(snapshot).items() if rooms else ():
        if not capped and (slots := place(request, shape, free)):
            about_to_start.update(uuid for slot in slots for uuid in slot.gpus)
            continue
        for room in rooms:
            cause = "over_quota" if capped else _obstacle(request, shape, room)
            for gpu in room.gpus:
                suits = room.node.serves(request.account) and request.accepts(gpu)
                miss = Stranded(cause if suits else "wrong_type", job)
                found[gpu.uuid] = min(
                    found.get(gpu.uuid, miss), miss, key=lambda miss: CAUSES.index(miss.cause)
                )
    return {uuid: miss for uuid, miss in found.items() if uuid not in about_to_start}


def _demands(snapshot: Snapshot) -> dict[tuple[Request, Shape, bool], int]:
    """The oldest job of each kind that waits for GPUs, and whether a cap holds it."""
    shapes, quotas = Shapes(Ledger.installed(snapshot.nodes)), Quotas(snapshot)
    demands: dict[tuple[Request, Shape, bool], int] = {}
    for job in sorted(snapshot.queue, key=lambda job: job.id):
        for smallest in shapes.of(job.request)[-1:]:
            if smallest.gpus:
                capped = quotas.refusal(job.team, job.user, smallest.gpus) is not None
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
