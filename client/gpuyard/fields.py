"""The fields of a submission, for type checkers and editors. The portal validates them."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Literal, TypedDict

if TYPE_CHECKING:
    from gpuyard.job import Job


class Array(TypedDict, total=False):
    indices: Sequence[int]
    max_parallel: int | None


class After(TypedDict, total=False):
    job: int | Job
    when: Literal["succeeded", "failed", "ended", "started", "task_succeeded"]
    delay_s: int


class Origin(TypedDict, total=False):
    dir: str
    host: str
    file: str
    env: Mapping[str, str]


class Fields(TypedDict, total=False):
    script: str | None
    args: Sequence[str]
    env: Mapping[str, str]
    workdir: str | None
    name: str | None
    team: str | None
    share_with_team: bool
    gpus: int | Sequence[int]
    nodes: int | None
    distributed: bool
    gpu_types: Sequence[str]
    min_gpu_memory_gib: float | None
    cpus: int | None
    memory_mib: int | None
    time_limit_s: int | None
    retries: int
    lease_s: int | None
    resumable: bool
    interruptible: bool
    priority: int
    workload: str | None
    signal: str | None
    signal_lead_s: int
    signal_target: Literal["handlers", "main", "all"]
    only_nodes: Sequence[str]
    excluded_nodes: Sequence[str]
    exclusive: bool
    image: str | None
    interactive: bool
    web_tool: str | None
    array: Array | None
    grid: Mapping[str, Sequence[str | float]] | None
    after: Sequence[After | Job | int]  # a job or an id alone must succeed
    after_mode: Literal["all", "any"]
    singleton: bool
    begin: str | None
    snapshot: str | os.PathLike[str] | None  # an id, or the path of a folder to upload
    outputs: Sequence[str]
    notify: Sequence[Literal["started", "ended", "failed", "preempted"]]
    sbatch: Sequence[str] | None
    origin: Origin
