"""What the running jobs hold, added up. Each round only adds the difference from the last."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TypeVar

from scheduler.changes import went_and_came
from scheduler.gpu_shares import WHOLE_GPU
from scheduler.model import Job, Request, Run, Slots
from scheduler.placement.cluster import ANY, Cluster
from scheduler.placement.ledger import Ledger

Member = tuple[str, str]  # team and user
K = TypeVar("K")


class Tally(dict[K, int]):
    """Counts that are 0 until set. A `Counter` takes several times as long to make."""

    def __missing__(self, key: K) -> int:
        return 0


def is_firm(job: Job, short_s: float) -> bool:
    """Whether its GPUs cannot be taken back soon: it may not be preempted, and is not short."""
    if job.interruptible or job.resumable:
        return False
    return job.time_limit_s is None or job.time_limit_s > short_s


def by_kind(cluster: Cluster, slots: Slots) -> list[tuple[str, int]]:
    """The thousandths of a GPU in one job's slots: in all (ANY), and of each type."""
    types, share = cluster.types_in(slots), slots[0].share if slots else 0
    of_each = [(kind, types.count(kind) * share) for kind in set(types) if kind]
    return [(ANY, len(types) * share), *of_each]


class Holdings:
    """GPUs are counted in thousandths. Stopping runs are only in `runs` and `on_node`.

    Threads share it, so it never changes.
    """

    def __init__(self, cluster: Cluster, short_s: float) -> None:
        self.cluster, self.short_s = cluster, short_s
        self._running: tuple[Run, ...] = ()
        self.runs: dict[int, Run] = {}  # by job, in the snapshot's order
        self.stopping = 0  # runs
        self.free = Ledger.without(cluster)
        self.on_node: dict[str, Mapping[int, Run]] = {}  # only nodes in use
        self.gpus: dict[Member, int] = defaultdict(int)  # only those who run a job
        self.growth: dict[Member, int] = defaultdict(int)  # more GPUs that their jobs could use
        self.of_team: dict[tuple[str, str], int] = defaultdict(int)  # by team and kind
        self.firm: dict[tuple[str, str], int] = defaultdict(int)
        self.resumable = self.shared = 0  # runs
        self.requests: dict[Request, int] = {}  # how many runs made each
        self._runs: dict[Member, int] = defaultdict(int)

    def of(self, running: Sequence[Run]) -> "Holdings":
        if running is self._running:
            return self
        new = object.__new__(Holdings)
        vars(new).update(vars(self), _running=tuple(running))
        went, came = went_and_came(self._running, running)
        if not went and new._running[: len(self._running)] == self._running:
            new.runs = self.runs | {run.job.id: run for run in came} if came else self.runs
        else:
            new.runs = {run.job.id: run for run in running}
        if not went and not came:
            return new
        new.on_node, new._runs = self.on_node.copy(), self._runs.copy()
        new.gpus, new.growth = self.gpus.copy(), self.growth.copy()
        new.of_team, new.firm = self.of_team.copy(), self.firm.copy()
        new.free, new.requests = self.free.copy(), self.requests.copy()
        for sign, runs in ((-1, went), (1, came)):
            for run in runs:
                new.stopping += sign * run.stopping
                if not run.stopping:
                    new._add(run, sign)
        new._file_by_node(went, came)
        return new

    def _file_by_node(self, went: list[Run], came: list[Run]) -> None:
        names = {slot.node for run in went + came for slot in run.slots}
        touched = {name: dict(self.on_node.pop(name, {})) for name in names}
        for run in went:
            for slot in run.slots:
                touched[slot.node].pop(run.job.id, None)
        for run in came:
            for slot in run.slots:
                touched[slot.node][run.job.id] = run
        for name, there in touched.items():
            if there:
                self.on_node[name] = there
            self.free.reset(name, [run for run in there.values() if not run.stopping])

    def _add(self, run: Run, sign: int) -> None:
        job, member = run.job, (run.job.team, run.job.user)
        self._runs[member] += sign
        if runs := self.requests.pop(job.request, 0) + sign:
            self.requests[job.request] = runs
        self.gpus[member] += sign * run.thousandths
        self.shared += sign * job.request.is_shared
        if job.resumable:
            self.resumable += sign
            self.growth[member] += sign * max(job.request.most - run.gpus, 0) * WHOLE_GPU
        if not self._runs[member]:
            del self._runs[member], self.gpus[member]
            self.growth.pop(member, None)
        for kind, gpus in by_kind(self.cluster, run.slots):
            self.of_team[job.team, kind] += sign * gpus
            if is_firm(job, self.short_s):
                self.firm[job.team, kind] += sign * gpus


_latest: list[Holdings] = []


def holdings(cluster: Cluster, running: Sequence[Run], short_s: float) -> Holdings:
    known = next((h for h in _latest if h.cluster is cluster and h.short_s == short_s), None)
    _latest[:] = [found := (known or Holdings(cluster, short_s)).of(running)]
    return found
