"""Read the database into what the scheduler takes."""

from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime
from typing import Any

from django.conf import settings
from django.db.models import QuerySet
from django.utils import timezone

from portal.backends import base as backends
from portal.cluster import queries as inventory
from portal.cluster.models import Node
from portal.core.prepared import prepared
from portal.jobs.models import Job
from portal.monitoring.accounting import budgets
from portal.monitoring.speeds import queries as speeds
from portal.monitoring.telemetry.usage import decayed_usage
from portal.people.models import Team, User
from portal.scheduling import active, history
from portal.scheduling.bookings import queries as bookings
from portal.scheduling.models import SchedulerMemory, SchedulerOptions
from scheduler import learned_speeds, model, pools
from scheduler.history import History
from scheduler.learned_speeds import Workload

NEW_JOB = 2**62  # stands for the id of one that is not submitted yet
_readers = {with_speeds: active.Reader(with_speeds) for with_speeds in (False, True)}
_history = history.Reader()


def policy() -> model.Policy:
    return model.Policy(
        name=SchedulerOptions.current().policy,
        half_life_s=settings.HALF_LIFE_S,
        min_run_s=settings.MIN_RUN_S,
        restart_cost_s=settings.RESTART_COST_S,
        short_s=settings.SHORT_JOB_S,
    )


def current() -> model.Snapshot:
    """For readers outside the tick."""
    now = timezone.now()
    return load(inventory.current_nodes(), now, decayed_usage(now, policy(), in_tick=False))[0]


def row_of(job: Job) -> active.Row:
    """The job as if it were submitted now. It need not be saved."""
    owner = job.team.name, job.owner.username, job.owner.unix_account
    what = timezone.now(), job.stored_resources, job.workload
    return active.Row(NEW_JOB, *owner, *what, job.owner.is_admin)


def as_new_job(row: active.Row) -> model.Job:
    return active.as_job(row, speeds.workloads([row.workload]).get(row.workload, Workload()))


def load(
    nodes: list[Node],
    now: datetime,
    usage: Mapping[tuple[int, int], float],
    with_speeds: bool = True,
) -> tuple[model.Snapshot, list[int]]:
    """The snapshot, and the queued jobs that could not be read."""
    teams, people = {team.pk: team for team in _teams()}, _users()
    users = {pk: (name, cap) for pk, name, *_, cap, _ in people}
    names = {person[:4] for person in people}, {pk: team.name for pk, team in teams.items()}
    limited = _limited_users()
    spent = {b.holder for b in budgets.current(now, [*teams.values(), *limited]) if not b.left}
    servers = speeds.server_speeds(renew=True)
    queue, running, unreadable = _readers[with_speeds].read(now, names)
    snapshot = model.Snapshot(
        nodes=tuple(
            _at_speed(node, learned_speeds.factor(servers, node.name))
            if node.name in servers
            else node
            for node in inventory.for_scheduler(nodes)
        ),
        queue=tuple(queue),
        running=tuple(running),
        teams={team.name: as_team(team, team in spent) for team in teams.values()},
        users={user.username: as_user(user, user in spent) for user in limited},
        windows=bookings.windows(now),
        user_caps={name: cap for name, cap in users.values() if cap is not None},
        usage={
            (teams[team].name, users[user][0]): seconds
            for (team, user), seconds in usage.items()
            if team in teams and user in users
        },
        now=now.timestamp(),
        memory=SchedulerMemory.read(),
        history=_history_of(people),
    )
    if any(node.pool for node in snapshot.nodes):
        handed = backends.queued(now)
        snapshot = replace(
            snapshot, running=pools.with_stand_in_gpus(running, handed, snapshot.nodes)
        )
    return snapshot, unreadable


def current_history() -> History:
    return _history_of(_users())


def _history_of(people: list[Any]) -> History:
    return _history.read(people[0][-1] if people else None, {row[0]: row[1] for row in people})


def _at_speed(node: model.Node, speed: float) -> model.Node:
    return node if speed == node.speed else replace(node, speed=speed)


def as_team(team: Team, out_of_budget: bool = False) -> model.Team:
    return replace(team.for_scheduler(), max_by_type=team.max_by_type, out_of_budget=out_of_budget)


def as_user(user: User, out_of_budget: bool = False) -> model.User:
    return model.User(user.guaranteed_gpus, user.max_by_type, out_of_budget)


def users_with_limits() -> QuerySet[User]:
    return User.objects.exclude(guaranteed_gpus=0, max_by_type={}, monthly_budget=None)


_teams = prepared(lambda: Team.objects.all())
_limited_users = prepared(users_with_limits)


@prepared
def _users() -> QuerySet[User, Any]:
    """Each row also tells whether a job has ended, which saves every tick a query."""
    columns = "pk", "username", "unix_account", "is_admin", "max_gpus"
    return User.objects.annotate(stamp=history.latest("stamp")).values_list(*columns, "stamp")
