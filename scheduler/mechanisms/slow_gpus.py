"""A job that can never move turns down a slow GPU type, if it would end sooner by waiting."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cached_property
from itertools import islice

from scheduler.draft import Draft
from scheduler.model import Job
from scheduler.placement.cluster import ANY
from scheduler.placement.options import STEP, Option, chooses_type_for_good

MOST_PROJECTED = 100


class SlowGpus:
    def __init__(self, draft: Draft, queue: Callable[[], Iterable[Job]]) -> None:
        """`queue` gives the waiting GPU jobs in the order in which they will be served."""
        self._draft, self._queue = draft, queue

    def patience_s(self, job: Job, option: Option) -> float:
        """As long as it would run on this option, if it should end sooner by waiting. Else 0."""
        lengths = self._draft.lengths
        if not (chooses_type_for_good(job) and lengths.has_evidence(job)):
            return 0.0
        if job.id not in self._projected:
            return 0.0
        ends_in_s, awaited = self._projected[job.id]
        is_alike = option.gpu_type == awaited.gpu_type and option.is_tightest
        takes_s = lengths.left(job) / option.rate
        return 0.0 if is_alike or takes_s <= ends_in_s * STEP else takes_s

    @cached_property
    def _projected(self) -> dict[int, tuple[float, Option]]:
        """When and how each job would end, if each in turn took the type where it ends first."""
        draft, found = self._draft, {}
        free_in_s = self._free_in_s()
        for job in islice(self._queue(), MOST_PROJECTED):
            work = draft.lengths.left(job)
            ends = [
                (free_in_s[option.gpu_type][option.gpus - 1] + work / option.rate, option)
                for option in draft.options(job)
                if option.is_tightest
                and 0 < option.gpus <= len(free_in_s[option.gpu_type])
                and draft.permits(job, option.gpus, option.gpu_type)
            ]
            if ends:
                ends_in_s, option = found[job.id] = min(ends, key=lambda end: end[0])
                free_in_s[option.gpu_type][: option.gpus] = [ends_in_s] * option.gpus
                free_in_s[option.gpu_type].sort()
        return found

    def _free_in_s(self) -> dict[str, list[float]]:
        """By type, the seconds until each GPU is expected to be free, the soonest first."""
        draft = self._draft
        found = defaultdict(list, {k: [0.0] * gpus for k, gpus in draft.free.free_gpus.items()})
        holders = [(r.job, r, r.slots) for r in draft.runs.values() if draft.is_in_place(r)]
        busy_s: dict[str, float] = {}  # a shared GPU is free when the last of its jobs has ended
        for job, run, slots in holders + [(draft.job(n), None, s) for n, s in draft.placed.items()]:
            left_s = draft.lengths.expected_left_s(job, run)
            for slot in slots:
                for uuid in slot.gpus:
                    if left_s >= busy_s.get(uuid, 0.0):
                        busy_s[uuid] = left_s
        for uuid, left_s in busy_s.items():
            found[draft.cluster.type_of.get(uuid, ANY)].append(left_s)
        for seconds in found.values():
            seconds.sort()
        return found
