"""A job as the submission that made it: for running it again, a copy, or a template."""

from collections.abc import Collection, Mapping
from copy import copy
from math import prod
from typing import Any

from rest_framework.serializers import ValidationError

from gpuyard.printable import one_line
from portal.jobs import access, gpu_shares, services, sweeps, variables
from portal.jobs.environment import defaults
from portal.jobs.fields import FIELDS
from portal.jobs.models import OWN, Job
from portal.jobs.sbatch import merge
from portal.jobs.sbatch.script import is_slurm_script
from portal.jobs.sbatch.translate import translate
from portal.people.models import User

_PERSONAL = [name for name, field in FIELDS.items() if field.is_personal]
_BY_KEY = ("env", "array", "origin")
_REPLACES = {
    "command": ("script", "args", "sbatch"),
    "script": ("command",),
    "snapshot": ("workdir",),
}
_NEEDS = {"resumable": ("interruptible",), "signal": ("signal_lead_s", "signal_target")}
_CHECKED_LATER = {"script": str, "origin": dict}  # the check refuses any other type


def as_submitted(job: Job, by: User) -> dict[str, Any]:
    """A task becomes a sweep of that one index. `by` must be allowed to look inside the job."""
    spec = as_given(job)
    spec |= defaults.kept_at_home(by, spec, job.payload.workdir)
    if job.parent:
        spec["array"] = {"indices": [job.task_index]}
    return spec if access.owns(by, job) else for_another(spec, by)


def as_given(job: Job) -> dict[str, Any]:
    """Only what was given, so that a script that is edited afterwards still has its say."""
    whole = whole_of(job)
    spec, script = _given(whole)
    spec.pop("held", None)
    if whole.resources.limit_is_default:
        del spec["time_limit_s"]
    elif spec.get("time_limit_s"):
        spec["time_limit_s"] -= whole.resources.extended_s
    if "name" in spec:
        spec["name"] = one_line(spec["name"])
    if spec.get("array") and not script.get("array"):
        spec["array"] = _less_defaults(spec["array"], spec.get("grid") or {})
    return {name: value for name, value in spec.items() if value != {} or name == "origin"}


def whole_of(job: Job) -> Job:
    """For a task: its sweep, but with the task's own fields. That is never saved."""
    if not job.parent:
        return job
    whole, shared = copy(job.parent), job.parent.resources
    waits = {name: getattr(shared, name) for name in ("after", "after_mode", "singleton")}
    whole.stored_resources = job.stored_resources | waits
    whole.stored_payload = vars(job.parent.payload.with_own(job.stored_payload.get(OWN, {})))
    return whole


def run_again(job: Job, by: User, idempotency_key: str = "", changes: object = None) -> Job:
    return services.submit(by, changed(job, by, changes or {}), idempotency_key)


def changed(job: Job, by: User, changes: object) -> dict[str, Any]:
    return with_changes(as_submitted(job, by), as_changes(changes))


def as_changes(data: object) -> Mapping[str, Any]:
    if not isinstance(data, Mapping):
        raise ValidationError({"non_field_errors": ["Send the fields to change, as an object."]})
    return data


def with_changes(spec: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Null takes a value away. A field that only went with one that is replaced goes too."""
    spec = gpu_shares.without_replaced(spec, changes)
    gone = {name for field, names in _REPLACES.items() if changes.get(field) for name in names}
    gone |= {name for field, names in _NEEDS.items() if not changes.get(field, 1) for name in names}
    found = {name: value for name, value in spec.items() if name not in gone}
    for name, value in changes.items():
        if name in _BY_KEY and isinstance(value, Mapping):
            both = {**(spec.get(name) or {}), **value}
            value = {k: v for k, v in both.items() if v is not None or k == "max_parallel"}
        found[name] = value
        if value is None and name in FIELDS and not FIELDS[name].allow_null:
            del found[name]
    found = _in_the_same_folder(spec, found)
    if found.get("time_limit_s", 1) is None and found.get("script") is None:
        del found["time_limit_s"]  # or it could not be the longest that an admin allows
    return found


def _in_the_same_folder(old: Mapping[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    """A Slurm script's folder comes from where it was sent, and any other job's from a field."""
    if not all(isinstance(new.get(k) or kind(), kind) for k, kind in _CHECKED_LATER.items()):
        return new
    if is_slurm_script(old) and not is_slurm_script(new):
        if (folder := (new.get("origin") or {}).get("dir")) and not new.get("snapshot"):
            new.setdefault("workdir", folder)
    elif is_slurm_script(new) and not is_slurm_script(old) and old.get("workdir", "")[:1] == "/":
        new["origin"] = {"dir": old["workdir"]} | (new.get("origin") or {})
    return new


def for_another(spec: Mapping[str, Any], user: User, keep: Collection[str] = ()) -> dict[str, Any]:
    """Someone else's submission, as far as this user may have it. `keep` names shared variables."""
    is_in_team = spec.get("team") in [team.name for team in user.own_teams]
    left_out = _PERSONAL if is_in_team else [*_PERSONAL, "team"]
    spec = variables.submission_withheld(spec, keep)
    return {name: value for name, value in spec.items() if name not in left_out}


def script_alone(user: User, spec: Mapping[str, Any]) -> dict[str, Any]:
    """The fields that its script and flags would set, if no other field were given."""
    if not is_slurm_script(spec):
        return {}
    alone = {name: spec.get(name) for name in ("script", "sbatch", "origin")}
    return translate(user, alone, sweeps.task_id).fields


def _given(job: Job) -> tuple[dict[str, Any], dict[str, Any]]:
    spec, batch = job.spec(private=True), job.payload.batch
    if batch or job.payload.origin:
        spec["origin"] = job.payload.origin
    script = script_alone(job.owner, spec)
    if batch:
        spec |= merge.less_script(spec, script)
        spec = {k: v for k, v in spec.items() if k not in batch.from_script or k == "env"}

    def says_something(name: str) -> bool:
        default = FIELDS[name].default
        differs = spec[name] != default or (script.get(name) or default) != default
        return differs or name in ("gpus", "origin")

    return {name: spec[name] for name in spec if says_something(name)}, script


def _less_defaults(array: dict[str, Any], grid: dict[str, list[str]]) -> dict[str, Any]:
    """All of a grid's points need no listing, and must have none if the grid is edited."""
    is_whole_grid = grid and len(array["indices"]) == prod(map(len, grid.values()))
    return {k: v for k, v in array.items() if v and not (k == "indices" and is_whole_grid)}
