"""The overview of the cluster that all pages and browsers share. It holds nothing private."""

import pickle
import re
import time
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, fields, replace
from datetime import datetime
from functools import lru_cache
from statistics import fmean
from typing import Any, NamedTuple
from zlib import crc32

from django.db.models import Count, Max, QuerySet
from django.utils import timezone
from django.utils.functional import cached_property

from agents.protocol.messages import Sample
from portal.backends import base as backends
from portal.cluster import agent_versions
from portal.cluster import queries as inventory
from portal.cluster.models import Gpu, Node, NodeState, OutsideJob, Sharing
from portal.jobs.models import PLACED, GpuClaim, Hold, Job, JobEvent, State, Worker
from portal.monitoring.speeds.queries import server_speeds
from portal.monitoring.telemetry import live
from portal.scheduling import snapshot
from portal.scheduling.bookings import queries as bookings
from portal.scheduling.models import SchedulerOptions
from scheduler.explanations import fragmentation
from scheduler.gpu_shares import WHOLE_GPU, memory_of
from scheduler.learned_speeds import ServerSpeed
from scheduler.model import BookingWindow, Snapshot
from scheduler.placement.ledger import Ledger

MANY_CLAIMS = 500
_BLANK = Sample()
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
        return _unclaimed(self.holders, self.outside_jobs)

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
        return _free_in_shared(self.gpus)


def _unclaimed(holders: Holders, outside_jobs: Iterable[OutsideJob]) -> int:
    held = sum(each.share for each in holders) + sum(job.share for job in outside_jobs)
    return max(WHOLE_GPU - held, 0)


def _free_in_shared(gpus: Iterable[GpuView]) -> int:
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
        held = HeldBy(Counter(), Counter())
        for holder in (holder for gpu in self.gpus for holder in gpu.holders):
            held.team[holder.team] += holder.share
            held.owner[holder.owner] += holder.share
        return held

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


class _CachedView(NamedTuple):
    node: Node
    facts: object
    view: NodeView


_views: dict[int, _CachedView] = {}  # most nodes look as they did a second ago


def build() -> Overview:
    now, nodes = timezone.now(), inventory.current_nodes()
    # Read first: if a job moves while we read the rest, the next version differs.
    last_event = JobEvent.objects.aggregate(last=Max("id"))["last"] or 0
    state, _ = snapshot.load(nodes, now, usage={}, with_speeds=False)
    is_paused, rooms = bool(SchedulerOptions.current().paused_at), Ledger.free(state).rooms
    found = fragmentation.measure(state, snapshot.policy(), is_paused, _passed_over(state))
    holders, speeds, reserved = holders_by_gpu(), server_speeds(), reserved_gpus(state.windows)
    stranded, views = {**found.stranded, **found.slivers}, []
    for node in nodes:
        room = rooms.get(node.name)
        free = (room.cpus, room.memory_mib) if room else (0, 0)
        gpus = [
            (holders.get(gpu.pk, ()), reserved.get(gpu.uuid, ""), stranded.get(gpu.uuid))
            for gpu in node.cards
        ]
        facts, was = (node.state, free, speeds.get(node.name), gpus), _views.get(node.pk)
        if was is None or was.node is not node or was.facts != facts:
            was = _views[node.pk] = _CachedView(node, facts, _node_view(node, *facts[1:]))
        views.append(was.view)
    views.sort(key=lambda view: (_natural(view.rack), _natural(view.name)))
    counts = dict(_counts())
    in_pool_queues = len(backends.queued(now)) if any(node.pool for node in nodes) else 0
    return Overview(
        at=now,
        nodes=tuple(views),
        types=_types(views, found),
        queued_jobs=counts.pop(State.QUEUED, 0) + in_pool_queues,
        running_jobs=max(sum(counts.values()) - in_pool_queues, 0),
        last_event=last_event,
        values=live.values(node.pk for node in nodes),
    )


def _node_view(
    node: Node,
    free: tuple[int, int],
    speed: ServerSpeed | None,
    gpus: list[tuple[Holders, str, fragmentation.Stranded | None]],
) -> NodeView:
    view = NodeView(
        name=node.name,
        rack=node.rack,
        state=node.shown_state,
        simulated=node.simulated,
        cpus=node.cpus,
        free_cpus=free[0],
        memory_mib=node.memory_mib,
        free_memory_mib=free[1],
        problem=node.problem,
        unknown_workers=node.unknown_workers,
        out_because=node.out_because,
        speed=speed,
        examined_at=node.examined_at,
        agent_version=node.agent_version,
        agent_is_behind=agent_versions.is_behind(node),
        sharing=node.shown_sharing.value,
        gpus=tuple(
            gpu_view(node, gpu, holders, None, reserved_for, stranded)
            for gpu, (holders, reserved_for, stranded) in zip(node.cards, gpus, strict=True)
        ),
    )
    return replace(view, version=crc32(repr(view).encode()))


def _passed_over(state: Snapshot) -> set[int]:
    """The jobs that the next round will not start, even if they fit."""
    codes = dict(_held_by_policy()) if state.queue else {}
    # What is kept for a team that takes its guarantee back is stored nowhere, and looks free.
    return {job.id for job in state.queue} if "reclaiming" in codes.values() else set(codes)


def _held_by_policy() -> QuerySet[Job, tuple[int, str]]:
    codes = "policy_order", "awaiting_placement", "reclaiming"
    jobs = Job.objects.filter(state=State.QUEUED, hold=Hold.NONE, reason_code__in=codes)
    return jobs.order_by().values_list("pk", "reason_code")


def _counts() -> QuerySet[Job, tuple[str, int]]:
    jobs = Job.objects.filter(state__in=(State.QUEUED, *PLACED), is_sweep=False)
    return jobs.order_by().values_list("state").annotate(Count("pk"))


def holders_by_gpu(nodes: Iterable[Node] | None = None) -> dict[int, Holders]:
    held = GpuClaim.objects.filter(ended_at=None).order_by()
    if nodes is not None:
        held = held.filter(gpu__in=[gpu.pk for node in nodes for gpu in node.cards])
    claims = list(held.values_list("gpu", "worker", "share"))
    # The join is the costly part, and among many jobs only a new name would change its answer.
    known = _known_holders(int(time.monotonic() // 60)) if len(claims) > MANY_CLAIMS else {}
    unknown = {worker: share for _, worker, share in claims if worker not in known}
    for worker, job, name, index, owner, team in _holders(list(unknown)) if unknown else ():
        name = Job.display_name(job, name, index)
        known[worker] = Holder(job, name, owner, team, unknown[worker])
    found: dict[int, Holders] = {}
    for gpu, worker, _ in sorted(claims):
        found[gpu] = (*found.get(gpu, ()), known[worker])
    return found


@lru_cache(maxsize=1)
def _known_holders(_minute: int) -> dict[int, Holder]:
    return {}


def _holders(workers: list[int]) -> QuerySet[Worker, Any]:
    names = "id", "given_name", "task_index", "owner__username", "team__name"
    rows = Worker.objects.filter(pk__in=workers).order_by()
    return rows.values_list("pk", *(f"attempt__job__{name}" for name in names))


def reserved_gpus(windows: Iterable[BookingWindow] | None = None) -> dict[str, str]:
    """For what each is reserved now."""
    now = timezone.now()
    coming = bookings.windows(now) if windows is None else windows
    return {uuid: w.label for w in coming if w.start <= now.timestamp() for uuid in w.gpus}


def gpu_view(
    node: Node,
    gpu: Gpu,
    holders: Holders,
    sample: Sample | None,
    reserved_for: str,
    stranded: fragmentation.Stranded | None = None,
) -> GpuView:
    outside_jobs = node.outside_jobs_on(gpu.index) if node.pool else ()
    if holders:  # a job that cannot be there beside ours has ended, or is ours
        room = _unclaimed(holders, ())
        outside_jobs = tuple(job for job in outside_jobs if job.share <= room)
    is_shunned = bool(node.pool) and node.as_scheduled[True].is_shunned
    is_drained = gpu.drain_reason or node.is_out or is_shunned
    not_ready = "" if is_drained else gpu.not_ready
    states = {
        "missing": gpu.missing_since,
        "quarantined": gpu.quarantined_for,
        "faulty": gpu.fault,
        "held": holders or outside_jobs,
        "unreachable": node.shown_state not in (NodeState.ONLINE, "drained") or not_ready,
        "drained": is_drained,
        "occupied": gpu.outsiders or node.unknown_workers,
        "reserved": reserved_for,
        "free": True,
    }
    state = next(name for name, applies in states.items() if applies)
    free_share = WHOLE_GPU * (state == "free")
    if state == "held" and node.sharing != Sharing.NEVER:
        if_idle = next(name for name, applies in states.items() if applies and name != "held")
        free_share = _unclaimed(holders, outside_jobs) * (if_idle == "free")
    outside = "A process that no job started is on it." if gpu.outsiders else ""
    booked = reserved_for and f"For {reserved_for}."
    note = gpu.fault or gpu.drain_reason or not_ready or outside or booked
    if node.pool and state in ("drained", "unreachable") and not note:
        shunned = f"{node.scheduler_name} cannot avoid the GPU beside it that is out."
        note = node.out_because or shunned * is_shunned
    return GpuView(
        *(
            gpu.uuid,
            gpu.index,
            gpu.type,
            gpu.model,
            gpu.memory_mib,
            bool(gpu.parent_uuid),
            gpu.link_group,
        ),
        *(
            state,
            note,
            holders,
            stranded if free_share else None,
            sample or _BLANK,
            outside_jobs,
            free_share,
        ),
    )


def _types(nodes: Iterable[NodeView], found: fragmentation.Fragmentation) -> tuple[TypeView, ...]:
    by_type = defaultdict(list)
    for node in nodes:
        for gpu in node.gpus:
            by_type[gpu.type].append(gpu)
    openings = {opening.gpu_type: opening for opening in found.openings}
    views = []
    for name, gpus in sorted(by_type.items()):
        opening = openings.get(name) or fragmentation.Opening(name, 0, "", 0)
        views.append(
            TypeView(
                type=name,
                memory_mib=min((gpu.memory_mib for gpu in gpus if gpu.memory_mib), default=None),
                total=len(gpus),
                free=sum(gpu.state == "free" for gpu in gpus),
                held=sum(gpu.state == "held" for gpu in gpus),
                shared=sum(gpu.is_shared and gpu.state == "held" for gpu in gpus),
                free_in_shared=_free_in_shared(gpus),
                reserved=sum(gpu.state == "reserved" for gpu in gpus),
                drained=sum(gpu.state == "drained" for gpu in gpus),
                occupied=sum(gpu.state == "occupied" for gpu in gpus),
                largest_on_one_node=opening.on_one_node,
                largest_node=opening.node if opening.on_one_node else None,
                largest_spread=opening.spread,
            )
        )
    return tuple(views)


@lru_cache(maxsize=20_000)
def _natural(name: str) -> str:
    """So that node-2 comes before node-10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), name)
