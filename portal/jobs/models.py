"""Users write intent, agents write observations, and only the tick writes attempts and claims."""

import secrets
from collections.abc import Iterable
from dataclasses import replace
from datetime import timedelta
from typing import Any, ClassVar

from django.conf import settings
from django.db import models
from django.db.models import Q
from django.db.models.functions import Coalesce
from django.urls import reverse
from django.utils import timezone
from django.utils.functional import cached_property

from portal.cluster.models import Gpu, Node
from portal.jobs.fields import Payload, Resources, as_fields
from portal.people.models import Team, User
from scheduler.gpu_shares import WHOLE_GPU, memory_of


class State(models.TextChoices):
    QUEUED = "queued"
    STARTING = "starting"
    RUNNING = "running"
    STOPPING = "stopping"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"


PLACED = (State.STARTING, State.RUNNING, State.STOPPING)
ENDED = (State.SUCCEEDED, State.FAILED, State.CANCELLED)


class Outcome(models.TextChoices):
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"
    PREEMPTED = "preempted"
    TIMED_OUT = "timed_out"
    LAUNCH_FAILED = "launch_failed"
    LOST = "lost"
    REQUEUED = "requeued"


class Hold(models.TextChoices):
    """Why the scheduler does not see a queued job yet."""

    NONE = ""
    DEPENDENCY = "dependency"
    SINGLETON = "singleton"
    SWEEP = "turn", "Turn"  # a task, until its sweep lets it out
    RESTORED = "restored"  # it may have run since the backup, so a person decides
    OWNER = "owner"  # its owner is deactivated, or has left its team
    SECRET = "secret"  # one that it names is gone
    HELD = "held"  # by its owner
    ADMIN = "admin"  # by an admin, who alone may release it


HELD = (Hold.HELD, Hold.ADMIN)
# Keys of a task's `stored_payload`.
OWN = "own"  # the fields in which it differs from its sweep
IS_EDITED = "is_edited"  # by itself, and not only left behind by an edit of its sweep


class Notification(models.TextChoices):
    """What a job's owner can be notified of."""

    STARTED = "started"
    ENDED = "ended"
    FAILED = "failed"
    PREEMPTED = "preempted"


def new_key() -> str:
    """Random, so that a node's journal never confuses the workers of two databases."""
    return secrets.token_hex(16)


class CodeSnapshot(models.Model):
    """An uploaded archive of code."""

    id = models.CharField(primary_key=True, max_length=32, default=new_key)
    digest = models.CharField(max_length=64, db_index=True)
    owner = models.ForeignKey(User, models.CASCADE, related_name="+")
    uploaded_at = models.DateTimeField(default=timezone.now)
    size_bytes = models.BigIntegerField()
    files = models.PositiveIntegerField()
    commit = models.CharField(max_length=64, blank=True)
    modified = models.BooleanField(default=False)  # it differs from that commit

    class Meta:
        db_table = "jobs_snapshot"


class Job(models.Model):
    owner = models.ForeignKey(User, models.PROTECT, related_name="jobs", db_index=False)
    team = models.ForeignKey(Team, models.PROTECT, related_name="jobs", db_index=False)
    given_name = models.CharField(max_length=200, blank=True)
    stored_resources = models.JSONField()
    stored_payload = models.JSONField()
    workload = models.CharField(max_length=64, blank=True)
    share_with_team = models.BooleanField(default=False)
    idempotency_key = models.CharField(max_length=255, blank=True)
    request_digest = models.CharField(max_length=64, blank=True)
    cancel_requested_at = models.DateTimeField(null=True)
    cancelled_by = models.ForeignKey(User, models.PROTECT, null=True, related_name="+")
    cancelled_for_idling = models.BooleanField(default=False)
    snapshot = models.ForeignKey(CodeSnapshot, models.SET_NULL, null=True, related_name="jobs")

    # A sweep is a job that never runs itself. Its tasks store only what differs from it.
    is_sweep = models.BooleanField(default=False)
    parent = models.ForeignKey(
        "self", models.CASCADE, null=True, related_name="tasks", db_index=False
    )
    task_index = models.PositiveIntegerField(null=True)
    hold = models.CharField(max_length=16, choices=Hold, default=Hold.NONE, blank=True)
    # What a held job waits for once it is released.
    hold_beneath = models.CharField(max_length=16, default="", db_default="", blank=True)
    revision = models.PositiveIntegerField(default=0, db_default=0)  # each edit raises it
    queued_at = models.DateTimeField(null=True)  # its place in the queue, if not `submitted_at`
    reopened_at = models.DateTimeField(null=True)  # when it was last retried after it had ended
    ended_for_s = models.FloatField(default=0, db_default=0)  # a sweep, between ends and retries

    state = models.CharField(max_length=16, choices=State, default=State.QUEUED)
    reason_code = models.CharField(max_length=32)
    reason_text = models.TextField()
    reason_detail = models.TextField(blank=True)  # as private as the output
    exit_code = models.IntegerField(null=True)
    submitted_at = models.DateTimeField(default=timezone.now)
    started_at = models.DateTimeField(null=True)
    ended_at = models.DateTimeField(null=True)
    not_before = models.DateTimeField(null=True)

    is_new = False  # just submitted through this object, so it has no attempt and no estimate

    class Meta:
        ordering = ("-id",)
        indexes: ClassVar = [
            models.Index(fields=["state", "id"]),
            models.Index(fields=["owner", "id"]),
            models.Index(fields=["owner", "state"], condition=Q(parent=None), name="top_level"),
            models.Index(fields=["team", "state"]),
            models.Index(fields=["hold", "state"]),
            models.Index(fields=["parent", "state", "hold"]),
            models.Index(fields=["state"], condition=Q(is_sweep=True), name="sweeps"),
            models.Index(
                Coalesce("queued_at", "submitted_at"),
                "id",
                condition=Q(state="queued", parent=None),
                name="queue_order",
            ),
        ]
        constraints: ClassVar = [
            models.UniqueConstraint(
                fields=["owner", "idempotency_key"],
                condition=~Q(idempotency_key=""),
                name="one_job_a_key",
            ),
            models.UniqueConstraint(fields=["parent", "task_index"], name="one_task_an_index"),
        ]

    def refresh_from_db(self, *args: Any, **kwargs: Any) -> None:
        super().refresh_from_db(*args, **kwargs)
        if not kwargs.get("fields"):  # else Django is only loading a deferred field
            self.is_new = False
            vars(self).pop("all_attempts", None)

    def get_absolute_url(self) -> str:
        return reverse("job", args=[self.pk])

    @staticmethod
    def display_name(pk: int, given_name: str, task_index: int | None = None) -> str:
        """Every member sees it, so it is never made from the command."""
        return (given_name or f"job-{pk}") + ("" if task_index is None else f"[{task_index}]")

    @property
    def name(self) -> str:
        return self.display_name(self.pk, self.given_name, self.task_index)

    @property
    def resources(self) -> Resources:
        return Resources(**self.stored_resources)

    @property
    def payload(self) -> Payload:
        if self.parent is None:
            return Payload(**self.stored_payload)
        shared = self.parent.payload.with_own(self.stored_payload.get(OWN, {}))
        return replace(shared, env=shared.env | self.parameters)

    @property
    def parameters(self) -> dict[str, str]:
        """A task's point in its sweep's grid."""
        return dict(self.stored_payload.get("parameters", ()))

    @cached_property
    def all_attempts(self) -> list["Attempt"]:
        return [] if self.is_new else list(self.attempts.all())

    def at_the_limit(self, attempts: Iterable["Attempt"]) -> list["Attempt"]:
        """Those that met its time limit. Retrying an ended job starts the count anew."""
        met = (each for each in attempts if each.outcome == Outcome.TIMED_OUT)
        return [each for each in met if not self.reopened_at or each.placed_at >= self.reopened_at]

    @property
    def continuations_used(self) -> int:
        if not self.stored_resources.get("continuations"):
            return 0
        met = self.at_the_limit(self.all_attempts)
        ended_there = self.has_ended and met and met[-1] is self.all_attempts[-1]
        return len(met) - bool(ended_there)

    @property
    def has_ended(self) -> bool:
        return self.state in ENDED

    @property
    def is_held(self) -> bool:
        return self.hold in HELD

    @property
    def elapsed(self) -> timedelta | None:
        """The time that it has run, without the waits between its attempts."""
        if not self.started_at:
            return None
        now = timezone.now()
        if self.is_sweep:
            return (self.ended_at or now) - self.started_at - timedelta(seconds=self.ended_for_s)
        spans = ((a.ended_at or now) - a.started_at for a in self.all_attempts if a.started_at)
        return sum(spans, timedelta())

    def spec(self, private: bool) -> dict[str, Any]:
        """As a submission. Readers get `spec_with(access.payload_for(...))`."""
        return self.spec_with(self.payload if private else None)

    def spec_with(self, payload: Payload | None) -> dict[str, Any]:
        names = {
            "name": self.given_name,
            "team": self.team.name,
            "share_with_team": self.share_with_team,
            "held": self.is_held,
        }
        sweep = self.sweep if self.is_sweep else None
        array = sweep and {"indices": sweep.indices, "max_parallel": sweep.max_parallel}
        grid = dict(sweep.grid) if sweep and sweep.grid else None
        inside = as_fields(payload) | {"grid": grid} if payload else {}
        return {**inside, **names, **as_fields(self.resources), "array": array}


class Sweep(models.Model):
    job = models.OneToOneField(Job, models.CASCADE, primary_key=True, related_name="sweep")
    indices = models.JSONField()
    max_parallel = models.PositiveIntegerField(null=True)
    grid = models.JSONField(default=list)  # pairs of a name and its values, since order matters
    retry_key = models.CharField(max_length=64, blank=True)
    paused_until = models.DateTimeField(null=True)  # it lets no task out while it is being edited


class Dependency(models.Model):
    job = models.ForeignKey(Job, models.CASCADE, related_name="dependencies")
    on = models.ForeignKey(Job, models.CASCADE, related_name="dependents")
    when = models.CharField(max_length=16)  # started, ended, succeeded or failed
    delay_s = models.PositiveIntegerField(default=0)
    met = models.BooleanField(null=True)  # null until it is known

    class Meta:
        ordering = ("id",)
        indexes: ClassVar = [models.Index(fields=["on"], condition=Q(met=None), name="undecided")]


class Template(models.Model):
    """A saved submission. Its parameters reach the job as variables."""

    owner = models.ForeignKey(User, models.CASCADE, related_name="templates")
    team = models.ForeignKey(Team, models.SET_NULL, null=True, related_name="templates")
    name = models.CharField(max_length=100)
    description = models.CharField(max_length=500, blank=True)
    spec = models.JSONField()
    parameters = models.JSONField(default=list)
    # The variables whose values its team gets. Null: those that look like no credential.
    shared_env = models.JSONField(null=True)

    class Meta:
        ordering = ("name", "id")
        constraints: ClassVar = [
            models.UniqueConstraint(fields=["owner", "name"], name="one_template_a_name")
        ]


class Attempt(models.Model):
    """One placement of a job."""

    job = models.ForeignKey(Job, models.CASCADE, related_name="attempts")
    number = models.PositiveIntegerField()
    master_address = models.CharField(max_length=128)
    master_port = models.PositiveIntegerField()
    placed_at = models.DateTimeField()
    started_at = models.DateTimeField(null=True)
    stop_requested_at = models.DateTimeField(null=True)
    preempted_because = models.TextField(blank=True)  # if that is why it was told to stop
    ended_at = models.DateTimeField(null=True)
    outcome = models.CharField(max_length=16, choices=Outcome, null=True)
    exit_code = models.IntegerField(null=True)
    is_restored = models.BooleanField(default=False)  # open in a backup, so it may be over
    is_pruned = models.BooleanField(default=False)  # its logs and outputs were deleted for age

    class Meta:
        ordering = ("job_id", "number")
        indexes: ClassVar = [
            models.Index(fields=["ended_at"], condition=Q(is_pruned=False), name="not_pruned")
        ]
        constraints: ClassVar = [
            models.UniqueConstraint(fields=["job", "number"], name="one_attempt_a_number"),
            models.UniqueConstraint(
                fields=["job"], condition=Q(ended_at=None), name="one_open_attempt"
            ),
            models.UniqueConstraint(
                fields=["master_address", "master_port"],
                condition=Q(ended_at=None),
                name="one_attempt_a_port",
            ),
        ]

    @cached_property
    def all_workers(self) -> list["Worker"]:
        return list(self.workers.all())

    def warning_s(self, job: Job) -> float:
        """How long it has to save, once it is told to stop."""
        asked = job.resources
        if (
            not (self.preempted_because and (asked.signal or asked.resumable))
            or job.cancel_requested_at
        ):
            return 0.0
        if asked.is_slurm_script and self.workers.filter(rank=0, ended_at__isnull=False).exists():
            return 0.0  # the script has acted on it and left
        return float(min(asked.signal_lead_s, settings.MAX_WARNING_S))


def new_worker_key() -> str:
    return new_key()


class Worker(models.Model):
    """An attempt's process on one node."""

    key = models.CharField(max_length=32, unique=True, default=new_worker_key)
    attempt = models.ForeignKey(Attempt, models.CASCADE, related_name="workers")
    node = models.ForeignKey(Node, models.PROTECT, related_name="workers")
    rank = models.PositiveIntegerField()
    cpus = models.PositiveIntegerField()
    memory_mib = models.PositiveIntegerField()
    step_port = models.PositiveIntegerField(null=True)  # on which it waits for srun
    released_at = models.DateTimeField(null=True)
    leased_at = models.DateTimeField(null=True)  # stored before its agent hears of the renewal
    lease_ended_at = models.DateTimeField(null=True)  # from then on it is dead, even if silent

    # Observed by the agent. `ended_at` means that its processes are gone and its log is here.
    started_at = models.DateTimeField(null=True)
    ending_at = models.DateTimeField(null=True)
    ended_at = models.DateTimeField(null=True)
    cause = models.CharField(max_length=16, blank=True)
    exit_code = models.IntegerField(null=True)
    detail = models.TextField(blank=True)
    time_limit_s = models.PositiveIntegerField(null=True)  # as enforced on the node
    # For a share of a GPU: "driver" or "watchdog".
    share_kept_by = models.CharField(max_length=16, blank=True, db_default="", default="")
    over_share_mib = models.PositiveIntegerField(null=True)  # its use, if the watchdog stopped it

    class Meta:
        ordering = ("attempt_id", "rank")
        indexes: ClassVar = [
            models.Index(fields=["node"], condition=Q(ended_at=None), name="workers_not_ended"),
            models.Index(
                fields=["attempt"], condition=Q(released_at=None), name="workers_not_released"
            ),
        ]
        constraints: ClassVar = [
            models.UniqueConstraint(fields=["attempt", "rank"], name="one_worker_a_rank")
        ]

    @cached_property
    def all_claims(self) -> list["GpuClaim"]:
        return list(self.claims.all())

    @property
    def gpu_share(self) -> int:
        """The thousandths that it holds of each of its GPUs."""
        return self.all_claims[0].share if self.all_claims else WHOLE_GPU


class WorkerFiles(models.Model):
    """What became of the files that a worker wrote, as its agent told at its end."""

    worker = models.OneToOneField(Worker, models.CASCADE, primary_key=True, related_name="+")
    size_bytes = models.BigIntegerField()  # of the archive that came back
    remarks = models.TextField(blank=True)  # as private as the output
    left_in = models.TextField(blank=True)  # its folder on the node, if not all came back

    class Meta:
        ordering = ("worker_id",)


class GpuClaim(models.Model):
    """A worker's hold on a GPU, or on a share of it. All usage is derived from these.

    The triggers in `claim_guard.py` refuse open claims of more than a whole GPU.
    """

    worker = models.ForeignKey(Worker, models.CASCADE, related_name="claims")
    gpu = models.ForeignKey(Gpu, models.PROTECT, related_name="claims")
    share = models.PositiveSmallIntegerField(default=WHOLE_GPU, db_default=WHOLE_GPU)  # thousandths
    started_at = models.DateTimeField()
    ended_at = models.DateTimeField(null=True)  # when it truly ended, which may be before we knew
    closed_at = models.DateTimeField(null=True, db_index=True)  # when the tick wrote that

    class Meta:
        ordering = ("id",)
        indexes: ClassVar = [
            models.Index(fields=["gpu"], condition=Q(ended_at=None), name="open_claims")
        ]
        constraints: ClassVar = [
            models.CheckConstraint(
                condition=Q(share__range=(1, WHOLE_GPU)), name="share_of_one_gpu"
            )
        ]

    @property
    def is_shared(self) -> bool:
        return self.share < WHOLE_GPU

    @property
    def memory_limit_mib(self) -> int | None:
        """What its share allows. None for a whole GPU."""
        size = self.gpu.memory_mib if self.is_shared else None
        return memory_of(self.share, size) if size else None


class JobEvent(models.Model):
    """A line of a job's timeline."""

    job = models.ForeignKey(Job, models.CASCADE, related_name="events")
    at = models.DateTimeField()
    state = models.CharField(max_length=16, choices=State, blank=True)  # blank for a mere note
    text = models.TextField()
    detail = models.TextField(blank=True)  # as private as the output
    # What its owner is to be notified of. Blank once they have been.
    to_announce = models.CharField(
        max_length=16, choices=Notification, blank=True, db_column="untold"
    )

    class Meta:
        ordering = ("id",)
        indexes: ClassVar = [
            models.Index(fields=["id"], condition=~Q(to_announce=""), name="untold")
        ]
