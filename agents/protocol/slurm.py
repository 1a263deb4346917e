"""The fields that a bridge adds to the agents' protocol.

A cluster is large, so after a session's first exchange both sides send only what has changed.
One assignment stands for a whole Slurm job, under the key of its first worker.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Annotated, Literal

from pydantic import Field

from agents.protocol.messages import (
    Assignment,
    Count,
    Desired,
    Key,
    Launch,
    Message,
    Offset,
    Report,
    Text,
    Time,
    Word,
)
from agents.protocol.worker import Cause

# The releases of Slurm that the bridge is written for.
OLDEST = (22, 5)
NEWEST_CHECKED = (26, 5)

CONFIRM_S = 5.5  # slurmctld's SAVE_MAX_WAIT, and time to write
WHOLE_GPU = 1000  # thousandths
UNTYPED = "gpu"  # the type of a GPU that Slurm has none for
Ending = Literal[Cause, "cancelled"]  # in Slurm, by someone else


def version_caution(version: str) -> str:
    """For the admin, if the bridge was not written for this release."""
    found = re.search(r"(\d+)\.(\d+)", version)
    if found and OLDEST <= (int(found[1]), int(found[2])) <= NEWEST_CHECKED:
        return ""
    known = " to ".join(f"{year}.{month:02}" for year, month in (OLDEST, NEWEST_CHECKED))
    return f"This is Slurm {version}, and the bridge is written for {known}."


def gpu_uuid(node: str, index: int) -> str:
    """Slurm tells no UUIDs. job.sh makes the same names."""
    return f"slurm-{node}-{index}"


def share_held(parts: int, gpus: int, gpu_parts: Iterable[int]) -> int:
    """The thousandths of each of a job's GPUs. Where that cannot be told, all."""
    per_gpu = max(gpu_parts, default=0)
    if not (parts and per_gpu and gpus == 1):
        return WHOLE_GPU
    return max(min(parts * WHOLE_GPU // per_gpu, WHOLE_GPU), 1)


class Share(Message):
    """What a job holds on one node."""

    node: Word
    gpus: tuple[Count, ...] = ()  # Slurm's indices
    cpus: Count = 0
    memory_mib: Count = 0
    parts: Count = 0  # its shards or units of MPS, if it has no whole GPUs


class Holder(Message):
    """A job that was submitted to Slurm directly. Where Slurm hides it, it has no id."""

    id: Word = ""
    name: Word = ""
    account: Word = ""
    gpus: tuple[Count, ...] = ()
    share: Annotated[int, Field(ge=1, le=WHOLE_GPU)] = WHOLE_GPU  # thousandths of each
    cpus: Count = 0
    memory_mib: Count = 0


class SlurmNode(Message):
    name: Word
    address: Word = ""
    cpus: Count
    memory_mib: Count
    gpu_types: Annotated[tuple[Word, ...], Field(max_length=256)] = ()  # by index
    # How many of "shard" or "mps" each GPU has; 0 if they have not all the same number.
    gpu_parts: dict[Word, Count] = Field(default_factory=dict, max_length=8)
    state: Word = "idle"  # in Slurm's words, such as mixed+drain
    condition: Literal["", "drained", "down"] = ""
    reason: Text = ""
    partitions: tuple[Word, ...] = ()
    features: tuple[Word, ...] = ()
    holders: tuple[Holder, ...] = ()
    bridge_features: tuple[Word, ...] = ()  # those of messages.FEATURES that its bridge has


class Partition(Message):
    name: Word
    longest_s: Count | None = None
    is_default: bool = False
    is_restricted: bool = False  # to some groups or accounts


class Site(Message):
    version: Word
    agent_version: Word = ""
    account: Word  # the bridge's own
    is_root: bool
    partitions: tuple[Partition, ...] = ()
    nodes: tuple[Word, ...] = ()  # all of them, by name


class JobReport(Message):
    key: Key
    slurm_id: Count | None = None
    waits_for: Text = ""  # Slurm's reason; with no id, sbatch's error; once placed, the nodes
    is_placed: bool = False  # by Slurm, though its command has not begun
    shares: tuple[Share, ...] = ()  # by rank; what is not known is left empty
    started_at: Time | None = None
    ended_at: Time | None = None
    log_ends: tuple[Offset, ...] = ()  # with the end: by rank, then of its reported numbers
    cause: Ending | None = None
    exit_code: Annotated[int, Field(ge=0, le=255)] | None = None
    rank: Count = 0  # on which the cause arose
    detail: Text = ""


class BridgeReport(Report):
    site: Site | None = None
    nodes: tuple[SlurmNode, ...] = ()
    has_more_nodes: bool = False
    jobs: tuple[JobReport, ...] = ()
    problem: Text = ""  # why Slurm cannot be seen


class Submission(Message):
    """What is asked of Slurm, beyond a launch's own fields."""

    name: str
    keys: tuple[Key, ...]  # by rank
    gpus: tuple[int, ...]  # on each node; Slurm may split an uneven total otherwise
    gpu_types: tuple[str, ...]
    gpus_per_task: int = 0
    shards: int = 0  # of its one GPU, if it shares that
    excluded_nodes: tuple[str, ...] = ()
    flags: tuple[str, ...] = ()  # for sbatch, as they are


class SlurmLaunch(Launch):
    submission: Submission


class SlurmAssignment(Assignment):
    launch: SlurmLaunch | None = None
    withdraw: bool = False  # take it back if it has not started, and else let it run


class BridgeDesired(Desired):
    workers: tuple[SlurmAssignment, ...] = ()
