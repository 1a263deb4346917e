"""How much one user may have in the queue if no admin has set a limit.

Every queued job costs each tick some time, so there is always a limit.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from django.conf import settings
from rest_framework.serializers import ValidationError

from portal.jobs.models import PLACED, Job, State
from portal.people.models import User

COUNT_EVERY = 500  # submissions, in each process, so that an ordinary one costs no query
RECOUNT_AFTER_S = 2.0  # once the queue is full
MAX_SWEEPS = 200
MAX_FULL_SWEEPS = 5  # a user's queued tasks may fill so many


class TooManyError(ValidationError):
    """Forms show it as they show any refusal. REST answers 429."""

    status_code = 429
    wait = 60  # for Retry-After

    def __init__(self, most: int, what: str) -> None:
        text = f"You may have at most {most:,} {what}. Wait for some to run, or cancel some."
        super().__init__({"non_field_errors": [text]}, code="queue_full")


@dataclass
class _Room:
    jobs: int = 0
    counted_at: float = float("-inf")
    is_full: bool = False


_rooms: dict[int, _Room] = {}


def take_room(jobs: Sequence[Job]) -> None:
    """Just before they are stored; sweeps, in that transaction. A user's quota replaces this."""
    owner, coming = jobs[0].owner, len(jobs)
    if sizes := [len(job.sweep.indices) for job in jobs if job.is_sweep]:
        _check_sweeps(owner, sizes)
    if owner.max_queued_jobs is not None:
        return
    room, now = _rooms.setdefault(owner.pk, _Room()), time.monotonic()
    if room.jobs < coming and (not room.is_full or now - room.counted_at > RECOUNT_AFTER_S):
        queued = owner.jobs.filter(state=State.QUEUED, parent=None).count()
        room.jobs = min(settings.MAX_QUEUED_JOBS - queued, max(COUNT_EVERY, coming))
        room.counted_at, room.is_full = now, room.jobs <= 0
    if room.jobs < coming:
        what = f"jobs in the queue{shortfall(room.jobs, coming)}"
        raise TooManyError(settings.MAX_QUEUED_JOBS, what)
    room.jobs -= coming


def shortfall(room: int, coming: int) -> str:
    return f", so only {room:,} of these {coming:,} would fit" if room > 0 else ""


def _check_sweeps(owner: User, sizes: list[int]) -> None:
    User.objects.select_for_update(no_key=True).get(pk=owner.pk)  # or two could both pass
    sweeps = owner.jobs.filter(is_sweep=True, state__in=(State.QUEUED, *PLACED))
    if sweeps.count() + len(sizes) > MAX_SWEEPS:
        raise TooManyError(MAX_SWEEPS, "sweeps that have not ended")
    check_tasks(owner, sum(sizes))


def check_tasks(owner: User, more: int) -> None:
    unended = owner.jobs.filter(is_sweep=True, state__in=(State.QUEUED, *PLACED))
    queued = Job.objects.filter(parent__in=list(unended.values_list("pk", flat=True)))
    most = MAX_FULL_SWEEPS * settings.MAX_SWEEP_TASKS
    if more > 0 and queued.filter(state=State.QUEUED).count() + more > most:
        raise TooManyError(most, "tasks of sweeps in the queue")
