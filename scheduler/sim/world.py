"""A simulated cluster with its own clock.

It calls `decide` at each event, and carries out the plan.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from scheduler.cycle import decide
from scheduler.fairness import fairshare
from scheduler.fairness.amounts import thousandths
from scheduler.fairness.fairshare import Member
from scheduler.gpu_shares import WHOLE_GPU
from scheduler.model import Job, Placement, Plan, Policy, Run, Snapshot
from scheduler.placement.cluster import index
from scheduler.speeds import Profile, Speeds, price


@dataclass(slots=True, eq=False)
class SimJob:
    """A simulated job: its true speeds and work, and in `job` what the scheduler is told."""

    job: Job
    speeds: Speeds
    work: float  # may be infinite
    done: float = 0.0  # before its present attempt
    overruns: bool = False  # it is known to have run past its time limit, so it does here too
    past: list[tuple[Run, float]] = field(
        default_factory=list
    )  # earlier runs, with their end times
    run: Run | None = None
    rate: float = 0.0
    working_from: float = 0.0  # when its restart is over
    ends_at: float = math.inf


class World:
    def __init__(
        self, snapshot: Snapshot, policy: Policy, restart_cost_s: float, stop_s: float
    ) -> None:
        self._snapshot, self._policy = snapshot, policy
        self._restart_cost_s, self._stop_s = restart_cost_s, stop_s
        self.cluster, self.now = index(snapshot.nodes), snapshot.now
        self.jobs: dict[int, SimJob] = {}
        self.queue: dict[int, Job] = {}
        self.running: dict[int, Run] = {}
        self.plan = Plan(memory=snapshot.memory)
        self.held_by_team: dict[str, int] = {}  # thousandths of a GPU; only teams that hold some
        self.waiting_by_team: dict[str, int] = {}  # what their queued jobs need at least
        self._ends: list[tuple[float, int]] = []
        self._usage = snapshot.usage
        self._priced_gpus_held: dict[Member, float] = defaultdict(float)

    def submit(self, sim_job: SimJob) -> None:
        self.jobs[sim_job.job.id] = sim_job
        self.queue[sim_job.job.id] = sim_job.job
        _add(self.waiting_by_team, sim_job.job.team, self._least(sim_job.job))

    def adopt(self, sim_job: SimJob, run: Run, working_from: float) -> None:
        """Add a job that is running. Its `done` is as of `working_from`."""
        job = sim_job.job
        self.jobs[job.id], self.running[job.id] = sim_job, run
        self._hold(run, 1)
        sim_job.run, sim_job.working_from = run, working_from
        sim_job.rate = self.cluster.rate(sim_job.speeds, run.slots)
        left_s = (sim_job.work - sim_job.done) / sim_job.rate if sim_job.rate else math.inf
        limit_at = math.inf if sim_job.overruns else run.started_at + (job.time_limit_s or math.inf)
        self._end_at(sim_job, max(min(working_from + left_s, limit_at), self.now))
        if run.stopping:
            self._end_at(sim_job, self.now + self._stop_s)

    def tell(self, sim_job: SimJob, profile: Profile, is_fresh: bool = False) -> None:
        """Change what the scheduler knows of the job. If `is_fresh`, its progress is as of now."""
        sim_job.job = replace(sim_job.job, profile=profile)
        if sim_job.run:
            measured_at = (
                max(self.now, sim_job.working_from) if is_fresh else sim_job.run.measured_at
            )
            sim_job.run = self.running[sim_job.job.id] = replace(
                sim_job.run, job=sim_job.job, measured_at=measured_at
            )
        else:
            self.queue[sim_job.job.id] = sim_job.job

    def tell_server_speeds(self, factors: Mapping[str, float]) -> None:
        """Change what the scheduler believes of the nodes. Jobs still run at the true speeds."""
        nodes = (replace(node, speed=factors.get(node.name, 1.0)) for node in self._snapshot.nodes)
        self._snapshot = replace(self._snapshot, nodes=tuple(nodes))

    def done(self, sim_job: SimJob) -> float:
        if sim_job.run is None or sim_job.run.stopping:
            return sim_job.done
        return sim_job.done + sim_job.rate * max(self.now - sim_job.working_from, 0)

    def next_end_at(self) -> float:
        while self._ends:
            at, number = self._ends[0]
            if (sim_job := self.jobs.get(number)) and sim_job.run and sim_job.ends_at == at:
                return at
            heapq.heappop(self._ends)
        return math.inf

    def next_event_at(self) -> float:
        return min(self.next_end_at(), self.plan.wake_at or math.inf)

    def advance(self, to: float) -> list[SimJob]:
        """Move the clock on, no further than the next event. Returns the jobs that finished."""
        kept = fairshare.decay(to - self.now, self._policy)
        added = fairshare.decayed_seconds(self.now, to, to, self._policy)
        if to > self.now:
            usage = {member: used * kept for member, used in self._usage.items()}
            for member, gpus in self._priced_gpus_held.items():
                if gpus:
                    usage[member] = usage.get(member, 0.0) + gpus * added
            self._usage = usage
        self.now, finished = to, []
        while self.next_end_at() <= to:
            sim_job = self.jobs[heapq.heappop(self._ends)[1]]
            if self._release(sim_job):
                finished.append(self.jobs.pop(sim_job.job.id))
        return finished

    def snapshot(self) -> Snapshot:
        """All that the scheduler is told."""
        return replace(
            self._snapshot,
            queue=tuple(self.queue.values()),
            running=tuple(self.running.values()),
            usage=self._usage,
            now=self.now,
            memory=self.plan.memory,
        )

    def schedule(self) -> Plan:
        self.plan = decide(self.snapshot(), self._policy, with_reasons=False)
        for start in self.plan.starts:
            self._start(start)
        for stop in self.plan.stops:
            self._stop(self.jobs[stop.job])
        return self.plan

    def clear_windows(self) -> None:
        """Stop interruptible jobs on others' bookings that have begun, as the portal does."""
        for window in (w for w in self._snapshot.windows if w.start <= self.now < w.end):
            for run in list(self.running.values()):
                is_guest = run.job.interruptible and run.job.team != window.team
                if is_guest and not run.stopping and window.covers(run.slots):
                    self._stop(self.jobs[run.job.id])

    def _least(self, job: Job) -> int:
        return thousandths(self.cluster, job.request, job.request.least)

    def _hold(self, run: Run, sign: int) -> None:
        _add(self.held_by_team, run.job.team, sign * run.thousandths)
        priced = sum(map(price, self.cluster.types_in(run.slots)))
        of_each = run.thousandths / (run.gpus * WHOLE_GPU or 1)
        self._priced_gpus_held[run.job.team, run.job.user] += sign * priced * of_each

    def _start(self, start: Placement) -> None:
        job = self.queue.pop(start.job)
        _add(self.waiting_by_team, job.team, -self._least(job))
        working_from = self.now + (self._restart_cost_s if job.attempts else 0)
        self.adopt(self.jobs[job.id], Run(job, start.slots, self.now, working_from), working_from)

    def _stop(self, sim_job: SimJob) -> None:
        assert sim_job.run
        sim_job.done = self.done(sim_job) if sim_job.job.resumable else 0.0
        sim_job.run = self.running[sim_job.job.id] = replace(sim_job.run, stopping=True)
        self._end_at(sim_job, self.now + self._stop_s)

    def _end_at(self, sim_job: SimJob, at: float) -> None:
        sim_job.ends_at = at
        if at < math.inf:
            heapq.heappush(self._ends, (at, sim_job.job.id))

    def _release(self, sim_job: SimJob) -> bool:
        """End the job's run. True if the job is finished, and False if it is queued again."""
        job, run = sim_job.job, self.running.pop(sim_job.job.id)
        sim_job.run = None
        self._hold(run, -1)
        sim_job.past.append((run, self.now))
        if not run.stopping or sim_job.done >= sim_job.work:
            return True
        sim_job.job = replace(
            job,
            attempts=job.attempts + 1,
            ran_s=job.ran_s + self.now - run.started_at,
            profile=replace(job.profile, done=sim_job.done),
        )
        self.submit(sim_job)
        return False


def _add(gpus_by_team: dict[str, int], team: str, gpus: int) -> None:
    if total := gpus_by_team.pop(team, 0) + gpus:
        gpus_by_team[team] = total
