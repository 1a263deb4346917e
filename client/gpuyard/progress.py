"""Tell the scheduler how far a job has come."""

import json
import os
import time
from contextlib import suppress
from pathlib import Path

WRITE_EVERY_S = 0.25
WARM_UP_S = 10.0  # left out of the rate, once as much time again has passed


class _Reporter:
    def __init__(self) -> None:
        self._marks: list[tuple[float, float]] = []  # time and step: the first, and after warm-up
        self._written_at = float("-inf")
        self._step = float("inf")

    def report(self, step: float, total: float | None, path: Path) -> None:
        now = time.monotonic()
        if step < self._step:
            self._marks = [(now, step)]
        elif len(self._marks) == 1 and now - self._marks[0][0] >= WARM_UP_S:
            self._marks.append((now, step))
        self._step = step
        if now - self._written_at < WRITE_EVERY_S and step != total:
            return
        self._written_at = now
        since, first = self._marks[-1 if now - self._marks[-1][0] >= WARM_UP_S else 0]
        rate = (step - first) / (now - since) if step > first and now > since else None
        draft = path.with_name(f"{path.name}.{os.getpid()}")
        with suppress(OSError):
            draft.write_text(json.dumps({"done": step, "total": total, "rate": rate}))
            draft.replace(path)


_reporter = _Reporter()


def report(step: float, total: float | None = None) -> None:
    """Say that `step` of `total` steps are done, counting those of earlier attempts.

    Call it as often as you like, from every rank. Outside a job it does nothing.
    """
    step, total = float(step), None if total is None else float(total)
    path = os.environ.get("GPUYARD_PROGRESS_FILE")
    if path and os.environ.get("LOCAL_RANK", "0") == "0":
        _reporter.report(step, total or None, Path(path))
