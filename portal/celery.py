"""The Celery application, and the list of all periodic work. Its messages are only hints."""

import os
from dataclasses import dataclass

from celery import Celery
from django.conf import settings
from django.utils.module_loading import import_string
from kombu import Queue

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "portal.settings")
os.environ.setdefault("CELERY_SKIP_CHECKS", "1")


@dataclass(frozen=True)
class Periodic:
    name: str
    function: str
    every_s: int
    queue: str = "telemetry"

    @property
    def task(self) -> str:
        return f"gpuyard.{self.name}"


QUEUES = ("scheduler", "telemetry", "forecast")
TICK = Periodic("tick", "portal.server.tick_task.run_tick", 2, "scheduler")
PERIODIC = (
    TICK,
    Periodic("publish", "portal.server.periodic_tasks.publish_overview", 1),
    Periodic("notify", "portal.notifications.tasks.notify", 2),
    Periodic("watch", "portal.server.periodic_tasks.start_checks", 10),
    Periodic("read_curves", "portal.monitoring.curves.tasks.start_reading", 5),
    Periodic("roll_up", "portal.server.periodic_tasks.start_rolling_up", 60),
    Periodic("recheck_directory", "portal.people.tasks.start_rechecking", 300),
    Periodic("advance_plans", "portal.plans.tasks.advance", 1, "forecast"),
    Periodic("forecast", "portal.scheduling.forecast.tasks.forecast", 2, "forecast"),
    Periodic("replay", "portal.scheduling.whatif.tasks.replay", 2, "forecast"),
)

app = Celery("gpuyard")
app.conf.update(
    broker_url=settings.REDIS_URL or "memory://localhost/",  # without Redis nothing is sent
    broker_connection_retry_on_startup=True,
    broker_connection_max_retries=None,
    task_publish_retry=False,
    task_ignore_result=True,
    task_queues=[Queue(name, routing_key=name) for name in QUEUES],
    task_default_queue="telemetry",
    task_routes={each.task: {"queue": each.queue} for each in PERIODIC},
    worker_prefetch_multiplier=0,
    worker_enable_remote_control=False,
    worker_hijack_root_logger=False,
    worker_cancel_long_running_tasks_on_connection_loss=False,
    beat_scheduler="celery.beat:Scheduler",
    # They expire, or they would pile up while the worker is down.
    beat_schedule={
        each.task: {
            "task": each.task,
            "schedule": each.every_s,
            "options": {"expires": max(each.every_s, 5)},
        }
        for each in PERIODIC
    },
)


def register_tasks() -> None:
    """In a worker. Other processes send tasks by name, and need none of their code."""
    for each in PERIODIC:
        app.task(name=each.task)(import_string(each.function))
