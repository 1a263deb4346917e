"""From a release to this working tree by the manual's steps, while jobs run."""

import subprocess
import time
from collections.abc import Callable
from functools import partial

from benchmarks.chaos.ledger import Ledger
from benchmarks.chaos.stack import PORTAL, Stack
from benchmarks.chaos.workload import SPANNING

Step = Callable[[], None]
# Between two steps, so that each mix of versions has work to do.
STARTS_BETWEEN, LONGEST_PAUSE_S = 20, 60


class Upgrade:
    """The portal first and then agent by agent, so old and new agents serve side by side."""

    def __init__(self, stack: Stack, ledger: Ledger) -> None:
        self._stack, self._ledger = stack, ledger
        self._steps: dict[str, Step] = {}
        if stack.release:
            self._steps = {PORTAL: self._portal}
            self._steps |= {node: partial(self._agent, node) for node in stack.relays}
        self.done: list[str] = []
        self._next_starts, self._next_at = 0, 0.0

    @property
    def is_over(self) -> bool:
        return len(self.done) == len(self._steps)

    @property
    def has_a_new_agent(self) -> bool:
        return self.is_over or len(self.done) > 1

    def due(self) -> str | None:
        """The machine whose turn it is, once a job runs on every node."""
        if self.is_over or not self._ledger.has_started(SPANNING.name):
            return None
        is_due = self._ledger.starts() >= self._next_starts or time.monotonic() > self._next_at
        return list(self._steps)[len(self.done)] if is_due else None

    def upgrade(self, machine: str) -> None:
        self._steps[machine]()
        self.done.append(machine)
        self._next_starts = self._ledger.starts() + STARTS_BETWEEN
        self._next_at = time.monotonic() + LONGEST_PAUSE_S
        if self.is_over:
            self._ledger.path.with_suffix(".upgraded").touch()  # which job.sh waits for

    def _portal(self) -> None:
        stack, parts = self._stack, self._stack.parts
        names = [name for program in ("web", "worker", "beat") for name in parts.named(program)]
        for name in names:
            parts.stop(name)
        stack.install(PORTAL)
        backup = stack.folder / "backup.tar.gz"
        with parts.log_of("backup").open("w") as log:
            command = [*stack.program(PORTAL, "gpuyard-server"), "backup", str(backup)]
            subprocess.run(command, env=stack.env, stdout=log, stderr=log, check=True)
        for name in names:
            parts.start(name)

    def _agent(self, node: str) -> None:
        self._stack.parts.stop(f"agent-{node}")
        self._stack.install(node)
        self._stack.parts.start(f"agent-{node}")
