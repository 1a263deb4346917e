"""What a request counts for, in thousandths of a GPU, before it has a place."""

from functools import lru_cache

from scheduler.gpu_shares import WHOLE_GPU
from scheduler.model import Request
from scheduler.placement.cluster import ANY, Cluster


def thousandths(cluster: Cluster, request: Request, gpus: int, gpu_type: str = ANY) -> int:
    """The least that it holds on so many GPUs of this type.

    A share that is asked for by memory holds more on a smaller card, so only its slot is exact.
    """
    if request.share_memory_mib:
        return _on_largest_card(cluster, request, gpu_type)
    return request.share or gpus * WHOLE_GPU


@lru_cache(maxsize=1024)
def _on_largest_card(cluster: Cluster, request: Request, gpu_type: str) -> int:
    nodes = cluster.each(cluster.suitable(request).get(gpu_type, 0))
    cards = (gpu for node in nodes for gpu in node.gpus if gpu_type in (gpu.type, ANY))
    return min(map(request.share_of, filter(request.accepts, cards)), default=WHOLE_GPU)
