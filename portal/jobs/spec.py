"""A submission, in the two halves that are stored: what all members see, and what is private."""

import hashlib
import json
from dataclasses import dataclass, field

from agents.journal import SignalTarget
from scheduler.model import Request


@dataclass(frozen=True)
class Resources:
    gpus: int | list[int] = 1
    nodes: int | None = None
    distributed: bool = False
    gpu_types: list[str] = field(default_factory=list)
    min_gpu_memory_gib: float | None = None
    cpus: int | None = None
    memory_mib: int | None = None
    time_limit_s: int | None = None
    retries: int = 0
    priority: int = 0
    resumable: bool = False
    interruptible: bool = False
    signal: str | None = None
    signal_lead_s: int = 60
    signal_target: SignalTarget = "handlers"

    @property
    def gpu_counts(self) -> tuple[int, ...]:
        return (self.gpus,) if isinstance(self.gpus, int) else tuple(sorted(set(self.gpus)))

    def request(self, account: str) -> Request:
        return Request(
            gpu_counts=self.gpu_counts,
            nodes=self.nodes,
            distributed=self.distributed,
            gpu_types=frozenset(self.gpu_types),
            min_gpu_memory_mib=round((self.min_gpu_memory_gib or 0) * 1024),
            cpus=self.cpus,
            memory_mib=self.memory_mib,
            account=account,
        )


@dataclass(frozen=True)
class Payload:
    command: str | None = None
    script: str | None = None
    args: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    workdir: str | None = None
    workload: str | None = None

    def workload_key(self, owner_id: int) -> str:
        """Runs with the same key share what is learned of their speed."""
        what = self.workload or [self.command, self.script, self.args]
        return hashlib.sha256(json.dumps([owner_id, what]).encode()).hexdigest()
