"""A job in Slurm's terms: its id, state, reason, times and resources."""

import posixpath
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cached_property
from math import ceil

from django.utils import timezone

from agents.protocol.slurm_syntax.conventions import file_name
from agents.protocol.slurm_syntax.hostranges import compress
from portal.jobs import access, external_jobs, gpu_shares
from portal.jobs.fields import Resources
from portal.jobs.models import Attempt, Hold, Job, Outcome, State, Worker
from portal.scheduling.forecast import estimates
from portal.slurm_commands import spelling
from portal.slurm_commands.call import Call
from portal.slurm_commands.details import Details, DetailsReader
from portal.slurm_commands.spelling import in_shards

DEFAULT_PARTITION = "default"
NO_TASK, TOP_PRIORITY, NOBODY = 4294967294, 4294901760, 65534
SHORT_STATES = {
    "PENDING": "PD",
    "RUNNING": "R",
    "COMPLETING": "CG",
    "COMPLETED": "CD",
    "CANCELLED": "CA",
    "FAILED": "F",
    "TIMEOUT": "TO",
    "NODE_FAIL": "NF",
    "PREEMPTED": "PR",
    "OUT_OF_MEMORY": "OOM",
    "REQUEUED": "RQ",
    # No job here is ever in these, but scripts ask for them.
    "SUSPENDED": "S",
    "BOOT_FAIL": "BF",
    "DEADLINE": "DL",
    "CONFIGURING": "CF",
    "RESIZING": "RS",
    "RESV_DEL_HOLD": "RD",
    "REQUEUE_FED": "RF",
    "REQUEUE_HOLD": "RH",
    "REVOKED": "RV",
    "SIGNALING": "SI",
    "SPECIAL_EXIT": "SE",
    "STAGE_OUT": "SO",
    "STOPPED": "ST",
}
UNENDED = frozenset({"PENDING", "RUNNING", "COMPLETING"})
_OUTCOMES: dict[str | None, str] = {
    Outcome.SUCCEEDED: "COMPLETED",
    Outcome.CANCELLED: "CANCELLED",
    Outcome.PREEMPTED: "PREEMPTED",
    Outcome.TIMED_OUT: "TIMEOUT",
    Outcome.LOST: "NODE_FAIL",
    Outcome.REQUEUED: "REQUEUED",
}
_WHY_WAITING = {
    "budget_spent": "AssocGrpGRESMinutes",
    "dependency": "Dependency",
    "no_longer_fits": "BadConstraints",
    "policy_order": "Priority",
    "team_cap": "AssocGrpGRES",
    "user_cap": "AssocGrpGRES",
    **dict.fromkeys(("submitted", "begin_time", "requeued", "retrying", "sweep_turn"), "None"),
}
_WHY_ENDED = {"TIMEOUT": "TimeLimit", "NODE_FAIL": "NodeDown", "OUT_OF_MEMORY": "OutOfMemory"}
_HOLDS: dict[str, str] = {
    Hold.HELD: "JobHeldUser",
    Hold.DEPENDENCY: "Dependency",
    Hold.SINGLETON: "Dependency",
}


@dataclass
class Record:
    """A job, one task, or several waiting tasks of an array, for which `job` stands."""

    call: Call
    job: Job
    reader: DetailsReader
    indices: Sequence[int] = ()  # of the waiting tasks
    earlier: Attempt | None = None  # if it tells of that one, and not of the job as it is

    @cached_property
    def asked(self) -> Resources:
        return self.job.resources

    @property
    def details(self) -> Details:
        return self.reader.of(self.job)

    def option(self, name: str, missing: str = spelling.NULL) -> str:
        return self.details.options.get(name) or missing

    # Who and what.

    @property
    def array_id(self) -> int:
        return self.job.parent_id or self.job.pk

    @property
    def number(self) -> int:
        return self.array_id if self.indices else self.job.pk

    @property
    def throttle(self) -> int | None:
        return self.job.parent.sweep.max_parallel if self.job.parent else None

    @property
    def task(self) -> str:
        if self.indices:
            return spelling.ranges(self.indices) + f"%{self.throttle}" * bool(self.throttle)
        return "" if self.job.task_index is None else str(self.job.task_index)

    @property
    def id(self) -> str:
        task = f"[{self.task}]" if self.indices else self.task
        return f"{self.array_id}_{task}" if task else str(self.job.pk)

    @property
    def order(self) -> tuple[int, int]:
        return self.array_id, min(self.indices, default=self.job.task_index or 0)

    @property
    def name(self) -> str:
        return self.job.given_name or self.job.name

    @property
    def is_own(self) -> bool:
        return access.owns(self.call.user, self.job)

    @property
    def user(self) -> str:
        """One's own is what $SLURM_JOB_USER says."""
        return (self.is_own and self.job.owner.unix_account) or self.job.owner.username

    @property
    def uid(self) -> int:
        return self.call.shell.uid if self.is_own else NOBODY

    @property
    def gid(self) -> int:
        return self.call.shell.gid if self.is_own else NOBODY

    @property
    def partition(self) -> str:
        named: str = vars(self.job.parent or self.job)["partition"] or DEFAULT_PARTITION
        return (named == DEFAULT_PARTITION and ",".join(self.asked.gpu_types)) or named

    @property
    def priority(self) -> int:
        """Only its order means something: Slurm's falls with each job, and is 0 for a held one."""
        is_held = self.reason.startswith("JobHeld")
        return 0 if is_held else max(TOP_PRIORITY - self.array_id + self.asked.priority, 1)

    # State.

    @cached_property
    def attempt(self) -> Attempt | None:
        """The one that runs, or with which the job ended."""
        last = self.job.all_attempts[-1] if self.job.all_attempts else None
        if self.earlier or last is None or self.job.state == State.QUEUED:
            return self.earlier
        waited_again = self.job.state == State.CANCELLED and last.outcome != Outcome.CANCELLED
        return last if external_jobs.is_placed(last) and not waited_again else None

    @property
    def workers(self) -> list[Worker]:
        return self.attempt.all_workers if self.attempt else []

    @cached_property
    def state(self) -> str:
        job, attempt = self.job, self.attempt
        if attempt and attempt.ended_at:
            if attempt.outcome == Outcome.FAILED and "host_memory" in self._causes:
                return "OUT_OF_MEMORY"
            return _OUTCOMES.get(attempt.outcome, "FAILED")
        if attempt:
            return "COMPLETING" if job.state == State.STOPPING else "RUNNING"
        if job.has_ended:
            return "FAILED" if job.state == State.FAILED else "CANCELLED"
        return "CANCELLED" if job.parent and job.parent.cancel_requested_at else "PENDING"

    @property
    def _causes(self) -> list[str]:
        return [worker.cause for worker in self.workers]

    @cached_property
    def reason(self) -> str:
        job, parent = self.job, self.job.parent
        if self.state == "FAILED":
            return "JobLaunchFailure" if self.exit[1] else "NonZeroExitCode"
        if self.state != "PENDING":
            is_never_met = job.reason_code == "dependency_never_met"
            return (
                "DependencyNeverSatisfied" if is_never_met else _WHY_ENDED.get(self.state, "None")
            )
        for hold in (job.hold, parent.hold if parent else ""):
            if hold and hold != Hold.SWEEP:
                return _HOLDS.get(hold, "JobHeldAdmin")
        if job.not_before and job.not_before > timezone.now():
            return "BeginTime"
        if job.hold == Hold.SWEEP and self.throttle:
            return "JobArrayTaskLimit"
        return _WHY_WAITING.get(job.reason_code, "Resources")

    @property
    def is_eligible(self) -> bool:
        return self.reason not in ("JobHeldUser", "JobHeldAdmin", "Dependency", "BeginTime")

    @property
    def exit(self) -> tuple[int, int]:
        """The exit code, or else the signal that ended it."""
        if self.attempt is None or self.attempt.ended_at is None:
            return 0, 0
        if self.attempt.outcome == Outcome.LAUNCH_FAILED:
            return 0, 53  # Slurm's mark for a script that could not be started
        code = self.attempt.exit_code or 0
        was_killed = code > 128 and (
            self.attempt.outcome != Outcome.FAILED or "exit" not in self._causes
        )
        return (0, code - 128) if was_killed else (code, 0)

    @property
    def restarts(self) -> int:
        return self.attempt.number - 1 if self.attempt else len(self.job.all_attempts)

    @property
    def dependency(self) -> str:
        job = self.job.parent or self.job
        if self.reason != "Dependency":
            return spelling.NULL
        kinds = {"started": "after", "ended": "afterany", "failed": "afternotok"}
        kinds |= {"succeeded": "afterok", "task_succeeded": "aftercorr"}
        asked = job.resources
        parts = [
            f"{kinds[link['when']]}:{link['job']}"
            for link in asked.after
            if (job.pk, link["job"], link["when"]) not in self.reader.met
        ]
        between = "?" if asked.after_mode == "any" else ","
        return between.join(
            f"{part}(unfulfilled)" for part in parts + ["singleton"] * asked.singleton
        )

    # Times.

    @property
    def started_at(self) -> datetime | None:
        return (self.attempt.started_at or self.attempt.placed_at) if self.attempt else None

    @property
    def ended_at(self) -> datetime | None:
        return self.attempt.ended_at if self.attempt else self.job.ended_at

    @property
    def eligible_at(self) -> datetime | None:
        if self.is_eligible or self.reason == "BeginTime":
            return self.job.not_before or self.job.submitted_at
        return None

    @property
    def expected_start(self) -> datetime | None:
        if self.state != "PENDING":
            return self.started_at or self.ended_at
        return self.job.not_before if self.reason == "BeginTime" else estimates.stored(self.job).at

    @property
    def likely_start(self) -> str:
        is_estimated = self.state == "PENDING" and self.reason != "BeginTime"
        return estimates.stored(self.job).range_text if is_estimated else ""

    @property
    def expected_end(self) -> datetime | None:
        start, limit_s = self.expected_start, self.asked.time_limit_s
        return self.ended_at or (start + timedelta(seconds=limit_s) if start and limit_s else None)

    @property
    def ran_s(self) -> int:
        if self.started_at is None:
            return 0
        until = self.ended_at or timezone.now()
        return max(int(until.timestamp()) - int(self.started_at.timestamp()), 0)

    @property
    def waited_s(self) -> int:
        until = self.started_at or self.ended_at or timezone.now()
        return max(int((until - self.job.submitted_at).total_seconds()), 0)

    # Resources: what it has, or else what it asks for.

    @property
    def node_names(self) -> list[str]:
        return [worker.node.name for worker in self.workers]

    @property
    def node_list(self) -> str:
        return compress(self.node_names)

    @property
    def nodes(self) -> int:
        return len(self.workers) or self.asked.nodes or 1

    @property
    def cpus(self) -> int:
        if self.workers or self.asked.cpus:
            return sum(w.cpus for w in self.workers) or (self.asked.cpus or 0) * self.nodes
        return self.tasks

    @property
    def tasks(self) -> int:
        return self.details.tasks or (self.details.tasks_per_node or 1) * self.nodes

    @property
    def memory_mib(self) -> int:
        """Of one node."""
        return self.workers[0].memory_mib if self.workers else self.asked.memory_mib or 0

    @property
    def least_cpus(self) -> int:
        return self.details.cpus_per_task * (self.details.tasks_per_node or 1)

    @property
    def least_memory(self) -> str:
        """For each CPU if it was asked for so, else for each node."""
        parts = max(self.cpus // self.nodes, 1) if "mem-per-cpu" in self.details.options else 1
        return spelling.memory(self.memory_mib // parts)

    def resources(self, workers: Sequence[Worker] | None = None) -> dict[str, object]:
        """Slurm's TRES."""
        workers = self.workers if workers is None else workers
        if workers:
            cpus, nodes = sum(worker.cpus for worker in workers), len(workers)
            mib = sum(worker.memory_mib for worker in workers)
            gpus = self.gpus_held(workers)
        else:
            cpus, nodes, mib = self.cpus, self.nodes, self.memory_mib * self.nodes
            gpus = Counter({self._gpu_type: self._count_asked})
        size = {"mem": spelling.memory(mib)} if mib else {}
        gres = spelling.gpu_resources(gpus, self.gpu_resource)
        return {"cpu": cpus, **size, "node": nodes, "billing": cpus, **gres}

    @property
    def gpu_resource(self) -> str:
        return "shard" if self.asked.is_shared else "gpu"

    def gpus_held(self, workers: Sequence[Worker]) -> Counter[str]:
        """By type, in units of `gpu_resource`."""
        held, is_shared = Counter[str](), self.asked.is_shared
        for worker in workers:
            for claim in worker.all_claims:
                held[claim.gpu.type] += in_shards(claim.share, worker.node) if is_shared else 1
        return held

    @cached_property
    def _count_asked(self) -> int:
        if not self.asked.is_shared:
            return self.asked.gpu_counts[0]
        held = self.gpus_held(self.workers).total()  # an amount of memory depends on the card
        return held or in_shards(gpu_shares.sizes(self.asked, self.reader.kinds_of_card)[-1])

    @property
    def _gpu_type(self) -> str:
        return self.asked.gpu_types[0] if len(self.asked.gpu_types) == 1 else ""

    @property
    def gpus_asked(self) -> dict[str, str]:
        """By "node", "job" or "task", as sbatch was told."""
        options = self.details.options
        names = {"node": "gpus-per-node", "job": "gpus", "task": "gpus-per-task"}
        found = {per: f"gres:gpu:{options[name]}" for per, name in names.items() if name in options}
        if self.asked.is_shared:  # a field may have overridden what its script says
            found = {}
        elif "gres" in options:
            found["node"] = f"gres:{options['gres']}"
        if not found and (count := ceil(self._count_asked / self.nodes)):
            words = "gres", self.gpu_resource, self._gpu_type, str(count)
            found["node"] = ":".join(filter(None, words))
        return found

    def output_file(self, is_errors: bool) -> str:
        if not (pattern := self.details.patterns[is_errors]):
            return spelling.NULL
        known = {"JOB_ID": self.number, "JOB_NAME": self.name, "JOB_USER": self.user}
        known |= {"ARRAY_JOB_ID": self.array_id, "NODEID": 0, "PROCID": 0}
        known["ARRAY_TASK_ID"] = NO_TASK if self.indices else self.task or NO_TASK
        env = {f"SLURM_{name}": str(value) for name, value in known.items()}
        env["SLURMD_NODENAME"] = next(iter(self.node_names), "%N")
        return posixpath.join(self.details.workdir, file_name(pattern, env))
