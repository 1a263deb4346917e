"""What Slurm's commands tell from a job's payload, as far as the caller may see it."""

from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any

from portal.jobs import access, gpu_shares
from portal.jobs.fields import Payload
from portal.jobs.models import Dependency, Job
from portal.slurm_commands.call import Call

_PUBLIC_OPTIONS = ("gres", "gpus", "gpus-per-node", "gpus-per-task", "mem-per-cpu", "constraint")


@dataclass(frozen=True)
class Details:
    """What is in a job's payload. The private part is blank for those who may not look inside."""

    options: dict[str, str] = field(default_factory=dict)  # of sbatch, as they were written
    tasks: int = 0
    tasks_per_node: int = 0
    cpus_per_task: int = 1
    may_requeue: bool = True
    command: str = ""
    workdir: str = ""
    host: str = ""
    patterns: tuple[str, str] = ("", "")


class DetailsReader:
    """Payloads are large and most listings need none, so they are read at the first need."""

    def __init__(self, call: Call, jobs: Collection[Job]) -> None:
        self._call, self._jobs = call, {job.parent_id or job.pk: job for job in jobs}
        self.kinds_of_card = cache(gpu_shares.kinds_of_card)  # read once for a listing, at most

    def of(self, job: Job) -> Details:
        return self._all[job.parent_id or job.pk]

    @cached_property
    def met(self) -> set[tuple[int, int, str]]:
        """The dependencies that hold: each with its job, the job that it is on, and its kind."""
        links = Dependency.objects.filter(job__in=self._jobs, met=True)
        return set(links.values_list("job", "on", "when"))

    @cached_property
    def _all(self) -> dict[int, Details]:
        rows = Job.objects.filter(pk__in=self._jobs).values_list("pk", "stored_payload")
        return {pk: self._read(self._jobs[pk], Payload(**row)) for pk, row in rows.iterator(50)}

    def _read(self, job: Job, payload: Payload) -> Details:
        batch, facts = payload.batch, dict[str, Any]()
        origin = payload.origin
        if batch:
            facts = {
                "options": {k: v for k, v in batch.shown.items() if k in _PUBLIC_OPTIONS},
                "tasks": batch.tasks or 0,
                "tasks_per_node": batch.tasks_per_node or 0,
                "cpus_per_task": int(batch.variables.get("CPUS_PER_TASK", 1)),
                "may_requeue": batch.requeue is not False,
            }
        if access.may_look_inside(self._call.user, job):
            path = origin.get("path")
            facts["command"] = " ".join([path, *payload.args]) if path else payload.command or ""
            facts |= {"workdir": payload.workdir or "~", "host": origin.get("host", "")}
            if batch:
                facts |= {"options": batch.shown, "patterns": batch.patterns(bool(job.parent_id))}
        return Details(**facts)
