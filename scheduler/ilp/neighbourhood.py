"""Choose the nodes of a large cluster that one ILP covers. Over time it covers them all."""

import math
from collections.abc import Iterator
from itertools import islice

from scheduler.draft import Draft
from scheduler.model import Run

MOST_GPUS = 128
MOST_NODES = 24
RUNS_SCORED = 256
POORLY_PLACED_BELOW = 0.93  # of a job's best speed


def choose(draft: Draft) -> int:
    """Nodes with new jobs, with free GPUs and with the slowest runs, then the next in turn."""
    cluster = draft.cluster
    if cluster.gpus <= MOST_GPUS and cluster.online.bit_count() <= MOST_NODES:
        return cluster.online
    tour = _tour(draft)
    # Each source of nodes may fill the neighbourhood up to a share.
    sources = (
        (0.35, ([slot.node for slot in slots] for slots in draft.placed.values())),
        (0.55, _with_free_gpus(draft)),
        (0.75, ([slot.node for slot in run.slots] for run in _most_slowed(draft, tour))),
        (1.0, ([name] for name in tour)),
    )
    nodes = gpus = 0
    for share, groups in sources:
        for names in groups:
            if gpus >= share * MOST_GPUS or nodes.bit_count() >= share * MOST_NODES:
                break
            new = cluster.mask(names) & cluster.online & ~nodes
            if new.bit_count() <= MOST_NODES // 2:
                nodes |= new
                gpus += sum(len(node.gpus) for node in cluster.each(new))
    return nodes


def may_move(draft: Draft, run: Run) -> bool:
    """Whether the run may be moved, now or after its minimum run time. A share never is."""
    is_loose = run.job.resumable and not run.stopping and run.gpus > 0
    return (
        is_loose
        and not run.job.request.is_shared
        and draft.uses("moves")
        and draft.is_in_place(run)
    )


def _tour(draft: Draft) -> list[str]:
    """The nodes that are next in turn. Steps of the golden ratio mix types and racks."""
    nodes = draft.cluster.nodes
    count = len(nodes)
    stride = next(n for n in range(int(count * 0.382), 2 * count) if math.gcd(n, count) == 1)
    first = draft.memory.balancings * MOST_NODES // 2
    return [nodes[(first + n) * stride % count].name for n in range(min(count, 4 * MOST_NODES))]


def _with_free_gpus(draft: Draft) -> Iterator[list[str]]:
    """Nodes with free GPUs: the emptiest first, alternating between types."""
    for gpus in range(draft.cluster.widest, 0, -1):
        for by_number in draft.free.with_free.values():
            yield from ([node.name] for node in islice(draft.cluster.each(by_number[gpus]), 2))


def _most_slowed(draft: Draft, nodes: list[str]) -> list[Run]:
    movable = islice((run for run in draft.runs_on(nodes) if may_move(draft, run)), RUNS_SCORED)
    old_enough = (run for run in movable if draft.preemptible_at(run) <= draft.now)
    slowed = [run for run in old_enough if draft.relative_speed(run) < POORLY_PLACED_BELOW]
    return sorted(slowed, key=draft.relative_speed)
