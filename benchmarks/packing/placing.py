"""Place pods one at a time. Nothing leaves, and a pod that does not fit is dropped."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from benchmarks.packing.openb import Pod
from scheduler.cycle import decide
from scheduler.gpu_shares import WHOLE_GPU
from scheduler.model import Job, Node, Policy, Run, Slot, Snapshot


def by_scheduler(nodes: Sequence[Node], pods: Iterable[Pod]) -> Iterator[Slot | None]:
    """Each pod is a job, for which the default policy runs one round."""
    snapshot, policy = Snapshot(tuple(nodes)), Policy()
    for number, pod in enumerate(pods, 1):
        job = Job(number, "", "", pod.request)
        plan = decide(replace(snapshot, queue=(job,)), policy, with_reasons=False)
        started = tuple(Run(job, start.slots) for start in plan.starts)
        snapshot = replace(snapshot, running=snapshot.running + started, memory=plan.memory)
        yield started[0].slots[0] if started else None


def by_best_fit(nodes: Sequence[Node], pods: Iterable[Pod]) -> Iterator[Slot | None]:
    """The baseline: the node with the least CPUs and GPUs left, and there the fullest GPUs."""
    cpus = np.array([node.cpus for node in nodes])
    memory_mib = np.array([node.memory_mib for node in nodes])
    types = np.array([node.gpus[0].type if node.gpus else "" for node in nodes])
    sizes = np.array([len(node.gpus) for node in nodes])
    free = (np.arange(sizes.max())[:, None] < sizes) * WHOLE_GPU
    most_cpus = max(cpus.max(), 1)
    for _, request in pods:
        share, host = request.share or WHOLE_GPU, (request.cpus or 0, request.memory_mib or 0)
        fits = (cpus >= host[0]) & (memory_mib >= host[1])
        fits &= (free >= share).sum(axis=0) >= request.least
        if request.gpu_types:
            fits &= np.isin(types, sorted(request.gpu_types))
        if not fits.any():
            yield None
            continue
        left = cpus / most_cpus + free.mean(axis=0) / WHOLE_GPU
        best = int(np.where(fits, left, np.inf).argmin())
        fullest = [i for i in free[:, best].argsort(kind="stable") if free[i, best] >= share]
        taken = fullest[: request.least]
        free[taken, best] -= share
        cpus[best], memory_mib[best] = cpus[best] - host[0], memory_mib[best] - host[1]
        yield Slot(nodes[best].name, tuple(nodes[best].gpus[i].uuid for i in taken), *host, share)
