"""Edit a job while the tick goes on.

Each edit raises the job's `revision`. The tick starts a job only in the revision that it planned
for, and an edit is stored only on the revision that it was checked against.
"""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from typing import Any

from django.db import transaction
from django.utils import timezone
from rest_framework.exceptions import PermissionDenied
from rest_framework.serializers import ValidationError

from gpuyard.units import format_duration
from portal.core.wakeups import wake_scheduler
from portal.jobs import (
    access,
    copies,
    dependencies,
    edits,
    field_validation,
    holds,
    services,
    sweep_edits,
)
from portal.jobs.edits import Edit, Rewrite
from portal.jobs.models import Hold, Job, State, Sweep
from portal.people.models import User
from portal.scheduling import extensions
from portal.scheduling.actions import bulk, pools
from portal.scheduling.between_ticks import between_ticks
from portal.scheduling.forecast.models import Estimate

SAME = "It was like that already."
# A pool is never told these, so they change without costing the job its place there.
_ONLY_FOR_THE_PORTAL = {"priority", "retries", "notify", "workload", "share_with_team"}


def edit(job: Job, by: User, data: object) -> str:
    """`data` holds the fields to change. Returns what became of a waiting job, in words.

    Raises PermissionDenied or ValidationError.
    """
    fields = dict(copies.as_changes(data))
    if fields.keys() == {"held"}:
        bulk.one("hold" if _flag(fields, "held") else "release", job, by)
    elif not access.owns(by, job):
        raise PermissionDenied(access.OWNER_ONLY)
    elif fields.keys() == {"share_with_team"}:
        services.share(job, _flag(fields, "share_with_team"))
    elif fields.keys() == {"time_limit_s"} and job.state == State.RUNNING and not job.is_sweep:
        extensions.extend(job, by, fields)
        return f"Its time limit is now {format_duration(job.resources.time_limit_s or 0)}."
    elif not fields:
        raise ValidationError({"non_field_errors": ["Name a field to change."]})
    else:
        held = _flag(fields, "held") if "held" in fields else None
        return rewrite(job, by, lambda spec: copies.with_changes(spec, fields), held)
    return ""


def check(job: Job, by: User, data: object) -> Edit:
    """What `edit` would make of a waiting job. `by` is its owner."""
    require_waiting(job)
    changes = copies.as_changes(data)
    return edits.check(job, by, lambda spec: copies.with_changes(spec, changes))


def _flag(fields: Mapping[str, Any], name: str) -> bool:
    return bool(field_validation.validated({name: fields[name]})[name])


def rewrite(job: Job, by: User, how: Rewrite, held: bool | None = None) -> str:
    """`by` is its owner. `held` also holds or releases it, in the same step."""
    deadline = time.monotonic() + pools.WAIT_S
    while time.monotonic() < deadline:  # again, if it has changed or was handed over meanwhile
        job = Job.objects.select_related("owner", "team").get(pk=job.pk)
        require_waiting(job)
        change = edits.check(job, by, how)
        must_be_here = bool(held) or not change.changed <= _ONLY_FOR_THE_PORTAL
        with _taken_back(job, deadline) if must_be_here else nullcontext():
            is_many_rows = job.is_sweep or job.parent_id or change.changed & edits.DEPENDENCY_FIELDS
            with between_ticks() if is_many_rows else nullcontext():
                if _store(change, by, how, held, must_be_here):
                    return f"Changed {edits.in_words(change)}" if change.changed else SAME
    raise ValidationError({"detail": "Nothing was changed, as the job keeps changing. Try again."})


def is_waiting(job: Job) -> bool:
    """A sweep waits until it has ended, since its failed tasks can be retried."""
    if job.cancel_requested_at or job.has_ended:
        return False
    if job.state == State.QUEUED or job.is_sweep:
        return True
    return job.state == State.STARTING and bool(pools.waiting_among({job.pk}))


def require_waiting(job: Job) -> None:
    if is_waiting(job):
        return
    if job.has_ended or job.cancel_requested_at:
        text = f"It has ended. `gpuyard rerun {job.pk}` runs it again, and takes changes."
    else:
        text = "It has started, so only its time limit can still be raised."
    raise ValidationError({"detail": text})


@contextmanager
def _taken_back(job: Job, deadline: float) -> Iterator[None]:
    """A job that comes back pauses before it is handed over again. A sweep's tasks are made to."""
    sweep = Sweep.objects.filter(pk=job.pk)
    if not pools.waiting_among({job.pk}):
        yield
        return
    sweep.update(paused_until=timezone.now() + timedelta(seconds=2 * pools.WAIT_S))
    try:
        if pools.take_back({job.pk}, deadline):
            raise ValidationError({"detail": f"{pools.NOT_BACK} Nothing was changed. Try again."})
        yield
    finally:
        sweep.update(paused_until=None)


@transaction.atomic
def _store(change: Edit, by: User, how: Rewrite, held: bool | None, must_be_here: bool) -> bool:
    """False, with nothing written, if the job is no longer as it was checked."""
    job, now = change.job, timezone.now()
    edits.check_limits(change)
    locked = Job.objects.select_for_update(no_key=True).defer("stored_payload").get(pk=job.pk)
    require_waiting(locked)
    facts = "revision", "state", "stored_resources", "started_at", "share_with_team"
    if any(getattr(locked, name) != getattr(job, name) for name in facts):
        return False
    if must_be_here and pools.waiting_among({job.pk}):
        return False
    job.hold, job.hold_beneath = locked.hold, locked.hold_beneath
    if "begin" not in change.changed:
        job.not_before = change.new.not_before = locked.not_before
    if held is False and job.hold == Hold.ADMIN and not by.is_admin:
        raise PermissionDenied(holds.BY_AN_ADMIN)
    if change.changed & edits.DEPENDENCY_FIELDS:
        dependencies.refuse_cycle(job, change.new)
    if change.changed:
        _save(change, by, how)
    if held and not job.is_held:
        holds.hold([job.pk], Hold.HELD, by, now)
    elif held is False and job.is_held:
        holds.release([job.pk], by, now)
    wake_scheduler()
    return True


def _save(change: Edit, by: User, how: Rewrite) -> None:
    job, now = change.job, timezone.now()
    if job.is_sweep:
        sweep_edits.store_sweep(change, by, how, now)
        Estimate.objects.filter(job__parent=job, job__state=State.QUEUED).delete()
    elif job.parent_id:
        sweep_edits.store_task(change, now)
    else:
        edits.store(change, now)
    Estimate.objects.filter(job=job).delete()
