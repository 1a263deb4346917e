"""What a replay tells the policy of each job. Nothing else in the simulator does.

`Oracle` tells the truth. `AsThePortal` tells what the portal would have learned by that moment,
with the portal's own code.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from scheduler import job_lengths, learned_speeds
from scheduler.learned_speeds import ServerSpeed, Workload
from scheduler.model import Job, Plan, Run
from scheduler.sim.model import TraceJob
from scheduler.sim.world import SimJob, World
from scheduler.speeds import Profile, Tier

FIRST_REPORT_S = 30.0  # of work, before a job shows its speed and its total
SERVERS_RATED_EVERY_S = 600.0
JOBS_TOLD_FOR_A_RUN = 20  # a large sweep hears of new speeds less often, as in the portal
_UNKNOWN = Workload()


class Oracle:
    """Tells each job's true speeds and length as it arrives."""

    def __init__(self, world: World, jobs: Mapping[int, TraceJob]) -> None:
        self._world, self._jobs = world, jobs

    def arrived(self, job: TraceJob) -> SimJob:
        return _as_submitted(job, Profile(job.speeds, job.work))

    def planned(self, plan: Plan) -> None:
        """Note what has just been started and stopped."""

    def next_at(self) -> float:
        """When there is next something to learn, other than an end."""
        return math.inf

    def learn(self, finished: Iterable[SimJob]) -> bool:
        """Catch up with the world's clock. True if a policy now knows something new."""
        return False


@dataclass(slots=True)
class _Shown:
    """What the portal has seen of one job."""

    done: float = 0.0
    total: float | None = None


class AsThePortal(Oracle):
    def __init__(self, world: World, jobs: Mapping[int, TraceJob]) -> None:
        super().__init__(world, jobs)
        self._history = world.snapshot().history
        self._attempts: dict[str, dict[tuple[int, int], learned_speeds.Run]] = defaultdict(dict)
        self._workloads: dict[str, Workload] = {}
        self._members: dict[str, dict[int, _Shown]] = defaultdict(dict)  # jobs that have not ended
        self._untold: dict[str, int] = defaultdict(int)  # runs that its workload has had since
        self._reports: list[tuple[float, int, int]] = []  # when, job, attempt
        self._stopping: list[SimJob] = []
        self._servers: Mapping[str, ServerSpeed] = {}
        self._servers_differ = any(node.speed != 1 for node in world.cluster.nodes)
        self._rate_servers_at = -math.inf
        if self._servers_differ:
            world.tell_server_speeds({})

    def arrived(self, job: TraceJob) -> SimJob:
        workload = self._workloads.get(key := _key(job), _UNKNOWN)
        if key:
            self._members[key][job.id] = _Shown()
        return _as_submitted(job, Profile(workload.speeds))

    def planned(self, plan: Plan) -> None:
        for start in plan.starts:
            if self._jobs[start.job].reported_work is not None:
                sim_job = self._world.jobs[start.job]
                self._report_at(sim_job, sim_job.working_from + FIRST_REPORT_S)
        self._stopping += [self._world.jobs[stop.job] for stop in plan.stops]

    def next_at(self) -> float:
        return self._reports[0][0] if self._reports else math.inf

    def learn(self, finished: Iterable[SimJob]) -> bool:
        touched = {self._ended(sim_job) for sim_job in finished}
        for sim_job in [each for each in self._stopping if each.run is None]:
            self._stopping.remove(sim_job)
            if sim_job.job.id in self._world.queue:
                self._requeued(sim_job)
        is_news = False
        while self.next_at() <= self._world.now:
            _, number, attempt = heapq.heappop(self._reports)
            reporter = self._world.jobs.get(number)
            if reporter and reporter.run and reporter.job.attempts == attempt:
                before = reporter.job.profile.total
                touched.add(self._reported(reporter, reporter.run))
                is_news |= reporter.job.profile.total != before
        if touched := touched - {""}:
            is_news |= self._rate_servers()
        return any([is_news, *map(self._relearn, sorted(touched))])

    def _report_at(self, sim_job: SimJob, at: float) -> None:
        heapq.heappush(self._reports, (at, sim_job.job.id, sim_job.job.attempts))

    def _reported(self, sim_job: SimJob, run: Run) -> str:
        """Take a job's progress. Returns its workload if this is the attempt's first report."""
        job = self._jobs[sim_job.job.id]
        key, done, total = _key(job), self._world.done(sim_job), job.reported_work or 0.0
        # A shared run measures no speed, so its progress needs that of an earlier, whole run.
        if not job.request.is_shared or self._workloads.get(key, _UNKNOWN).counts_steps:
            self._members[key][job.id] = _Shown(done, total)
            self._tell(sim_job)
        # A real job reports all the time. Reports that halve the time left keep the error as small.
        if (left_s := (total - done) / (sim_job.rate or math.inf)) > 4 * FIRST_REPORT_S:
            self._report_at(sim_job, self._world.now + left_s / 2)
        attempts = self._attempts[key]
        if (job.id, run.job.attempts) in attempts or job.request.is_shared:
            return ""
        attempts[job.id, run.job.attempts] = self._seen(job, run)._replace(
            source="report", done=done, total=total, rate=sim_job.rate
        )
        return key

    def _ended(self, sim_job: SimJob) -> str:
        job, (run, ended_at) = self._jobs[sim_job.job.id], sim_job.past[-1]
        cut_short = ended_at >= run.started_at + (job.time_limit_s or math.inf)
        self._history.record(job_lengths.ended(run, ended_at, self._world.cluster, cut_short))
        if not (key := _key(job)):
            return ""
        del self._members[key][job.id]
        if job.request.is_shared:
            return ""
        attempts, attempt = self._attempts[key], (job.id, run.job.attempts)
        seen = attempts.get(attempt) or self._seen(job, run)
        if job.succeeded and not (job.resumable and run.job.attempts):
            done = seen.done and job.work
            seen = seen._replace(done=done, whole_run_s=ended_at - run.started_at)
        attempts[attempt] = seen
        return key

    def _requeued(self, sim_job: SimJob) -> None:
        """Its progress is what it showed, or else its run time at the speed that is believed."""
        job, (run, ended_at) = self._jobs[sim_job.job.id], sim_job.past[-1]
        key, profile = _key(job), run.job.profile
        shown = self._members[key][job.id] if key else _Shown(profile.done)
        if shown.total is not None or not job.resumable:
            shown.done = sim_job.done
        elif not self._workloads.get(key, _UNKNOWN).counts_steps:
            seen = self._seen(job, run)
            rate = profile.speeds.rate(seen.gpu_type, seen.gpus, Tier(seen.tier))
            shown.done += rate * (ended_at - run.started_at)
        self._world.tell(sim_job, replace(sim_job.job.profile, done=shown.done))

    def _seen(self, job: TraceJob, run: Run) -> learned_speeds.Run:
        """Where the attempt ran."""
        cluster = self._world.cluster
        types = set(cluster.types_in(run.slots))
        kind = types.pop() if len(types) == 1 else ""
        node = run.slots[0].node if len(run.slots) == 1 else None
        where = kind, run.gpus, cluster.tier(run.slots), node
        return learned_speeds.Run(_key(job), *where, "", None, None, None, None)

    def _relearn(self, key: str) -> bool:
        attempts = self._attempts[key]
        for old in list(attempts)[: -learned_speeds.RUNS_KEPT]:
            if (sim_job := self._world.jobs.get(old[0])) is None or sim_job.job.attempts > old[1]:
                del attempts[old]
        before = self._workloads.get(key, _UNKNOWN)
        self._untold[key] += 1
        if before.source and self._untold[key] * JOBS_TOLD_FOR_A_RUN < len(self._members[key]):
            return False
        del self._untold[key]
        now = learned_speeds.workload(list(reversed(attempts.values())), self._servers)
        if now.speeds is before.speeds:
            return False
        self._workloads[key] = now
        for number in self._members[key]:
            self._tell(self._world.jobs[number])
        return bool(self._members[key])

    def _tell(self, sim_job: SimJob) -> None:
        key = _key(self._jobs[sim_job.job.id])
        workload, shown = self._workloads.get(key, _UNKNOWN), self._members[key][sim_job.job.id]
        if shown.total is not None:
            shown.done = self._world.done(sim_job)
        profile = Profile(workload.speeds, shown.total, shown.done)
        self._world.tell(sim_job, profile, is_fresh=shown.total is not None)

    def _rate_servers(self) -> bool:
        if not self._servers_differ or self._world.now < self._rate_servers_at:
            return False
        self._rate_servers_at = self._world.now + SERVERS_RATED_EVERY_S
        runs = (run for attempts in self._attempts.values() for run in attempts.values())
        self._servers = learned_speeds.servers(runs)
        self._world.tell_server_speeds({name: s.factor for name, s in self._servers.items()})
        return True


def _key(job: TraceJob) -> str:
    """As in the portal, a workload is one owner's. "" if there is nothing to learn from the job."""
    if job.workload:
        return f"{job.user}\0{job.workload}"
    return "" if job.reported_work is None else str(job.id)


def _as_submitted(job: TraceJob, profile: Profile) -> SimJob:
    told = Job(
        *(job.id, job.team, job.user, job.request, job.arrival_s, job.time_limit_s),
        *(job.priority, job.resumable, job.interruptible, profile),
        limit_is_default=job.limit_is_default,
        workload=job.workload,
    )
    return SimJob(told, job.speeds, job.work, overruns=job.overruns)
