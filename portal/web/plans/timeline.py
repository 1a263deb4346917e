"""When each stage of a pipeline works on each microbatch."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple


class Span(NamedTuple):
    is_backward: bool
    microbatch: int
    start_ms: float
    end_ms: float


def simulate(times_ms: Sequence[tuple[float, float]], microbatches: int) -> list[list[Span]]:
    """From each stage's forward and backward time. 1F1B, or GPipe with few microbatches."""
    count = len(times_ms)
    todo = [
        _order(microbatches, count - s if microbatches >= count else microbatches)
        for s in range(count)
    ]
    rows: list[list[Span]] = [[] for _ in times_ms]
    ended: dict[tuple[int, bool, int], float] = {}
    while any(todo):
        for stage, (tasks, row) in enumerate(zip(todo, rows, strict=True)):
            while tasks:
                is_backward, number = tasks[0]
                source = stage + 1 if is_backward else stage - 1
                ready = ended.get((source, is_backward, number)) if 0 <= source < count else 0.0
                if ready is None:
                    break
                start = max(ready, row[-1].end_ms if row else 0.0)
                row.append(Span(*tasks.popleft(), start, start + times_ms[stage][is_backward]))
                ended[stage, is_backward, number] = row[-1].end_ms
    return rows


def _order(microbatches: int, ahead: int) -> deque[tuple[bool, int]]:
    tasks = deque((False, number) for number in range(ahead))
    for number in range(microbatches):
        tasks.append((True, number))
        if number + ahead < microbatches:
            tasks.append((False, number + ahead))
    return tasks
