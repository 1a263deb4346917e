"""How long a job is expected to run in all, for its owner."""

import math
from dataclasses import dataclass

from django.utils import timezone

from portal.jobs import access
from portal.jobs.models import Job
from portal.monitoring.speeds import queries as speeds
from portal.monitoring.speeds.queries import JobHistory
from portal.people.models import User
from portal.scheduling import snapshot
from scheduler.history import workload_in_history

CHANCES = 0.1, 0.5, 0.9


@dataclass(frozen=True)
class ExpectedLength:
    shortest_s: float
    usual_s: float
    longest_s: float


def of(job: Job, reader: User) -> ExpectedLength | None:
    """The job need not be saved. None if its owner has no earlier jobs, or its progress tells.

    It rests on jobs that were never shared, so the team does not see it.
    """
    if job.has_ended or not access.may_cancel(reader, job):
        return None
    asked, own = job.resources, JobHistory()
    limit_s = None if asked.limit_is_default else asked.time_limit_s
    whose = (
        job.owner.username,
        workload_in_history(job.workload, asked.is_shared),
        asked.gpu_counts[0],
    )
    times = snapshot.current_history().of(*whose, limit_s=limit_s)
    if times.runs and job.started_at:
        own = speeds.job_histories([job.pk], speeds.workloads([job.workload])).get(job.pk, own)
    if not times.runs or own.total:
        return None
    before_s = own.ran_s if asked.resumable else 0.0
    ran_s = before_s + (timezone.now().timestamp() - own.started_at if own.started_at else 0)
    most_s = before_s + (asked.time_limit_s or math.inf) * (1 + (asked.continuations or 0))
    return ExpectedLength(*(min(ran_s + times.left_s(ran_s, each), most_s) for each in CHANCES))
