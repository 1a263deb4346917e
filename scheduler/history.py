"""The jobs that have ended, and how long they say that another will run.

A job is judged by the lab's jobs, then its owner's, then those of its size, of its time limit, of
its workload, and on its GPU type. Each narrower group corrects the wider one as far as it has
runs to show.
"""

from collections.abc import Iterable, Sequence
from copy import copy
from dataclasses import dataclass
from heapq import nlargest
from statistics import fmean

from scheduler import run_times
from scheduler.run_times import AGES_S, FADED, FIRST_DAY_STEPS, RunTimes, Step

TIDY_EVERY = 256  # ended jobs; more often at first
KEPT_OF_A_USER = 80  # for each of two reasons to keep a run
MOST_KEPT = 10_000
USERS_IN_LAB = 100  # the latest to have had a job end
SHORTEST_S = 1.0


@dataclass(frozen=True, slots=True)
class Ended:
    """A job that ran and will not run again. Failed and cancelled ones held their GPUs too."""

    user: str
    workload: str
    gpus: int  # the fewest that it accepted
    seconds: float
    cut_short: bool = False  # by its time limit or a fault, so it needed at least this long
    gpu_type: str = ""
    time_limit_s: float | None = None  # if its owner set one


Numbered = tuple[int, Ended]  # the first job to end is number 1


def workload_in_history(workload: str, is_shared: bool) -> str:
    """Runs on a shared GPU are kept apart, since their neighbours slow them.

    The key is no longer than the portal's digest, for which its column has room.
    """
    return f"%{workload[:63]}" if workload and is_shared else workload


def last_tidied(count: int) -> int:
    """The latest count, up to this one, at which a history drops runs and looks at the lab anew."""
    return count - count % TIDY_EVERY or (1 << count.bit_length() >> 1)


class _UserRuns:
    """One user's runs, newest first. They never change, so what follows from them is cached."""

    def __init__(self, runs: tuple[Numbered, ...], lab: list[Step]) -> None:
        self.runs, self._lab = runs, lab
        self._workloads = {run.workload for _, run in runs}
        self._limits = {run.time_limit_s for _, run in runs}
        self._steps: dict[int | None, tuple[list[Step], int]] = {}
        self._found: dict[object, RunTimes] = {}

    def of(self, workload: str, gpus: int, gpu_type: str, limit_s: float | None) -> RunTimes:
        # What no run has is left out of the key, so that the cache does not grow with the queue.
        if not workload or workload not in self._workloads:
            workload = gpu_type = ""
        key = workload, gpus, gpu_type, limit_s if limit_s in self._limits else None
        if (found := self._found.get(key)) is None:
            found = self._found[key] = self._work_out(*key)
        return found

    def _work_out(self, workload: str, gpus: int, gpu_type: str, limit_s: float | None) -> RunTimes:
        known = self._of_size(gpus)
        if limit_s:
            known = _narrowed(known, [run for _, run in self.runs if run.time_limit_s == limit_s])
        if workload:
            same = [run for _, run in self.runs if run.workload == workload]
            sized = [run for run in same if run.gpus == gpus]
            placed = [run for run in sized if run.gpu_type == gpu_type or not gpu_type]
            for group in (same, sized, placed):
                known = _narrowed(known, group)
        return RunTimes(*known)

    def _of_size(self, gpus: int | None) -> tuple[list[Step], int]:
        if gpus not in self._steps:
            wider = (self._lab, 0) if gpus is None else self._of_size(None)
            group = [run for _, run in self.runs if gpus is None or run.gpus == gpus]
            self._steps[gpus] = _narrowed(wider, group)
        return self._steps[gpus]


def _narrowed(wider: tuple[list[Step], int], group: Sequence[Ended]) -> tuple[list[Step], int]:
    if not group:
        return wider
    lengths = [(max(run.seconds, SHORTEST_S), run.cut_short) for run in group]
    return run_times.sharpened(wider[0], lengths), len(group)


class History:
    def __init__(self, past: Iterable[Ended] = ()) -> None:
        """`past` is in order of ending."""
        self.count = 0
        self._users: dict[str, _UserRuns] = {}
        self._lab, self._nobody = FIRST_DAY_STEPS, _NOBODY
        for ended in past:
            self.record(ended)

    @classmethod
    def restored(cls, kept: Sequence[Numbered]) -> "History":
        """The history whose `kept()` this is."""
        history = cls()
        history.count = kept[-1][0] if kept else 0
        tidied = last_tidied(history.count)
        history._begin_with([each for each in kept if each[0] <= tidied])
        for each in kept:
            if each[0] > tidied:
                history._add(each)
        return history

    def of(
        self, user: str, workload: str, gpus: int, gpu_type: str = "", limit_s: float | None = None
    ) -> RunTimes:
        return self._users.get(user, self._nobody).of(workload, gpus, gpu_type, limit_s)

    def record(self, ended: Ended) -> None:
        self.count += 1
        self._add((self.count, ended))
        if last_tidied(self.count) == self.count:
            worth = [each for user in self._users.values() for each in _worth_keeping(user.runs)]
            self._begin_with(sorted(worth)[-MOST_KEPT:])

    def kept(self) -> list[Numbered]:
        return sorted(each for user in self._users.values() for each in user.runs)

    def runs_of(self, user: str) -> list[Ended]:
        """Those that are kept, newest first."""
        return [run for _, run in self._users.get(user, self._nobody).runs]

    def copy(self) -> "History":
        other = copy(self)
        other._users = dict(self._users)
        return other

    def _add(self, new: Numbered) -> None:
        earlier = self._users.get(new[1].user, self._nobody).runs
        self._users[new[1].user] = _UserRuns((new, *earlier), self._lab)

    def _begin_with(self, kept: Sequence[Numbered]) -> None:
        by_user: dict[str, list[Numbered]] = {}
        for each in reversed(kept):
            by_user.setdefault(each[1].user, []).append(each)
        self._lab = _lab_steps(list(by_user.values())[:USERS_IN_LAB])
        self._nobody = _UserRuns((), self._lab)
        self._users = {user: _UserRuns(tuple(runs), self._lab) for user, runs in by_user.items()}


_NOBODY = _UserRuns((), FIRST_DAY_STEPS)


def _lab_steps(users: Sequence[Sequence[Numbered]]) -> list[Step]:
    """Each user counts once, however many jobs they ran, and so does the first day's guess."""
    curves = [[lab for _, _, lab in FIRST_DAY_STEPS]]
    for runs in users:
        share, curve = 1.0, []
        for _, hazard, lab in _narrowed((FIRST_DAY_STEPS, 0), [run for _, run in runs])[0]:
            share *= 1 - hazard
            if lab:
                curve.append(share)
        curves.append(curve)
    return run_times.steps_of([fmean([curve[i] for curve in curves]) for i in range(len(AGES_S))])


def _worth_keeping(newest_first: Sequence[Numbered]) -> Iterable[Numbered]:
    """The runs that weigh most among all of the user's, and the latest that still count in their
    own workload. So short runs do not push out long ones, nor a large sweep all else."""
    if len(newest_first) <= KEPT_OF_A_USER:
        return newest_first
    later = run_times.later_and_longer(run.seconds for _, run in newest_first)
    heaviest = nlargest(
        KEPT_OF_A_USER, range(len(later)), key=lambda i: (-later[i], newest_first[i][1].seconds)
    )
    groups: dict[tuple[str, int], list[Numbered]] = {}
    for each in newest_first:
        groups.setdefault((each[1].workload, each[1].gpus), []).append(each)
    counting = [
        each
        for group in groups.values()
        for each, count in zip(
            group, run_times.later_and_longer(run.seconds for _, run in group), strict=True
        )
        if count < FADED
    ]
    return dict([*(newest_first[i] for i in heaviest), *nlargest(KEPT_OF_A_USER, counting)]).items()
