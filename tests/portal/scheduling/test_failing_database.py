"""A tick whose database stalls or has no room. No job may pay for that."""

from contextlib import suppress
from datetime import timedelta

import pytest
from django.db import OperationalError
from django.utils import timezone
from psycopg import errors

from agents.protocol.messages import WorkerReport
from portal.jobs import services as jobs
from portal.jobs.models import GpuClaim
from portal.scheduling import schedule
from portal.scheduling.settle import settle
from portal.scheduling.tick import tick


def test_a_job_that_ends_after_the_tick_began_keeps_its_true_end_and_is_charged_until_then(lab):
    agent, job = lab.agent(), lab.submit()
    agent.start(job)
    began = timezone.now()
    lab.ahead += timedelta(seconds=8)
    ended = timezone.now()
    times = dict.fromkeys(("ending_at", "ended_at"), ended.timestamp())
    end = WorkerReport(key=agent.key(job), started_at=began.timestamp(), cause="exit", **times)
    agent.report(workers=(end,))
    settle(began, began)
    job.refresh_from_db()
    assert job.ended_at == GpuClaim.objects.get().ended_at == ended


@pytest.mark.parametrize(
    ("cause", "reason"),
    [
        (errors.DiskFull, "starting"),
        (errors.DeadlockDetected, "starting"),
        (errors.ProgramLimitExceeded, "parked"),  # this one is about the job's own row
    ],
)
def test_a_job_is_not_parked_for_a_failure_of_the_database(lab, monkeypatch, cause, reason):
    def fail(*_):
        raise OperationalError from cause()

    lab.agent()
    job = jobs.submit(lab.owner, {"command": "true"})
    with monkeypatch.context() as patch, suppress(OperationalError):
        patch.setattr(schedule, "_store_starts", fail)
        tick()
    lab.tick(job)
    assert job.reason_code == reason
