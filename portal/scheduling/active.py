"""The jobs that the scheduler sees: those that are due, and those that hold something.

Each read sees every job's state and what it holds. Its other facts seldom change, so with many
jobs they are cached, and read again when the job moves or is edited, or its entry expires.
"""

import logging
import time
from collections import defaultdict
from collections.abc import Mapping
from datetime import datetime
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple

from django.db.models import Q, QuerySet
from django.db.models.fields.json import KeyTextTransform
from django.db.models.functions import Coalesce

from portal.core.prepared import prepared
from portal.jobs.fields import Resources
from portal.jobs.models import PLACED, GpuClaim, Hold, Job, State, Worker
from portal.monitoring.speeds import queries as speeds
from portal.monitoring.speeds.queries import JobHistory
from scheduler import model
from scheduler.gpu_shares import WHOLE_GPU
from scheduler.learned_speeds import Workload

logger = logging.getLogger(__name__)

MANY_JOBS = 100
REREAD_A_SECOND = 50
BATCH = 2000
_NEW, _UNKNOWN = JobHistory(), Workload()


class Row(NamedTuple):
    pk: int
    team: str
    user: str
    account: str
    submitted_at: datetime  # or when it lost its place
    resources: dict[str, Any]
    workload: str
    is_admin: bool = False  # its owner
    revision: int = 0


class Active(NamedTuple):
    queue: list[model.Job]
    running: list[model.Run]
    unreadable: list[int]


class _Entry(NamedTuple):
    seen: object  # its state, its workers and its revision
    until: float
    found: model.Job | model.Run


class Reader:
    def __init__(self, with_speeds: bool) -> None:
        self._with_speeds = with_speeds
        self._entries: dict[int, _Entry] = {}
        self._workloads: dict[str, tuple[float, Workload]] = {}
        self._names: object = None

    def read(self, now: datetime, names: object) -> Active:
        """The cache is dropped when `names` changes, as it does with any user or team."""
        clock, held = time.monotonic(), _held()
        seen = {pk: (state, held.get(pk), revision) for pk, state, revision in _states(now)}
        keep_s = len(seen) / REREAD_A_SECOND if len(seen) > MANY_JOBS else 0
        known = self._entries if keep_s and names == self._names else {}
        entries = {
            pk: entry
            for pk, facts in seen.items()
            if (entry := known.get(pk)) and entry.seen == facts and clock < entry.until
        }
        stale, active = iter(seen.keys() - entries.keys()), Active([], [], [])
        while batch := list(islice(stale, BATCH)):
            rows = list(map(Row._make, _rows(batch)))
            workloads = self._workloads_of({row.workload for row in rows}, clock, keep_s)
            histories = speeds.job_histories(batch, workloads) if self._with_speeds else {}
            for row in rows:
                history, until = histories.get(row.pk, _NEW), clock + _spread(keep_s, row.pk)
                try:
                    job = as_job(row, workloads.get(row.workload, _UNKNOWN), history)
                except Exception:
                    logger.exception("Could not read job %s", row.pk)
                    active.unreadable.append(row.pk)
                    job, until = as_job(row._replace(resources={}), _UNKNOWN, history), 0
                found = _as_run(job, history, now, *seen[row.pk][:2]) if row.pk in held else job
                entries[row.pk] = _Entry(seen[row.pk], until, found)
        self._entries, self._names = entries, names
        for pk in sorted(entries):
            if isinstance(found := entries[pk].found, model.Run):
                active.running.append(found)  # even an unreadable one holds what it holds
            elif seen[pk][0] == State.QUEUED and pk not in active.unreadable:
                active.queue.append(found)
        return active

    def _workloads_of(self, keys: set[str], clock: float, keep_s: float) -> dict[str, Workload]:
        if not self._with_speeds:
            return {}
        kept = {key: e for key, e in self._workloads.items() if keep_s and clock < e[0]}
        missing = list(keys - kept.keys())
        found = speeds.workloads(missing)
        for key in missing:
            kept[key] = clock + _spread(keep_s, hash(key)), found.get(key, _UNKNOWN)
        self._workloads = kept
        return {key: kept[key][1] for key in keys}


def _spread(keep_s: float, number: int) -> float:
    """So that what was read together does not expire together."""
    return keep_s * (0.25 + 0.75 * (number * 61 % 100) / 100)


def as_job(row: Row, workload: Workload, history: JobHistory = _NEW) -> model.Job:
    resources = Resources(**row.resources)
    return model.Job(
        id=row.pk,
        team=row.team,
        user=row.user,
        request=_shared(resources.request(row.account, row.is_admin)),
        submitted_at=row.submitted_at.timestamp(),
        time_limit_s=resources.time_limit_s,
        limit_is_default=resources.limit_is_default,
        priority=resources.precedence,
        resumable=resources.resumable,
        interruptible=resources.interruptible,
        profile=history.profile(workload),
        attempts=history.ended,
        ran_s=history.ran_s,
        revision=row.revision,
        workload=row.workload,
    )


def _as_run(job: model.Job, history: JobHistory, now: datetime, state: str, held: Any) -> model.Run:
    slots = tuple(model.Slot(*worker[2:]) for worker in held)
    stopping = history.stopping or state == State.STOPPING
    return model.Run(
        job, slots, history.started_at or now.timestamp(), history.measured_at, stopping
    )


@lru_cache(maxsize=4096)
def _shared(request: model.Request) -> model.Request:
    """One object for equal requests, which the scheduler then tells apart at a glance."""
    return request


def _held() -> Mapping[int, list[tuple[Any, ...]]]:
    """By job, each worker's id, its time limit, which can be extended, and its slot."""
    gpus, shares = defaultdict(list), {}
    for worker, uuid, share in _claims():
        gpus[worker].append(uuid)
        shares[worker] = share
    held = defaultdict(list)
    for pk, job, limit, node, cpus, memory_mib in _workers():
        share = shares.get(pk, WHOLE_GPU)
        held[job].append((pk, limit, node, tuple(gpus[pk]), cpus, memory_mib, share))
    return held


def is_due(now: datetime) -> Q:
    return Q(state=State.QUEUED, hold=Hold.NONE, is_sweep=False) & (
        Q(not_before=None) | Q(not_before__lte=now)
    )


@prepared
def _states(now: datetime) -> QuerySet[Job, tuple[int, str, int]]:
    jobs = Job.objects.filter(is_due(now) | Q(state__in=PLACED, is_sweep=False))
    return jobs.order_by().values_list("pk", "state", "revision")


@prepared
def _rows(pks: list[int]) -> QuerySet[Job, Any]:
    who = "team__name", "owner__username", "owner__unix_account"
    jobs = Job.objects.filter(pk__in=pks).order_by()
    what = Coalesce("queued_at", "submitted_at"), "stored_resources", "workload"
    return jobs.values_list("pk", *who, *what, "owner__is_admin", "revision")


@prepared
def _claims() -> QuerySet[GpuClaim, tuple[int, str, int]]:
    return GpuClaim.objects.filter(ended_at=None).values_list("worker", "gpu__uuid", "share")


@prepared
def _workers() -> QuerySet[Worker, Any]:
    workers = Worker.objects.filter(released_at=None)
    limit = KeyTextTransform("time_limit_s", "attempt__job__stored_resources")
    return workers.values_list("pk", "attempt__job", limit, "node__name", "cpus", "memory_mib")
