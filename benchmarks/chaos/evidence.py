"""All that a run is judged by."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from benchmarks.chaos.ledger import Note, Run
from benchmarks.chaos.workload import JobSpec, Shape

K = TypeVar("K")


@dataclass(frozen=True)
class Ending:
    """What the portal shows of a job."""

    name: str
    state: str
    exit_code: int | None
    outcomes: Sequence[str | None]  # of its attempts
    lasted_s: Sequence[float] = ()


@dataclass(frozen=True)
class Evidence:
    specs: Mapping[str, JobSpec]
    acknowledged: Mapping[str, int]  # each name's job id
    endings: Mapping[int, Ending]
    runs: Sequence[Run]
    notes: Mapping[str, Sequence[Note]]
    log_of: Callable[[Run], bytes]
    left_over: Sequence[str] = ()

    def shape_of(self, run: Run) -> Shape:
        return self.specs[run.name].shapes[run.edition]


def grouped(runs: Iterable[Run], keys: Callable[[Run], Iterable[K]]) -> dict[K, list[Run]]:
    found = defaultdict(list)
    for run in runs:
        for key in keys(run):
            found[key].append(run)
    return found
