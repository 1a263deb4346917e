"""Fit a request onto nodes: first its shape on the empty cluster, then the best free place."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, count, islice, product
from typing import NamedTuple

from scheduler.gpu_shares import WHOLE_GPU
from scheduler.model import Gpu, Request, Slot, Slots
from scheduler.placement.cluster import ANY, EVERYWHERE, Cluster
from scheduler.placement.ledger import Ledger
from scheduler.placement.mix import Mix
from scheduler.placement.offers import Cost, Offer, costs, for_gpus, on_one_node, strands

# How many suitable places and racks are compared. More would not change whether a job fits.
PLACES_COMPARED = 32
RACKS_COMPARED = 4


@dataclass(frozen=True, slots=True)
class Shape:
    """How a job's GPUs are divided over nodes. It never depends on the load."""

    gpus: int
    nodes: int | None  # None: as few as are free now
    even: bool = True  # the nodes' GPU counts differ by one at most
    mixed: bool = False  # several GPU types in one job

    def spread(self) -> "Shape":
        return replace(self, nodes=None, even=False)


class Fit(NamedTuple):
    """A possible placement: the nodes, the number of GPUs on each, and how well that packs."""

    cost: tuple[int, ...]  # lower is better
    split: list[tuple[Offer, int]]

    @property
    def packing(self) -> Cost:
        """The end of `cost`, which begins with the numbers of nodes and racks."""
        return Cost._make(self.cost[2:])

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
    in_pools = (for_gpus(request, installed, ANY, pool) for pool in installed.cluster.pools)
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
    mix: Mix | None = None,
) -> Fit | None:
    """The best fit for this shape on GPUs of this type, among the nodes `within`.

    The `mix` decides only which fit is best, never whether there is one.
    """
    if gpu_type and not ledger.may_hold(request, gpu_type, shape.gpus):
        return None
    if mix and mix.says_nothing:
        mix = None
    if request.is_shared:
        kinds = [gpu_type] if gpu_type else types_for(request, Shape(1, 1), ledger.cluster)
        return cheapest(_on_one_node(request, 1, ledger, kind, within, mix) for kind in kinds)
    each = shape.gpus // shape.nodes if gpu_type and shape.nodes and shape.even else 0
    if each and (ledger.with_at_least(gpu_type, each) & within).bit_count() < (shape.nodes or 0):
        return None
    if shape.nodes == 1:
        return _on_one_node(request, shape.gpus, ledger, gpu_type, within, mix)
    pools = (pool & within for pool in ledger.cluster.pools)
    return cheapest(
        _in_pool(request, shape, ledger, gpu_type, pool, one_rack, mix) for pool in pools
    )


def _in_pool(
    request: Request,
    shape: Shape,
    ledger: Ledger,
    gpu_type: str,
    within: int,
    one_rack: bool,
    mix: Mix | None,
) -> Fit | None:
    racks = ledger.cluster.racks
    if len(racks) > 1:
        if gpu_type:
            within &= ledger.with_at_least(gpu_type, 1)
        likely = (
            rack & within for rack in racks if _may_hold(shape, ledger, gpu_type, rack & within)
        )
        fits = (_on_nodes(request, shape, ledger, gpu_type, rack, mix) for rack in likely)
        fit = cheapest(islice(filter(None, fits), RACKS_COMPARED))
        if fit or one_rack:
            return fit
    return _on_nodes(request, shape, ledger, gpu_type, within, mix)


def scatter(request: Request, gpus: int, ledger: Ledger, gpu_type: str, within: int) -> Fit | None:
    """Fill the smallest gaps first, as a scheduler that knows nothing of networks would."""
    for pool in ledger.cluster.pools:
        split, wanted = [], gpus
        for offer in for_gpus(request, ledger, gpu_type, within & pool):
            split.append((offer, min(offer.most, wanted)))
            if (wanted := wanted - offer.most) <= 0:
                return Fit((), split)
    return None


def _may_hold(shape: Shape, ledger: Ledger, gpu_type: str, nodes: int) -> bool:
    if not nodes or not gpu_type:
        return bool(nodes)
    free = enumerate(ledger.with_free[gpu_type])
    return sum([number * (mask & nodes).bit_count() for number, mask in free]) >= shape.gpus


def _on_one_node(
    request: Request, gpus: int, ledger: Ledger, gpu_type: str, within: int, mix: Mix | None
) -> Fit | None:
    found = on_one_node(request, gpus, ledger, gpu_type, within)
    compared = []
    for offer in islice(found, PLACES_COMPARED):
        compared.append(offer)
        is_simple = not mix or (mix.counts_only_gpus and gpus)
        if is_simple and (gpu_type or not gpus) and not strands(request, offer.room, gpus):
            break  # the later ones are emptier
    if not compared:
        return None
    cost, best = min(zip(costs(request, compared, gpus, mix), count()))
    return Fit((1, 1, *cost), [(compared[best], gpus)])


def _on_nodes(
    request: Request, shape: Shape, ledger: Ledger, gpu_type: str, within: int, mix: Mix | None
) -> Fit | None:
    offers = _enough_offers(request, shape, ledger, gpu_type, within)
    sizes = _sizes(shape, offers)
    if sizes is None:
        return None
    split = []
    paid: list[Cost] = []
    for size in sorted(set(sizes), reverse=True):
        able = {n: offer for n, offer in enumerate(offers) if offer.most >= size}
        priced = zip(costs(request, list(able.values()), size, mix), able, strict=True)
        ranked = sorted(priced)[: sizes.count(size)]
        if len(ranked) < sizes.count(size):
            return None
        paid += [cost for cost, _ in ranked]
        split += [(offers[n], size) for _, n in ranked]
        taken = {n for _, n in ranked}
        offers = [offer for n, offer in enumerate(offers) if n not in taken]
    racks = {offer.room.node.rack for offer, _ in split}
    return Fit((len(split), len(racks), *map(sum, zip(*paid, strict=True))), split)


def _enough_offers(
    request: Request, shape: Shape, ledger: Ledger, gpu_type: str, within: int
) -> list[Offer]:
    """The emptiest nodes until the shape fits, and some of the fullest to compare them with."""
    least = shape.gpus // shape.nodes if shape.nodes and shape.even else min(shape.gpus, 1)
    found: dict[str, Offer] = {}
    for offer in for_gpus(request, ledger, gpu_type, within, least, roomy=True):
        found[offer.room.node.name] = offer
        if not shape.mixed and len(found) >= (shape.nodes or 1) and _fits(shape, found.values()):
            for tight in islice(for_gpus(request, ledger, gpu_type, within, least), len(found) + 4):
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


def _pick_gpus(gpus: Sequence[Gpu], number: int) -> tuple[str, ...]:
    """Take them from the smallest NVLink group that is large enough, else from the largest."""
    if len({(gpu.link_group, gpu.memory_mib) for gpu in gpus}) == 1:
        return tuple([gpu.uuid for gpu in gpus[:number]])
    by_link = defaultdict(list)
    for gpu in sorted(gpus, key=lambda gpu: gpu.memory_mib or 0):
        by_link[gpu.link_group or gpu.uuid].append(gpu.uuid)
    groups = sorted(by_link.values(), key=len)
    whole = next((group for group in groups if len(group) >= number), None)
    if whole is None:
        whole = [uuid for group in sorted(groups, key=len, reverse=True) for uuid in group]
    return tuple(whole[:number])
