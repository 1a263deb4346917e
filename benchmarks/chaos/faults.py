"""What goes wrong. The seed fixes the order, targets and lengths; the machine, the timing."""

import random
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial

from benchmarks.chaos.disk import Disk
from benchmarks.chaos.relay import Mode, Relay
from benchmarks.chaos.stack import Stack, wait_for
from benchmarks.chaos.tick_cutter import MOMENTS, TickCutter
from benchmarks.chaos.upgrade import Upgrade

Fault = Callable[[], AbstractContextManager[None]]
STORES = ("redis", "postgresql")
PROGRAMS = ("web", "worker", "beat", "agent", *STORES)
LASTS_S = (0.1, 1, 2, 4, 8)
PAUSE_S = (0.3, 2.5)
STARTS_BETWEEN = 12
LONGEST_PAUSE_S = 8
CUT_WITHIN = (40, 12, 3)  # of a tick's next moments of each kind


class Faults:
    """They come in shuffled rounds of every kind, and overlap."""

    def __init__(
        self, stack: Stack, seed: int, starts: Callable[[], int], upgrade: Upgrade
    ) -> None:
        self._stack, self._chance, self._starts = stack, random.Random(seed), starts
        self._upgrade, self._where_to_cut = upgrade, random.Random(seed)
        self._under_way: dict[str, Future[None]] = {}  # by target
        self.counts: Counter[str] = Counter()
        self.rounds = 0

    def rage(self, is_over: threading.Event) -> None:
        """Everything is mended when this returns."""
        kinds = self._kinds()
        with ThreadPoolExecutor(len(kinds)) as self._threads:
            while not is_over.is_set():
                for kind in self._chance.sample(list(kinds), len(kinds)):
                    target, fault = self._chance.choice(list(kinds[kind].items()))
                    if not is_over.is_set():
                        self._upgrade_if_due()
                        self._inflict(kind, target, fault, self._chance.choice(LASTS_S))
                        self._pause(self._chance.uniform(*PAUSE_S), is_over)
                self.rounds += 1
            self._wait_until_mended()

    def _kinds(self) -> dict[str, dict[str, Fault]]:
        stack, parts, nodes = self._stack, self._stack.parts, self._stack.relays
        kinds: dict[str, dict[str, Fault]] = {
            f"SIGKILL {program}": {
                name: partial(self._down, name, parts.kill) for name in parts.named(program)
            }
            for program in PROGRAMS
        }
        for name in STORES:
            kinds[f"shut down {name}"] = {name: partial(self._down, name, parts.stop)}
            kinds[f"SIGSTOP {name}"] = {name: partial(parts.frozen, name)}
        if stack.cutter:
            kinds["database: cut in mid-tick"] = {"ticks": partial(self._cut_ticks, stack.cutter)}
        modes: tuple[Mode, ...] = ("drop", "black hole")
        for mode in modes:
            kinds[f"network: {mode}"] = {
                f"{name}'s network": partial(_cut, relay, mode) for name, relay in nodes.items()
            }
        for kind, names in (("portal", ["portal"]), ("node", nodes)):
            kinds[f"full disk: {kind}"] = {
                f"{name}'s disk": partial(_full, stack.disks[name]) for name in names
            }
        kinds["full disk: postgresql"] = {"postgresql": stack.full_database_disk}
        return kinds

    def _upgrade_if_due(self) -> None:
        """A step waits until all is mended. The next fault meets what it has just started."""
        if machine := self._upgrade.due():
            self._wait_until_mended()
            self._log(f"upgrade {machine}")
            self._upgrade.upgrade(machine)

    def _inflict(self, kind: str, target: str, fault: Fault, seconds: float) -> None:
        def suffer() -> None:
            with self._database_out() if target == "postgresql" else nullcontext(), fault():
                time.sleep(seconds)

        if earlier := self._under_way.get(target):
            earlier.result()
        self._log(f"{kind}, {target}, {seconds} s")
        self.counts[kind] += 1
        self._under_way[target] = self._threads.submit(suffer)

    def _wait_until_mended(self) -> None:
        for fault in self._under_way.values():
            fault.result()

    def _log(self, text: str) -> None:
        with (self._stack.folder / "faults.log").open("a") as log:
            print(time.strftime("%T"), text, file=log)

    def _pause(self, seconds: float, is_over: threading.Event) -> None:
        """Longer while few jobs start: a fault that meets a dead site tests nothing."""
        enough, deadline = self._starts() + STARTS_BETWEEN, time.monotonic() + LONGEST_PAUSE_S
        is_over.wait(seconds)
        while self._starts() < enough and time.monotonic() < deadline and not is_over.is_set():
            time.sleep(0.3)

    @contextmanager
    def _database_out(self) -> Iterator[None]:
        self._stack.parts.database_out_until = float("inf")
        yield
        wait_for(self._stack.has_database, "PostgreSQL")
        self._stack.parts.database_out_until = time.monotonic()

    @contextmanager
    def _down(self, name: str, end: Callable[[str], None]) -> Iterator[None]:
        end(name)
        yield
        self._stack.parts.start(name)

    @contextmanager
    def _cut_ticks(self, cutter: TickCutter) -> Iterator[None]:
        """Three of them, one at each moment. A cut waits for its moment, however late."""
        for moment, within in zip(MOMENTS, CUT_WITHIN, strict=True):
            cutter.cut(moment, after=self._where_to_cut.randrange(within))
        yield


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
