"""A script and its flags as the fields of a submission, with a verdict on each directive."""

import posixpath
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from portal.cluster import queries as inventory
from portal.cluster.models import Node
from portal.jobs.sbatch import gpu_parts, merge, real_slurm, shape, surroundings
from portal.jobs.sbatch.batch import Batch
from portal.jobs.sbatch.directives import Directives
from portal.jobs.sbatch.merge import SOURCES
from portal.jobs.sbatch.models import Kind
from portal.jobs.sbatch.names import DEFAULT_PARTITION, HOW_TO_MAP, AcceptedGpus, Names
from portal.jobs.sbatch.script import Directive
from portal.jobs.sbatch.values import Dependency
from portal.people.models import Team, User
from scheduler.gpu_shares import as_gpus
from scheduler.model import Request

_ALSO_BLAMED = {
    "gpu_types": shape.GPU_OPTIONS,
    "nodes": ("nodelist", "ntasks", *shape.GPU_OPTIONS),
    "gpus": ("nodes", "exclusive"),
    "cpus": ("ntasks", "ntasks-per-node"),
}
_AS_THEY_ARE = ("time_limit_s", "name", "array", "begin", "held", "notify", "only_nodes")

FindTask = Callable[[int, int], int | None]


@dataclass
class Translation:
    directives: Directives
    fields: dict[str, Any]  # what the script says
    given: Mapping[str, Any]
    whole_nodes: bool
    batch_fields: dict[str, Any]
    for_slurm: real_slurm.ForSlurm

    @property
    def filled(self) -> dict[str, Any]:
        """The fields that no given one overrides whole."""
        return {
            name: value
            for name, value in self.fields.items()
            if name not in self.given or (name in ("env", "array") and self.given[name] is not None)
        }

    def blamed_for(self, field: str) -> Directive | None:
        options = self.directives.among((*SOURCES.get(field, ()), *_ALSO_BLAMED.get(field, ())))
        return self.directives.directive(options[0]) if options and field in self.filled else None

    @property
    def needs_prelude(self) -> bool:
        """Whether it asks in so many words for what an older agent would ignore."""
        return bool(self.directives.among(("get-user-env", "input", "propagate")))

    def batch(self) -> Batch:
        shown = [directive.shown() for directive in self.directives.all]
        filled = sorted(self.fields.keys() - self.given.keys())
        return Batch(**self.batch_fields, directives=shown, from_script=filled)


def translate(user: User, given: Mapping[str, Any], find_task: FindTask) -> Translation:
    names, origin = Names(inventory.gpu_types()), given.get("origin") or {}
    nodes = inventory.current_nodes()
    has_slurm = bool(real_slurm.nodes_among(nodes))
    directives = Directives(
        given["script"],
        given.get("sbatch") or (),
        names.of(Kind.OPTION),
        has_slurm,
        origin.get("env"),
    )
    gpu_parts.read(directives, names, nodes)
    for_slurm = real_slurm.read(directives, names, nodes)
    shape.drop_conflicts(directives)
    _drop_overridden(directives, given)
    accepted = _accepted_gpus(directives, names, passes_gres="gres" in for_slurm.passed)
    fields = {
        **{
            field: directives.get(SOURCES[field][0])
            for field in _AS_THEY_ARE
            if directives.among(SOURCES[field])
        },
        **_folder_and_nodes(directives, nodes, origin.get("dir"), "snapshot" in given),
        **_priority_requeue_and_signal(directives, given),
        **_team(directives, names, user, has_slurm),
        **dependency_fields(directives.get("dependency"), find_task),
        "gpu_types": sorted(accepted.types or ()),
        "min_gpu_memory_gib": accepted.memory_gib or None,
    }
    fields["name"] = fields.get("name") or origin.get("file")
    if "array" in fields:
        fields["array"] |= {"indices": sorted(set(fields["array"]["indices"]))}
    if "after" in given and given["after"] != fields.get("after"):
        fields.pop("after_mode", None)  # it belongs to the script's list
    if given.get("team", fields.get("team")) != fields.get("team") and "team" in fields:
        for_slurm.passed.pop("account", None)
    wanted = {**fields, **given}
    found = shape.shape(directives, given, _sizes(nodes, wanted["gpu_types"]))
    counts = _whole_nodes(directives, found, nodes, wanted)
    fields |= {name: getattr(found, name) for name in ("gpus", "nodes", "cpus", "memory_mib")}
    if counts:
        fields |= {"gpus": counts if counts[1:] else counts[0], "nodes": found.spans}
    if "gres" in directives and directives.get("gres").share:
        fields["gpus"] = as_gpus(directives.get("gres").share)
    inherited, fields["env"] = surroundings.exports(directives, origin)
    batch_fields = _batch_fields(directives, found, given) | {
        "inherited": inherited,
        "passed": for_slurm.passed,
    }
    merge.note_overrides(directives, fields, given, for_slurm.passed)
    return Translation(directives, fields, given, bool(counts), batch_fields, for_slurm)


def _drop_overridden(directives: Directives, given: Mapping[str, Any]) -> None:
    """These shape other fields too, and must not once their own is overridden."""
    signal = directives.get("signal") or {}
    for name, field, said in (
        ("nodelist", "only_nodes", directives.get("nodelist")),
        ("signal", "signal", signal.get("signal", "").removeprefix("SIG")),
        ("exclusive", "exclusive", True),
    ):
        if name in directives and given.get(field, said) != said:
            directives.ignore(name, f"The field {field} overrides it.", warns=False)


def _whole_nodes(
    directives: Directives, found: shape.Shape, nodes: list[Node], wanted: Mapping[str, Any]
) -> list[int]:
    """As in Slurm, --exclusive gives all of each node's GPUs. The total for each size of node."""
    if "exclusive" not in directives:
        return []
    directive = directives.directive("exclusive")
    directive.note = "No other job shares its nodes."
    wants_none = not found.gpus and ("gpus" in wanted or directives.among(shape.GPU_OPTIONS))
    if (
        directives.get("exclusive") or wants_none
    ):  # with =user or =mcs, Slurm gives only what is asked
        return []
    request = Request(
        gpu_counts=(2,),  # whole cards, unless a MIG type is named
        gpu_types=frozenset(wanted["gpu_types"]),
        min_gpu_memory_mib=round((wanted["min_gpu_memory_gib"] or 0) * 1024),
    )
    sizes = [
        sum(map(request.accepts, node.gpus))
        for node in inventory.for_scheduler(nodes)
        if node.name in (wanted.get("only_nodes") or [node.name])
        and node.name not in wanted["excluded_nodes"]
    ]
    enough = {n for n in sizes if n and sizes.count(n) >= found.spans}
    counts = sorted(n * found.spans for n in enough if n * found.spans >= found.gpus)[:16]
    given = wanted.get("gpus", counts)
    if not counts or counts != (given if isinstance(given, list) else [given]):
        return []
    directive.note += " As in Slurm, it gets all of their GPUs."
    return counts


def _accepted_gpus(directives: Directives, names: Names, passes_gres: bool) -> AcceptedGpus:
    for name in directives.get("gres").others if "gres" in directives and not passes_gres else ():
        if not names.row(Kind.RESOURCE, name):
            why = "An admin can list it as one to ignore."
            directives.refuse(
                "gres", f"There is no resource {name[:64]!r} here, only gpu, shard and mps. {why}"
            )
            break
        directives.directive("gres").warn(f"An admin has listed {name} as a resource to ignore.")
    accepted = names.accepted_gpus(directives)
    for name in directives.among(shape.GPU_OPTIONS):
        if (request := shape.gpu_request(directives, name)) and request.type:
            alias = names.row(Kind.CONSTRAINT, request.type)
            types = alias.gpu_types if alias and alias.gpu_types else [request.type]
            accepted = accepted.both(
                AcceptedGpus(frozenset(types), (alias and alias.min_gpu_memory_gib) or 0)
            )
    if accepted.types == frozenset():
        name = directives.among(("constraint", "partition", *shape.GPU_OPTIONS))[0]
        directives.refuse(
            name, "No GPU type meets the partition, the constraint and the type at once."
        )
    return accepted


def _sizes(nodes: list[Node], types: list[str]) -> list[shape.Size]:
    counts = ((node, sum(not types or g.type in types for g in node.gpus.all())) for node in nodes)
    return [shape.Size(n, node.cpus, node.memory_mib) for node, n in counts if n or not types]


def _folder_and_nodes(
    directives: Directives, nodes: list[Node], base: str | None, snapshot: bool
) -> dict[str, Any]:
    known, excluded = {node.name for node in nodes}, directives.get("exclude") or []
    if unknown := [name for name in excluded if name not in known]:
        directives.directive("exclude").warn(
            f"There is no node {unknown[0][:64]} here to leave out."
        )
    if snapshot and "chdir" in directives:
        directives.ignore("chdir", "--chdir is ignored: the job runs in its snapshot.")
    folder = posixpath.normpath(posixpath.join(base or "~", directives.get("chdir") or "."))
    if not folder.startswith(("/", "~")):  # it climbs out of the home folder
        folder = f"~/{directives.get('chdir')}"
    return {
        "workdir": None if snapshot or folder == "~" else folder,
        "excluded_nodes": [name for name in excluded if name in known],
        "exclusive": "exclusive" in directives,
    }


def _priority_requeue_and_signal(
    directives: Directives, given: Mapping[str, Any]
) -> dict[str, Any]:
    fields: dict[str, Any] = {"priority": max(min(-(directives.get("nice") or 0), 1000), -1000)}
    if directives.get("requeue"):
        fields["interruptible"] = True
        directives.directive(
            "requeue"
        ).note = "It may borrow idle GPUs, and is run again if preempted."
    if "signal" in directives:
        fields |= directives.get("signal") | {
            "signal": directives.get("signal")["signal"].removeprefix("SIG")
        }
        limit_s = given.get("time_limit_s", directives.get("time"))
        if limit_s and fields["signal_lead_s"] >= limit_s:
            fields["signal_lead_s"] = max(limit_s // 2, 1)
            directives.directive("signal").warn(
                "The time limit is too short: it comes halfway instead."
            )
    return fields


def _team(directives: Directives, names: Names, user: User, has_slurm: bool) -> dict[str, Any]:
    if account := directives.get("account"):
        row = names.row(Kind.ACCOUNT, account)
        if team := row.team if row else Team.objects.filter(name__iexact=account).first():
            return {"team": team.name}
        why = f"No team stands for {account[:64]!r}, so the job counts to your first."
        if has_slurm:
            directives.directive("account").note = f"It is passed on to Slurm. {why}"
        else:
            directives.ignore("account", f"--account is ignored. {why} {HOW_TO_MAP}")
    for name in (directives.get("partition") or "").split(","):
        if (row := names.row(Kind.PARTITION, name)) and row.team in user.own_teams:
            return {"team": str(row.team)}
    return {}


def dependency_fields(dependency: Dependency | None, find_task: FindTask) -> dict[str, Any]:
    if dependency is None:
        return {}
    after = [
        {
            "job": link.job if link.task is None else find_task(link.job, link.task) or 0,
            "when": link.when,
            **({"delay_s": link.delay_s} if link.delay_s else {}),
        }
        for link in dependency.links[:2000]
    ]
    mode = "any" if dependency.needs_any else "all"
    return {"after": after, "after_mode": mode, "singleton": dependency.singleton}


def _batch_fields(
    directives: Directives, found: shape.Shape, given: Mapping[str, Any]
) -> dict[str, Any]:
    origin = given.get("origin") or {}
    echoed: dict[str, Any] = shape.echoed(directives, found, given) | {
        "JOB_PARTITION": (directives.get("partition") or "").partition(",")[0] or DEFAULT_PARTITION,
        "SUBMIT_DIR": origin.get("dir"),
        "SUBMIT_HOST": origin.get("host"),
        **surroundings.echoed(directives),
    }
    return {
        "tasks": found.tasks,
        "tasks_per_node": directives.get("ntasks-per-node"),
        "gpus_per_task": echoed.get("GPUS_PER_TASK") or 0,
        "variables": {name: str(value) for name, value in echoed.items() if value is not None},
        "stdout": directives.get("output") or "",
        "stderr": directives.get("error") or "",
        "open_mode": directives.get("open-mode") or "",
        "requeue": directives.get("requeue"),
        **surroundings.batch_fields(directives, origin),
    }
