"""`scontrol update job`: its keys become the fields of an edit."""

import re
from collections.abc import Callable
from typing import Any

from django.db import transaction
from rest_framework.exceptions import PermissionDenied

from portal.jobs import access, field_validation, sweeps
from portal.jobs.models import Job
from portal.jobs.sbatch import values
from portal.jobs.sbatch.models import Kind, SlurmName
from portal.jobs.sbatch.script import Directive
from portal.jobs.sbatch.translate import dependency_fields
from portal.people.models import User
from portal.slurm_commands import spelling
from portal.slurm_commands.call import Call, CommandError, hosts

# What only a Slurm script has, or what shapes several fields, is passed on as a flag of sbatch.
_FLAGS = {
    "comment": "comment",
    "cpuspertask": "cpus-per-task",
    "features": "constraint",
    "gres": "gres",
    "mailtype": "mail-type",
    "mincpusnode": "mincpus",
    "minmemorycpu": "mem-per-cpu",
    "numtasks": "ntasks",
    "partition": "partition",
    "qos": "qos",
    "stderr": "error",
    "stdout": "output",
    "taskspernode": "ntasks-per-node",
    "wckey": "wckey",
}
_ALSO = {"jobname": "name", "eligibletime": "starttime", "trespernode": "gres"}


def changes(call: Call, job: Job, said: dict[str, str]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    flags, readers = [], _readers(call, job)
    for given, text in said.items():
        known = (*readers, *_FLAGS, *_ALSO, "requeue")
        fitting = [name for name in known if name.startswith(given) and len(given) > 2]
        if given not in known and len(fitting) != 1:
            raise CommandError(
                f"Update of this parameter is not supported: {given}={text}", bare=True
            )
        key = given if given in known else fitting[0]
        key = _ALSO.get(key, key)
        try:
            if key in readers:
                fields |= readers[key](text)
            elif key == "requeue":
                flags.append("--no-requeue" if text == "0" else "--requeue")
            else:
                flags.append(f"--{_FLAGS[key]}={text.removeprefix('gres:')}")
        except ValueError as error:
            raise CommandError(f"Invalid {given} value {text}. {error}") from None
    if flags and job.payload.batch is None:
        raise CommandError(f"Job {job.pk} is no Slurm script. Use `gpuyard edit {job.pk}`")
    return fields | ({"sbatch": [*(job.payload.sbatch or ()), *flags]} if flags else {})


@transaction.atomic
def relabel(job: Job, by: User, said: dict[str, str]) -> bool:
    """Scripts tell their progress in their name or comment, which no edit of a running job allows.

    False if more than these is to change.
    """
    if said.keys() - {"name", "jobname", "comment"}:
        return False
    if not access.owns(by, job):
        raise PermissionDenied(access.OWNER_ONLY)
    job = Job.objects.select_for_update(no_key=True).get(pk=job.pk)
    if name := said.get("name") or said.get("jobname"):
        job.given_name = field_validation.validated({"name": name})["name"]
    if "comment" in said:
        if not (batch := job.stored_payload.get("stored_batch")):
            raise CommandError("Of running jobs, only a Slurm script that is no task has a comment")
        batch["shown"] = batch.get("shown", {}) | {"comment": said["comment"][:1024]}
    job.save(update_fields=["given_name", "stored_payload"])
    return True


def _read(option: str, text: str) -> Any:
    return values.READERS[option](text, Directive(None, text))


def _readers(call: Call, job: Job) -> dict[str, Callable[[str], dict[str, Any]]]:
    return {
        "account": lambda text: {"team": _team(text)},
        "arraytaskthrottle": lambda text: {"array": {"max_parallel": _count(text) or None}},
        "dependency": _dependency,
        "excnodelist": lambda text: {"excluded_nodes": hosts(text)},
        "minmemorynode": lambda text: {"memory_mib": _read("mem", text)},
        "name": lambda text: {"name": text},
        "nice": lambda text: {"priority": max(min(-_read("nice", text), 1000), -1000)},
        "numnodes": lambda text: {"nodes": _read("nodes", text)},
        "reqnodelist": lambda text: {"only_nodes": hosts(text)},
        "starttime": lambda text: {"begin": spelling.read_moment(call.shell, text).isoformat()},
        "timelimit": lambda text: {"time_limit_s": _time_limit(job, text)},
        "workdir": lambda text: {"workdir": text},
    }


def _count(text: str) -> int:
    return 0 if text == "0" else int(_read("ntasks", text))


def _team(account: str) -> str:
    mapped = SlurmName.objects.filter(kind=Kind.ACCOUNT, name=account.lower())
    return mapped.values_list("team__name", flat=True).first() or account


def _dependency(text: str) -> dict[str, Any]:
    return dependency_fields(values.parse_dependency("" if text == "0" else text), sweeps.task_id)


def _time_limit(job: Job, text: str) -> int | None:
    """A sign makes it a change of the limit that there is."""
    if not re.match("[+-]", text) or text == "-1":
        return _read("time", text)  # type: ignore[no-any-return]
    if job.resources.time_limit_s is None:
        raise ValueError("The job has no time limit to change")
    return job.resources.time_limit_s + int(f"{text[0]}{_read('time', text[1:]) or 0}")
