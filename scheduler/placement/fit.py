"""Fit a request onto nodes: first its shape on the empty cluster, then the tightest free place."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, chain, islice, product
from typing import NamedTuple

from scheduler.gpu_shares import WHOLE_GPU
from scheduler.model import Gpu, Request, Slot, Slots
from scheduler.placement.cluster import ANY, EVERYWHERE, Cluster
from scheduler.placement.ledger import Ledger
from scheduler.placement.room import Room

# How many suitable nodes and racks are compared. More would not change whether a job fits.
NODES_COMPARED = 16
RACKS_COMPARED = 4
ORDINARY = Request()


@dataclass(frozen=True, slots=True)
class Shape:
    """How a job's GPUs are divided over nodes. It never depends on the load."""

    gpus: int
    nodes: int | None  # None: as few as are free now
    even: bool = True  # the nodes' GPU counts differ by one at most
    mixed: bool = False  # several GPU types in one job

    def spread(self) -> "Shape":
        return replace(self, nodes=None, even=False)


class Offer(NamedTuple):
    """The free GPUs of one node that suit a request."""

    room: Room
    gpus: Sequence[Gpu]
    most: int  # how many of them the room has CPUs and memory for


class Fit(NamedTuple):
    """A possible placement: the nodes, the number of GPUs on each, and how well that packs."""

    cost: tuple[int, ...]  # lower is better
    split: list[tuple[Offer, int]]

    def slots(self, request: Request) -> Slots:
        if request.is_shared:
            room, (gpu,), _ = self.split[0][0]
            share = request.share_of(gpu)
            team = request.team if share < WHOLE_GPU else ""
            return (Slot(room.node.name, (gpu.uuid,), *room.grant(request, 1), share, team),)
        return tuple(
            Slot(offer.room.node.name, _pick_gpus(offer.gpus, n), *offer.room.grant(request, n))
            for offer, n in self.split
        )


def may_spread(request: Request, shape: Shape) -> bool:
    return request.distributed and request.nodes is None and shape.gpus > 1


def shape_for(request: Request, gpus: int, installed: Ledger) -> Shape | None:
    """The best shape that the empty cluster holds, or None if it could never run."""
    if request.nodes is None and _best_fit(request, Shape(gpus, 1), installed):
        return Shape(gpus, 1)
    if request.is_shared:
        return Shape(1, 1) if _best_fit(request, Shape(1, 1), installed) else None
    in_pools = (_offers(request, installed, ANY, pool) for pool in installed.cluster.pools)
    fewest = (_fewest_nodes(list(offers), gpus) for offers in in_pools)
    nodes = request.nodes or min(filter(None, fewest), default=None)
    if nodes is None:
        return None
    for even, mixed in product((True, False), (False, True)):
        shape = Shape(gpus, nodes, even, mixed)
        if _best_fit(request, shape, installed):
            return shape
    return None


def place(request: Request, shape: Shape, ledger: Ledger) -> Slots | None:
    """Slots for all of a job's workers, on any GPU type, or None."""
    fit = _best_fit(request, shape, ledger)
    if fit is None and may_spread(request, shape):
        fit = _best_fit(request, shape.spread(), ledger)
    return fit.slots(request) if fit else None


def on_each_type(request: Request, shape: Shape, ledger: Ledger) -> list[Slots]:
    """A placement for each type that has room."""
    shapes = [shape, shape.spread()] if may_spread(request, shape) else [shape]
    kinds = types_for(request, shape, ledger.cluster)
    fits = (find(request, each, ledger, kind) for each in shapes for kind in kinds)
    return [fit.slots(request) for fit in fits if fit]


def types_for(request: Request, shape: Shape, cluster: Cluster) -> list[str]:
    if shape.mixed or not shape.gpus:
        return [ANY]
    return [kind for kind in cluster.suitable(request) if kind]


def _best_fit(request: Request, shape: Shape, ledger: Ledger) -> Fit | None:
    fits = (
        find(request, shape, ledger, kind) for kind in types_for(request, shape, ledger.cluster)
    )
    return cheapest(fits)


def cheapest(fits: Iterable[Fit | None]) -> Fit | None:
    return min(filter(None, fits), key=lambda fit: fit.cost, default=None)


def find(
    request: Request,
    shape: Shape,
    ledger: Ledger,
    gpu_type: str,
    within: int = EVERYWHERE,
    one_rack: bool = False,
) -> Fit | None:
    """The best fit for this shape on GPUs of this type, among the nodes `within`."""
    if request.is_shared:
        return _on_one_gpu(request, ledger, gpu_type, within)
    if gpu_type and ledger.free_gpus[gpu_type] < shape.gpus:
        return None
    each = shape.gpus // shape.nodes if gpu_type and shape.nodes and shape.even else 0
    if each and (ledger.with_at_least(gpu_type, each) & within).bit_count() < (shape.nodes or 0):
        return None
    if shape.nodes == 1:
        return _on_one_node(request, shape.gpus, ledger, gpu_type, within)
    pools = (pool & within for pool in ledger.cluster.pools)
    return cheapest(_in_pool(request, shape, ledger, gpu_type, pool, one_rack) for pool in pools)


def _in_pool(
    request: Request, shape: Shape, ledger: Ledger, gpu_type: str, within: int, one_rack: bool
) -> Fit | None:
    racks = ledger.cluster.racks
    if len(racks) > 1:
        if gpu_type:
            within &= ledger.with_at_least(gpu_type, 1)
        likely = (
            rack & within for rack in racks if _may_hold(shape, ledger, gpu_type, rack & within)
        )
        fits = (_on_nodes(request, shape, ledger, gpu_type, rack) for rack in likely)
        fit = cheapest(islice(filter(None, fits), RACKS_COMPARED))
        if fit or one_rack:
            return fit
    return _on_nodes(request, shape, ledger, gpu_type, within)


def scatter(request: Request, gpus: int, ledger: Ledger, gpu_type: str, within: int) -> Fit | None:
    """Fill the smallest gaps first, as a scheduler that knows nothing of networks would."""
    for pool in ledger.cluster.pools:
        split, wanted = [], gpus
        for offer in _offers(request, ledger, gpu_type, within & pool):
            split.append((offer, min(offer.most, wanted)))
            if (wanted := wanted - offer.most) <= 0:
                return Fit((), split)
    return None


def _may_hold(shape: Shape, ledger: Ledger, gpu_type: str, nodes: int) -> bool:
    if not nodes or not gpu_type:
        return bool(nodes)
    free = enumerate(ledger.with_free[gpu_type])
    return sum([number * (mask & nodes).bit_count() for number, mask in free]) >= shape.gpus


def _offers(
    request: Request,
    ledger: Ledger,
    gpu_type: str,
    within: int,
    least: int = 1,
    roomy: bool = False,
) -> Iterator[Offer]:
    """The nodes that can give the request at least `least` GPUs.

    Given a GPU type, the fullest nodes come first, or with `roomy` the emptiest.
    """
    cluster = ledger.cluster
    if least == 0:
        within &= cluster.suitable(request)[ANY]
        bare = cluster.without_gpus
        rooms = chain(ledger.each(within & bare), ledger.each(within & ~bare))
        yield from (Offer(room, (), 0) for room in rooms if room.has_cpus_and_memory(request, 0))
        return
    within &= cluster.suitable(request).get(gpu_type, 0)
    masks = ledger.with_free[gpu_type][least:] if gpu_type else [ledger.open_to(request)]
    for mask in reversed(masks) if roomy else masks:
        for room in ledger.each(mask & within) if mask & within else ():
            if request.whole_nodes and sum(map(request.accepts, room.node.gpus)) != least:
                continue
            gpus = room.gpus
            if room.node.name in cluster.mixed:
                gpus = [g for g in gpus if gpu_type in (g.type, ANY) and request.accepts(g)]
            if (most := room.usable_gpus(request, len(gpus))) >= least:
                yield Offer(room, gpus, most)


def _on_one_gpu(request: Request, ledger: Ledger, gpu_type: str, within: int) -> Fit | None:
    """The fullest GPU that has room for the share."""
    within &= ledger.open_to(request) & ledger.cluster.suitable(request).get(gpu_type, 0)
    return cheapest(
        Fit(
            (1, 1, room.free_of(gpu.uuid, request.team), *_cost(request, offer, 1)),
            [(offer, 1)],
        )
        for room in ledger.each(within)
        if room.has_cpus_and_memory(request, 1)
        for gpu in room.open_to(request)
        if gpu_type in (gpu.type, ANY)
        for offer in [Offer(room, [gpu], 1)]
    )


def _on_one_node(
    request: Request, gpus: int, ledger: Ledger, gpu_type: str, within: int
) -> Fit | None:
    best = None
    for offer in islice(_offers(request, ledger, gpu_type, within, gpus), NODES_COMPARED):
        cost = (1, 1, *_cost(request, offer, gpus))
        if best is None or cost < best.cost:
            best = Fit(cost, [(offer, gpus)])
        if gpu_type and not cost[3]:
            break  # it strands nothing, and the later ones are emptier
    return best


def _on_nodes(
    request: Request, shape: Shape, ledger: Ledger, gpu_type: str, within: int
) -> Fit | None:
    offers = _enough_offers(request, shape, ledger, gpu_type, within)
    sizes = _sizes(shape, offers)
    if sizes is None:
        return None
    split = []
    costs: list[tuple[int, ...]] = []
    for size in sorted(set(sizes), reverse=True):
        ranked = sorted(
            (_cost(request, offer, size), n) for n, offer in enumerate(offers) if offer.most >= size
        )[: sizes.count(size)]
        if len(ranked) < sizes.count(size):
            return None
        costs += [cost for cost, _ in ranked]
        split += [(offers[n], size) for _, n in ranked]
        taken = {n for _, n in ranked}
        offers = [offer for n, offer in enumerate(offers) if n not in taken]
    racks = {offer.room.node.rack for offer, _ in split}
    return Fit((len(split), len(racks), *map(sum, zip(*costs, strict=True))), split)


def _enough_offers(
    request: Request, shape: Shape, ledger: Ledger, gpu_type: str, within: int
) -> list[Offer]:
    """The emptiest nodes until the shape fits, and some of the fullest to compare them with."""
    least = shape.gpus // shape.nodes if shape.nodes and shape.even else min(shape.gpus, 1)
    found: dict[str, Offer] = {}
    for offer in _offers(request, ledger, gpu_type, within, least, roomy=True):
        found[offer.room.node.name] = offer
        if not shape.mixed and len(found) >= (shape.nodes or 1) and _fits(shape, found.values()):
            for tight in islice(_offers(request, ledger, gpu_type, within, least), len(found) + 4):
                found[tight.room.node.name] = tight
            break
    return sorted(found.values(), key=lambda offer: offer.room.node.name)


def _fits(shape: Shape, offers: Iterable[Offer]) -> bool:
    mosts = sorted((offer.most for offer in offers), reverse=True)[: shape.nodes]
    if shape.nodes and shape.even:
        each, extra = divmod(shape.gpus, shape.nodes)
        return not extra or mosts[extra - 1] > each
    return sum(mosts) >= shape.gpus


def _fewest_nodes(offers: list[Offer], gpus: int) -> int | None:
    totals = accumulate(sorted((offer.most for offer in offers), reverse=True))
    return next((nodes for nodes, total in enumerate(totals, 1) if total >= gpus), None)


def even_sizes(gpus: int, nodes: int) -> list[int]:
    each, extra = divmod(gpus, nodes)
    return [each + 1] * extra + [each] * (nodes - extra)


def _sizes(shape: Shape, offers: list[Offer]) -> list[int] | None:
    """The number of GPUs on each node, largest first."""
    nodes = shape.nodes or _fewest_nodes(offers, shape.gpus)
    if nodes is None or nodes > len(offers) or 0 < shape.gpus < nodes:
        return None
    if shape.even:
        return even_sizes(shape.gpus, nodes)
    sizes: list[int] = []
    for most in sorted((offer.most for offer in offers), reverse=True)[:nodes]:
        nodes_after = nodes - len(sizes) - 1
        sizes.append(min(most, shape.gpus - sum(sizes) - nodes_after))
    return sizes if sum(sizes) == shape.gpus else None


def _cost(request: Request, offer: Offer, gpus: int) -> tuple[int, ...]:
    """Lower is better: whole cards, no GPU stranded, a tight fit, large cards kept free."""
    room = offer.room
    cpus, memory_mib = room.grant(request, gpus)
    left = len(room.gpus) - gpus
    after = Room(room.node, [], room.cpus - cpus, room.memory_mib - memory_mib)
    if stranded := left - after.usable_gpus(ORDINARY, left):
        stranded -= len(room.gpus) - room.usable_gpus(ORDINARY, len(room.gpus))
    return (
        any(gpu.is_mig for gpu in offer.gpus),
        max(stranded, 0),
        left if gpus else len(room.node.gpus),
        min([gpu.memory_mib or 0 for gpu in offer.gpus], default=0),
    )


def _pick_gpus(gpus: Sequence[Gpu], count: int) -> tuple[str, ...]:
    """Take them from the smallest NVLink group that is large enough, else from the largest."""
    if len({(gpu.link_group, gpu.memory_mib) for gpu in gpus}) == 1:
        return tuple([gpu.uuid for gpu in gpus[:count]])
    by_link = defaultdict(list)
    for gpu in sorted(gpus, key=lambda gpu: gpu.memory_mib or 0):
        by_link[gpu.link_group or gpu.uuid].append(gpu.uuid)
    groups = sorted(by_link.values(), key=len)
    whole = next((group for group in groups if len(group) >= count), None)
    if whole is None:
        whole = [uuid for group in sorted(groups, key=len, reverse=True) for uuid in group]
    return tuple(whole[:count])
