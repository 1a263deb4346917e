"""The mix of jobs that have arrived, and what a placement takes from the next jobs like them.

It follows Fragmentation Gradient Descent (Weng et al., ATC 2023), but learns the mix, counts CPUs
and memory before they run out, and weighs a job by how few GPUs suit it.
"""

import math
from array import array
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
FED_BONUS = 0.3  # for free GPUs that all have CPUs and memory left, not just the next one
FED_SLACK = 1.3  # frugal jobs make up for hungry ones, so a small shortfall is none
SMALL_FIRST = (
    0.25  # a need's weight falls with this power of its size: small jobs fill what is left
)
GRAIN = 20  # thousandths of a GPU: losses closer than this are equal, and the tighter fit wins
REMEMBERED = 20_000
ORDINARY = Request()  # one such job is always expected, on every node with GPUs


# What a job needs of one node, as a row of floats: its weight, GPUs, CPUs and memory (0 for the
# default), then its thousandths of a GPU on each kind of node (0 where it cannot run there).
# Requests with equal needs count together.
Need = bytes


class Free(NamedTuple):
    """All that matters here of a room."""

    kind: int
    pieces: tuple[int, ...]  # in thousandths: the whole GPUs together, then each shared one
    cpus: int
    memory_mib: int
    cpus_for_a_gpu: int  # an ordinary job's default, of which it needs half
    memory_for_a_gpu_mib: int


class _Needs(dict[Request, Need | None]):
    """Each request's need on one cluster. None if no GPU is of use to it."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._sizes = [sum(len(n.gpus) for n in cluster.each(kind)) for kind in cluster.kinds]
        # Not ORDINARY's own need: it has no account, so most real nodes would not serve it.
        amounts = (WHOLE_GPU if size else 0 for size in self._sizes)
        self.ordinary: Need = array("d", (1, 1, 0, 0, *amounts)).tobytes()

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
        weight = sum(self._sizes) / suitable / (max(amounts) / WHOLE_GPU) ** SMALL_FIRST
        return array("d", (weight, gpus, cpus, request.memory_mib or 0, *amounts)).tobytes()

    def suits_all(self, need: Need) -> bool:
        return all(
            each or not size for each, size in zip(array("d", need)[4:], self._sizes, strict=True)
        )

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
        needs = _needs(self._cluster)
        jobs = {needs.ordinary: 1}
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
        return self.counts_only_gpus and all(map(_needs(self._cluster).suits_all, self._jobs))

    @cached_property
    def _common(self) -> NDArray[np.float64]:
        """A column for each of the commonest needs, weighted by its share of the jobs."""
        common = sorted(zip(self._jobs.values(), self._jobs, strict=True))[-MOST_NEEDS:]
        jobs, needs = zip(*common, strict=True)
        table = np.frombuffer(b"".join(needs)).reshape(len(needs), -1).T.copy()
        table[0] *= np.array(jobs) / sum(jobs)
        return table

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
        kind, least = self._cluster.kind_of[room.node.name], room.share(1)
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
            table = self._common[[0, 1, 2, 3, 4 + kind]]
            self._tables[kind] = table[:, table[4] > 0]
        return self._tables[kind]


def _worth(rooms: Sequence[Free], table: NDArray[np.float64]) -> list[float]:
    """The thousandths of a GPU in each room that a job drawn from the mix could use."""
    weight, gpus, cpus, memory_mib, amount = table
    pieces = np.array([piece for room in rooms for piece in room.pieces], float)[:, None]
    firsts = list(accumulate([len(room.pieces) for room in rooms[:-1]], initial=0))
    usable = np.add.reduceat(pieces * (pieces >= amount), firsts)

    # For how many such jobs the CPUs and memory are enough.
    free = np.array([room[2:] for room in rooms], float).T[:, :, None]
    default = amount / WHOLE_GPU / 2
    jobs = np.minimum(
        free[0] / np.where(cpus, cpus, free[2] * default),
        free[1] / np.where(memory_mib, memory_mib, free[3] * default),
    )
    fed = np.minimum(jobs * (FED_SLACK * amount) / np.maximum(usable, 1), 1)

    # For a job of several GPUs, each one beyond its need counts as much as its whole need. So a
    # GPU is never worth less on an emptier node, and empty nodes are begun last.
    usable = np.maximum(usable - (gpus - 1) * WHOLE_GPU, 0) * gpus
    worth = usable * (jobs >= 1) * (1 + FED_BONUS * fed)
    return list((worth * weight).sum(axis=1).tolist())
