"""A script and its flags as the fields of a submission, with a verdict on each directive."""

import posixpath
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from agents.injob.conventions import exported
from portal.accounts.models import Team, User
from portal.inventory import queries as inventory
from portal.inventory.models import Node
from portal.slurm import bridged, shape
from portal.slurm.asked import Asked
from portal.slurm.batch import Batch, inheritable
from portal.slurm.models import Kind
from portal.slurm.names import HOW_TO_MAP, Names, Taste
from portal.slurm.script import Directive
from portal.slurm.values import Dependency

# The options from which each field comes.
SOURCES = {
    "gpus": shape.GPU_OPTIONS,
    "nodes": ("nodes",),
    "gpu_types": ("constraint", "partition"),
    "min_gpu_memory_gib": (),
    "cpus": ("cpus-per-task", "cpus-per-gpu", "mincpus"),
    "memory_mib": shape.MEMORY_OPTIONS,
    "time_limit_s": ("time",),
    "name": ("job-name",),
    "team": ("account",),
    "workdir": ("chdir",),
    "array": ("array",),
    "after": ("dependency",),
    "begin": ("begin",),
    "signal": ("signal",),
    "priority": ("nice",),
    "notify": ("mail-type",),
    "only_nodes": ("nodelist",),
    "excluded_nodes": ("exclude",),
    "exclusive": ("exclusive",),
}
_ALSO_BLAMED = {
    "gpu_types": shape.GPU_OPTIONS,
    "min_gpu_memory_gib": ("constraint", "partition"),
    "nodes": ("nodelist", "ntasks", *shape.GPU_OPTIONS),
    "gpus": ("nodes",),
    "cpus": ("ntasks", "ntasks-per-node"),
    "signal_lead_s": ("signal",),
    "env": ("export",),
}
_AS_THEY_ARE = ("time_limit_s", "name", "array", "begin", "notify", "only_nodes")
_ECHOED = ("cpus-per-task", "cpus-per-gpu", "ntasks-per-node", "mem-per-cpu", "mem-per-gpu")

FindTask = Callable[[int, int], int | None]


@dataclass
class Translation:
    asked: Asked
    fields: dict[str, Any]  # only those that were not given
    facts: dict[str, Any]
    for_slurm: bridged.ForSlurm

    def blamed_for(self, field: str) -> Directive | None:
        options = self.asked.among((*SOURCES.get(field, ()), *_ALSO_BLAMED.get(field, ())))
        return self.asked.directive(options[0]) if options and field in self.fields else None

    def batch(self) -> Batch:
        shown = [directive.shown() for directive in self.asked.directives]
        return Batch(**self.facts, directives=shown, from_script=sorted(self.fields))


def translate(user: User, given: Mapping[str, Any], find_task: FindTask) -> Translation:
    names, origin = Names(inventory.gpu_types()), given.get("origin") or {}
    nodes = inventory.current_nodes()
    has_slurm = any(node.bridge_id for node in nodes)
    asked = Asked(given["script"], given.get("sbatch") or (), names.of(Kind.OPTION), has_slurm)
    for_slurm = bridged.read(asked, names, nodes)
    shape.drop_conflicts(asked)
    taste = _taste(asked, names, passes_gres="gres" in for_slurm.passed)
    fields = {
        **{
            field: asked.get(SOURCES[field][0])
            for field in _AS_THEY_ARE
            if asked.among(SOURCES[field])
        },
        **_place(asked, nodes, origin.get("dir"), "snapshot" in given),
        **_manners(asked, given),
        **_team(asked, names, user, has_slurm),
        **dependency_fields(asked.get("dependency"), find_task),
        "gpu_types": sorted(taste.types or ()),
        "min_gpu_memory_gib": taste.memory_gib or None,
    }
    fields["name"] = fields.get("name") or origin.get("file")
    sizes = _sizes(nodes, given.get("gpu_types", fields["gpu_types"]))
    found = shape.shape(asked, given, sizes)
    fields |= {name: getattr(found, name) for name in ("gpus", "nodes", "cpus", "memory_mib")}
    inherited, fields["env"] = _exports(asked, origin.get("env"))
    facts = _facts(asked, found, origin) | {"inherited": inherited, "passed": for_slurm.passed}
    _note_overrides(asked, fields, given)
    kept = {name: value for name, value in fields.items() if name not in given or name == "env"}
    return Translation(asked, kept, facts, for_slurm)


def _taste(asked: Asked, names: Names, passes_gres: bool) -> Taste:
    for name in asked.get("gres").others if "gres" in asked and not passes_gres else ():
        if not names.row(Kind.RESOURCE, name):
            why = "An admin can list it as one to ignore."
            asked.refuse("gres", f"There is no resource {name[:64]!r} here, only gpu. {why}")
            break
        asked.directive("gres").warn(f"An admin has listed {name} as a resource to ignore.")
    taste = names.taste(asked)
    for name in asked.among(shape.GPU_OPTIONS):
        if (request := shape.gpu_request(asked, name)) and request.type:
            alias = names.row(Kind.CONSTRAINT, request.type)
            types = alias.gpu_types if alias and alias.gpu_types else [request.type]
            taste = taste.both(Taste(frozenset(types), (alias and alias.min_gpu_memory_gib) or 0))
    if taste.types == frozenset():
        name = asked.among(("constraint", "partition", *shape.GPU_OPTIONS))[0]
        asked.refuse(name, "No GPU type meets the partition, the constraint and the type at once.")
    return taste


def _sizes(nodes: list[Node], types: list[str]) -> list[shape.Size]:
    counts = ((node, sum(not types or g.type in types for g in node.gpus.all())) for node in nodes)
    return [shape.Size(n, node.cpus, node.memory_mib) for node, n in counts if n or not types]


def _place(asked: Asked, nodes: list[Node], base: str | None, snapshot: bool) -> dict[str, Any]:
    known, excluded = {node.name for node in nodes}, asked.get("exclude") or []
    if unknown := [name for name in excluded if name not in known]:
        asked.directive("exclude").warn(f"There is no node {unknown[0][:64]} here to leave out.")
    if snapshot and "chdir" in asked:
        asked.ignore("chdir", "--chdir is ignored: the job runs in its snapshot.")
    folder = posixpath.normpath(posixpath.join(base or "~", asked.get("chdir") or "."))
    if not folder.startswith(("/", "~")):  # it climbs out of the home folder
        folder = f"~/{asked.get('chdir')}"
    return {
        "workdir": None if snapshot or folder == "~" else folder,
        "excluded_nodes": [name for name in excluded if name in known],
        "exclusive": "exclusive" in asked,
    }


def _manners(asked: Asked, given: Mapping[str, Any]) -> dict[str, Any]:
    fields = {"priority": max(min(-(asked.get("nice") or 0), 1000), -1000)}
    if asked.get("requeue"):
        fields["interruptible"] = True
        asked.directive("requeue").note = "It may borrow idle GPUs, and is run again if preempted."
    if "exclusive" in asked:
        asked.directive("exclusive").note = "No other job shares its nodes."
    if "signal" in asked and "signal" not in given:
        fields |= asked.get("signal")
        limit_s = given.get("time_limit_s", asked.get("time"))
        if limit_s and fields["signal_lead_s"] >= limit_s:
            fields["signal_lead_s"] = max(limit_s // 2, 1)
            asked.directive("signal").warn("The time limit is too short: it comes halfway instead.")
    return fields


def _team(asked: Asked, names: Names, user: User, has_slurm: bool) -> dict[str, Any]:
    if account := asked.get("account"):
        row = names.row(Kind.ACCOUNT, account)
        if team := row.team if row else Team.objects.filter(name__iexact=account).first():
            return {"team": team.name}
        why = f"No team stands for {account[:64]!r}, so the job counts to your first."
        if has_slurm:
            asked.directive("account").note = f"It is passed on to Slurm. {why}"
        else:
            asked.ignore("account", f"--account is ignored. {why} {HOW_TO_MAP}")
    for name in (asked.get("partition") or "").split(","):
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


def _exports(asked: Asked, env: Mapping[str, str] | None) -> tuple[dict[str, str], dict[str, str]]:
    option = asked.get("export") or "ALL"
    wants_some = any("=" not in p and p.upper() not in ("NONE", "NIL") for p in option.split(","))
    if env is None and "export" in asked and wants_some:
        how = "the sbatch command and `gpuyard submit --export-env` do"
        asked.directive("export").warn(f"No environment came with this submission; {how} send it.")
    return exported(option, inheritable(env or {}))


def _facts(asked: Asked, found: shape.Shape, origin: Mapping[str, Any]) -> dict[str, Any]:
    echoed = {name.upper().replace("-", "_"): asked.get(name) for name in asked.among(_ECHOED)}
    for name in asked.among(("gpus", "gpus-per-node", "gpus-per-task")):
        echoed[name.upper().replace("-", "_")] = asked.get(name).number
    echoed |= {
        "MEM_PER_NODE": found.memory_mib if "mem" in asked else None,
        "JOB_PARTITION": (asked.get("partition") or "").partition(",")[0] or "default",
        "SUBMIT_DIR": origin.get("dir"),
        "SUBMIT_HOST": origin.get("host"),
    }
    return {
        "tasks": found.tasks,
        "tasks_per_node": asked.get("ntasks-per-node"),
        "gpus_per_task": echoed.get("GPUS_PER_TASK", 0),
        "variables": {name: str(value) for name, value in echoed.items() if value is not None},
        "stdout": asked.get("output") or "",
        "stderr": asked.get("error") or "",
        "open_mode": asked.get("open-mode") or "",
        "requeue": asked.get("requeue"),
        "origin": {name: value for name, value in origin.items() if name != "env"},
    }


def _note_overrides(asked: Asked, fields: Mapping[str, Any], given: Mapping[str, Any]) -> None:
    for field, options in SOURCES.items():
        names = asked.among(options) if field in given else ()
        for name in names:
            if given[field] != fields.get(field) or field in ("gpus", "nodes"):
                asked.directive(name).ignore(f"The field {field} overrides it.", warns=False)
