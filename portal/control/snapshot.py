"""Read the database into what the scheduler takes."""

import logging
from collections import defaultdict
from collections.abc import Mapping
from datetime import datetime

from django.conf import settings
from django.db.models import Q, QuerySet

from portal.accounts.models import Team, User
from portal.inventory import queries as inventory
from portal.inventory.models import Node
from portal.jobs.models import GpuClaim, Job, State, Worker
from portal.jobs.spec import Resources
from scheduler import model

logger = logging.getLogger(__name__)


def policy() -> model.Policy:
    return model.Policy(half_life_s=settings.HALF_LIFE_S)


def due_jobs(now: datetime) -> QuerySet[Job]:
    return Job.objects.filter(Q(not_before=None) | Q(not_before__lte=now), state=State.QUEUED)


def load(
    nodes: list[Node], now: datetime, usage: Mapping[tuple[int, int], float]
) -> tuple[model.Snapshot, list[int]]:
    """The snapshot, and the queued jobs that could not be read."""
    teams = Team.objects.in_bulk()
    users = {
        pk: (name, cap) for pk, name, cap in User.objects.values_list("pk", "username", "max_gpus")
    }
    queue, unreadable = _queue(now)
    snapshot = model.Snapshot(
        nodes=inventory.for_scheduler(nodes),
        queue=queue,
        running=_running(),
        teams={
            team.name: model.Team(team.weight, team.guaranteed_gpus, team.max_gpus)
            for team in teams.values()
        },
        user_caps={name: cap for name, cap in users.values() if cap is not None},
        usage={
            (teams[team].name, users[user][0]): seconds
            for (team, user), seconds in usage.items()
            if team in teams and user in users
        },
    )
    return snapshot, unreadable


def _queue(now: datetime) -> tuple[tuple[model.Job, ...], list[int]]:
    queue, unreadable = [], []
    columns = (
        "pk",
        "team__name",
        "owner__username",
        "owner__unix_account",
        "stored_resources",
        "submitted_at",
    )
    for pk, team, user, account, resources, submitted_at in due_jobs(now).values_list(*columns):
        try:
            request = Resources(**resources).request(account)
            queue.append(model.Job(pk, team, user, request, submitted_at.timestamp()))
        except Exception:
            logger.exception("Could not read job %s", pk)
            unreadable.append(pk)
    return tuple(queue), unreadable


def _running() -> tuple[model.Placement, ...]:
    gpus = defaultdict(list)
    for worker, uuid in GpuClaim.objects.filter(ended_at=None).values_list("worker", "gpu__uuid"):
        gpus[worker].append(uuid)
    slots = defaultdict(list)
    workers = Worker.objects.filter(released_at=None)
    owners = ("attempt__job", "attempt__job__team__name", "attempt__job__owner__username")
    for pk, node, cpus, memory_mib, *job in workers.values_list(
        "pk", "node__name", "cpus", "memory_mib", *owners
    ):
        slots[tuple(job)].append(model.Slot(node, tuple(gpus[pk]), cpus, memory_mib))
    return tuple(
        model.Placement(job, team, user, tuple(held)) for (job, team, user), held in slots.items()
    )
