"""Where a request goes: its shape on the empty cluster, then the tightest free fit."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, product

from scheduler.ledger import Ledger, Room
from scheduler.model import Gpu, Request, Slot


@dataclass(frozen=True, slots=True)
class Shape:
    """How a GPU count is laid out. It never depends on the load, so a job can rely on it."""

    gpus: int
    nodes: int | None  # None: as few as are free now
    even: bool = True  # the nodes' GPU counts differ by one at most
    mixed: bool = False  # several GPU types in one job


@dataclass(frozen=True, slots=True)
class Offer:
    room: Room
    gpus: Sequence[Gpu]
    most: int  # how many of them the room has CPUs and memory for


Split = list[tuple[Offer, int]]


def shape_for(request: Request, gpus: int, installed: Ledger) -> Shape | None:
    """The best shape that the empty cluster holds, or None if it could never run."""
    nodes = request.nodes or _fewest_nodes(_mixed_offers(request, installed), gpus)
    if nodes is None:
        return None
    for even, mixed in product((True, False), (False, True)):
        shape = Shape(gpus, nodes, even, mixed)
        if _place_exactly(request, shape, installed):
            return shape
    return None


def place(request: Request, shape: Shape, ledger: Ledger) -> tuple[Slot, ...] | None:
    """All of a gang's slots, or None."""
    slots = _place_exactly(request, shape, ledger)
    if slots is None and request.distributed and request.nodes is None and shape.gpus > 1:
        return _place_exactly(request, replace(shape, nodes=None, even=False), ledger)
    return slots


def _place_exactly(request: Request, shape: Shape, ledger: Ledger) -> tuple[Slot, ...] | None:
    splits = (
        split
        for pool in _pools(request, shape, ledger)
        for offers in _neighbourhoods(pool, shape)
        if (split := _split(request, shape, offers))
    )
    best = min(splits, key=lambda split: _split_cost(request, split), default=None)
    if best is None:
        return None
    return tuple(
        Slot(offer.room.node.name, _pick_gpus(offer.gpus, n), *offer.room.grant(request, n))
        for offer, n in best
    )


def _pools(request: Request, shape: Shape, ledger: Ledger) -> list[list[Offer]]:
    """Sets of offers that one job may combine: one for each GPU type, unless it mixes them."""
    if shape.gpus == 0:
        return [
            [Offer(room, (), 0) for room in ledger.serving(request) if room.can_feed(request, 0)]
        ]
    if shape.mixed:
        return [_mixed_offers(request, ledger)]
    pools = defaultdict(list)
    for offer in _mixed_offers(request, ledger):
        for gpu_type in {gpu.type for gpu in offer.gpus}:
            gpus = [gpu for gpu in offer.gpus if gpu.type == gpu_type]
            pools[gpu_type].append(Offer(offer.room, gpus, min(offer.most, len(gpus))))
    return [pools[gpu_type] for gpu_type in sorted(pools)]


def _mixed_offers(request: Request, ledger: Ledger) -> list[Offer]:
    offers = []
    for room in ledger.serving(request):
        gpus = [gpu for gpu in room.gpus if request.accepts(gpu)]
        if most := room.most_fed(request, len(gpus)):
            offers.append(Offer(room, gpus, most))
    return offers


def _neighbourhoods(offers: list[Offer], shape: Shape) -> Iterator[list[Offer]]:
    if shape.nodes != 1:
        racks = defaultdict(list)
        for offer in offers:
            racks[offer.room.node.rack].append(offer)
        yield from racks.values()
    yield offers


def _fewest_nodes(offers: list[Offer], gpus: int) -> int | None:
    if gpus == 0:
        return 1
    totals = accumulate(sorted((offer.most for offer in offers), reverse=True))
    return next((nodes for nodes, total in enumerate(totals, 1) if total >= gpus), None)


def _sizes(shape: Shape, offers: list[Offer]) -> list[int] | None:
    """GPUs for each node, largest first."""
    nodes = shape.nodes or _fewest_nodes(offers, shape.gpus)
    if nodes is None or nodes > len(offers) or 0 < shape.gpus < nodes:
        return None
    if shape.even:
        each, extra = divmod(shape.gpus, nodes)
        return [each + 1] * extra + [each] * (nodes - extra)
    sizes: list[int] = []
    for most in sorted((offer.most for offer in offers), reverse=True)[:nodes]:
        nodes_after = nodes - len(sizes) - 1
        sizes.append(min(most, shape.gpus - sum(sizes) - nodes_after))
    return sizes if sum(sizes) == shape.gpus else None


def _split(request: Request, shape: Shape, offers: list[Offer]) -> Split | None:
    sizes = _sizes(shape, offers)
    if sizes is None:
        return None
    split = []
    for size in sizes:
        large_enough = (offer for offer in offers if offer.most >= size)
        best = min(large_enough, key=lambda offer: _cost(request, offer, size), default=None)
        if best is None:
            return None
        split.append((best, size))
        offers = [offer for offer in offers if offer is not best]
    return split


def _cost(request: Request, offer: Offer, gpus: int) -> tuple[int, ...]:
    """Lower is better: whole cards, no GPU stranded, a tight fit, large cards kept free."""
    room = offer.room
    cpus, memory_mib = room.grant(request, gpus)
    left = len(room.gpus) - gpus
    after = Room(room.node, [], room.cpus - cpus, room.memory_mib - memory_mib)
    stranded_before = len(room.gpus) - room.most_fed(Request(), len(room.gpus))
    stranded = left - after.most_fed(Request(), left) - stranded_before
    return (
        any(gpu.is_mig for gpu in offer.gpus),
        max(stranded, 0),
        left if gpus else len(room.node.gpus),
        min((gpu.memory_mib or 0 for gpu in offer.gpus), default=0),
    )


def _split_cost(request: Request, split: Split) -> tuple[int, ...]:
    racks = {offer.room.node.rack for offer, _ in split}
    costs = (_cost(request, offer, gpus) for offer, gpus in split)
    return (len(split), len(racks), *map(sum, zip(*costs, strict=True)))


def _pick_gpus(gpus: Sequence[Gpu], count: int) -> tuple[str, ...]:
    """The smallest NVLink group that holds them all, else the largest groups first."""
    by_link = defaultdict(list)
    for gpu in sorted(gpus, key=lambda gpu: gpu.memory_mib or 0):
        by_link[gpu.link_group or gpu.uuid].append(gpu.uuid)
    groups = sorted(by_link.values(), key=len)
    whole = next((group for group in groups if len(group) >= count), None)
    if whole is None:
        whole = [uuid for group in sorted(groups, key=len, reverse=True) for uuid in group]
    return tuple(whole[:count])


class Shapes:
    """Each request's shapes on one cluster, most GPUs first, worked out once."""

    def __init__(self, installed: Ledger) -> None:
        self.installed = installed
        self._known: dict[Request, list[Shape]] = {}

    def of(self, request: Request) -> list[Shape]:
        if request not in self._known:
            counts = sorted(request.gpu_counts, reverse=True)
            shapes = (shape_for(request, gpus, self.installed) for gpus in counts)
            self._known[request] = [shape for shape in shapes if shape]
        return self._known[request]
