"""A share of one GPU, as the shards that Slurm is asked for."""

from collections.abc import Collection
from typing import NamedTuple

from portal.cluster import queries as inventory
from portal.cluster.models import Node, Sharing
from portal.jobs import shards
from scheduler.gpu_shares import memory_of
from scheduler.model import Request


class Part(NamedTuple):
    shards: int = 0
    memory_mib: int | None = None  # known where a watch-only agent has measured the cards


def part_on(node: Node, request: Request, types: Collection[str]) -> Part:
    """Slurm chooses the card, so this is enough on the smallest."""
    cards = [gpu for gpu in node.as_scheduled[False].gpus if gpu.type in types]
    if not request.is_shared or not cards:
        return Part()
    smallest = min(cards, key=lambda gpu: gpu.memory_mib or 0)
    share = request.share_of(smallest)
    memory_mib = memory_of(share, smallest.memory_mib or 0)
    return Part(shards.needed_for(share, shards.on(node)), memory_mib or None)


def nodes_unlike(planned: Node, request: Request, types: Collection[str]) -> set[str]:
    """Those of its pool that may not be shared, or where the same shards would be another share."""

    def terms(node: Node) -> tuple[int, Part]:
        return shards.on(node), part_on(node, request, types)

    wanted = terms(planned)
    pool = (node for node in inventory.recent_nodes() if node.pool == planned.pool)
    unlike = (node for node in pool if node.sharing == Sharing.NEVER or terms(node) != wanted)
    return {node.name for node in unlike} - {planned.name}
