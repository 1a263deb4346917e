"""Helpers for the published policies that ours is compared with. None of them knows teams."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from scheduler.draft import Draft
from scheduler.gpu_shares import WHOLE_GPU
from scheduler.model import Job, Reason, Run
from scheduler.placement.options import Option

Choice = tuple[Job, list[Option]]  # the options are all of one type


def by_arrival(jobs: Iterable[Job]) -> list[Job]:
    return sorted(jobs, key=lambda job: (job.submitted_at, job.id))


def waiting(draft: Draft) -> list[Job]:
    return [job for job in draft.queued.values() if job.id not in draft.placed]


def movable(draft: Draft) -> list[Run]:
    """Those of whole GPUs. None of these policies says when a share should stop."""
    runs = (run for _, run in sorted(draft.runs.items()) if not run.job.request.is_shared)
    return [
        r for r in runs if r.job.resumable and r.gpus and not r.stopping and draft.is_in_place(r)
    ]


def hold_back(draft: Draft, jobs: Iterable[Job], text: str) -> None:
    reason = Reason("policy_order", text)
    draft.why.update({job.id: reason for job in jobs if job.id not in draft.placed})


class Reallocation:
    """Hand out all GPUs afresh, by type. A run that gets its own type again stays where it is."""

    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self.runs = {run.job.id: run for run in movable(draft)}
        self.jobs = [*waiting(draft), *(run.job for run in self.runs.values())]
        self.left = Counter(draft.free.free_gpus)
        for run in self.runs.values():
            self.left.update(draft.cluster.types_in(run.slots))
        self._rests = Counter[str]()  # by type, the thousandths that are free on shared GPUs
        for kind, nodes in draft.free.with_part.items():
            cards = (card for room in draft.free.each(nodes) for card in room.shared.values())
            self._rests[kind] = sum(card.free for card in cards if card.gpu.type == kind)
        self._chosen: dict[int, Choice] = {}

    def type_of(self, job: Job) -> str | None:
        run = self.runs.get(job.id)
        return self._draft.cluster.types_in(run.slots)[0] if run else None

    def offer(self, job: Job, options: Sequence[Option]) -> bool:
        """Give the job the first type that has enough GPUs left. Returns whether one had."""
        for option in () if job.id in self._chosen else options:
            kind = option.gpu_type
            share = self._draft.amount(job, option) if job.request.is_shared else 0
            gpus = 0 if 0 < share <= self._rests[kind] else option.gpus
            if self.left[kind] >= gpus or not kind:
                self.left[kind] -= gpus
                self._rests[kind] += gpus * WHOLE_GPU - share if share else 0
                self._chosen[job.id] = job, [other for other in options if other.gpu_type == kind]
                return True
        return False

    def apply(self, strict: bool = False) -> Iterator[Job]:
        """Carry it out on the draft. Yields the jobs that were given GPUs, but fit on no nodes."""
        draft = self._draft
        for number, run in self.runs.items():
            choice = self._chosen.get(number)
            if choice is None or choice[1][0].gpu_type not in ("", self.type_of(run.job)):
                draft.lift(run, f"by the {draft.policy.name} policy for")
        new = [c for n, c in self._chosen.items() if n not in self.runs or n in draft.lifted]
        for job, options in new if strict else sorted(new, key=lambda choice: -choice[1][0].gpus):
            if not draft.start(job, options):
                yield job
        draft.settle(list(draft.lifted))
