"""What users do to jobs. Pages, REST and the demo all come through here."""

import hashlib
import json
from collections import defaultdict
from contextlib import nullcontext
from copy import copy
from datetime import datetime

from django.db import IntegrityError, transaction
from django.db.models import QuerySet
from django.utils import timezone
from rest_framework.exceptions import APIException
from rest_framework.serializers import ValidationError

from portal.core.audit.services import record
from portal.core.prepared import insert_pair
from portal.core.wakeups import wake_scheduler
from portal.jobs import (
    dependencies,
    holds,
    interactive,
    limits,
    reopening,
    submission,
    sweeps,
    variables,
)
from portal.jobs.models import PLACED, Job, JobEvent, Notification, State, Sweep
from portal.jobs.transitions import cancelled, locked_jobs, move, move_all
from portal.people.models import User
from scheduler import wording
from scheduler.model import Reason

MAX_KEY_LENGTH = 255


class KeyConflictError(APIException):
    status_code = 409


def submit(user: User, data: object, idempotency_key: str = "", trusted: bool = False) -> Job:
    """A repeated key returns the first job, even if the cluster has changed since.

    `trusted` is for the portal's own code, which may run where only admins' jobs do.
    """
    check_key(idempotency_key)
    digest = digest_of(variables.without_shell(data))
    try:
        job = submission.check(_as_admin(user) if trusted else user, data).job
        make_ready(job, user, idempotency_key, digest, trusted)
        _store(job)
    except (IntegrityError, ValidationError):  # repeats are rare, so they are looked for last
        if earlier := submitted_under(user, idempotency_key, digest):
            return earlier
        raise
    return job


def check_key(idempotency_key: str) -> None:
    if len(idempotency_key) > MAX_KEY_LENGTH or not idempotency_key.isprintable():
        raise ValidationError(
            {"Idempotency-Key": [f"Use up to {MAX_KEY_LENGTH} printable characters."]}
        )


def make_ready(job: Job, user: User, key: str, digest: str, trusted: bool = False) -> None:
    """What a checked job still lacks before it is stored."""
    if trusted or submission.lacks_admin_scope(user):
        job.stored_resources = job.stored_resources | {"trusted": trusted}
    job.idempotency_key, job.request_digest, job.is_new = key, digest, True
    reason = holds.begin(job)
    job.reason_code, job.reason_text = reason.code, reason.text


def _as_admin(user: User) -> User:
    """For the check alone. It is never saved."""
    stand_in = copy(user)
    stand_in.is_admin, stand_in.job_defaults = True, None  # those are the member's own code
    return stand_in


def _store(job: Job) -> None:
    """Most jobs are two rows and take no lock, so they need no transaction around them."""
    asked = job.resources
    needs_transaction = (
        job.is_sweep or asked.after or asked.interactive or limits.has_queue_limit(job)
    )
    with transaction.atomic() if needs_transaction else nullcontext():
        limits.take_room([job])
        interactive.check_limits(job, lock=True)
        insert_pair(job, first_event(job), "job")
        store_parts(job)
        wake_scheduler()


def first_event(job: Job) -> JobEvent:
    return JobEvent(at=job.submitted_at, state=job.state, text=f"Submitted by {job.owner}.")


def store_parts(job: Job) -> None:
    """Its tasks and its dependencies, once it has an id."""
    if job.is_sweep:
        sweeps.create(job)
    dependencies.create(job)


def digest_of(data: object) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()


def submitted_under(user: User, key: str, digest: str) -> Job | None:
    job = (
        Job.objects.exclude(idempotency_key="").filter(owner=user, idempotency_key=key).first()
        if key
        else None
    )
    if job and job.request_digest != digest:
        raise KeyConflictError(
            f"This Idempotency-Key belongs to job {job.pk}, whose request was different."
        )
    return job


@transaction.atomic
def cancel(job: Job, by: User | None, for_idling: bool = False) -> None:
    """A sweep's tasks follow at the next tick, which alone may lock many of them at once."""
    job = Job.objects.select_for_update(no_key=True).get(pk=job.pk)
    if job.has_ended or job.cancel_requested_at:
        return
    now = timezone.now()
    job.cancel_requested_at, job.cancelled_by, job.cancelled_for_idling = now, by, for_idling
    job.save(update_fields=["cancel_requested_at", "cancelled_by", "cancelled_for_idling"])
    reason = cancelled(job)
    if by and by != job.owner and not job.parent_id:
        record("job", str(job.pk), {"state": job.state}, {"state": State.CANCELLED})
    if job.is_sweep:
        move(job, State.STOPPING, reason, now, hold="")
    elif job.state == State.QUEUED:
        move(job, State.CANCELLED, reason, now)
    elif job.state != State.STOPPING:
        move(job, State.STOPPING, reason, now)
    wake_scheduler()


def cancel_all(pks: list[int], by: User, now: datetime) -> None:
    """Jobs that the caller has locked, and that nobody has cancelled yet."""
    jobs = Job.objects.filter(pk__in=pks)
    jobs.update(cancel_requested_at=now, cancelled_by=by)
    reason, single = Reason("cancelled", f"Cancelled by {by}."), jobs.filter(is_sweep=False)
    for sweep in locked_jobs(list(jobs.filter(is_sweep=True).values_list("pk", flat=True))):
        move(sweep, State.STOPPING, reason, now, hold="")
    for state in set(PLACED) - {State.STOPPING}:
        move_all(single, state, State.STOPPING, reason, now)
    ended = move_all(single, State.QUEUED, State.CANCELLED, reason, now)
    # Another owner is notified once, and not of each job.
    by_owner = defaultdict(list)
    others = single.filter(pk__in=ended, parent=None).exclude(owner=by).order_by("pk")
    for owner, pk in others.values_list("owner", "pk"):
        by_owner[owner].append(pk)
    for first, *more in by_owner.values():
        also = f" So were {wording.count(len(more), 'more job')} of its owner." if more else ""
        event = JobEvent.objects.filter(job=first, at=now, state=State.CANCELLED)
        event.update(text=reason.text + also, to_announce=Notification.ENDED)


@transaction.atomic
def retry_failed(job: Job, by: User, idempotency_key: str = "") -> int:
    """Queue a sweep's failed tasks again, under their ids. Returns how many."""
    job = Job.objects.select_for_update(no_key=True).get(pk=job.pk)
    if not job.is_sweep:
        raise ValidationError({"detail": "This job is not a sweep. Run it again instead."})
    if job.state == State.STOPPING:
        raise ValidationError({"detail": "The sweep is being cancelled. Wait until it has ended."})
    key, now = digest_of(idempotency_key), timezone.now()
    if (
        not Sweep.objects.filter(pk=job.pk)
        .exclude(retry_key=key if idempotency_key else "-")
        .update(retry_key=key)
    ):
        return 0  # a repeat must not retry tasks that have failed again since
    return retry_tasks(job, job.tasks.filter(state=State.FAILED), by, now)


def retry_tasks(job: Job, ended: QuerySet[Job], by: User, now: datetime) -> int:
    """The caller has locked their sweep."""
    kind = "task" if ended.exclude(state=State.FAILED).exists() else "failed task"
    if tasks := sweeps.reopen(job, ended, now):
        reason = Reason("running", f"{by} retried {wording.count(tasks, kind)}.")
        if job.has_ended:
            move(job, State.RUNNING, reason, now, exit_code=None, cancel_requested_at=None)
        else:
            JobEvent.objects.create(job=job, at=now, text=reason.text)
        reopening.requeue_dependents(job, now)
        wake_scheduler()
    return tasks


@transaction.atomic
def share(job: Job, with_team: bool) -> None:
    """A sweep and its tasks have one command, so they are shared together."""
    whole = job.parent_id or job.pk
    for jobs in (Job.objects.filter(pk=whole), Job.objects.filter(parent=whole)):
        jobs.update(share_with_team=with_team)
    job.share_with_team = with_team
