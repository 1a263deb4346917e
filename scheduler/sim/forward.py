"""Simulate the future of a snapshot, as if no new job came.

A job that reports its progress ends when that says. The others' lengths are drawn from history,
differently in each of several futures.
"""

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from hashlib import blake2b
from statistics import NormalDist

from scheduler.job_lengths import OVERDUE, Lengths, age_s
from scheduler.model import Job, Policy, Run, Snapshot
from scheduler.placement.options import option_finder
from scheduler.sim.world import SimJob, World

STOP_S = 5.0  # from the signal to the GPUs being free
DRAWN = 8  # futures beside the central one
ALIKE = 0.5  # of the doubt about a job, the share that its owner's like jobs have in common
FEW_ENDED = 20  # below this, the lab's jobs say too little about a newcomer's


@dataclass(frozen=True, slots=True)
class Start:
    at: float
    guessed: bool  # it assumes that jobs use up their time limits


@dataclass(slots=True)
class Future:
    starts: dict[int, Start] = field(default_factory=dict)
    reached: float = 0.0  # the time of its last round
    was_cut: bool = True  # the simulation ran out of computing time
    is_busy: bool = True  # jobs still ran at its end


def knows_lengths(snapshot: Snapshot) -> bool:
    """False on a lab's first day. Then only time limits and progress say when jobs end."""
    history = snapshot.history
    users = {job.user for job in _unknown(snapshot)}
    return history.count >= FEW_ENDED or all(map(history.runs_of, users))


def run_forward(
    snapshot: Snapshot,
    policy: Policy,
    until_started: Collection[int],
    may_go_on: Callable[[], bool],
) -> Future:
    """The central future, in which each job runs for its median, until these jobs have started."""
    return run_futures(snapshot, policy, until_started, may_go_on, drawn=0)[0]


def run_futures(
    snapshot: Snapshot,
    policy: Policy,
    until_started: Collection[int],
    may_go_on: Callable[[], bool],
    drawn: int = DRAWN,
) -> list[Future]:
    """The central future, then the drawn ones. It gets as much computing time as they together."""
    _chances.forget_ended(snapshot)
    futures = [Future() for _ in range(1 + drawn * any(_unknown(snapshot)))]
    central, *others = (
        _rounds(snapshot, policy, set(until_started), number, future)
        for number, future in enumerate(futures)
    )
    turns = [rounds for other in others for rounds in (central, other)] or [central]
    while turns:
        for rounds in list(turns):
            if not next(rounds, False):
                turns.remove(rounds)
            elif not may_go_on():
                return futures
    return futures


def _unknown(snapshot: Snapshot) -> Iterator[Job]:
    jobs = (*snapshot.queue, *(run.job for run in snapshot.running))
    return (job for job in jobs if job.profile.total is None)


def _rounds(
    snapshot: Snapshot, policy: Policy, waiting: set[int], number: int, future: Future
) -> Iterator[bool]:
    """Fill in the future, with a pause after each round but the last."""
    world, guessed = _world(snapshot, policy, number), False
    quiet_from = max([snapshot.now, *(window.end for window in snapshot.windows)])
    while True:
        future.reached = world.now
        world.clear_windows()
        for start in world.schedule().starts:
            future.starts.setdefault(start.job, Start(world.now, guessed))
            waiting.discard(start.job)
        if not waiting or not _may_change(world, quiet_from):
            future.was_cut, future.is_busy = False, bool(world.running)
            return
        yield True
        for sim_job in world.advance(world.next_event_at()):
            guessed = guessed or sim_job.work == math.inf


def _world(snapshot: Snapshot, policy: Policy, number: int) -> World:
    world = World(snapshot, policy, policy.restart_cost_s, STOP_S)
    finder = option_finder(world.cluster)
    lengths = Lengths(finder, snapshot.now, snapshot.history)
    by_limits = number == 0 and not knows_lengths(snapshot)

    def drawn(job: Job, run: Run | None, rate: float) -> SimJob:
        """With endless work if it runs to its time limit, or if nothing says when it ends."""
        ran_s, times = age_s(job, run, snapshot.now), lengths.run_times(job, run)
        left_s = times.left_s(ran_s, _chances[job.id, job.user, job.request.least][number])
        limit_s = (job.time_limit_s or math.inf) - (snapshot.now - run.started_at if run else 0)
        if left_s >= limit_s or (by_limits and not times.runs):
            left_s = math.inf
        rate = rate or 1.0
        return SimJob(job, job.profile.speeds, rate * (ran_s + left_s), rate * ran_s)

    for job in snapshot.queue:
        profile = job.profile
        if profile.total is None:
            world.submit(drawn(job, None, finder.best_rate(job.request, profile.speeds)))
        else:
            world.submit(SimJob(job, profile.speeds, profile.total, profile.done))
    for run in snapshot.running:
        profile, since = run.job.profile, run.measured_at
        rate = world.cluster.rate(profile.speeds, run.slots)
        if profile.total is None:
            sim_job, since = drawn(run.job, run, rate), snapshot.now
        else:
            done = profile.done + rate * max(world.now - since, 0)
            work = profile.total if done < profile.total else done * (1 + OVERDUE)
            sim_job = SimJob(run.job, profile.speeds, work, profile.done)
        if run.stopping and not run.job.interruptible:
            sim_job.work = sim_job.done  # it is not coming back
        world.adopt(sim_job, run, since)
    return world


class _Chances(dict[tuple[int, str, int], tuple[float, ...]]):
    def __missing__(self, key: tuple[int, str, int]) -> tuple[float, ...]:
        found = self[key] = _chances_of(*key)
        return found

    def forget_ended(self, snapshot: Snapshot) -> None:
        live = {job.id for job in _unknown(snapshot)}
        for key in self.copy():  # another thread may change it
            if key[0] not in live:
                self.pop(key, None)


_chances = _Chances()


def _chances_of(job: int, user: str, gpus: int) -> tuple[float, ...]:
    """Where in its distribution the job falls in each future.

    The drawn futures divide the distribution evenly between them. The draws are the job's own for
    life, so an estimate moves only when the facts do.
    """
    shared, own = NormalDist(0, ALIKE**0.5), NormalDist(0, (1 - ALIKE) ** 0.5)
    pairs = zip(_draws(f"like {user} {gpus}"), _draws(f"job {job}"), strict=True)
    scores = [shared.inv_cdf(first) + own.inv_cdf(second) for first, second in pairs]
    in_order, within = sorted(scores), _draws(f"within {job}")
    return 0.5, *((in_order.index(score) + within[i]) / DRAWN for i, score in enumerate(scores))


def _draws(key: str) -> list[float]:
    """For each drawn future, a number between 0 and 1 that depends only on the key."""
    digest = blake2b(key.encode(), digest_size=4 * DRAWN).digest()
    return [(int.from_bytes(digest[4 * i : 4 * i + 4]) + 0.5) / 2**32 for i in range(DRAWN)]


def _may_change(world: World, since: float) -> bool:
    """Whether to go on. If no job will end, timers are followed for a day past the last booking."""
    return world.next_end_at() < math.inf or world.next_event_at() < since + 86400
