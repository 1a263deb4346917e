import logging

from django.db import models
from pydantic import TypeAdapter, ValidationError

from scheduler.model import Memory

logger = logging.getLogger(__name__)

_MEMORY = TypeAdapter(Memory)


class Pulse(models.Model):
    """One row: when the scheduler last ran, and since when it has been able to see the nodes."""

    ticked_at = models.DateTimeField()
    watching_since = models.DateTimeField()
    looked_at = models.DateTimeField(null=True)  # also by a tick that then failed


class SchedulerOptions(models.Model):
    """At most one row: what an admin has chosen."""

    policy = models.CharField(max_length=16, default="default")

    @classmethod
    def current(cls) -> "SchedulerOptions":
        return cls.objects.first() or cls(pk=1)


class SchedulerMemory(models.Model):
    """At most one row, which only the tick writes."""

    stored = models.TextField(default="{}")
    solver_runs = models.BigIntegerField(default=0)
    solver_fallbacks = models.BigIntegerField(default=0)  # it failed or timed out; greedy stood

    @classmethod
    def read(cls) -> Memory:
        try:
            return _MEMORY.validate_json((cls.objects.first() or cls()).stored)
        except ValidationError:
            logger.warning("The scheduler's memory is unreadable; it starts afresh")
            return Memory()

    @classmethod
    def write(cls, memory: Memory, solver_runs: int, solver_fallbacks: int) -> None:
        row = cls.objects.first() or cls(pk=1)
        row.stored = _MEMORY.dump_json(memory).decode()
        row.solver_runs += solver_runs
        row.solver_fallbacks += solver_fallbacks
        row.save()
