"""A plan as users see it and save it. Every time in it is a prediction."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

from gpuyard.planner.formats import PLAN_FORMAT, PLAN_VERSION
from gpuyard.planner.graph import Id
from gpuyard.planner.hardware import Gpu

TIMES = "\N{MULTIPLICATION SIGN}"
TIERS = ("node", "rack", "network")
RIVALS = {"plan": "This plan", "data-parallel": "Data parallel", "one-gpu": "One GPU"}


@dataclass(frozen=True)
class Stage:
    nodes: tuple[Id, ...]
    replicas: int
    gpus: tuple[Gpu, ...]  # one for each replica
    forward_ms: float  # of one microbatch, with its transfers
    backward_ms: float
    sync_ms: float
    update_ms: float
    memory_bytes: dict[str, int]  # on each GPU: weights, gradients, optimizer, activations, total
    usable_bytes: int


@dataclass(frozen=True)
class Rival:
    name: str  # "plan", "data-parallel" or "one-gpu"
    gpus: int
    predicted_ms: float | None  # None: it does not fit
    memory_bytes: int  # on its fullest GPU


@dataclass(frozen=True)
class Point:
    """The best that dp finds on so many GPUs of one kind."""

    gpus: int
    gpu_type: str
    gpu_memory_gib: float
    in_cluster: bool
    predicted_ms: float | None
    data_parallel_ms: float | None
    data_parallel_gpus: int
    gpus_used: int | None
    shape: str | None


@dataclass(frozen=True)
class Speed:
    """On the plan's number of GPUs, for the scheduler."""

    gpu_type: str  # "" for a mix
    gpu_memory_gib: float
    tier: str  # "node", "rack" or "network"
    predicted_ms: float | None


@dataclass(frozen=True)
class Plan:
    name: str
    model: str | None  # what builds it, if it can be trained
    engine: str
    objective: str
    predicted_ms: float
    gpus: int  # that it uses
    hardware: str
    batch_size: int
    microbatches: int
    schedule: str
    stages: tuple[Stage, ...]
    comparison: tuple[Rival, ...]
    winner: str
    verdict: str
    notes: tuple[str, ...]
    search: dict[str, Any]
    options: dict[str, Any]
    scaling: tuple[Point, ...] = ()
    speeds: tuple[Speed, ...] = ()

    def to_json(self) -> dict[str, Any]:
        return {"format": PLAN_FORMAT, "version": PLAN_VERSION, **asdict(self)}


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 'es' if noun.endswith('ch') else 's'}"


def shape(stages: int, replicas: int, microbatches: int) -> str:
    parts = counted(stages, "stage"), counted(replicas, "replica")
    return f"{f' {TIMES} '.join(parts)}, {counted(microbatches, 'microbatch')}"


def shape_of(plan: dict[str, Any]) -> str:
    return shape(len(plan["stages"]), plan["stages"][0]["replicas"], plan["microbatches"])


def time_text(ms: float) -> str:
    return (
        f"{ms / 1000:,.2f} s" if ms >= 10_000 else f"{ms:,.0f} ms" if ms >= 1000 else f"{ms:.4g} ms"
    )
