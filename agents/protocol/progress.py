"""How far a worker has come: from `gpuyard.report()`, or else from tqdm bars in its output."""

from __future__ import annotations

import json
import re
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import NamedTuple

from agents.protocol.completion import EPOCH_OF, Completion
from agents.protocol.logs import Log
from agents.protocol.messages import Progress
from agents.protocol.os_helpers import read_untrusted

FILE_NAME = "progress"  # in the worker's scratch folder
TAIL_BYTES = 16_384
LINE_CHARS = 400
BARS_KEPT = 16
OWN_CLOCK_AFTER_S = 60.0  # before that, the rate that a bar prints is the better one

_NUMBER = r"\d{1,15}(?:\.\d{1,6})?[kMG]?"
_TIMES = r"\s?\[(?:\d+:)?\d\d:\d\d"
# 45%|####  | 450/1000 [00:12<00:15, 36.50it/s], without the bar or the brackets, or with no total.
_BAR = re.compile(
    rf"%\s?\|[^|]*\|\s*({_NUMBER})/({_NUMBER})|\b({_NUMBER})/({_NUMBER})(?={_TIMES})"
    rf"|\b({_NUMBER})[a-z]+(?={_TIMES})"
)
_RATE = re.compile(rf"\d\d:\d\d(?:<[\d:?]+)?,\s*({_NUMBER})\s?(?:s/([A-Za-z]+)|([A-Za-z]+)/s)")
_ESCAPE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_PREFIXES = {"k": 1e3, "M": 1e6, "G": 1e9}


class Frame(NamedTuple):
    done: float
    total: float | None
    rate: float | None
    epoch: tuple[int, int] | None
    label: str


def _lines(output: bytes) -> list[str]:
    text = _ESCAPE.sub("", output.decode(errors="replace"))
    return [line[:LINE_CHARS] for line in re.split(r"[\r\n]+", text)]


def _frame(line: str) -> Frame | None:
    if not (bar := _BAR.search(line)):
        return None
    done, total = (*(_number(part) for part in bar.groups() if part), None)[:2]
    rate = None
    if speed := _RATE.search(line, bar.end()):
        if (speed[2] or speed[3]).endswith("B"):
            return None  # a download
        rate = _number(speed[1]) if speed[3] else 1 / (_number(speed[1]) or float("inf"))
    if done is None or total == 0:
        return None
    label = re.sub(r"\d+$", "", line[: bar.start()]) if bar[1] else line[: bar.start()]
    epoch = EPOCH_OF.search(label)
    return Frame(
        done, total, rate or None, (int(epoch[1]), int(epoch[2])) if epoch else None, label
    )


def _number(text: str) -> float:
    return float(text.rstrip("kMG")) * _PREFIXES.get(text[-1], 1)


@dataclass
class _Bar:
    """The frames with one total. A bar that starts over counts an epoch, not the whole job."""

    last: Frame
    laps: float = 0.0  # steps in the rounds before this one
    first_epoch: int = 1
    rates: deque[float] = field(default_factory=lambda: deque(maxlen=100))
    first_seen: tuple[float, float] | None = None  # when, and the steps by then
    last_seen: tuple[float, float] = (0.0, 0.0)

    def add(self, frame: Frame) -> None:
        if frame.done < self.last.done:
            self.laps += self.last.total or self.last.done
        if frame.epoch and frame.epoch[0] == 0:
            self.first_epoch = 0
        self.last = frame

    def sample(self, now: float) -> None:
        steps = self.laps + self.last.done
        if self.first_seen is None or steps > self.last_seen[1]:
            self.last_seen = now, steps
            self.first_seen = self.first_seen or self.last_seen
            if self.last.rate:
                self.rates.append(self.last.rate)

    def progress(self) -> Progress:
        (began, first), (ended, steps) = self.first_seen or self.last_seen, self.last_seen
        rate = (steps - first) / (ended - began) if ended > began else None
        if self.rates and (self.laps or ended - began < OWN_CLOCK_AFTER_S):
            rate = median(self.rates)
        done, total = steps, None if self.laps else self.last.total
        if self.last.epoch and self.last.total:
            epoch, epochs = self.last.epoch
            done = max(epoch - self.first_epoch, 0) * self.last.total + self.last.done
            total = epochs * self.last.total or None
        return Progress(source="output", done=done, total=total, rate=rate or None)


class Tracker:
    def __init__(self, log: Log, scratch: str) -> None:
        self._log, self._file = log, Path(scratch, FILE_NAME)
        self._offset = 0
        self._bars: dict[float | None, _Bar] = {}
        self._completion = Completion()

    def read(self, now: float) -> Progress | None:
        """Of several bars, the one that takes longest is the job's own."""
        if reported := _reported(self._file):
            return reported
        for total in self._read_output():
            self._bars[total].sample(now)
        ranked = sorted(self._bars, key=lambda total: -_takes_s(self._bars[total].progress()))
        self._bars = {total: self._bars[total] for total in ranked[:BARS_KEPT]}
        is_complete = self._completion.is_shown()
        if not ranked:
            return (
                Progress(source="output", done=1, total=1, is_complete=True)
                if is_complete
                else None
            )
        return self._bars[ranked[0]].progress().model_copy(update={"is_complete": is_complete})

    def _read_output(self) -> set[float | None]:
        end = self._log.end()
        offset, output = max(self._offset, end - TAIL_BYTES), b""
        while offset < end:
            start, data = self._log.read(offset, end - offset)
            offset, output = start + len(data) if data else end, output + data
        # The last line may be cut short, so it is read again next time.
        self._offset = end - len(output) + max(output.rfind(b"\r"), output.rfind(b"\n"), 0)
        seen = set()
        for line in _lines(output):
            self._completion.note_line(line)
            if frame := _frame(line):
                self._bars.setdefault(frame.total, _Bar(frame)).add(frame)
                self._completion.note_bar(frame.label, frame.done, frame.total, frame.rate)
                seen.add(frame.total)
        return seen


def _takes_s(progress: Progress) -> float:
    return max(progress.done, progress.total or 0) / progress.rate if progress.rate else 0.0


def _reported(path: Path) -> Progress | None:
    """The job owns the file, so it may be anything: only numbers are taken from it."""
    return parse_report(read_untrusted(path, 512))


def parse_report(text: str | bytes) -> Progress | None:
    try:
        seen = Progress.model_validate({**json.loads(text[:512]), "source": "report"})
    except (ValueError, TypeError, RecursionError):
        return None
    return seen.model_copy(update={"is_complete": bool(seen.total and seen.done >= seen.total)})
