"""Nodes and partitions in Slurm's terms."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import cached_property

from django.conf import settings

from agents.protocol.slurm_syntax.hostranges import order
from portal.cluster import queries as inventory
from portal.cluster.models import Node, NodeState
from portal.jobs import external_jobs
from portal.jobs.models import GpuClaim, Worker
from portal.jobs.sbatch.models import Kind, SlurmName
from portal.slurm_commands import spelling
from portal.slurm_commands.call import Call
from portal.slurm_commands.records import DEFAULT_PARTITION
from scheduler.gpu_shares import WHOLE_GPU
from scheduler.model import GPU_MEMORY_TOLERANCE


@dataclass
class Host:
    node: Node
    features: list[str] = field(default_factory=list)
    partitions: list[str] = field(default_factory=list)
    used_cpus: int = 0
    used_mib: int = 0
    used_gpus: set[int] = field(default_factory=set)  # by index; a shared one is not free either
    shared: Counter[int] = field(default_factory=Counter)  # thousandths in shares, by index

    @cached_property
    def gpus(self) -> Counter[str]:
        return Counter(gpu.type for gpu in self.node.cards)

    @property
    def gres(self) -> str:
        return ",".join(f"gpu:{kind}:{n}" for kind, n in self.gpus.items()) or spelling.NULL

    def used_of(self, kind: str) -> list[int]:
        return [g.index for g in self.node.cards if g.type == kind and g.index in self.used_gpus]

    def hold(self, index: int, share: int) -> None:
        self.used_gpus.add(index)
        if share < WHOLE_GPU:
            self.shared[index] += share

    @property
    def used_shards(self) -> Counter[str]:
        found = Counter[str]()
        for gpu in self.node.cards if self.shared else ():
            found[gpu.type] += spelling.in_shards(self.shared[gpu.index], self.node)
        return +found

    @property
    def gres_used(self) -> str:
        used = {kind: self.used_of(kind) for kind in self.gpus}
        parts = [f"gpu:{k}:{len(v)}(IDX:{spelling.ranges(v) or 'N/A'})" for k, v in used.items()]
        for kind, count in self.used_shards.items():
            indices = spelling.ranges(filter(self.shared.get, used[kind]))
            parts.append(f"shard:{kind}:{count}(IDX:{indices})")
        return ",".join(parts) or "gpu:0"

    @property
    def load(self) -> str:
        """As in Slurm, by its CPUs."""
        if not (self.used_cpus or self.used_gpus):
            return "idle"
        return "allocated" if self.used_cpus >= self.node.cpus else "mixed"

    @cached_property
    def state(self) -> str:
        if self.node.state != NodeState.ONLINE:
            return "down*"
        if self.node.pool_condition == "down":
            return "down"
        if self.node.is_out:
            return "drained" if self.load == "idle" else "draining"
        return self.load

    @property
    def is_out(self) -> bool:
        return self.state != self.load

    @property
    def reason(self) -> str:
        return self.node.out_because or ("Not responding" if self.state == "down*" else "none")

    def fits(self, name: SlurmName) -> bool:
        least_mib = (name.min_gpu_memory_gib or 0) * 1024 * GPU_MEMORY_TOLERANCE
        return not (name.gpu_types or least_mib) or any(
            gpu.type in (name.gpu_types or [gpu.type]) and (gpu.memory_mib or 0) >= least_mib
            for gpu in self.node.cards
        )


def hosts() -> list[Host]:
    found = {node.pk: Host(node) for node in inventory.current_nodes()}
    names = list(SlurmName.objects.filter(kind__in=(Kind.PARTITION, Kind.CONSTRAINT)))
    for host in found.values():
        own = [name for name in names if host.fits(name)]
        of = {kind: [name.name for name in own if name.kind == kind] for kind in Kind}
        host.features = [*dict.fromkeys([*host.gpus, *of[Kind.CONSTRAINT]])]
        host.partitions = [*dict.fromkeys([DEFAULT_PARTITION, *of[Kind.PARTITION], *host.gpus])]
        for job in host.node.outside_jobs:
            host.used_cpus += job.cpus
            host.used_mib += job.memory_mib
            for index in job.gpus:
                host.hold(index, job.share)
    working = Worker.objects.filter(released_at=None, node__in=found)
    for relation in external_jobs.relations():
        working = working.exclude(**{f"attempt__{relation}__is_placed": False})
    for node, cpus, mib in working.values_list("node", "cpus", "memory_mib"):
        found[node].used_cpus += cpus
        found[node].used_mib += mib
    claims = GpuClaim.objects.filter(ended_at=None, gpu__node__in=found)
    for node, index, share in claims.values_list("gpu__node", "gpu__index", "share"):
        found[node].hold(index, share)
    return sorted(found.values(), key=lambda host: order(host.node.name))


def partitions(every: list[Host]) -> dict[str, list[Host]]:
    """The default one, which has every node; those that an admin has named; and each GPU type."""
    found = defaultdict[str, list[Host]](list, {DEFAULT_PARTITION: []})
    for host in every:
        for name in host.partitions:
            found[name].append(host)
    return dict(sorted(found.items(), key=lambda pair: (pair[0] != DEFAULT_PARTITION, pair[0])))


def longest_run_s(call: Call) -> int | None:
    """For the caller, in their first team."""
    limits = [settings.MAX_TIME_LIMIT_S, call.user.max_time_limit_s]
    limits += [team.max_time_limit_s for team in call.user.own_teams[:1]]
    return min(filter(None, limits), default=None)
