"""What users do to jobs. Pages, REST and the demo all come through here."""

import hashlib
import json

from django.db import IntegrityError, transaction
from django.utils import timezone
from rest_framework.exceptions import APIException
from rest_framework.serializers import ValidationError

from portal.accounts.models import User
from portal.jobs import submission
from portal.jobs.models import Job, JobEvent, State
from portal.jobs.transitions import move
from portal.wakeups import wake_scheduler
from scheduler.model import Reason

MAX_KEY_LENGTH = 255


class KeyConflictError(APIException):
    status_code = 409


def submit(user: User, data: object, idempotency_key: str = "") -> Job:
    """A repeated key returns the first job, even if the cluster has changed since."""
    if len(idempotency_key) > MAX_KEY_LENGTH or not idempotency_key.isprintable():
        raise ValidationError(
            {"Idempotency-Key": [f"Use up to {MAX_KEY_LENGTH} printable characters."]}
        )
    digest = digest_of(data)
    if earlier := _earlier(user, idempotency_key, digest):
        return earlier
    job = submission.check(user, data).job
    job.idempotency_key, job.request_digest = idempotency_key, digest
    job.reason_code, job.reason_text = "submitted", "Waiting for the scheduler's next round."
    try:
        with transaction.atomic():
            job.save()
            JobEvent.objects.create(
                job=job, at=job.submitted_at, state=job.state, text=f"Submitted by {user}."
            )
            wake_scheduler()
    except IntegrityError:
        if earlier := _earlier(user, idempotency_key, digest):
            return earlier
        raise
    return job


def digest_of(data: object) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()


def _earlier(user: User, key: str, digest: str) -> Job | None:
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


def run_again(job: Job, idempotency_key: str = "") -> Job:
    return submit(job.owner, job.spec(private=True), idempotency_key)


@transaction.atomic
def cancel(job: Job, by: User) -> None:
    job = Job.objects.select_for_update(no_key=True).get(pk=job.pk)
    if job.has_ended or job.cancel_requested_at:
        return
    now, reason = timezone.now(), Reason("cancelled", f"Cancelled by {by}.")
    Job.objects.filter(pk=job.pk).update(cancel_requested_at=now, cancelled_by=by)
    if job.state == State.QUEUED:
        move(job, State.CANCELLED, reason, now)
    elif job.state != State.STOPPING:
        move(job, State.STOPPING, reason, now)
    wake_scheduler()


def share(job: Job, with_team: bool) -> None:
    job.share_with_team = with_team
    job.save(update_fields=["share_with_team"])
