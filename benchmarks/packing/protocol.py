"""The protocol of Weng et al. (ATC 2023): overfill the cluster, and see how much is allocated."""

import random
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from benchmarks.packing.openb import Pod
from scheduler.gpu_shares import WHOLE_GPU
from scheduler.model import Node, Request, Slot

ARRIVED_PERCENT = 130

Change = Callable[[Sequence[Pod]], list[Pod]]


def _each(change: Callable[[Request], list[Request]]) -> Change:
    """`change` gives the requests that stand in place of one."""
    return lambda pods: [Pod(pod.name, new) for pod in pods for new in change(pod.request)]


def _part(is_of_kind: Callable[[Request], bool], percent: int) -> Change:
    """The GPU pods are drawn anew, so that those of a kind ask for so much of all that is asked."""

    def change(pods: Sequence[Pod]) -> list[Pod]:
        with_gpus = [pod for pod in pods if pod.thousandths]
        kinds = [is_of_kind(pod.request) for pod in with_gpus]
        asked = Counter[bool]()
        for pod, kind in zip(with_gpus, kinds, strict=True):
            asked[kind] += pod.thousandths
        if len(asked) < 2:
            raise ValueError("the list needs GPU pods of that kind, and of another")
        weights = [(percent if kind else 100 - percent) / asked[kind] for kind in kinds]
        drawn = random.Random(0).choices(with_gpus, weights, k=len(with_gpus))
        return drawn + [pod for pod in pods if not pod.thousandths]

    return change


# Other mixes, made from a list.
CHANGES: dict[str, Change] = {
    "none": list,
    "only-shares": _each(lambda r: [r] if r.share or not r.least else []),
    "no-shares": _each(lambda r: [] if r.share else [r]),
    "other-shares": _each(lambda r: [replace(r, share=-r.share % WHOLE_GPU)]),
    "more-cpus": _each(lambda r: [replace(r, cpus=(r.cpus or 0) * 5 // 4)]),
    "more-cpu-pods": _each(lambda r: [r] if r.least else [r, r]),
    **{f"shares-{n}": _part(lambda r: r.is_shared, n) for n in (20, 60, 80, 100)},
    **{f"multi-gpu-{n}": _part(lambda r: r.least > 1, n) for n in (20, 30, 40)},
    **{f"named-types-{n}": _part(lambda r: bool(r.gpu_types), n) for n in (10, 20, 25)},
}


def changed(pods: Sequence[Pod], change: str) -> list[Pod]:
    return CHANGES[change](pods)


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
