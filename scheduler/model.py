"""What the scheduler is told, and what it answers."""

from collections.abc import Mapping
from dataclasses import dataclass, field

# Cards report a little less than their label: an "80 GB" H100 has 79.6 GiB.
GPU_MEMORY_TOLERANCE = 0.99


@dataclass(frozen=True, slots=True)
class Gpu:
    uuid: str
    type: str
    memory_mib: int | None
    link_group: str = ""  # GPUs that NVLink joins share one
    is_mig: bool = False
    in_service: bool = True


@dataclass(frozen=True, slots=True)
class Node:
    name: str
    gpus: tuple[Gpu, ...]
    cpus: int
    memory_mib: int
    rack: str = ""
    online: bool = True
    needs_account: bool = False
    only_account: str = ""

    def serves(self, account: str) -> bool:
        """Whether it may run jobs for the owner of this Unix account ("" for none)."""
        if self.only_account:
            return account == self.only_account
        return bool(account) or not self.needs_account


@dataclass(frozen=True, slots=True)
class Request:
    gpu_counts: tuple[int, ...] = (1,)
    nodes: int | None = None
    distributed: bool = False
    gpu_types: frozenset[str] = frozenset()
    min_gpu_memory_mib: int = 0
    cpus: int | None = None  # for each node; None is in proportion to the GPUs
    memory_mib: int | None = None
    account: str = ""

    def accepts(self, gpu: Gpu) -> bool:
        if self.gpu_types:
            if gpu.type not in self.gpu_types:
                return False
        elif gpu.is_mig and max(self.gpu_counts) > 1:
            return False  # MIG instances are cut off from each other: several only by name
        return (gpu.memory_mib or 0) >= self.min_gpu_memory_mib * GPU_MEMORY_TOLERANCE


@dataclass(frozen=True, slots=True)
class Job:
    id: int
    team: str
    user: str
    request: Request
    submitted_at: float = 0.0


@dataclass(frozen=True, slots=True)
class Slot:
    """What one worker holds on its node."""

    node: str
    gpus: tuple[str, ...]
    cpus: int
    memory_mib: int


@dataclass(frozen=True, slots=True)
class Placement:
    job: int
    team: str
    user: str
    slots: tuple[Slot, ...]

    @property
    def gpu_count(self) -> int:
        return sum(len(slot.gpus) for slot in self.slots)


@dataclass(frozen=True, slots=True)
class Team:
    weight: float = 1.0
    guaranteed_gpus: int = 0
    max_gpus: int | None = None


@dataclass(frozen=True, slots=True)
class Snapshot:
    nodes: tuple[Node, ...]
    queue: tuple[Job, ...] = ()
    running: tuple[Placement, ...] = ()
    teams: Mapping[str, Team] = field(default_factory=dict)
    user_caps: Mapping[str, int] = field(default_factory=dict)
    # Decayed GPU-seconds by (team, user).
    usage: Mapping[tuple[str, str], float] = field(default_factory=dict)

    def team(self, name: str) -> Team:
        return self.teams.get(name) or Team()


@dataclass(frozen=True, slots=True)
class Policy:
    half_life_s: float = 7 * 86400


@dataclass(frozen=True, slots=True)
class Reason:
    code: str
    text: str


@dataclass(frozen=True, slots=True)
class Plan:
    starts: tuple[Placement, ...]
    waiting: Mapping[int, Reason]
