"""A simulation's input (`Trace`, `Rules`) and output (`Result`)."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from scheduler.gpu_shares import WHOLE_GPU
from scheduler.history import History
from scheduler.model import Request, Team, User
from scheduler.speeds import Speeds


@dataclass(frozen=True, slots=True)
class TraceJob:
    id: int
    arrival_s: float
    request: Request
    speeds: Speeds  # the truth; jobs of one workload share one object
    work: float  # in the unit of `speeds`
    workload: str = ""  # runs of one owner's that are alike; "" if the trace does not say
    team: str = "default"
    user: str = "default"
    time_limit_s: float | None = None
    resumable: bool = False
    interruptible: bool = False
    priority: int = 0
    waited_s: float | None = None  # in reality, if the trace says
    reported_work: float | None = None  # the total of its progress; None if it shows none
    succeeded: bool = True
    limit_is_default: bool = False
    overruns: bool = False  # it really ran past its time limit: by its grace, or in continuations


@dataclass(frozen=True, slots=True)
class Trace:
    jobs: tuple[TraceJob, ...]
    skipped: int = 0  # rows that are valid but cannot be replayed
    teams: Mapping[str, Team] = field(default_factory=dict)
    user_caps: Mapping[str, int] = field(default_factory=dict)
    users: Mapping[str, User] = field(default_factory=dict)
    history: History = field(default_factory=History)  # what had ended before its first job came

    def with_resumable(self, resumable: bool) -> "Trace":
        """With every job resumable, or with none that may be stopped."""
        jobs = (replace(job, resumable=resumable, interruptible=resumable) for job in self.jobs)
        return replace(self, jobs=tuple(jobs))


@dataclass(frozen=True, slots=True)
class Rules:
    """The simulated world, the same for every policy."""

    restart_cost_s: float = 30.0  # held without progress, at every start but the first
    ignore_placement: bool = False  # packed speeds wherever a job lands
    stop_s: float = 0.0  # from the signal to the GPUs being free
    oracle: bool = False  # the policy is told true speeds and lengths, and not what it could learn


@dataclass(frozen=True, slots=True)
class SimAttempt:
    """One run of a simulated job."""

    start_s: float
    end_s: float
    placement: tuple[tuple[str, int], ...]  # node and GPU count
    share: int = WHOLE_GPU  # thousandths of each GPU


@dataclass(frozen=True, slots=True)
class JobResult:
    job: TraceJob
    attempts: tuple[SimAttempt, ...]
    alone_s: float  # on its fastest type and count, packed, on the empty cluster
    expected_s: float  # the same, averaged over the types by their share of the cluster
    communication_s: float  # what being spread cost it, against packed on the same GPUs


@dataclass(frozen=True, slots=True)
class Moment:
    """The cluster from this time until the next moment. A share counts as its part of a GPU."""

    at_s: float
    held_by_team: Mapping[str, float]
    waiting_by_team: Mapping[str, float]  # GPUs that queued jobs need at least
    waiting_jobs: int
    free_gpus: float


@dataclass(frozen=True, slots=True)
class Result:
    policy: str
    gpus: int
    jobs: tuple[JobResult, ...]  # those that finished
    skipped: int  # the trace's, and jobs that could never run on this cluster
    timeline: tuple[Moment, ...]
    solver_runs: int = 0
    solver_fallbacks: int = 0
