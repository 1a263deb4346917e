"""Shares of a GPU as Slurm counts them: in shards, of which each GPU has a fixed number."""

from portal.cluster.models import Node
from scheduler.gpu_shares import WHOLE_GPU


def on(node: Node, resource: str = "shard") -> int:
    """How many each of its GPUs has in a real Slurm. 0 on any other node."""
    return int(node.pool_state.get("gpu_parts", {}).get(resource) or 0)


def needed_for(share: int, per_gpu: int) -> int:
    return -(-share * per_gpu // WHOLE_GPU)


def as_share(shards: int, per_gpu: int) -> int:
    """Rounded down, so that all of a GPU's shards fit on it."""
    return max(shards * WHOLE_GPU // per_gpu, 1)


def rounded_up(share: int, per_gpu: int) -> int:
    return as_share(needed_for(share, per_gpu), per_gpu) if per_gpu else share
