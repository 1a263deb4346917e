"""What the jobs themselves wrote down. All append to one file, so a line's number is its time."""

from dataclasses import dataclass


@dataclass
class Run:
    """One worker. It held its GPUs at least from its first line to its last."""

    name: str
    job: int
    attempt: int
    rank: int
    gpus: list[str]
    first: int
    last: int = 0
    starts: int = 0
    lines: int = 0  # of output, known to be written
    is_done: bool = False

    def __str__(self) -> str:
        return f"job {self.job}, attempt {self.attempt}, rank {self.rank}"


def runs(ledger: str) -> list[Run]:
    found: dict[tuple[int, int, int], Run] = {}
    for number, line in enumerate(ledger.splitlines()):
        event, name, job, attempt, rank, gpus, lines = line.split()
        key = int(job), int(attempt), int(rank)
        run = found.setdefault(key, Run(name, *key, gpus.split(","), first=number))
        run.last, run.lines = number, max(run.lines, int(lines))
        run.starts += event == "start"
        run.is_done |= event == "done"
    return list(found.values())
