"""What the jobs and their users wrote down. All append to one file: a line's number is its time."""

import threading
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

# "editing" and "releasing" are noted before the request is sent, the others after its answer.
Event = Literal["held", "releasing", "editing", "edited", "refused"]
BY_A_USER = "# "


@dataclass
class Run:
    """One worker. It held its GPUs at least from its first line to its last."""

    name: str
    job: int
    attempt: int
    rank: int
    gpus: list[str]
    node: str
    edition: int  # 0 as it was submitted, and one more with each edit
    gpu_memory_mib: int  # that it was told it may use, or 0
    first: int
    last: int = 0
    starts: int = 0
    lines: int = 0  # of output, known to be written
    is_done: bool = False

    def __str__(self) -> str:
        return f"job {self.job}, attempt {self.attempt}, rank {self.rank}"


class Note(NamedTuple):
    """A user's line about one job."""

    at: int
    event: str
    edition: int


class Ledger:
    """While it grows."""

    def __init__(self, path: Path) -> None:
        self.path = path
        path.touch()
        path.chmod(0o666)
        self._lock, self._read_to = threading.Lock(), 0
        self._started: set[str] = set()
        self._starts = 0

    def note(self, event: Event, name: str, edition: int = 0) -> None:
        with self.path.open("a") as file:
            file.write(f"{BY_A_USER}{event} {name} {edition}\n")

    def starts(self) -> int:
        self._catch_up()
        return self._starts

    def has_started(self, name: str) -> bool:
        self._catch_up()
        return name in self._started

    def _catch_up(self) -> None:
        with self._lock, self.path.open("rb") as file:
            file.seek(self._read_to)
            for line in file.read().split(b"\n")[:-1]:
                self._read_to += len(line) + 1
                if line.startswith(b"start "):
                    self._started.add(line.split()[1].decode())
                    self._starts += 1


def runs(ledger: str) -> list[Run]:
    found: dict[tuple[int, int, int], Run] = {}
    for number, line in enumerate(ledger.splitlines()):
        if line.startswith(BY_A_USER):
            continue
        event, name, job, attempt, rank, gpus, lines, node, edition, memory = line.split(" ")
        key = int(job), int(attempt), int(rank)
        if key not in found:
            found[key] = Run(name, *key, gpus.split(","), node, int(edition), int(memory), number)
        run = found[key]
        run.last, run.lines = number, max(run.lines, int(lines))
        run.starts += event == "start"
        run.is_done |= event == "done"
    return list(found.values())


def notes(ledger: str) -> dict[str, list[Note]]:
    """By the job's name."""
    found = defaultdict(list)
    for number, line in enumerate(ledger.splitlines()):
        if line.startswith(BY_A_USER):
            _, event, name, edition = line.split()
            found[name].append(Note(number, event, int(edition)))
    return dict(found)
