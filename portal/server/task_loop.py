"""The worker and the clock of `up`, in one thread that sleeps until something is due.

Within one process no message needs a broker. Through Celery, an idle `up` takes twice the CPU.
"""

import logging
import time
from collections.abc import Callable, Mapping

from django.db import close_old_connections
from django.utils.module_loading import import_string

from portal.celery import PERIODIC, TICK, Periodic
from portal.core import wakeups

logger = logging.getLogger(__name__)


class TaskLoop:
    def __init__(self, tasks: Mapping[Periodic, Callable[[], object]] | None = None) -> None:
        self._tasks = tasks or {each: import_string(each.function) for each in PERIODIC}
        began = time.monotonic()
        self._due_at = {each: began + each.every_s for each in self._tasks}

    def run_forever(self) -> None:
        while True:
            self.run_next()

    def run_next(self) -> None:
        """Wait for a wake-up or for the next time at which tasks are due, and run them."""
        is_woken = wakeups.wait(min(self._due_at.values()) - time.monotonic())
        now = time.monotonic()
        for each, due_at in self._due_at.items():
            if now >= due_at:  # the times that it has missed are not made up for
                self._due_at[each] = now + each.every_s - (now - due_at) % each.every_s
            if now >= due_at or (is_woken and each is TICK):
                self._run(each)

    def _run(self, task: Periodic) -> None:
        try:
            try:
                self._tasks[task]()
            finally:
                close_old_connections()
        except Exception:
            logger.exception("Task %s failed", task.task)
