"""From tasks and what goes with each to a job's nodes, GPUs, CPUs and memory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import ceil
from typing import Any, NamedTuple

from portal.jobs.sbatch.directives import Directives

GPU_OPTIONS = ("gpus", "gres", "gpus-per-node", "gpus-per-task")
MEMORY_OPTIONS = ("mem", "mem-per-cpu", "mem-per-gpu")
_ECHOED = (
    *("cpus-per-task", "cpus-per-gpu", "ntasks-per-node", "mem-per-cpu", "mem-per-gpu"),
    *("gpus", "gpus-per-node", "gpus-per-task"),
)


class Size(NamedTuple):
    """Of a node that could take the job."""

    gpus: int
    cpus: int
    memory_mib: int


@dataclass(frozen=True)
class Shape:
    gpus: int
    nodes: int | None
    tasks: int | None
    cpus: int | None
    memory_mib: int | None
    spans: int  # the nodes that it is expected to take
    tasks_here: int  # on each of them


def drop_conflicts(directives: Directives) -> None:
    for group in (MEMORY_OPTIONS, ("cpus-per-task", "cpus-per-gpu")):
        for name in directives.among(group)[1:]:
            directives.refuse(
                name, f"--{name} cannot go with --{directives.among(group)[0]}. Keep one."
            )
    if "gpus-per-node" in directives and "gres" in directives and directives.get("gres").gpus:
        directives.ignore("gpus-per-node", "As in Slurm, --gres overrides --gpus-per-node.")
    counted = directives.among(("ntasks", "ntasks-per-node", "gpus", "gres", "gpus-per-node"))
    if "gpus-per-task" in directives and not counted:
        directives.refuse("gpus-per-task", "--gpus-per-task needs --ntasks, or a total in --gpus.")


def gpu_request(directives: Directives, name: str) -> Any:
    value = directives.get(name)
    return value.gpus if value and name == "gres" else value


def shape(directives: Directives, given: Mapping[str, Any], sizes: Sequence[Size]) -> Shape:
    """Fields that were given stand, and the rest follows from them."""
    total, gres, per_node, per_task = (
        request.number if (request := gpu_request(directives, name)) else None
        for name in GPU_OPTIONS
    )
    per_node = per_node if gres is None else gres
    if "gpus" in given:
        total = min(given["gpus"]) if isinstance(given["gpus"], list) else ceil(given["gpus"])
        per_node = None
    nodes = given.get("nodes") or _nodes(directives, total, per_node)
    tasks, each = directives.get("ntasks"), directives.get("ntasks-per-node")
    if total is None:
        by_task = (per_task or 0) * (tasks or (each or 0) * (nodes or 1))
        total = by_task if per_node is None else per_node * (nodes or 1)
    if not (tasks or each):
        by_gpu = total * (directives.get("ntasks-per-gpu") or 0)
        tasks = by_gpu or (total // per_task if per_task else 0) or None
    spans = nodes or _fewest(
        total, (tasks or 1) * (directives.get("cpus-per-task") or 1), each, sizes
    )
    gpus_here = ceil(total / spans)
    tasks_here = ceil(tasks / spans) if tasks else each or 1
    cpus = _cpus(directives, tasks_here, gpus_here)
    memory_mib = _memory(directives, given.get("cpus") or cpus or tasks_here, gpus_here, sizes)
    # What is asked of each node holds only for the count that it was worked out for.
    is_fixed = nodes or not total or (spans > 1 and (cpus or memory_mib))
    return Shape(total, spans if is_fixed else None, tasks, cpus, memory_mib, spans, tasks_here)


def echoed(directives: Directives, found: Shape, given: Mapping[str, Any]) -> dict[str, int | None]:
    """The SLURM_ variables that repeat options. They tell what the job gets, if a field decides."""
    said = {name: directives.get(name) for name in directives.among(_ECHOED)}
    said |= {name: said[name].number for name in said if name in GPU_OPTIONS}
    said |= {"mem": found.memory_mib} if "mem" in directives else {}
    if "gres" in directives and "gpus" not in given:
        said["shards-on-node"] = directives.get("gres").shards or None
    gpus = ceil(found.gpus / found.spans)
    cpus, memory_mib = given.get("cpus", found.cpus), given.get("memory_mib", found.memory_mib)
    actual: dict[str, int | None] = {}
    if "gpus" in given:
        tasks = found.tasks or found.tasks_here * found.spans
        actual |= {"gpus": found.gpus, "gpus-per-node": gpus}
        actual["gpus-per-task"] = found.gpus // tasks or None
    if cpus != found.cpus:
        actual |= {
            "cpus-per-task": _each(cpus, found.tasks_here),
            "cpus-per-gpu": _each(cpus, gpus),
        }
    if memory_mib != found.memory_mib:
        actual |= {"mem": memory_mib, "mem-per-gpu": _each(memory_mib, gpus)}
        actual["mem-per-cpu"] = _each(memory_mib, cpus or found.tasks_here)
    return {
        {"mem": "MEM_PER_NODE"}.get(name, name.upper().replace("-", "_")): actual.get(name, value)
        for name, value in said.items()
    }


def _each(total: int | None, among: int) -> int | None:
    return total and max(total // max(among, 1), 1)


def node_count(directives: Directives) -> int:
    """The least that the script names."""
    tasks, each = directives.get("ntasks"), directives.get("ntasks-per-node")
    by_tasks = ceil(tasks / each) if tasks and each else 1
    return directives.get("nodes") or len(directives.get("nodelist") or ()) or by_tasks


def _nodes(directives: Directives, total: int | None, per_node: int | None) -> int | None:
    nodes, tasks, each = (directives.get(name) for name in ("nodes", "ntasks", "ntasks-per-node"))
    if nodes and tasks and tasks < nodes:
        directives.directive("nodes").warn(f"As in Slurm, {tasks} tasks get only {tasks} nodes.")
        return int(tasks)
    if nodes:
        return int(nodes)
    if directives.get("nodelist"):
        return len(directives.get("nodelist"))
    if tasks and each:
        return ceil(int(tasks) / int(each))
    if per_node:
        return ceil((total or per_node) / per_node)
    return None


def _fewest(gpus: int, cpus: int, tasks_per_node: int | None, sizes: Sequence[Size]) -> int:
    widest, most_cpus = (max([1, *(size[n] for size in sizes)]) for n in (0, 1))
    for_cpus = 1 if tasks_per_node or gpus else ceil(cpus / most_cpus)
    return max(ceil(gpus / widest), for_cpus, 1)


def _cpus(directives: Directives, tasks: int, gpus: int) -> int | None:
    """None, our default in proportion to the GPUs, unless the script says or needs otherwise."""
    least = directives.get("mincpus") or 0
    if "cpus-per-task" in directives:
        return int(max(tasks * directives.get("cpus-per-task"), least))
    if "cpus-per-gpu" in directives and gpus:
        return int(max(gpus * directives.get("cpus-per-gpu"), least))
    return int(max(tasks, least)) if least or tasks > max(gpus, 1) else None


def _memory(directives: Directives, cpus: int, gpus: int, sizes: Sequence[Size]) -> int | None:
    for name in directives.among(MEMORY_OPTIONS):
        if directives.get(name) == 0:
            whole = min((size.memory_mib for size in sizes if size.gpus >= gpus), default=None)
            directives.directive(name).warn("As in Slurm, 0 asks for all of a node's memory.")
            return whole
        times = {"mem": 1, "mem-per-cpu": cpus, "mem-per-gpu": gpus}[name]
        return int(directives.get(name) * times) or None
    return None
