"""Users write intent, agents write observations, and only the tick writes attempts and claims."""

import secrets
from datetime import timedelta
from typing import Any, ClassVar

from django.conf import settings
from django.db import models
from django.db.models import Q
from django.urls import reverse
from django.utils import timezone

from portal.accounts.models import Team, User
from portal.inventory.models import Gpu, Node
from portal.jobs.spec import Payload, Resources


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


class Job(models.Model):
    owner = models.ForeignKey(User, models.PROTECT, related_name="jobs")
    team = models.ForeignKey(Team, models.PROTECT, related_name="jobs")
    given_name = models.CharField(max_length=200, blank=True)
    stored_resources = models.JSONField()
    stored_payload = models.JSONField()
    workload = models.CharField(max_length=64, blank=True)
    share_with_team = models.BooleanField(default=False)
    idempotency_key = models.CharField(max_length=255, blank=True)
    request_digest = models.CharField(max_length=64, blank=True)
    cancel_requested_at = models.DateTimeField(null=True)
    cancelled_by = models.ForeignKey(User, models.PROTECT, null=True, related_name="+")

    state = models.CharField(max_length=16, choices=State, default=State.QUEUED)
    reason_code = models.CharField(max_length=32)
    reason_text = models.TextField()
    reason_detail = models.TextField(blank=True)  # as private as the output
    exit_code = models.IntegerField(null=True)
    submitted_at = models.DateTimeField(default=timezone.now)
    started_at = models.DateTimeField(null=True)
    ended_at = models.DateTimeField(null=True)
    not_before = models.DateTimeField(null=True)

    class Meta:
        ordering = ("-id",)
        indexes: ClassVar = [
            models.Index(fields=["state", "id"]),
            models.Index(fields=["owner", "id"]),
        ]
        constraints: ClassVar = [
            models.UniqueConstraint(
                fields=["owner", "idempotency_key"],
                condition=~Q(idempotency_key=""),
                name="one_job_a_key",
            )
        ]

    def get_absolute_url(self) -> str:
        return reverse("job", args=[self.pk])

    @staticmethod
    def display_name(pk: int, given_name: str) -> str:
        """Every member sees it, so it is never made from the command."""
        return given_name or f"job-{pk}"

    @property
    def name(self) -> str:
        return self.display_name(self.pk, self.given_name)

    @property
    def resources(self) -> Resources:
        return Resources(**self.stored_resources)

    @property
    def payload(self) -> Payload:
        return Payload(**self.stored_payload)

    @property
    def has_ended(self) -> bool:
        return self.state in ENDED

    @property
    def elapsed(self) -> timedelta | None:
        """From its first start."""
        return (self.ended_at or timezone.now()) - self.started_at if self.started_at else None

    def spec(self, private: bool) -> dict[str, Any]:
        """As a submission. Without `private`, the payload's fields are left out."""
        names = {
            "name": self.given_name,
            "team": self.team.name,
            "share_with_team": self.share_with_team,
        }
        return {**(vars(self.payload) if private else {}), **names, **vars(self.resources)}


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

    class Meta:
        ordering = ("job_id", "number")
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

    def warning_s(self, job: Job) -> float:
        """How long it has between its own signal and TERM, once it is told to stop."""
        asked = job.resources
        if not (self.preempted_because and asked.signal) or job.cancel_requested_at:
            return 0.0
        return float(min(asked.signal_lead_s, settings.MAX_WARNING_S))


def new_worker_key() -> str:
    """Random, so that a node's journal never confuses the workers of two databases."""
    return secrets.token_hex(16)


class Worker(models.Model):
    """An attempt's process on one node."""

    key = models.CharField(max_length=32, unique=True, default=new_worker_key)
    attempt = models.ForeignKey(Attempt, models.CASCADE, related_name="workers")
    node = models.ForeignKey(Node, models.PROTECT, related_name="workers")
    rank = models.PositiveIntegerField()
    cpus = models.PositiveIntegerField()
    memory_mib = models.PositiveIntegerField()
    released_at = models.DateTimeField(null=True)

    # Observed by the agent. `ended_at` means that its processes are gone and its log is here.
    started_at = models.DateTimeField(null=True)
    ending_at = models.DateTimeField(null=True)
    ended_at = models.DateTimeField(null=True)
    cause = models.CharField(max_length=16, blank=True)
    exit_code = models.IntegerField(null=True)
    detail = models.TextField(blank=True)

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


class GpuClaim(models.Model):
    """A worker's hold on a GPU. All usage is derived from these."""

    worker = models.ForeignKey(Worker, models.CASCADE, related_name="claims")
    gpu = models.ForeignKey(Gpu, models.PROTECT, related_name="claims")
    started_at = models.DateTimeField()
    ended_at = models.DateTimeField(null=True)  # when it truly ended, which may be before we knew
    closed_at = models.DateTimeField(null=True, db_index=True)  # when the tick wrote that

    class Meta:
        ordering = ("id",)
        constraints: ClassVar = [
            models.UniqueConstraint(
                fields=["gpu"], condition=Q(ended_at=None), name="one_open_claim"
            )
        ]


class JobEvent(models.Model):
    """A line of a job's timeline."""

    job = models.ForeignKey(Job, models.CASCADE, related_name="events")
    at = models.DateTimeField()
    state = models.CharField(max_length=16, choices=State, blank=True)  # blank for a mere note
    text = models.TextField()
    detail = models.TextField(blank=True)  # as private as the output

    class Meta:
        ordering = ("id",)
