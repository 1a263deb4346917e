"""The overview of the cluster that all pages and browsers share. It holds nothing private."""

import pickle
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from datetime import datetime
from itertools import chain
from statistics import fmean
from typing import Any, NamedTuple
from zlib import crc32

from django.utils.functional import cached_property

from agents.protocol.messages import Sample
from portal.cluster.models import OutsideJob, Sharing
from portal.monitoring.telemetry import live
from scheduler.explanations import fragmentation
from scheduler.gpu_shares import WHOLE_GPU, memory_of
from scheduler.learned_speeds import ServerSpeed

STATES = "free, held, reserved, occupied, drained, faulty, missing, quarantined or unreachable"


@dataclass(frozen=True)
class Holder:
    job: int
    name: str
    owner: str
    team: str
    share: int = WHOLE_GPU  # thousandths


Holders = tuple[Holder, ...]  # of one GPU, the earliest first


@dataclass(frozen=True)
class GpuView:
    uuid: str
    index: int
    type: str
    model: str
    memory_mib: int | None
    is_mig: bool
    link_group: str
    state: str  # one of STATES
    note: str  # why it is out of service
    holders: Holders
    stranded: fragmentation.Stranded | None  # a free one, or the free part of a shared one
    sample: Sample = field(repr=False, compare=False)
    outside_jobs: tuple[OutsideJob, ...] = ()
    free_share: int = 0  # the thousandths that a new job could get

    @property
    def is_shared(self) -> bool:
        held = self.holders or self.outside_jobs
        return bool(held) and held[0].share < WHOLE_GPU

    @property
    def outside_job(self) -> OutsideJob | None:
        return self.outside_jobs[0] if self.outside_jobs else None

    @property
    def unclaimed(self) -> int:
        """Thousandths, whether or not a job could get them."""
        return unclaimed(self.holders, self.outside_jobs)

    @property
    def holders_with_memory(self) -> list[tuple[Holder, int | None]]:
        """Each with the MiB that its share allows. None for a whole GPU."""
        size = self.memory_mib if self.is_shared else None
        return [(each, memory_of(each.share, size) if size else None) for each in self.holders]

    @property
    def is_faulty(self) -> bool:
        return self.state in ("missing", "quarantined", "faulty")


@dataclass(frozen=True)
class NodeView:
    name: str
    rack: str
    state: str
    simulated: bool
    cpus: int
    free_cpus: int
    memory_mib: int
    free_memory_mib: int
    problem: str
    unknown_workers: int
    out_because: str
    speed: ServerSpeed | None
    gpus: tuple[GpuView, ...]
    examined_at: datetime | None = None  # so that its open page is fetched again
    agent_version: str = ""
    agent_is_behind: bool = False
    sharing: str = Sharing.TEAM
    version: int = 0

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickled once, and unpickled once in each process, until it changes."""
        return _unpickle, (self.name, self._pickled)

    @cached_property
    def _pickled(self) -> bytes:
        return pickle.dumps([getattr(self, each.name) for each in fields(self)])

    @cached_property
    def faulty_gpus(self) -> list[GpuView]:
        return [gpu for gpu in self.gpus if gpu.is_faulty]

    @cached_property
    def types(self) -> dict[str, int]:
        return dict(Counter(gpu.type for gpu in self.gpus))

    @cached_property
    def free_gpus(self) -> int:
        return sum(gpu.state == "free" for gpu in self.gpus)

    @cached_property
    def occupied_gpus(self) -> int:
        return sum(gpu.state == "occupied" for gpu in self.gpus)

    @cached_property
    def free_in_shared(self) -> int:
        return free_in_shared(self.gpus)


def unclaimed(holders: Holders, outside_jobs: Iterable[OutsideJob]) -> int:
    held = sum(each.share for each in holders) + sum(job.share for job in outside_jobs)
    return max(WHOLE_GPU - held, 0)


def free_in_shared(gpus: Iterable[GpuView]) -> int:
    return sum(gpu.free_share for gpu in gpus if gpu.state == "held")


_unpickled: dict[str, tuple[bytes, NodeView]] = {}


def _unpickle(name: str, pickled: bytes) -> NodeView:
    known = _unpickled.get(name)
    if known is None or known[0] != pickled:
        known = _unpickled[name] = pickled, NodeView(*pickle.loads(pickled))
    return known[1]


@dataclass(frozen=True)
class TypeView:
    type: str
    memory_mib: int | None
    total: int
    free: int
    held: int  # whole or in part
    shared: int  # of those, the ones held in shares
    free_in_shared: int  # thousandths
    reserved: int  # idle, in a reservation or in maintenance that has begun
    drained: int  # these two are among those out of service
    occupied: int
    largest_on_one_node: int
    largest_node: str | None
    largest_spread: int

    @property
    def out_of_service(self) -> int:
        """In any other state."""
        return self.total - self.free - self.held - self.reserved

    @property
    def down(self) -> int:
        """Faulty, missing, quarantined or unreachable."""
        return self.out_of_service - self.drained - self.occupied


class HeldBy(NamedTuple):
    """Thousandths of a GPU, by name."""

    team: Counter[str]
    owner: Counter[str]


def added_up(of_each_gpu: Iterable[Holders]) -> HeldBy:
    held = HeldBy(Counter(), Counter())
    for holder in chain.from_iterable(of_each_gpu):
        held.team[holder.team] += holder.share
        held.owner[holder.owner] += holder.share
    return held


@dataclass(frozen=True)
class Overview:
    at: datetime
    nodes: tuple[NodeView, ...]
    types: tuple[TypeView, ...]
    queued_jobs: int
    running_jobs: int
    last_event: int
    values: dict[str, live.Values]  # by GPU; the views' own samples are blank

    def __getstate__(self) -> dict[str, Any]:
        """Without `gpus`, which would pickle each of them a second time."""
        return {name: value for name, value in vars(self).items() if name != "gpus"}

    @cached_property
    def gpus(self) -> list[GpuView]:
        return [gpu for node in self.nodes for gpu in node.gpus]

    @cached_property
    def held_by(self) -> HeldBy:
        return added_up(gpu.holders for gpu in self.gpus)

    @cached_property
    def outside_schedulers(self) -> list[str]:
        """Those whose own jobs hold GPUs."""
        return sorted({gpu.outside_job.scheduler for gpu in self.gpus if gpu.outside_job})

    @cached_property
    def stranded(self) -> dict[str, int]:
        """The wholly free GPUs that no waiting job can use, by cause."""
        found = Counter(gpu.stranded.cause for gpu in self.gpus if gpu.stranded and not gpu.holders)
        return {cause: found[cause] for cause in fragmentation.CAUSES}

    @cached_property
    def slivers(self) -> list[GpuView]:
        """The shared GPUs whose free part no waiting job can use."""
        return [gpu for gpu in self.gpus if gpu.stranded and gpu.holders]

    @cached_property
    def in_slivers(self) -> dict[str, int]:
        """Thousandths, by cause."""
        found = dict.fromkeys(fragmentation.CAUSES, 0)
        for gpu in self.gpus:
            if gpu.stranded and gpu.holders:
                found[gpu.stranded.cause] += gpu.free_share
        return found

    @property
    def free_in_shared(self) -> int:
        return sum(kind.free_in_shared for kind in self.types)

    @cached_property
    def totals(self) -> dict[str, float | None]:
        gpus = self.gpus
        known = [load for load in map(self.utilization, gpus) if load is not None]
        return {
            "gpus": len(gpus),
            "held": sum(kind.held for kind in self.types),
            "free": sum(kind.free for kind in self.types),
            "stranded": sum(self.stranded.values()),
            "queued_jobs": self.queued_jobs,
            "utilization": round(fmean(known), 1) if known else None,
        }

    @property
    def reserved_gpus(self) -> int:
        return sum(kind.reserved for kind in self.types)

    @property
    def gpus_out_of_service(self) -> int:
        return sum(kind.out_of_service for kind in self.types)

    @cached_property
    def by_name(self) -> dict[str, NodeView]:
        return {node.name: node for node in self.nodes}

    @property
    def version(self) -> int:
        """Differs when anything does but the live values."""
        facts = self.types, self.queued_jobs, self.running_jobs, self.last_event
        return crc32(repr((facts, [node.version for node in self.nodes])).encode())

    def utilization(self, gpu: GpuView) -> float | None:
        return self.values.get(gpu.uuid, (None,))[0]
