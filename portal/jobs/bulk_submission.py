"""Many distinct jobs in one request. Each is checked as if alone, and all or none are stored."""

from typing import Any

from django.conf import settings
from django.db import IntegrityError, transaction
from rest_framework.serializers import ValidationError

from gpuyard.batches import MAX_JOBS
from portal.cluster import queries as inventory
from portal.core.prepared import insert_all
from portal.core.validation import refuse_unknown
from portal.core.wakeups import wake_scheduler
from portal.jobs import limits, queries, services, submission, variables
from portal.jobs.models import Job, JobEvent
from portal.people.models import User

MAX_ERRORS = 20


def submit(user: User, data: object, idempotency_key: str = "", dry_run: bool = False) -> list[Job]:
    """In the order given. A repeated key returns the first jobs, as in `services.submit`."""
    services.check_key(idempotency_key)
    submissions = _submissions_in(data)
    digest = services.digest_of([*map(variables.without_shell, submissions)])
    keys = _keys(idempotency_key, len(submissions))
    try:
        jobs = _checked(user, submissions)
        for job, key in zip(jobs, keys, strict=True):
            services.make_ready(job, user, key, digest)
        if not dry_run:
            _store(jobs)
    except (IntegrityError, ValidationError):
        if services.submitted_under(user, idempotency_key, digest):
            earlier = queries.with_placements().exclude(idempotency_key="")
            return list(earlier.filter(owner=user, idempotency_key__in=keys).order_by("pk"))
        raise
    return jobs


def _submissions_in(data: object) -> list[object]:
    if isinstance(data, dict):
        refuse_unknown(data, ["jobs"])
        if isinstance(found := data.get("jobs"), list) and 0 < len(found) <= MAX_JOBS:
            return found
    raise ValidationError({"jobs": [f"Give a list of 1 to {MAX_JOBS:,} submissions."]})


def _keys(key: str, count: int) -> list[str]:
    """The first job has the request's own. No key that a user sends has a tab."""
    stem = services.digest_of(key)
    return [key, *(key and f"{stem}\t{place}" for place in range(1, count))]


def _checked(user: User, submissions: list[object]) -> list[Job]:
    nodes, jobs, tasks = inventory.recent_nodes(), [], 0
    errors: dict[str, Any] = {}
    for place, data in enumerate(submissions):
        try:
            job = submission.check(user, data, nodes=nodes).job
            tasks += len(job.sweep.indices) if job.is_sweep else 0
            _check_in_company(job, tasks)
            jobs.append(job)
        except ValidationError as error:
            errors[f"jobs[{place}]"] = error.detail
        if len(errors) == MAX_ERRORS:
            break
    if errors:
        raise ValidationError(errors)
    return jobs


def _check_in_company(job: Job, tasks_so_far: int) -> None:
    if job.resources.interactive:
        raise ValidationError({"interactive": ["Submit an interactive job by itself."]})
    if job.is_sweep and tasks_so_far > settings.MAX_SWEEP_TASKS:
        text = f"The sweeps of one request have at most {settings.MAX_SWEEP_TASKS:,} tasks in all."
        raise ValidationError({"array": [text]})


@transaction.atomic
def _store(jobs: list[Job]) -> None:
    limits.take_room(jobs)
    insert_all(Job, jobs)
    events = [*map(services.first_event, jobs)]
    for job, event in zip(jobs, events, strict=True):
        event.job = job
        services.store_parts(job)
    insert_all(JobEvent, events)
    wake_scheduler()
