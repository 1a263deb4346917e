"""A step's share of the job's CPUs and GPUs. As in Slurm, it waits for those of other steps.

Each CPU and GPU is a byte of one file, which srun keeps locked for as long as it lives.
"""

from __future__ import annotations

import fcntl
import os
import time
from collections.abc import Callable
from math import inf
from typing import NamedTuple

from agents.protocol.slurm_syntax.flags import FlagError
from agents.protocol.slurm_syntax.srun_options import Options, number
from agents.slurm_commands.job import Job
from agents.slurm_commands.layout import Shape, gpus_on_each_node, shares_its_gpu

_TURN = 0  # the byte that is held while one step chooses
_BYTES_PER_NODE, _FIRST_GPU = 1 << 16, 1 << 15
RETRY_S = 0.1


class Share(NamedTuple):
    node: int  # its rank in the job
    ranks: list[int]  # of its tasks
    cpus: int
    gpus: list[int]  # among the job's on that node


class BusyError(Exception):
    pass


def take(job: Job, options: Options, shape: Shape, on_wait: Callable[[], None]) -> list[Share]:
    patience_s = number(options, "immediate") if "immediate" in options else inf
    give_up_at, has_waited = time.monotonic() + patience_s, False
    while True:
        locks = os.open(job.scratch / "shares", os.O_CREAT | os.O_RDWR, 0o600)
        fcntl.lockf(locks, fcntl.LOCK_EX, 1, _TURN)
        if shares := _choose(job, options, shape, locks):
            fcntl.lockf(locks, fcntl.LOCK_UN, 1, _TURN)
            return shares
        os.close(locks)
        if time.monotonic() >= give_up_at:
            raise BusyError("Other steps hold the CPUs or GPUs that this one needs.")
        if not has_waited:
            on_wait()
        has_waited = True
        time.sleep(RETRY_S)


def _choose(job: Job, options: Options, shape: Shape, locks: int) -> list[Share]:
    """Empty if they are not free now."""
    shares: list[Share] = []
    left = sorted(shape.required + shape.spare)
    for index, ranks in enumerate(shape.ranks):
        # Nodes stay in the job's order, and no required one is passed over.
        later, due = len(shape.ranks) - index - 1, [n for n in left if n in shape.required]
        choices = [n for n in left[: len(left) - later] if not due or n <= due[0]]
        choices = due[:1] if len(due) > later else choices
        wanted = _gpus_wanted(options, shape, index)
        if not (roomy := [n for n in choices if job.peers[n].gpus >= (wanted or 0)]):
            raise FlagError(f"The step needs {wanted} GPUs on a node, and the job has fewer.")
        tries = (_share_of(job, options, node, ranks, wanted, locks) for node in roomy)
        if not (share := next(filter(None, tries), None)):
            return []
        shares.append(share)
        left = [n for n in left if n > share.node]
    return shares


def _gpus_wanted(options: Options, shape: Shape, index: int) -> int | None:
    """None for all that the job has on the node."""
    each = gpus_on_each_node(options, len(shape.ranks))
    if each and "gpus" in options and not {"gres", "gpus-per-node"} & options.keys():
        each, extra = divmod(number(options, "gpus"), len(shape.ranks))
        return each + (index < extra)
    for_tasks = number(options, "gpus-per-task") * len(shape.ranks[index])
    return (for_tasks or None) if each is None else each


def _share_of(
    job: Job, options: Options, node: int, ranks: list[int], wanted: int | None, locks: int
) -> Share | None:
    all_cpus, all_gpus = job.cpus(node), job.peers[node].gpus
    gpus = all_gpus if wanted is None else wanted
    cpus = all_cpus
    if {"exact", "exclusive", "cpus-per-task"} & options.keys() and "whole" not in options:
        by_task = number(options, "cpus-per-task") * len(ranks)
        cpus = min(by_task or number(options, "cpus-per-gpu") * gpus or len(ranks), all_cpus)
    if "overlap" in options:
        return Share(node, ranks, cpus, list(range(gpus)))
    first = (node + 1) * _BYTES_PER_NODE
    # Steps that ask for shards run side by side, within the job's one limit.
    is_shared = shares_its_gpu(options)
    locked_gpus = [0] if is_shared else _lock(locks, first + _FIRST_GPU, all_gpus, gpus)
    if len(locked_gpus) == gpus and len(_lock(locks, first, all_cpus, cpus)) == cpus:
        return Share(node, ranks, cpus, locked_gpus)
    fcntl.lockf(locks, fcntl.LOCK_UN, _BYTES_PER_NODE, first)
    return None


def _lock(locks: int, first: int, among: int, wanted: int) -> list[int]:
    locked: list[int] = []
    for index in range(among):
        if len(locked) < wanted:
            try:
                fcntl.lockf(locks, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, first + index)
            except (BlockingIOError, PermissionError):
                continue
            locked.append(index)
    return locked
