"""The mix of jobs that have arrived, and what a placement takes from the next jobs like them.

It follows Fragmentation Gradient Descent (Weng et al., ATC 2023), but learns the mix, counts CPUs
and memory before they run out, and weighs a job by how few GPUs suit it.
"""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from scheduler.gpu_shares import WHOLE_GPU
from scheduler.model import ALL_CPUS, Gpu, Request
from scheduler.placement.cluster import Cluster
from scheduler.placement.room import Room

MOST_NEEDS = 128  # the commonest count; the rest are too rare to matter
ORDINARY_WEIGHT = 0.1  # a job of one GPU, with default CPUs and memory, is always expected
FED_BONUS = 0.3  # for free GPUs that all have CPUs and memory left, not just the next one
GRAIN = 20  # thousandths of a GPU: losses closer than this are equal, and the tighter fit wins
REMEMBERED = 20_000
_ORDINARY = Request()


class Need(NamedTuple):
    """What a job needs of one node. Requests with equal needs count together."""

    gpus: int
    cpus: int  # 0 for the default, as is the memory
    memory_mib: int
    amounts: tuple[int, ...]  # thousandths of a GPU on each kind of node; 0 where it cannot run
    scarcity: float  # all GPUs, over those that suit it


class Free(NamedTuple):
    """All that matters here of a room."""

    kind: int
    pieces: tuple[int, ...]  # in thousandths: the whole GPUs together, then each shared one
    cpus: int
    memory_mib: int
    cpus_for_a_gpu: int  # the least that an ordinary job starts with
    memory_for_a_gpu_mib: int


class _Needs(dict[Request, Need | None]):
    """Each request's need on one cluster. None if no GPU is of use to it."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._sizes = [sum(len(n.gpus) for n in cluster.each(kind)) for kind in cluster.kinds]

    def __missing__(self, request: Request) -> Need | None:
        if len(self) > REMEMBERED:
            self.clear()
        need = self[request] = self._work_out(request)
        return need

    def _work_out(self, request: Request) -> Need | None:
        cluster = self._cluster
        if not request.least or not cluster.widest:
            return None
        nodes = request.nodes or math.ceil(request.least / cluster.widest)
        gpus = math.ceil(request.least / nodes)
        amounts = tuple(gpus * self._share(request, kind) for kind in cluster.kinds)
        if not any(amounts):
            return None
        suitable = sum(size for size, amount in zip(self._sizes, amounts, strict=True) if amount)
        cpus = 0 if request.cpus == ALL_CPUS else request.cpus or 0
        return Need(gpus, cpus, request.memory_mib or 0, amounts, sum(self._sizes) / suitable)

    def _share(self, request: Request, kind: int) -> int:
        usable = (mask & kind for name, mask in self._cluster.suitable(request).items() if name)
        if node := next(self._cluster.each(max(usable, default=0)), None):
            return min(request.share_of(gpu) for gpu in node.gpus if request.accepts(gpu))
        return 0


_needs = lru_cache(maxsize=4)(_Needs)


class Mix:
    """`counts` say how many jobs make each request: the running ones, and the waiting ones."""

    def __init__(self, cluster: Cluster, *counts: Mapping[Request, int]) -> None:
        self._cluster, self._counts = cluster, counts
        self._tables: dict[int, NDArray[np.float64]] = {}
        self._worths: dict[Free, float] = {}

    @cached_property
    def _jobs(self) -> dict[Need, int]:
        needs, jobs = _needs(self._cluster), dict[Need, int]()
        for counts in self._counts:
            for request, number in counts.items():
                if need := needs[request]:
                    jobs[need] = jobs.get(need, 0) + number
        return jobs

    @cached_property
    def counts_only_gpus(self) -> bool:
        """Whether no job asks for a share, or names its CPUs or memory."""
        requests = (request for counts in self._counts for request in counts if request.least)
        return not any(r.cpus or r.memory_mib or r.is_shared for r in requests)

    @cached_property
    def says_nothing(self) -> bool:
        """Whether all jobs take whole GPUs of any kind. Then the tightest fit loses least."""
        return self.counts_only_gpus and all(need.scarcity == 1 for need in self._jobs)

    @cached_property
    def _weights(self) -> list[tuple[Need, float]]:
        common = sorted(zip(self._jobs.values(), self._jobs, strict=True))[-MOST_NEEDS:]
        total = sum(number for number, _ in common)
        weights = [(need, number / total * need.scarcity) for number, need in common]
        if ordinary := _needs(self._cluster)[_ORDINARY]:
            weights.append((ordinary, ORDINARY_WEIGHT))
        return weights

    def losses(
        self, request: Request, gpus: int, places: Sequence[tuple[Room, Gpu | None]]
    ) -> list[int]:
        """How much the request would take from later jobs in each place. A share names its GPU."""
        changes = [self._change(request, gpus, room, gpu) for room, gpu in places]
        worths, unknown = self._worths, dict[int, list[Free]]()
        for free in {free for change in changes for free in change if free not in worths}:
            unknown.setdefault(free.kind, []).append(free)
        for kind, rooms in unknown.items():
            worths.update(zip(rooms, _worth(rooms, self._table(kind)), strict=True))
        # The offset keeps an error in the last digit from splitting a tie.
        return [int((worths[old] - worths[new]) / GRAIN + 0.50001) for old, new in changes]

    def _change(
        self, request: Request, gpus: int, room: Room, gpu: Gpu | None
    ) -> tuple[Free, Free]:
        whole = len(room.gpus) * WHOLE_GPU
        parts = [card.free for card in room.shared.values() if card.free]
        kind, least = self._cluster.kind_of[room.node.name], room.least(_ORDINARY, 1)
        before = Free(kind, (whole, *parts), room.cpus, room.memory_mib, *least)
        if gpu is None:
            whole -= gpus * WHOLE_GPU
        elif card := room.shared.get(gpu.uuid):
            parts[parts.index(card.free)] -= request.share_of(gpu)
        else:
            whole -= WHOLE_GPU
            parts.append(WHOLE_GPU - request.share_of(gpu))
        cpus, memory_mib = room.grant(request, gpus)
        host = room.cpus - cpus, room.memory_mib - memory_mib
        return before, Free(kind, (whole, *parts), *host, *least)

    def _table(self, kind: int) -> NDArray[np.float64]:
        """A column for each need that this kind of node can meet."""
        if kind not in self._tables:
            needs = [
                (weight, need.amounts[kind], need.gpus, need.cpus, need.memory_mib)
                for need, weight in self._weights
                if need.amounts[kind]
            ]
            self._tables[kind] = np.array(needs, float).reshape(-1, 5).T.copy()
        return self._tables[kind]


def _worth(rooms: Sequence[Free], table: NDArray[np.float64]) -> list[float]:
    """The thousandths of a GPU in each room that a job drawn from the mix could use."""
    weight, amount, gpus, cpus, memory_mib = table
    pieces = np.array([piece for room in rooms for piece in room.pieces], float)[:, None]
    firsts = list(accumulate([len(room.pieces) for room in rooms[:-1]], initial=0))
    usable = np.add.reduceat(pieces * (pieces >= amount), firsts)

    # For how many such jobs the CPUs and memory are enough.
    free = np.array([room[2:] for room in rooms], float).T[:, :, None]
    default = amount / WHOLE_GPU
    jobs = np.minimum(
        free[0] / np.where(cpus, cpus, free[2] * default),
        free[1] / np.where(memory_mib, memory_mib, free[3] * default),
    )
    fed = np.minimum(jobs * amount / np.maximum(usable, 1), 1)

    # For a job of several GPUs, each one beyond its need counts as much as its whole need. So a
    # GPU is never worth less on an emptier node, and empty nodes are begun last.
    usable = np.maximum(usable - (gpus - 1) * WHOLE_GPU, 0) * gpus
    worth = usable * (jobs >= 1) * (1 + FED_BONUS * fed)
    return [float(each) for each in (worth * weight).sum(axis=1)]
