"""Between settling and scheduling: let out jobs whose dependencies are met, and sweeps' tasks."""

import logging
from datetime import datetime

from django.db import transaction
from django.db.models import QuerySet

from portal.compiled import compiled
from portal.jobs import dependencies, services, sweeps
from portal.jobs.models import PLACED, Job, State
from portal.jobs.transitions import cancelled, move_tasks
from portal.wakeups import wake_scheduler

logger = logging.getLogger(__name__)


def release(now: datetime) -> None:
    """What it changes may allow more, so it then asks for another tick."""
    with transaction.atomic():
        if dependencies.release(now):
            wake_scheduler()
    for pk in _sweeps_under_way():
        try:
            _advance(pk, now)
        except Exception:
            logger.exception("Could not advance sweep %s; the others go on", pk)


@compiled
def _sweeps_under_way() -> QuerySet[Job, int]:
    unended = Job.objects.filter(is_sweep=True, state__in=(State.QUEUED, *PLACED))
    return unended.filter(hold="").values_list("pk", flat=True)


@transaction.atomic
def _advance(pk: int, now: datetime) -> None:
    parent = Job.objects.select_for_update(no_key=True).defer("stored_payload").get(pk=pk)
    if parent.cancel_requested_at and parent.cancelled_by:
        move_tasks(parent.tasks.all(), State.QUEUED, State.CANCELLED, cancelled(parent), now)
        for task in parent.tasks.filter(state__in=PLACED, cancel_requested_at=None):
            services.cancel(task, by=parent.cancelled_by)
    if sweeps.advance(parent, sweeps.counts([parent])[pk], now) or parent.has_ended:
        wake_scheduler()
