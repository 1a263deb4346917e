"""The queue, as one line for each user. Each round only files the difference from the last."""

import heapq
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from operator import attrgetter
from typing import Any

from scheduler.changes import FEW, went_and_came
from scheduler.gpu_shares import WHOLE_GPU
from scheduler.model import Job, Request
from scheduler.placement.holdings import Member

_ARRIVAL = attrgetter("submitted_at", "id")
_ID = attrgetter("id")
# Jobs with the same key differ in nothing but their arrival.
_KEY = attrgetter(
    *(each.name for each in fields(Job) if each.name not in ("id", "submitted_at", "profile")),
    *("profile.speeds", "profile.total", "profile.done"),
)


@dataclass(frozen=True, slots=True)
class Line:
    """One user's waiting jobs."""

    jobs: Sequence[Job]  # by id
    alike: Mapping[Hashable, Sequence[Job]]  # each group in order of arrival
    demand: int  # the most that those of whole GPUs could use, in thousandths
    shares: Mapping[Request, int]  # how many of the others make each request

    def changed(self, went: Sequence[Job], came: Sequence[Job]) -> "Line":
        alike = dict(self.alike)
        for key, changes in _grouped(_KEY, went, came).items():
            alike[key] = _filed(alike.get(key, ()), *changes, _ARRIVAL)
            if not alike[key]:
                del alike[key]
        demand, shares = self.demand, dict(self.shares)
        for sign, jobs in ((-1, went), (1, came)):
            for job in jobs:
                if not job.request.is_shared:
                    demand += sign * job.request.most * WHOLE_GPU
                elif left := shares.pop(job.request, 0) + sign:
                    shares[job.request] = left
        return Line(_filed(self.jobs, went, came, _ID), alike, demand, shares)


class Turns:
    """Hands out a line's jobs by `order`, which must keep alike jobs in order of arrival.

    So only the first of each group is weighed, and only if it has a rival.
    """

    def __init__(
        self,
        line: Line,
        order: Callable[[Job], Any],
        skip: Callable[[Job], bool],
        skip_alike: Callable[[Job], bool],
    ) -> None:
        self._order, self._skip, self._skip_alike = order, skip, skip_alike
        self._weighed: list[tuple[Any, int, Job, Iterator[Job]]] = []  # a heap
        self._unweighed: list[tuple[Job, Iterator[Job]]] = []
        self._to_look_at = [iter(group) for group in line.alike.values()]

    def next(self) -> Job | None:
        while self.has_more():
            if self._weighed or len(self._unweighed) > 1:
                for job, rest in self._unweighed:
                    heapq.heappush(self._weighed, (self._order(job), job.id, job, rest))
                *_, job, rest = heapq.heappop(self._weighed)
            else:
                job, rest = self._unweighed[0]
            self._unweighed, self._to_look_at = [], [rest]
            if not self._skip_alike(job) and not self._skip(job):
                return job
        return None

    def has_more(self) -> bool:
        while self._to_look_at:
            rest = self._to_look_at.pop()
            for job in rest:
                if self._skip_alike(job):
                    break
                if not self._skip(job):
                    self._unweighed.append((job, rest))
                    break
        return bool(self._weighed or self._unweighed)


@dataclass(frozen=True, slots=True)
class Lines:
    queue: tuple[Job, ...]
    by_member: dict[Member, Line]  # sorted
    requests: dict[Request, int]  # how many jobs make each

    def of(self, queue: Sequence[Job]) -> "Lines":
        went, came = went_and_came(self.queue, queue)
        if not went and not came:
            return self
        lines, requests = self.by_member.copy(), self.requests.copy()
        for member, changes in _grouped(attrgetter("team", "user"), went, came).items():
            lines[member] = lines.get(member, _NOBODY).changed(*changes)
            if not lines[member].jobs:
                del lines[member]
        if not lines.keys() <= self.by_member.keys():
            lines = dict(sorted(lines.items()))
        for request, (fewer, more) in _grouped(attrgetter("request"), went, came).items():
            if left := requests.pop(request, 0) + len(more) - len(fewer):
                requests[request] = left
        return Lines(tuple(queue), lines, requests)


_NOBODY = Line((), {}, 0, {})
_latest = [Lines((), {}, {})]


def lines(queue: Sequence[Job]) -> Lines:
    _latest[0] = found = _latest[0].of(queue)
    return found


def _grouped(
    key: Callable[[Job], Any], went: Iterable[Job], came: Iterable[Job]
) -> dict[Any, tuple[list[Job], list[Job]]]:
    found: dict[Any, tuple[list[Job], list[Job]]] = defaultdict(lambda: ([], []))
    for side, jobs in enumerate((went, came)):
        for job in jobs:
            found[key(job)][side].append(job)
    return found


def _filed(
    jobs: Sequence[Job], went: Sequence[Job], came: Sequence[Job], key: Callable[[Job], Any]
) -> list[Job]:
    if not jobs or len(went) + len(came) > FEW:
        gone = set(map(id, went))
        return sorted([*(job for job in jobs if id(job) not in gone), *came], key=key)
    filed = list(jobs)
    for job in went:
        del filed[bisect_left(filed, key(job), key=key)]
    for job in came:
        filed.insert(bisect_left(filed, key(job), key=key), job)
    return filed
