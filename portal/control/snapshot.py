"""Read the database into what the scheduler takes."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from datetime import datetime
from functools import lru_cache
from typing import Any, NamedTuple

from django.conf import settings
from django.db.models import Q, QuerySet
from django.utils import timezone

from portal.accounting import budgets
from portal.accounts.models import Team, User
from portal.control.models import SchedulerMemory, SchedulerOptions
from portal.inventory import queries as inventory
from portal.inventory.models import Node
from portal.jobs.models import PLACED, GpuClaim, Hold, Job, State, Worker
from portal.jobs.spec import Resources
from portal.reservations import queries as reservations
from portal.speeds import learning
from portal.speeds import queries as speeds
from portal.speeds.learning import Workload
from portal.speeds.queries import Career
from portal.telemetry.usage import decayed_usage
from scheduler import model

logger = logging.getLogger(__name__)

NEW_JOB = 2**62  # stands for the id of one that is not submitted yet
_NEW, _UNKNOWN = Career(), Workload()
_COLUMNS = (
    *("pk", "team__name", "owner__username", "owner__unix_account"),
    *("submitted_at", "stored_resources", "workload", "state"),
)


class _Row(NamedTuple):
    pk: int
    team: str
    user: str
    account: str
    submitted_at: datetime
    resources: dict[str, Any]
    workload: str
    state: str


def policy() -> model.Policy:
    return model.Policy(
        name=SchedulerOptions.current().policy,
        half_life_s=settings.HALF_LIFE_S,
        min_run_s=settings.MIN_RUN_S,
        restart_cost_s=settings.RESTART_COST_S,
        short_s=settings.SHORT_JOB_S,
    )


def _is_due(now: datetime) -> Q:
    return Q(state=State.QUEUED, hold=Hold.NONE, is_sweep=False) & (
        Q(not_before=None) | Q(not_before__lte=now)
    )


def due_jobs(now: datetime) -> QuerySet[Job]:
    return Job.objects.filter(_is_due(now))


def current() -> model.Snapshot:
    """For those who only look, outside the tick."""
    now = timezone.now()
    return load(inventory.current_nodes(), now, decayed_usage(now, policy(), in_tick=False))[0]


def wish(job: Job) -> model.Job:
    """One that has been checked, as the scheduler would see it."""
    workload = speeds.workloads([job.workload]).get(job.workload, _UNKNOWN)
    owner = job.team.name, job.owner.username, job.owner.unix_account
    row = _Row(NEW_JOB, *owner, timezone.now(), job.stored_resources, job.workload, State.QUEUED)
    return _job(row, _NEW, workload)


def load(
    nodes: list[Node],
    now: datetime,
    usage: Mapping[tuple[int, int], float],
    with_speeds: bool = True,
) -> tuple[model.Snapshot, list[int]]:
    """The snapshot, and the queued jobs that could not be read."""
    teams = Team.objects.in_bulk()
    users = {
        pk: (name, cap) for pk, name, cap in User.objects.values_list("pk", "username", "max_gpus")
    }
    spent = {budget.holder for budget in budgets.current(now) if not budget.left}
    servers = speeds.server_speeds()
    queue, running, unreadable = _jobs(now, with_speeds)
    snapshot = model.Snapshot(
        nodes=tuple(
            replace(node, speed=learning.factor(servers, node.name))
            if node.name in servers
            else node
            for node in inventory.for_scheduler(nodes)
        ),
        queue=tuple(queue),
        running=tuple(running),
        teams={team.name: as_team(team, team in spent) for team in teams.values()},
        users={user.username: as_user(user, user in spent) for user in users_with_limits()},
        windows=reservations.windows(now),
        user_caps={name: cap for name, cap in users.values() if cap is not None},
        usage={
            (teams[team].name, users[user][0]): seconds
            for (team, user), seconds in usage.items()
            if team in teams and user in users
        },
        now=now.timestamp(),
        memory=SchedulerMemory.read(),
    )
    return snapshot, unreadable


def as_team(team: Team, out_of_budget: bool = False) -> model.Team:
    return replace(team.for_scheduler(), max_by_type=team.max_by_type, out_of_budget=out_of_budget)


def as_user(user: User, out_of_budget: bool = False) -> model.User:
    return model.User(user.guaranteed_gpus, user.max_by_type, out_of_budget)


def users_with_limits() -> QuerySet[User]:
    return User.objects.exclude(guaranteed_gpus=0, max_by_type={}, monthly_budget=None)


def _jobs(now: datetime, with_speeds: bool) -> tuple[list[model.Job], list[model.Run], list[int]]:
    jobs = Job.objects.filter(_is_due(now) | Q(state__in=PLACED, is_sweep=False)).order_by()
    workloads = speeds.workloads(jobs.values_list("workload", flat=True)) if with_speeds else {}
    careers = speeds.careers(jobs, workloads) if with_speeds else {}
    slots = dict(_slots())
    queue, running, unreadable = [], [], []
    for row in map(_Row._make, jobs.values_list(*_COLUMNS)):
        pk, career = row.pk, careers.get(row.pk, _NEW)
        try:
            job = _job(row, career, workloads.get(row.workload, _UNKNOWN))
        except Exception:
            logger.exception("Could not read job %s", pk)
            unreadable.append(pk)
            job = _job(row._replace(resources={}), career, _UNKNOWN)  # it still holds what it holds
        if pk in slots:
            stopping = career.stopping or row.state == State.STOPPING
            started_at = career.started_at or now.timestamp()
            running.append(model.Run(job, slots[pk], started_at, career.measured_at, stopping))
        elif row.state == State.QUEUED and pk not in unreadable:
            queue.append(job)
    return queue, running, unreadable


def _job(row: _Row, career: Career, workload: Workload) -> model.Job:
    resources = Resources(**row.resources)
    return model.Job(
        id=row.pk,
        team=row.team,
        user=row.user,
        request=_shared(resources.request(row.account)),
        submitted_at=row.submitted_at.timestamp(),
        time_limit_s=resources.time_limit_s,
        priority=resources.precedence,
        resumable=resources.resumable,
        interruptible=resources.interruptible,
        profile=career.profile(workload),
        attempts=career.ended,
        ran_s=career.ran_s,
    )


@lru_cache(maxsize=4096)
def _shared(request: model.Request) -> model.Request:
    """One object for equal requests, which the scheduler then tells apart at a glance."""
    return request


def _slots() -> Iterator[tuple[int, model.Slots]]:
    gpus = defaultdict(list)
    for worker, uuid in GpuClaim.objects.filter(ended_at=None).values_list("worker", "gpu__uuid"):
        gpus[worker].append(uuid)
    slots = defaultdict(list)
    workers = Worker.objects.filter(released_at=None)
    for pk, job, node, *host in workers.values_list(
        "pk", "attempt__job", "node__name", "cpus", "memory_mib"
    ):
        slots[job].append(model.Slot(node, tuple(gpus[pk]), *host))
    return ((job, tuple(held)) for job, held in slots.items())
