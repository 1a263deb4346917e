"""Whose each process on a GPU is, and so what each job uses of a card that it shares."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from agents.protocol.messages import GpuProcess, Sample, ShareUse
from agents.supervisor import processes
from agents.supervisor.journal import Order
from agents.supervisor.runtimes import engine

OUTSIDE = ""  # in place of a worker's key


@dataclass(frozen=True)
class Use:
    shown: ShareUse
    least_mib: int  # of its processes whose memory is known


class Owners:
    """For one reading. NVML numbers processes as the node does, whatever their PID namespace."""

    def __init__(self, folder: Path, orders: Mapping[str, Order]) -> None:
        self._folder, self._orders = folder, orders
        self._known: dict[int, str | None] = {}

    def of(self, pid: int) -> str | None:
        """Its worker's key, or OUTSIDE. None if the process is not seen."""
        if pid not in self._known:
            key = processes.worker_of(pid, self._folder)
            if key == OUTSIDE:
                # In this order: one that has left since NVML saw it is no outsider either.
                key = self._in_docker.get(pid) or (OUTSIDE if processes.is_alive(pid) else None)
            self._known[pid] = key
        return self._known[pid]

    @cached_property
    def _in_docker(self) -> dict[int, str]:
        keys = (key for key, order in self._orders.items() if order.uses_docker)
        return {pid: key for key in keys for pid in engine.pids_of(self._folder / key)}

    def with_outsiders_marked(self, sample: Sample) -> Sample:
        if not sample.processes:
            return sample
        marked = tuple(
            each.model_copy(update={"is_outside": True}) if self.of(each.pid) == OUTSIDE else each
            for each in sample.processes
        )
        return sample.model_copy(update={"processes": marked})

    def use_of(self, key: str, sample: Sample, card_mib: int | None) -> Use:
        listed = sample.processes or ()
        own = [process for process in listed if self.of(process.pid) == key]
        # Those that cannot be seen may be all of this job's, as when the agent is in a container.
        if sample.processes is None or (not own and any(self.of(p.pid) is None for p in listed)):
            return Use(ShareUse(utilization=0 if sample.utilization == 0 else None), 0)
        sizes = [p.memory_mib for p in own if p.memory_mib is not None]
        sizes = [size for size in sizes if size <= (card_mib or size)]  # more is a driver's error
        memory_mib = sum(sizes) if len(sizes) == len(own) else None
        shown = ShareUse(utilization=_utilization(own, sample), memory_used_mib=memory_mib)
        return Use(shown, sum(sizes))


def _utilization(own: list[GpuProcess], card: Sample) -> float | None:
    if not own or card.utilization == 0:
        return 0
    if len(own) == len(card.processes or ()) and card.utilization is not None:
        return card.utilization
    loads = [process.utilization for process in own if process.utilization is not None]
    return min(sum(loads), 100) if len(loads) == len(own) else None
