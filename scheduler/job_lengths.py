"""Estimate how long jobs have left, and how much waiting has slowed them.

A job that reports its progress says so itself. Any other is judged by the jobs that have ended.
"""

import math

from scheduler.history import Ended, History, workload_in_history
from scheduler.model import Job, Run
from scheduler.placement.cluster import Cluster
from scheduler.placement.options import OptionFinder
from scheduler.run_times import RunTimes

GUESS_S = 3600.0  # for a job of which nothing is known
SHORTEST_S = 60.0  # the least length in a ratio, so that tiny jobs do not outrank everything
OVERDUE = 0.25  # past its expected length, a job is taken to need this share of it again
SPANS_S = (600.0, 3600.0, 6 * 3600.0, 48 * 3600.0)  # for which a job might be let run
_NO_HISTORY = History()


def age_s(job: Job, run: Run | None, now: float) -> float:
    """How long it has run. A job that starts over has nothing to show for earlier attempts."""
    return (job.ran_s if job.resumable else 0.0) + (max(now - run.started_at, 0.0) if run else 0.0)


def waited_s(job: Job, now: float) -> float:
    """How long a queued job has waited, over all its attempts."""
    return now - job.submitted_at - job.ran_s


def ended(run: Run, now: float, cluster: Cluster, cut_short: bool = False) -> Ended:
    """What a job teaches, whose last run ends now."""
    job, seconds = run.job, age_s(run.job, run, now)
    where = _gpu_type(run, cluster), _own_limit_s(job)
    return Ended(job.user, workload_of(job), job.request.least, seconds, cut_short, *where)


def run_times_of(job: Job, history: History, gpu_type: str = "") -> RunTimes:
    return history.of(job.user, workload_of(job), job.request.least, gpu_type, _own_limit_s(job))


def workload_of(job: Job) -> str:
    return workload_in_history(job.workload, job.request.is_shared)


def _own_limit_s(job: Job) -> float | None:
    return None if job.limit_is_default else job.time_limit_s


def _gpu_type(run: Run, cluster: Cluster) -> str:
    types = set(cluster.types_in(run.slots))
    return types.pop() if len(types) == 1 else ""


class Lengths:
    """Times left are for a run where it is, and for a waiting job at its best speed."""

    def __init__(self, finder: OptionFinder, now: float, history: History = _NO_HISTORY) -> None:
        self._finder, self._now, self._history = finder, now, history
        self._left_s: dict[int, tuple[Run, float]] = {}  # a round asks several times for each run

    def run_times(self, job: Job, run: Run | None = None) -> RunTimes:
        gpu_type = _gpu_type(run, self._finder.cluster) if run and job.workload else ""
        return run_times_of(job, self._history, gpu_type)

    def has_evidence(self, job: Job) -> bool:
        """Whether its length rests on its progress or its owner's runs, not just on others'."""
        return job.profile.total is not None or self.run_times(job).runs > 0

    def expected_s(self, job: Job) -> float:
        """The mean of its whole length, as judged before it has run."""
        if job.profile.total is not None:
            return job.profile.total / self._finder.typical_rate(job.request, job.profile.speeds)
        times = run_times_of(job, self._history)
        return times.mean_left_s(0.0, job.time_limit_s) if job.time_limit_s else times.mean_s

    def expected_left_s(self, job: Job, run: Run | None = None) -> float:
        if run is None or job is not run.job:
            return self.expected_within_s(job, math.inf, run)
        known = self._left_s.get(job.id)
        if known is None or known[0] is not run:
            known = self._left_s[job.id] = run, self.expected_within_s(job, math.inf, run)
        return known[1]

    def expected_within_s(self, job: Job, seconds: float, run: Run | None = None) -> float:
        """How much of the next `seconds` it is expected to run for."""
        most_s = min(self._most_s(job, run), seconds)
        if job.profile.total is not None:
            return most_s
        return self.run_times(job, run).mean_left_s(age_s(job, run, self._now), most_s)

    def likely_left_s(self, job: Job, run: Run | None = None, chance: float = 0.5) -> float:
        """The time within which it ends, with this chance."""
        most_s = self._most_s(job, run)
        if job.profile.total is not None:
            return most_s
        return min(self.run_times(job, run).left_s(age_s(job, run, self._now), chance), most_s)

    def chance_ends_within(self, job: Job, seconds: float, run: Run | None = None) -> float:
        if seconds >= self._most_s(job, run):
            return 1.0
        if job.profile.total is not None:
            return 0.0
        return self.run_times(job, run).chance_ends_within(seconds, age_s(job, run, self._now))

    def seconds_for_an_end(self, job: Job, run: Run | None = None) -> float:
        """The run time that it is expected to take for each end that this brings, if it may be
        paused at the best moment: the inverse of its Gittins index. It mostly grows with age."""
        most_s = self._most_s(job, run)
        if job.profile.total is not None:
            return most_s
        times, ran_s = self.run_times(job, run), age_s(job, run, self._now)
        return min(most_s, times.seconds_for_an_end(ran_s, SPANS_S))

    def left(self, job: Job, run: Run | None = None) -> float:
        """The job's remaining work, in the unit of its speeds."""
        profile = job.profile
        if profile.total is None:
            return self._rate(job, run) * self.expected_left_s(job, run)
        done = profile.done
        if run and self._now > run.measured_at:
            done += self._finder.rates_of(run)[0] * (self._now - run.measured_at)
        return profile.total - done if done < profile.total else OVERDUE * done

    def at_most_s(self, job: Job, rate: float, run: Run | None = None) -> float | None:
        """Seconds until the job ends, by its progress or its time limit. None if neither tells."""
        has_progress = job.profile.total is not None and rate
        by_progress_s = self.left(job, run) / rate if has_progress else None
        if job.time_limit_s is None:
            return by_progress_s
        by_limit_s = max(job.time_limit_s - (self._now - run.started_at if run else 0), 0)
        return by_limit_s if by_progress_s is None else min(by_limit_s, by_progress_s)

    def run_ends_in_s(self, run: Run) -> float | None:
        if run.stopping:
            return 0.0
        return self.at_most_s(run.job, self._finder.rates_of(run)[0], run)

    def latency_ratio(self, job: Job) -> float:
        """Time waited over usual run time. The extra second puts short jobs first in a tie."""
        if job.profile.total is None:
            times, ran_s = run_times_of(job, self._history), age_s(job, None, self._now)
            usual_s = times.left_s(ran_s) if ran_s else times.median_s
            usual_s = min(usual_s, job.time_limit_s or math.inf)
        else:
            usual_s = self.expected_s(job)
        return (waited_s(job, self._now) + 1) / max(usual_s, SHORTEST_S)

    def slowdown_and_left_s(self, job: Job, run: Run | None = None) -> tuple[float, float]:
        """The job's slowdown and its seconds left, if it ran at its best speed from now on."""
        rate = self._finder.best_rate(job.request, job.profile.speeds)
        left_s = self.left(job, run) / rate
        if job.profile.total is None:
            alone_s = left_s + job.ran_s + (self._now - run.started_at if run else 0)
        else:
            alone_s = job.profile.total / rate
        return max((self._now - job.submitted_at + left_s) / max(alone_s, SHORTEST_S), 1.0), left_s

    def _rate(self, job: Job, run: Run | None) -> float:
        here = self._finder.rates_of(run)[0] if run else 0.0
        return here or self._finder.best_rate(job.request, job.profile.speeds)

    def _most_s(self, job: Job, run: Run | None) -> float:
        rate = 0.0 if job.profile.total is None else self._rate(job, run)
        most_s = self.at_most_s(job, rate, run)
        return math.inf if most_s is None else most_s
