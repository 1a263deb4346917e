"""The scheduler's input (`Snapshot`) and output (`Plan`).

Times are seconds on the caller's clock.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache

from scheduler.gpu_shares import WHOLE_GPU, Sharing, share_for
from scheduler.history import History
from scheduler.speeds import Profile

# Each is the name of a module in `policies/`, with the line that users see.
POLICIES = {
    "default": "Fair shares, learned speeds, reservations, and moves that pay.",
    "fifo": "Strictly first come, first served.",
    "backfill": "Fair share with a reservation and backfill, as Slurm.",
    "tiresias": "Least GPU time first, in two queues.",
    "gavel": "Max-min fairness over GPU types, in rounds of 6 minutes.",
    "hops": "Latency ratio and an ILP over placements, without teams or preemption.",
    "dally": "Delay scheduling by network tier, without teams.",
}
MECHANISMS = (
    *("speeds", "latency_ratio", "ilp", "moves", "delay"),
    *("fill", "reservation", "backfill", "reclaim", "exploration"),
    *("patience", "likely_guests", "overtaking", "pauses"),
)

# Cards report less than their label: with ECC on, a "24 GB" A10G has 22.5 GiB, and a "16 GB" T4 15.
GPU_MEMORY_TOLERANCE = 0.93
ALL_CPUS = -1  # as a request's `cpus`: the whole node, whatever its size
OWN_NODES = "own nodes"  # a feature that every node outside a pool has


@dataclass(frozen=True, slots=True)
class Gpu:
    uuid: str
    type: str
    memory_mib: int | None
    link_group: str = ""  # GPUs that NVLink joins share one
    is_mig: bool = False
    in_service: bool = True


@dataclass(frozen=True, slots=True)
class Outside:
    """What is held on a node by jobs that were submitted to its pool's own scheduler."""

    gpus: frozenset[str]
    cpus: int
    memory_mib: int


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
    speed: float = 1.0  # against other servers with the same GPU type
    features: frozenset[str] = frozenset()  # what its agent can do
    pool: str = ""  # the Slurm cluster that it is part of; a job stays within one pool
    outside: Outside | None = None
    is_shunned: bool = False  # we avoid it, though its pool's scheduler would use it
    admins_only: bool = False  # its jobs can read the portal's own data
    sharing: Sharing = "team"  # whose jobs may be on one of its GPUs together

    def has(self, feature: str) -> bool:
        """Whether the node has this feature. "a|b" means either."""
        choices = feature.split("|")
        return not self.features.isdisjoint(choices) or (not self.pool and OWN_NODES in choices)

    def serves(self, account: str) -> bool:
        """Whether it may run jobs for the owner of this Unix account ("" for none)."""
        if self.only_account:
            return account == self.only_account
        return bool(account) or not self.needs_account


@dataclass(frozen=True, slots=True)
class Request:
    """The resources that a job asks for."""

    gpu_counts: tuple[int, ...] = (1,)
    nodes: int | None = None
    distributed: bool = False
    gpu_types: frozenset[str] = frozenset()
    min_gpu_memory_mib: int = 0
    cpus: int | None = None  # for each node; None is in proportion to the GPUs
    memory_mib: int | None = None
    account: str = ""
    only_nodes: frozenset[str] = frozenset()
    excluded_nodes: frozenset[str] = frozenset()
    features: frozenset[str] = frozenset()
    by_member: bool = False  # submitted without an admin's rights
    whole_nodes: bool = False  # each node gives all the GPUs that it has and the job accepts
    # A part of one GPU, in thousandths or else by its memory. `gpu_counts` is then (1,).
    share: int = 0
    share_memory_mib: int = 0
    team: str = ""  # of a share, which decides whose GPUs it may join; its `Job` fills it in
    # Worked out once, since every round looks at every job.
    least: int = field(init=False, compare=False, repr=False)
    most: int = field(init=False, compare=False, repr=False)
    is_shared: bool = field(init=False, compare=False, repr=False)
    # A key that is equal for requests which accept the same GPUs on the same nodes.
    suitability: object = field(init=False, compare=False, repr=False)
    _hash: int = field(init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "least", min(self.gpu_counts))
        object.__setattr__(self, "most", max(self.gpu_counts))
        object.__setattr__(self, "is_shared", bool(self.share or self.share_memory_mib))
        where = self.account, self.by_member, self.only_nodes, self.excluded_nodes, self.features
        size = self.min_gpu_memory_mib, self.share_memory_mib, self.most > 1, self.is_shared
        object.__setattr__(self, "suitability", (self.gpu_types, *size, *where))
        host = self.cpus, self.memory_mib, self.nodes, self.distributed, self.whole_nodes
        gpus = self.gpu_counts, self.share, self.team
        object.__setattr__(self, "_hash", hash((gpus, self.suitability, host)))

    def __hash__(self) -> int:
        return self._hash

    def share_of(self, gpu: Gpu) -> int:
        """The thousandths of this GPU that it would hold. Over WHOLE_GPU, if it is too small."""
        if self.share_memory_mib:
            return share_for(self.share_memory_mib, gpu.memory_mib or 0)
        return self.share or WHOLE_GPU

    def may_use(self, node: Node) -> bool:
        if (node.admins_only and self.by_member) or (self.is_shared and node.sharing == "never"):
            return False
        if node.name in self.excluded_nodes or not all(map(node.has, self.features)):
            return False
        return node.serves(self.account) and (not self.only_nodes or node.name in self.only_nodes)

    def accepts(self, gpu: Gpu) -> bool:
        if self.gpu_types:
            if gpu.type not in self.gpu_types:
                return False
        elif gpu.is_mig and self.most > 1:
            return False  # MIG instances cannot talk to each other, so several must be named
        if self.share_memory_mib and self.share_of(gpu) > WHOLE_GPU:
            return False
        return (gpu.memory_mib or 0) >= self.min_gpu_memory_mib * GPU_MEMORY_TOLERANCE


@lru_cache(maxsize=4096)  # so that equal requests stay one object, which compares faster
def _of_team(request: Request, team: str) -> Request:
    return replace(request, team=team)


@dataclass(frozen=True, slots=True)
class Job:
    id: int
    team: str
    user: str
    request: Request
    submitted_at: float = 0.0
    time_limit_s: float | None = None
    priority: int = 0  # among its owner's jobs only
    resumable: bool = False
    interruptible: bool = False
    profile: Profile = field(default_factory=Profile)
    # The number of its earlier attempts, and their run time.
    attempts: int = 0
    ran_s: float = 0.0
    limit_is_default: bool = False  # an admin's longest run, which says nothing of this job
    revision: int = 0  # each edit raises it
    workload: str = ""  # equal for its owner's jobs that do the same work

    def __post_init__(self) -> None:
        if self.request.is_shared and self.request.team != self.team:
            object.__setattr__(self, "request", _of_team(self.request, self.team))

    @property
    def has_own_limit(self) -> bool:
        return self.time_limit_s is not None and not self.limit_is_default


@dataclass(frozen=True, slots=True)
class Slot:
    """What one worker holds on its node."""

    node: str
    gpus: tuple[str, ...]
    cpus: int
    memory_mib: int
    share: int = WHOLE_GPU  # thousandths of each of its GPUs
    team: str = ""  # of a share; its `Run` fills it in


Slots = tuple[Slot, ...]


def gpu_count(slots: Iterable[Slot]) -> int:
    return sum([len(slot.gpus) for slot in slots])


def gpu_thousandths(slots: Iterable[Slot]) -> int:
    return sum([len(slot.gpus) * slot.share for slot in slots])


@dataclass(frozen=True, slots=True)
class Placement:
    job: int
    slots: Slots


@dataclass(frozen=True, slots=True)
class Run:
    """A job that holds its slots."""

    job: Job
    slots: Slots
    started_at: float = 0.0
    measured_at: float = 0.0  # when `job.profile.done` was measured
    stopping: bool = False
    gpus: int = field(init=False, compare=False)  # a share counts as one
    thousandths: int = field(init=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "gpus", gpu_count(self.slots))
        object.__setattr__(self, "thousandths", gpu_thousandths(self.slots))
        if self.job.request.is_shared:
            slots = tuple([replace(slot, team=self.job.team) for slot in self.slots])
            object.__setattr__(self, "slots", slots)


@dataclass(frozen=True, slots=True)
class Team:
    weight: float = 1.0
    guaranteed_gpus: int = 0
    max_gpus: int | None = None
    guaranteed_by_type: Mapping[str, int] = field(default_factory=dict)
    max_by_type: Mapping[str, int] = field(default_factory=dict)
    out_of_budget: bool = False

    @property
    def guarantee(self) -> int:
        """Its whole guarantee, which includes the guarantees by type."""
        return max(self.guaranteed_gpus, sum(self.guaranteed_by_type.values()))


@dataclass(frozen=True, slots=True)
class User:
    guaranteed_gpus: int = 0  # out of what their team gets
    max_by_type: Mapping[str, int] = field(default_factory=dict)
    out_of_budget: bool = False


@dataclass(frozen=True, slots=True)
class BookingWindow:
    """GPUs that an admin has booked for a team or, with no team, for maintenance."""

    label: str  # such as "maintenance from ... to ..."
    team: str | None
    start: float
    end: float
    gpus: frozenset[str]
    nodes: frozenset[str] = frozenset()  # those that are booked whole, CPUs included

    def covers(self, slots: "Slots") -> bool:
        """Whether any part of these slots is booked."""
        return any(s.node in self.nodes or not self.gpus.isdisjoint(s.gpus) for s in slots)


@dataclass(frozen=True, slots=True)
class Reservation:
    """Slots that the scheduler keeps for a waiting job as they come free."""

    job: int
    slots: Slots
    after: tuple[int, ...]  # the jobs that it waits for; any other on its GPUs is a guest
    made_at: float


@dataclass(frozen=True, slots=True)
class TimeShares:
    """The state of the `gavel` policy. Figures are by job and GPU type."""

    round_at: float
    solved_at: float
    solved_for: int
    due: Mapping[int, Mapping[str, float]]
    rounds_had: Mapping[int, Mapping[str, float]]


@dataclass(frozen=True, slots=True)
class Memory:
    """What one round hands to the next. Losing it costs time, never safety.

    The portal stores it as JSON under these field names.
    """

    promises: tuple[Placement, ...] = ()  # slots that a stop is freeing for a job
    reservations: tuple[Reservation, ...] = ()
    revisions: Mapping[int, int] = field(default_factory=dict)  # of the jobs in these two, if not 0
    declined_at: Mapping[int, float] = field(default_factory=dict)  # first refused scattered GPUs
    waits_s: Mapping[str, tuple[float, ...]] = field(default_factory=dict)  # past delays
    balanced_for: int = 0  # a hash of the jobs that the last rebalancing saw
    balanced_at: float = 0.0
    balance_at: float | None = None
    balancings: int = 0
    time_shares: TimeShares | None = None


@dataclass(frozen=True, slots=True)
class Snapshot:
    nodes: tuple[Node, ...]
    queue: tuple[Job, ...] = ()
    running: tuple[Run, ...] = ()
    teams: Mapping[str, Team] = field(default_factory=dict)
    user_caps: Mapping[str, int] = field(default_factory=dict)
    # Decayed GPU-seconds by (team, user), each priced by its type.
    usage: Mapping[tuple[str, str], float] = field(default_factory=dict)
    now: float = 0.0
    memory: Memory = Memory()
    users: Mapping[str, User] = field(default_factory=dict)  # only those with settings
    windows: tuple[BookingWindow, ...] = ()
    history: History = field(default_factory=History, compare=False)

    def team(self, name: str) -> Team:
        return self.teams.get(name) or _ORDINARY_TEAM

    def user(self, name: str) -> User:
        return self.users.get(name) or _ORDINARY_USER


_ORDINARY_TEAM, _ORDINARY_USER = Team(), User()


@dataclass(frozen=True, slots=True)
class Policy:
    """A policy's name, and the settings that it runs with."""

    name: str = "default"
    half_life_s: float = 7 * 86400
    min_run_s: float = 300.0  # before which no job is preempted
    restart_cost_s: float = 30.0
    short_s: float = 900.0  # any job with a time limit this short may borrow
    solver_limit_s: float = 2.0  # only a backstop: the solver is limited by work done
    # The default policy's mechanisms that are switched off, to measure what each buys.
    without: frozenset[str] = frozenset()
    # Whether a distributed job waits for GPUs that are close together: "auto", "always", "never",
    # or "blind", which does not even prefer them.
    delay: str = "auto"


@dataclass(frozen=True, slots=True)
class Reason:
    code: str
    text: str


@dataclass(frozen=True, slots=True)
class Stop:
    job: int
    for_job: int  # the job itself, if it is only moved
    text: str


@dataclass(frozen=True, slots=True)
class Plan:
    starts: tuple[Placement, ...] = ()
    waiting: Mapping[int, Reason] = field(default_factory=dict)
    stops: tuple[Stop, ...] = ()
    memory: Memory = Memory()
    wake_at: float | None = None  # when time alone may change the answer
    solver_runs: int = 0
    solver_fallbacks: int = 0
