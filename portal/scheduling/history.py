"""The scheduler's history of ended jobs: the tick stores it, and each process keeps a copy."""

import secrets
from collections import defaultdict
from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any, NamedTuple

from django.db.models import QuerySet, Subquery

from portal.core.prepared import insert, prepared
from portal.jobs.fields import Resources
from portal.jobs.models import ENDED, Attempt, Job, Outcome
from portal.monitoring.speeds.models import EndedJob
from scheduler.history import MOST_KEPT, Ended, History, Numbered, last_tidied, workload_in_history

# After these, the job would have run on. A failed or cancelled one has had all that it takes.
CUT_SHORT = (Outcome.TIMED_OUT, Outcome.LOST, Outcome.PREEMPTED, Outcome.REQUEUED)
_FACTS = "workload", "gpus", "seconds", "cut_short", "gpu_type", "time_limit_s"
_OF_ATTEMPT = "placed_at", "started_at", "ended_at", "outcome", "speed__gpu_type"


class _Copy(NamedTuple):
    history: History
    stamp: int | None  # of its latest job
    names: Mapping[int, str]


class Reader:
    def __init__(self) -> None:
        self._copy = _Copy(History(), None, {})

    def read(self, stamp: int | None, names: Mapping[int, str]) -> History:
        """`stamp` is what `latest("stamp")` gave, and `names` are the users' by id.

        A history that has been handed out never changes, since other threads may be using it.
        """
        known = self._copy
        if stamp is None:
            return _NO_HISTORY
        if (stamp, names) != (known.stamp, known.names):
            known = self._copy = (names == known.names and _caught_up(known)) or _read_all(names)
        return known.history


_NO_HISTORY = History()


def latest(column: str) -> Subquery:
    """To add to a query that is made anyway."""
    return Subquery(EndedJob.objects.order_by("-pk").values(column)[:1])


def _caught_up(known: _Copy) -> _Copy | None:
    """None if rows may have gone meanwhile: by tidying, or with a backup's restore."""
    rows = _rows_from(known.history.count)
    if not rows or rows[0][1] != known.stamp or last_tidied(rows[-1][0]) > known.history.count:
        return None
    history = known.history.copy()
    for _, ended in _numbered(rows[1:], known.names):
        history.record(ended)
    return _Copy(history, rows[-1][1], known.names)


def _read_all(names: Mapping[int, str]) -> _Copy:
    rows = _rows_from(0)
    return _Copy(History.restored(_numbered(rows, names)), rows[-1][1] if rows else None, names)


def _numbered(rows: Iterable[Any], names: Mapping[int, str]) -> list[Numbered]:
    return [(pk, Ended(names.get(user, f"#{user}"), *facts)) for pk, _, user, *facts in rows]


def record(job: Job) -> None:
    """Called by the tick, which is the only writer, when the job has ended for good."""
    attempts = _attempts(job.pk)
    ended = _taught(f"#{job.owner_id}", job.workload, job.resources, attempts)
    if ended is None:
        return
    number = (attempts[0].latest or 0) + 1
    if last_tidied(number) == number:
        history = _read_all({}).history
        before = {pk for pk, _ in history.kept()}
        history.record(ended)
        EndedJob.objects.filter(pk__in=before.difference(pk for pk, _ in history.kept())).delete()
    facts = {name: getattr(ended, name) for name in _FACTS}
    insert(EndedJob(number=number, stamp=secrets.randbits(63), user_id=job.owner_id, **facts))


def before(moment: datetime) -> History:
    """What had been learned by then, worked out anew from the latest jobs that had ended."""
    ended = Job.objects.filter(state__in=ENDED, is_sweep=False, ended_at__lt=moment)
    ended = ended.exclude(started_at=None).order_by("-ended_at", "-pk")[:MOST_KEPT]
    attempts = defaultdict(list)
    theirs = Attempt.objects.filter(job__in=ended.values("pk")).order_by("pk")
    for attempt in theirs.values_list("job", *_OF_ATTEMPT, named=True):
        attempts[attempt.job].append(attempt)
    rows = list(ended.values_list("pk", "owner__username", "workload", "stored_resources"))
    taught = (
        _taught(user, workload, Resources(**asked), attempts[pk])
        for pk, user, workload, asked in reversed(rows)
    )
    return History(filter(None, taught))


def _taught(user: str, workload: str, asked: Resources, attempts: list[Any]) -> Ended | None:
    """None if its last attempt never ran."""
    if not attempts or not (last := attempts[-1]).started_at or not last.ended_at:
        return None
    seconds = sum(
        (each.ended_at - (each.started_at or each.placed_at)).total_seconds()
        for each in (attempts if asked.resumable else [last])
        if each.ended_at
    )
    limit_s = None if asked.limit_is_default else asked.time_limit_s
    gpus, gpu_type = asked.gpu_counts[0], last.speed__gpu_type or ""
    workload = workload_in_history(workload, asked.is_shared)
    return Ended(user, workload, gpus, seconds, last.outcome in CUT_SHORT, gpu_type, limit_s)


@prepared
def _rows_from(number: int) -> QuerySet[EndedJob, Any]:
    rows = EndedJob.objects.filter(pk__gte=number).order_by("pk")
    return rows.values_list("pk", "stamp", "user", *_FACTS)


@prepared
def _attempts(job: int) -> QuerySet[Attempt, Any]:
    attempts = Attempt.objects.filter(job=job).order_by("pk").annotate(latest=latest("pk"))
    return attempts.values_list(*_OF_ATTEMPT, "latest", named=True)
