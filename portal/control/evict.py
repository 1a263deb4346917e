"""Requeue the jobs that allow it off faulty hardware, and out of reservations that have begun."""

from collections.abc import Iterator
from datetime import datetime

from django.db import transaction
from django.db.models import Q, QuerySet

from portal.compiled import compiled
from portal.control.schedule import preempt
from portal.inventory.models import Gpu, Node
from portal.jobs.models import GpuClaim, Worker
from portal.reservations import queries as reservations


def evict(now: datetime) -> set[int]:
    """Returns the nodes that have something new to do."""
    nodes: set[int] = set()
    for job, why in dict([*_in_reservations(now), *_on_faulty_hardware()]).items():
        with transaction.atomic():
            nodes.update(preempt(job, why, now))
    return nodes


def _on_faulty_hardware() -> Iterator[tuple[int, str]]:
    for job, node in _interruptible_on_faulty_hardware() if _any_fault() else ():
        yield job, f"Preempted after a hardware fault on {node}."


@compiled
def _any_fault() -> QuerySet[Gpu, int]:
    faults = Gpu.objects.exclude(fault="", missing_since=None).order_by()
    faulty_nodes = Node.objects.exclude(fault="").order_by().values_list("pk", flat=True)
    return faults.values_list("pk", flat=True).union(faulty_nodes, all=True)[:1]


@compiled
def _interruptible_on_faulty_hardware() -> QuerySet[Worker, tuple[int, str]]:
    agrees = {"attempt__job__stored_resources__interruptible": True}
    workers = Worker.objects.filter(released_at=None, attempt__stop_requested_at=None, **agrees)
    sick = Gpu.objects.filter(~Q(fault="") | Q(missing_since__isnull=False))
    claims = GpuClaim.objects.filter(ended_at=None, gpu__in=sick)
    there = Q(pk__in=claims.values("worker")) | Q(node__in=Node.objects.exclude(fault=""))
    return workers.filter(there).values_list("attempt__job", "node__name")


def _in_reservations(now: datetime) -> Iterator[tuple[int, str]]:
    for row in reservations.all_coming(now):
        for attempt in reservations.others_on(row) if row.starts_at <= now else ():
            if attempt.job.resources.interruptible:
                yield attempt.job_id, f"Preempted by a reservation for {row.purpose}."
