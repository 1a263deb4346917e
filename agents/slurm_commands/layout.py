"""From srun's options to a step's shape: how many tasks, and on which of the job's nodes."""

from __future__ import annotations

import os
import re
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

from agents.protocol.slurm_syntax import conventions, hostlist
from agents.protocol.slurm_syntax.flags import FlagError
from agents.protocol.slurm_syntax.srun_options import Options, number
from agents.slurm_commands.job import Job

MAX_TASKS_PER_NODE = 512
_PART_OF_A_GPU = re.compile(r"(gres[:/])?(shard|mps)\b", re.IGNORECASE)


class Shape(NamedTuple):
    """Nodes go by their ranks in the job."""

    required: list[int]
    spare: list[int]  # to choose the rest from
    ranks: list[list[int]]  # of the tasks, for each node of the step
    distribution: str


def shape(job: Job, options: Options, given: Options) -> Shape:
    """`given` holds those of the options that were on the command line."""
    named = _nodes_named(job, _host_list(options))
    shunned = _nodes_named(job, _from_file(options.get("exclude", "")))
    method = options.get("distribution", "").lower()
    if named and (method.startswith("arbitrary") or _host_file(options)):
        return _as_listed(named, number(given, "ntasks") or len(named))
    required = sorted(set(named))
    first = number(options, "relative")
    spare = [n for n in range(first, len(job.peers)) if n not in (*required, *shunned)]
    nodes, tasks = _counts(job, options, given, len(required), len(required + spare))
    required = required[:nodes]
    likely = sorted((required + spare)[:nodes])
    _check_cpus(job, options, likely, tasks)
    if re.search("(^|,)pack", method):
        sizes = _packed(job, options, likely, tasks)
    else:
        per_task = number(options, "gpus-per-task")
        sizes = conventions.spread(tasks, [job.peers[n].gpus for n in likely], per_task)
    if method[:1] in ("", "*"):
        method = "block" if tasks > nodes else "cyclic"
    ranks = _deal(sizes, _run_length(method, tasks))
    return Shape(required, spare, ranks, method.partition("=")[0])


def _counts(
    job: Job, options: Options, given: Options, required: int, available: int
) -> tuple[int, int]:
    nodes = number(given, "nodes") or min(number(options, "nodes") or available, available)
    if not 0 < nodes <= available:
        raise FlagError(f"The step needs {nodes or 1} nodes, and {available} can be had.")
    nodes = max(nodes, required)
    gpus = gpus_on_each_node(options, nodes) or job.peers[job.rank].gpus
    by_node = number(options, "ntasks-per-node") * nodes
    by_gpu = number(options, "ntasks-per-gpu") * gpus * nodes
    inherited = number(options, "ntasks")
    if "ntasks-per-gpu" in given:
        inherited = by_gpu
    elif by_node and ("ntasks-per-node" in given or "nodes" in given):
        inherited = by_node
    tasks = number(given, "ntasks") or inherited or by_node or by_gpu or nodes
    if tasks > nodes * MAX_TASKS_PER_NODE:
        raise FlagError(f"A node takes at most {MAX_TASKS_PER_NODE} tasks.")
    return min(nodes, tasks), tasks


def gpus_on_each_node(options: Options, nodes: int) -> int | None:
    """None if the step does not say."""
    if options.get("gres", "").lower() == "none":
        return 0
    for resource in options.get("gres", "").split(","):
        if _PART_OF_A_GPU.match(resource):
            return 1
        if re.match(r"(gres[:/])?gpu\b", resource):
            last = resource.rpartition(":")[2]
            return int(last) if last.isdecimal() else 1
    if "gpus-per-node" in options:
        return number(options, "gpus-per-node")
    return -(-number(options, "gpus") // nodes) if "gpus" in options else None


def shares_its_gpu(options: Options) -> bool:
    return any(map(_PART_OF_A_GPU.match, options.get("gres", "").split(",")))


def _check_cpus(job: Job, options: Options, nodes: list[int], tasks: int) -> None:
    """The job's own tasks always fit, however few CPUs it was given for them."""
    needed = tasks * (number(options, "cpus-per-task") or 1)
    held = sum(job.cpus(node) for node in nodes)
    promised = int(job.env.get("SLURM_NTASKS", 1)) * int(job.env.get("SLURM_CPUS_PER_TASK", 1))
    if needed > max(held, promised) and "overcommit" not in options:
        raise FlagError(
            f"More processors requested than permitted: the step needs {needed} CPUs, and the job "
            f"has {held} there. Ask for more tasks in the job, or add --overcommit."
        )


def _packed(job: Job, options: Options, nodes: list[int], tasks: int) -> list[int]:
    each = number(options, "cpus-per-task") or int(job.env.get("SLURM_CPUS_PER_TASK", 1))
    sizes: list[int] = []
    for later, node in zip(range(len(nodes) - 1, -1, -1), nodes):
        left = tasks - sum(sizes) - later
        sizes.append(min(left, max(job.cpus(node) // each, 1)) if later else left)
    return sizes


def _run_length(method: str, tasks: int) -> int:
    """How many tasks in a row a node gets."""
    if plane := re.match(r"plane=?([0-9]*)", method):
        size = plane[1] or os.getenv("SLURM_DIST_PLANESIZE", "")
        if not size.isdecimal() or not int(size):
            raise FlagError("--distribution=plane needs a size, as in plane=2.")
        return int(size)
    return 1 if method.startswith("cyclic") else tasks


def _deal(sizes: list[int], run_length: int) -> list[list[int]]:
    ranks: list[list[int]] = [[] for _ in sizes]
    dealt = 0
    while dealt < sum(sizes):
        for hand, size in zip(ranks, sizes):
            run = min(run_length, size - len(hand))
            hand += range(dealt, dealt + run)
            dealt += run
    return ranks


def _as_listed(named: list[int], tasks: int) -> Shape:
    places = list(islice(cycle(named), tasks))
    nodes = sorted(set(places))
    ranks = [[rank for rank, place in enumerate(places) if place == node] for node in nodes]
    return Shape(nodes, [], ranks, "arbitrary")


def _host_file(options: Options) -> str:
    return "" if "nodelist" in options else os.getenv("SLURM_HOSTFILE", "")


def _host_list(options: Options) -> str:
    path = options.get("nodefile") or _host_file(options)
    return _from_file(str(Path(path).absolute()) if path else options.get("nodelist", ""))


def _from_file(hosts: str) -> str:
    return re.sub("#.*", "", Path(hosts).read_text(errors="replace")) if "/" in hosts else hosts


def _nodes_named(job: Job, hosts: str) -> list[int]:
    """With repeats, which may be written as node1*2."""
    known = {alias: n for n, alias in enumerate(job.aliases().values())}
    known.update({peer.name: n for n, peer in enumerate(job.peers)})
    parts = re.findall(r"((?:\[[^]]*\]|[^,\s*])+)(?:\*([0-9]{1,3}))?", hosts)
    try:
        return [
            known[name]
            for part, times in parts
            for name in hostlist.expand(part)
            for _ in range(int(times or 1))
        ]
    except KeyError as error:
        raise FlagError(f"{error} is not one of the job's nodes.") from None
    except ValueError as error:
        raise FlagError(f"Cannot read {hosts[:80]}: {error}.") from None
