"""Fragmentation Gradient Descent (Weng et al., ATC 2023), to compare with on any list."""

import random
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from benchmarks.packing.openb import Pod
from scheduler.gpu_shares import WHOLE_GPU
from scheduler.model import Node, Request, Slot

COVERED = 0.95  # it is told the commonest shapes that cover so many of the pods
STEPS = 100  # of its score

Numbers = NDArray[np.int64]


class _Nodes:
    def __init__(self, nodes: Sequence[Node], pods: Sequence[Pod]) -> None:
        self.cpus = np.array([node.cpus for node in nodes])
        self.memory_mib = np.array([node.memory_mib for node in nodes])
        self.types = np.array([node.gpus[0].type if node.gpus else "" for node in nodes])
        sizes = np.array([len(node.gpus) for node in nodes])
        self.free = (np.arange(sizes.max()) < sizes[:, None]) * WHOLE_GPU
        shapes = Counter((r.least, r.share, r.cpus or 0, r.gpu_types) for _, r in pods)
        common, counts = zip(*shapes.most_common(), strict=True)
        number = int(np.searchsorted(np.cumsum(counts), COVERED * len(pods))) + 1
        gpus, shares, cpus, types = zip(*common[:number], strict=True)
        self._gpus, self._cpus = np.array(gpus), np.array(cpus)
        each = np.array([share or WHOLE_GPU for share in shares])
        self._shares, self._share_of = np.unique(each, return_inverse=True)
        weights = np.array(counts[:number]) / sum(counts[:number]) * (self._gpus > 0)
        self._weights = np.array([self._suit(each) for each in types]).T * weights

    def _suit(self, types: frozenset[str]) -> NDArray[np.bool_]:
        return np.isin(self.types, sorted(types)) | (not types)

    def _waste(self, rows: Numbers, free: Numbers, cpus: Numbers) -> NDArray[np.float64]:
        """The free thousandths of each node that a pod drawn from the mix could not use."""
        enough = free[:, :, None] >= self._shares
        usable = (free[:, :, None] * enough).sum(axis=1)[:, self._share_of]
        fits = (enough.sum(axis=1)[:, self._share_of] >= self._gpus) & (cpus[:, None] >= self._cpus)
        return np.asarray(free.sum(axis=1) - (usable * fits * self._weights[rows]).sum(axis=1))

    def scores(self, request: Request, rows: Numbers) -> tuple[Numbers, Numbers]:
        """For each of these nodes its score, -1 if the pod does not fit, and a share's GPU."""
        share, free = request.share or WHOLE_GPU, self.free[rows]
        cpus = self.cpus[rows] - (request.cpus or 0)
        fits = (cpus >= 0) & (self.memory_mib[rows] >= (request.memory_mib or 0))
        fits &= self._suit(request.gpu_types)[rows] & ((free >= share).sum(axis=1) >= request.least)
        able = (free >= share) & fits[:, None] if request.share else fits[:, None]
        row, gpu = able.nonzero()
        after = free[row]
        if request.share:
            after[np.arange(len(row)), gpu] -= share
        else:
            after[(after == WHOLE_GPU) & ((after == WHOLE_GPU).cumsum(axis=1) <= request.least)] = 0
        before = self._waste(rows, free, self.cpus[rows])
        growth = self._waste(rows[row], after, cpus[row]) - before[row]
        scores = np.full(able.shape, -1)
        scores[row, gpu] = STEPS / (1 + np.exp(growth / WHOLE_GPU)) + 1e-9
        return scores.max(axis=1), scores.argmax(axis=1)


def by_fgd(nodes: Sequence[Node], pods: Sequence[Pod]) -> Iterator[Slot | None]:
    """Each pod goes where the waste grows least. Ties go by one shuffled order of the nodes."""
    nodes = random.Random(0).sample(nodes, len(nodes))
    state, changed_at = _Nodes(nodes, pods), np.zeros(len(nodes), int)
    known: dict[Request, tuple[int, Numbers, Numbers]] = {}  # when scored, the scores, the GPUs
    for now, (_, request) in enumerate(pods, 1):
        since, scores, gpus = known.get(request) or (0, changed_at.copy(), changed_at.copy())
        (rows,) = (changed_at >= since).nonzero()
        scores[rows], gpus[rows] = state.scores(request, rows)
        known[request] = now, scores, gpus
        if scores[best := int(scores.argmax())] < 0:
            yield None
            continue
        whole = (state.free[best] == WHOLE_GPU).nonzero()[0][: request.least]
        taken = [gpus[best]] if request.share else list(whole)
        share, host = request.share or WHOLE_GPU, (request.cpus or 0, request.memory_mib or 0)
        state.free[best, taken] -= share
        state.cpus[best] -= host[0]
        state.memory_mib[best] -= host[1]
        changed_at[best] = now
        yield Slot(nodes[best].name, tuple(nodes[best].gpus[i].uuid for i in taken), *host, share)
