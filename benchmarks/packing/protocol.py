"""The protocol of Weng et al. (ATC 2023): overfill the cluster, and see how much is allocated."""

import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from benchmarks.packing.openb import Pod
from scheduler.gpu_shares import WHOLE_GPU
from scheduler.model import Node, Request, Slot

ARRIVED_PERCENT = 130

# Other mixes, made from a list. Each gives the requests that stand in place of one.
CHANGES: dict[str, Callable[[Request], list[Request]]] = {
    "none": lambda r: [r],
    "only-shares": lambda r: [r] if r.share or not r.least else [],
    "no-shares": lambda r: [] if r.share else [r],
    "other-shares": lambda r: [replace(r, share=-r.share % WHOLE_GPU)],
    "more-cpus": lambda r: [replace(r, cpus=(r.cpus or 0) * 5 // 4)],
    "more-cpu-pods": lambda r: [r] if r.least else [r, r],
}


def changed(pods: Sequence[Pod], change: str) -> list[Pod]:
    return [Pod(pod.name, request) for pod in pods for request in CHANGES[change](pod.request)]


def capacity(nodes: Sequence[Node]) -> int:
    return WHOLE_GPU * sum(len(node.gpus) for node in nodes)


def arrivals(nodes: Sequence[Node], pods: Sequence[Pod], seed: int) -> list[Pod]:
    """The list shuffled, then cut or filled with draws from it, to ask for 130% of the GPUs."""
    dice, drawn = random.Random(seed), list(pods)
    dice.shuffle(drawn)
    short = capacity(nodes) * ARRIVED_PERCENT // 100 - sum(pod.thousandths for pod in drawn)
    while short < 0:
        short += drawn.pop().thousandths
    while (pod := dice.choice(pods)).thousandths <= short:
        drawn.append(pod)
        short -= pod.thousandths
    return drawn


def allocated(
    nodes: Sequence[Node], pods: Sequence[Pod], slots: Iterable[Slot | None]
) -> tuple[float, float]:
    """The percentage of all GPUs that is allocated once 100% have arrived, and in the end."""
    total, arrived, held, when_full = capacity(nodes), 0, 0, 0
    for pod, slot in zip(pods, slots, strict=True):
        held += pod.thousandths if slot else 0
        if arrived < total:
            when_full = held
        arrived += pod.thousandths
    return 100 * when_full / total, 100 * held / total
