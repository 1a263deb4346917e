"""What each node has free for a request, and what taking it would cost."""

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import chain
from operator import or_
from typing import NamedTuple

from scheduler.gpu_shares import WHOLE_GPU
from scheduler.model import Gpu, Request
from scheduler.placement.cluster import ANY, EVERYWHERE
from scheduler.placement.ledger import Ledger
from scheduler.placement.mix import ORDINARY, Mix
from scheduler.placement.room import Room


class Offer(NamedTuple):
    """The free GPUs of one node that suit a request. For a share, one GPU."""

    room: Room
    gpus: Sequence[Gpu]
    most: int  # how many of them the room has CPUs and memory for


class Cost(NamedTuple):
    """Lower is better, and an earlier field decides."""

    is_mig: bool
    splits_a_gpu: bool
    loss: int  # to later jobs
    left: int  # thousandths of a GPU on the node
    gpu_memory_mib: int  # large cards are kept for those who need them
    left_of_gpu: int


def for_gpus(
    request: Request,
    ledger: Ledger,
    gpu_type: str,
    within: int,
    least: int = 1,
    roomy: bool = False,
    unlike: bool = False,
) -> Iterator[Offer]:
    """The nodes that can give the request at least `least` GPUs.

    Given a GPU type, the fullest nodes come first, or with `roomy` the emptiest. With `unlike`,
    one idle node stands for all that are like it.
    """
    cluster, each = ledger.cluster, ledger.each_unlike if unlike else ledger.each
    if least == 0:
        yield from _for_cpus(request, ledger, within)
        return
    within &= cluster.suitable(request).get(gpu_type, 0)
    masks = ledger.with_free[gpu_type][least:] if gpu_type else [ledger.open_to(request)]
    for mask in reversed(masks) if roomy else masks:
        for room in each(mask & within) if mask & within else ():
            if request.whole_nodes and sum(map(request.accepts, room.node.gpus)) != least:
                continue
            gpus = room.gpus
            if room.node.name in cluster.mixed:
                gpus = [g for g in gpus if gpu_type in (g.type, ANY) and request.accepts(g)]
            if (most := room.usable_gpus(request, len(gpus))) >= least:
                yield Offer(room, gpus, most)


def _for_cpus(request: Request, ledger: Ledger, within: int) -> Iterator[Offer]:
    cluster = ledger.cluster
    within &= cluster.suitable(request)[ANY]
    bare = cluster.without_gpus
    rooms = chain(ledger.each(within & bare), ledger.each(within & ~bare))
    return (Offer(room, (), 0) for room in rooms if room.has_cpus_and_memory(request, 0))


def on_one_node(
    request: Request, gpus: int, ledger: Ledger, gpu_type: str, within: int
) -> Iterator[Offer]:
    """The places for a job of one node, the fullest first."""
    if request.is_shared:
        return _for_share(request, ledger, gpu_type, within)
    if gpus:
        return for_gpus(request, ledger, gpu_type, within, gpus, unlike=True)
    return _beside_gpus(request, ledger, within)


def first_for_share(request: Request, ledger: Ledger, within: int = EVERYWHERE) -> Offer | None:
    """Any place for the share. It is quicker to find than the best."""
    search = request.team, request.suitability, request.cpus, request.memory_mib, within
    if request.share >= ledger.futile.get(search, WHOLE_GPU + 1):
        return None
    for kind in ledger.cluster.suitable(request):
        if kind and ledger.may_hold(request, kind, 1):
            for offer in _for_share(request, ledger, kind, within):
                return offer
    ledger.futile[search] = request.share
    return None


def _for_share(request: Request, ledger: Ledger, gpu_type: str, within: int) -> Iterator[Offer]:
    """The shared GPUs that it can join. Only if there is none, the free ones."""
    suitable, can_join = ledger.cluster.suitable(request).get(gpu_type, 0), False
    for nodes in ledger.with_gaps_for(request, gpu_type):
        for room in ledger.each(nodes & within & suitable):
            if room.has_cpus_and_memory(request, 1):
                for gpu in room.joinable(request):
                    if gpu.type == gpu_type:
                        can_join = True
                        yield Offer(room, (gpu,), 1)
    if can_join or not ledger.free_gpus[gpu_type]:
        return
    # Each team's requests differ, but a free GPU suits all teams alike.
    search = request.suitability, request.cpus, request.memory_mib, gpu_type, within
    if request.share >= ledger.futile.get(search, WHOLE_GPU + 1):
        return
    offer = None
    for offer in for_gpus(request, ledger, gpu_type, within, unlike=True):
        yield Offer(offer.room, (min(offer.gpus, key=lambda gpu: gpu.memory_mib or 0),), 1)
    if offer is None:
        ledger.futile[search] = request.share


def _beside_gpus(request: Request, ledger: Ledger, within: int) -> Iterator[Offer]:
    """For a job without GPUs: a node that has none, else one that has none free, else the rest."""
    cluster = ledger.cluster
    within &= cluster.suitable(request)[ANY]
    by_free = [reduce(or_, masks) for masks in zip(*ledger.with_free.values(), strict=True)]
    for nodes in (cluster.without_gpus, ~reduce(or_, by_free, 0), *by_free):
        for room in ledger.each_unlike(nodes & within):
            if room.has_cpus_and_memory(request, 0):
                yield Offer(room, (), 0)
                if not room.gpus and not room.shared:
                    return  # it takes nothing from any GPU
        within &= ~nodes


def costs(request: Request, offers: Sequence[Offer], gpus: int, mix: Mix | None) -> list[Cost]:
    """Of taking so many GPUs of each offer. With no mix, the loss is the GPUs that it strands."""
    if mix:
        is_shared = request.is_shared
        places = [(offer.room, offer.gpus[0] if is_shared else None) for offer in offers]
        losses = mix.losses(request, gpus, places)
    else:
        losses = [strands(request, offer.room, gpus) for offer in offers]
    return [_cost(request, offer, gpus, loss) for offer, loss in zip(offers, losses, strict=True)]


def strands(request: Request, room: Room, gpus: int) -> int:
    """How many more of the room's GPUs would lack CPUs or memory for an ordinary job."""
    cpus, memory_mib = room.grant(request, gpus)
    left = max(len(room.gpus) - gpus, 0)
    after = Room(room.node, [], room.cpus - cpus, room.memory_mib - memory_mib)
    if stranded := left - after.usable_gpus(ORDINARY, left):
        stranded -= len(room.gpus) - room.usable_gpus(ORDINARY, len(room.gpus))
    return max(stranded, 0)


def _cost(request: Request, offer: Offer, gpus: int, loss: int) -> Cost:
    room, cards = offer.room, offer.gpus
    left = (len(room.gpus) - gpus) * WHOLE_GPU + sum([card.free for card in room.shared.values()])
    if not cards:
        return Cost(False, False, loss, left, 0, 0)
    if request.is_shared:
        (gpu,) = cards
        free = room.left_of(gpu.uuid)
        return Cost(gpu.is_mig, free == WHOLE_GPU, loss, left, gpu.memory_mib or 0, free)
    is_mig = any(gpu.is_mig for gpu in cards)
    return Cost(is_mig, False, loss, left, min([gpu.memory_mib or 0 for gpu in cards]), 0)
