"""The one picture of the cluster that all pages and browsers share. It holds nothing private."""

import hashlib
import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime
from statistics import fmean

from django.core.cache import cache
from django.db.models import Max
from django.utils import timezone

from agents.protocol import Sample
from agents.slurm.messages import Holder as SlurmJob
from portal import bus
from portal.control import snapshot
from portal.inventory import queries as inventory
from portal.inventory.models import Gpu, Node, NodeState
from portal.jobs.models import PLACED, GpuClaim, Job, JobEvent, State
from portal.reservations import queries as reservations
from portal.speeds.learning import ServerSpeed
from portal.speeds.queries import server_speeds
from portal.telemetry import history, live
from scheduler import fragmentation
from scheduler.ledger import Ledger
from scheduler.model import Window

FRESH_S = 2
STATES = "free, held, reserved, occupied, drained, faulty, missing, quarantined or unreachable"


@dataclass(frozen=True)
class Holder:
    job: int
    name: str
    owner: str
    team: str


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
    holder: Holder | None
    stranded: fragmentation.Stranded | None
    sample: Sample = field(repr=False)  # the version, a hash of reprs, ignores live values
    slurm_job: SlurmJob | None = None  # a holder that was submitted to Slurm directly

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

    @property
    def types(self) -> dict[str, int]:
        return dict(Counter(gpu.type for gpu in self.gpus))

    @property
    def free_gpus(self) -> int:
        return sum(gpu.state == "free" for gpu in self.gpus)


@dataclass(frozen=True)
class TypeView:
    type: str
    memory_mib: int | None
    total: int
    free: int
    held: int
    largest_on_one_node: int
    largest_node: str | None
    largest_spread: int


@dataclass(frozen=True)
class Overview:
    at: datetime = field(repr=False)
    nodes: tuple[NodeView, ...]
    types: tuple[TypeView, ...]
    queued_jobs: int
    running_jobs: int
    last_event: int | None

    @property
    def gpus(self) -> list[GpuView]:
        return [gpu for node in self.nodes for gpu in node.gpus]

    @property
    def has_slurm_jobs(self) -> bool:
        return any(gpu.slurm_job for gpu in self.gpus)

    @property
    def stranded(self) -> dict[str, int]:
        found = Counter(gpu.stranded.cause for gpu in self.gpus if gpu.stranded)
        return {cause: found[cause] for cause in fragmentation.CAUSES}

    @property
    def totals(self) -> dict[str, float | None]:
        gpus = self.gpus
        known = [gpu.sample.utilization for gpu in gpus if gpu.sample.utilization is not None]
        return {
            "gpus": len(gpus),
            "held": sum(kind.held for kind in self.types),
            "free": sum(kind.free for kind in self.types),
            "stranded": sum(self.stranded.values()),
            "queued_jobs": self.queued_jobs,
            "utilization": round(fmean(known), 1) if known else None,
        }

    def message(self) -> str:
        """For browsers. They show the values, and reload the rest when `version` changes."""
        return json.dumps(
            {
                "at": self.at.timestamp(),
                "version": hashlib.sha256(repr(self).encode()).hexdigest()[:16],
                "totals": self.totals,
                "stranded": self.stranded,
                "gpus": {
                    gpu.uuid: [getattr(gpu.sample, m) for m in live.METRICS] for gpu in self.gpus
                },
            },
            separators=(",", ":"),
        )


def current() -> Overview:
    """At most FRESH_S old."""
    overview: Overview | None = cache.get("overview")
    return overview or build()


def publish() -> None:
    overview = build()
    cache.set("overview", overview, FRESH_S)
    history.record(history.CLUSTER, overview.at.timestamp(), {history.CLUSTER: overview.totals})
    bus.publish({bus.CLUSTER: overview.message()})


def build() -> Overview:
    now, nodes = timezone.now(), inventory.current_nodes()
    # Read first: if a job moves while we read the rest, the next version differs.
    last_event = JobEvent.objects.aggregate(last=Max("id"))["last"]
    state, _ = snapshot.load(nodes, now, usage={}, with_speeds=False)
    found, rooms = fragmentation.measure(state, snapshot.policy()), Ledger.free(state).rooms
    holders, samples = holders_by_gpu(), live.latest(node.pk for node in nodes)
    speeds, reserved = server_speeds(), reserved_gpus(state.windows)
    views = tuple(
        NodeView(
            name=node.name,
            rack=node.rack,
            state=node.shown_state,
            simulated=node.simulated,
            cpus=node.cpus,
            free_cpus=rooms[node.name].cpus if node.name in rooms else 0,
            memory_mib=node.memory_mib,
            free_memory_mib=rooms[node.name].memory_mib if node.name in rooms else 0,
            problem=node.problem,
            unknown_workers=node.unknown_workers,
            out_because=node.out_because,
            speed=speeds.get(node.name),
            gpus=tuple(
                gpu_view(
                    node,
                    gpu,
                    holders.get(gpu.pk),
                    samples.get(gpu.uuid),
                    reserved.get(gpu.uuid, ""),
                    found.stranded.get(gpu.uuid),
                )
                for gpu in node.gpus.all()
            ),
        )
        for node in sorted(nodes, key=lambda node: (_natural(node.rack), _natural(node.name)))
    )
    return Overview(
        at=now,
        nodes=views,
        types=_types(views, found),
        queued_jobs=Job.objects.filter(state=State.QUEUED, is_sweep=False).count(),
        running_jobs=Job.objects.filter(state__in=PLACED, is_sweep=False).count(),
        last_event=last_event,
    )


def holders_by_gpu() -> dict[int, Holder]:
    columns = (
        f"worker__attempt__job__{name}"
        for name in ("id", "given_name", "task_index", "owner__username", "team__name")
    )
    return {
        gpu: Holder(job, Job.display_name(job, name, index), owner, team)
        for gpu, job, name, index, owner, team in GpuClaim.objects.filter(
            ended_at=None
        ).values_list("gpu", *columns)
    }


def reserved_gpus(windows: Iterable[Window] | None = None) -> dict[str, str]:
    """For what each is reserved now."""
    now = timezone.now()
    coming = reservations.windows(now) if windows is None else windows
    return {uuid: w.label for w in coming if w.start <= now.timestamp() for uuid in w.gpus}


def gpu_view(
    node: Node,
    gpu: Gpu,
    holder: Holder | None,
    sample: Sample | None,
    reserved_for: str,
    stranded: fragmentation.Stranded | None = None,
) -> GpuView:
    slurm_job = None if holder else node.slurm_holders.get(gpu.index)
    is_shunned = bool(node.bridge_id) and node.as_scheduled[True].is_shunned
    states = {
        "missing": gpu.missing_since,
        "quarantined": gpu.quarantined_for,
        "faulty": gpu.fault,
        "held": holder or slurm_job,
        "unreachable": node.shown_state not in (NodeState.ONLINE, "drained"),
        "drained": gpu.drain_reason or node.is_out or is_shunned,
        "occupied": gpu.outsiders or node.unknown_workers,
        "reserved": reserved_for,
        "free": True,
    }
    state = next(name for name, applies in states.items() if applies)
    outside = "A process that no job started is on it." if gpu.outsiders else ""
    note = gpu.fault or gpu.drain_reason or outside or (reserved_for and f"For {reserved_for}.")
    if node.bridge_id and state in ("drained", "unreachable") and not note:
        note = node.out_because or "Slurm cannot avoid the GPU beside it that is out." * is_shunned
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
        *(state, note, holder, stranded, sample or Sample(), slurm_job),
    )


def _types(nodes: tuple[NodeView, ...], found: fragmentation.Fragmentation) -> tuple[TypeView, ...]:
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
                largest_on_one_node=opening.on_one_node,
                largest_node=opening.node if opening.on_one_node else None,
                largest_spread=opening.spread,
            )
        )
    return tuple(views)


def _natural(name: str) -> str:
    """So that node-2 comes before node-10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), name)
