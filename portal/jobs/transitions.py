"""The only function that changes a job's state."""

from datetime import datetime

from django.db import transaction

from portal.jobs.models import ENDED, Job, JobEvent, State
from scheduler.model import Reason

ALLOWED: dict[str, set[State]] = {
    State.QUEUED: {State.STARTING, State.CANCELLED},
    State.STARTING: {State.RUNNING, State.STOPPING, State.QUEUED, State.FAILED},
    State.RUNNING: {State.STOPPING, State.QUEUED, State.SUCCEEDED, State.FAILED},
    State.STOPPING: {State.QUEUED, *ENDED},
}


class IllegalTransitionError(Exception):
    pass


@transaction.atomic(savepoint=False)
def move(
    job: Job, to: State, reason: Reason, at: datetime, detail: str = "", **changes: object
) -> bool:
    """False, with nothing written, if someone else has moved the job since it was read."""
    if to not in ALLOWED.get(job.state, ()):
        raise IllegalTransitionError(f"job {job.pk} cannot go from {job.state} to {to}")
    changes |= {
        "state": to,
        "reason_code": reason.code,
        "reason_text": reason.text,
        "reason_detail": detail,
    }
    if to in ENDED:
        changes["ended_at"] = at
    if not Job.objects.filter(pk=job.pk, state=job.state).update(**changes):
        return False
    JobEvent.objects.create(job=job, at=at, state=to, text=reason.text, detail=detail)
    for name, value in changes.items():
        setattr(job, name, value)
    return True
