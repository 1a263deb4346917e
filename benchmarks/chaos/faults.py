"""What goes wrong. The seed fixes the order, targets and lengths; the machine, the timing."""

import random
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial

from benchmarks.chaos.disk import Disk
from benchmarks.chaos.relay import Mode, Relay
from benchmarks.chaos.stack import Stack

Fault = Callable[[], AbstractContextManager[None]]
PROGRAMS = ("web", "worker", "beat", "agent", "redis", "postgresql")
LASTS_S = (0.1, 1, 2, 4, 8)
PAUSE_S = (0.3, 2.5)
STARTS_BETWEEN = 12
LONGEST_PAUSE_S = 8


class Faults:
    """They come in shuffled rounds of every kind, and overlap."""

    def __init__(self, stack: Stack, seed: int, starts: Callable[[], int]) -> None:
        self._stack, self._chance, self._starts = stack, random.Random(seed), starts
        self._under_way: dict[str, threading.Thread] = {}  # by target
        self.counts: Counter[str] = Counter()
        self.rounds = 0

    def rage(self, is_over: threading.Event) -> None:
        """Everything is mended when this returns."""
        kinds = self._kinds()
        while not is_over.is_set():
            for kind in self._chance.sample(list(kinds), len(kinds)):
                target, fault = self._chance.choice(list(kinds[kind].items()))
                if not is_over.is_set():
                    self._inflict(kind, target, fault, self._chance.choice(LASTS_S))
                    self._pause(self._chance.uniform(*PAUSE_S), is_over)
            self.rounds += 1
        for thread in self._under_way.values():
            thread.join()

    def _kinds(self) -> dict[str, dict[str, Fault]]:
        stack, nodes = self._stack, self._stack.relays
        kinds: dict[str, dict[str, Fault]] = {
            f"SIGKILL {program}": {n: partial(self._dead, n) for n in stack.parts.named(program)}
            for program in PROGRAMS
        }
        modes: tuple[Mode, ...] = ("drop", "black hole")
        for mode in modes:
            kinds[f"network: {mode}"] = {
                f"{name}'s network": partial(_cut, relay, mode) for name, relay in nodes.items()
            }
        for kind, names in (("portal", ["portal"]), ("node", nodes)):
            kinds[f"full disk: {kind}"] = {
                f"{name}'s disk": partial(_full, stack.disks[name]) for name in names
            }
        return kinds

    def _inflict(self, kind: str, target: str, fault: Fault, seconds: float) -> None:
        def suffer() -> None:
            with fault():
                time.sleep(seconds)

        if earlier := self._under_way.get(target):
            earlier.join()
        with (self._stack.folder / "faults.log").open("a") as log:
            print(f"{time.strftime('%T')} {kind}, {target}, {seconds} s", file=log)
        self.counts[kind] += 1
        self._under_way[target] = threading.Thread(target=suffer)
        self._under_way[target].start()

    def _pause(self, seconds: float, is_over: threading.Event) -> None:
        """Longer while few jobs start: a fault that meets a dead site tests nothing."""
        enough, deadline = self._starts() + STARTS_BETWEEN, time.monotonic() + LONGEST_PAUSE_S
        is_over.wait(seconds)
        while self._starts() < enough and time.monotonic() < deadline and not is_over.is_set():
            time.sleep(0.3)

    @contextmanager
    def _dead(self, name: str) -> Iterator[None]:
        self._stack.parts.kill(name)
        yield
        self._stack.parts.start(name)


@contextmanager
def _cut(relay: Relay, mode: Mode) -> Iterator[None]:
    relay.mode = mode
    yield
    relay.mode = "open"


@contextmanager
def _full(disk: Disk) -> Iterator[None]:
    disk.fill()
    yield
    disk.free()
