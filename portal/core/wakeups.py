"""Ask for a tick after a commit. Best effort: beat ticks anyway, and no request waits for it."""

import logging
import threading
import time

from django.core.cache import cache
from django.db import transaction

from portal.celery import TICK, app

logger = logging.getLogger(__name__)

PENDING = "tick-pending"
COALESCE_S = 0.02  # about as long as the tick that is on its way takes
_wanted = threading.Event()


def wake_scheduler() -> None:
    transaction.on_commit(_wanted.set)


def tick_begins() -> None:
    cache.delete(PENDING)


def wait(timeout_s: float | None = None) -> bool:
    """Whether a tick was asked for in this process. Only one thread may wait."""
    if is_wanted := _wanted.wait(timeout_s):
        _wanted.clear()
    return is_wanted


def _send() -> bool:
    """Wake-ups coalesce: while one waits in the queue, no other is sent."""
    if is_first := cache.add(PENDING, True, TICK.every_s):
        app.send_task(TICK.task, expires=30)
    return is_first


def send_again() -> None:
    """For a wake-up that the worker took from the queue, and did not tick for."""
    tick_begins()
    _wanted.set()


def start_sending() -> None:
    """In `web` and `worker`. What a short command commits, beat's next tick finds."""
    threading.Thread(target=_send_forever, name="wakeups", daemon=True).start()


def _send_forever() -> None:
    while wait():
        try:
            if not _send():
                time.sleep(COALESCE_S)
        except Exception as error:
            logger.warning("Could not wake the scheduler: %s", error)
            time.sleep(1)
