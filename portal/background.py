"""Slow work runs in a thread, since the solo worker that calls it may be the one that ticks."""

import logging
import threading
from collections.abc import Callable

from django.db import connection

logger = logging.getLogger(__name__)


class Chore:
    """Runs once at a time in each process."""

    def __init__(
        self, work: Callable[[], object], is_due: Callable[[], bool] = lambda: True
    ) -> None:
        self._work, self._is_due, self._running = work, is_due, threading.Lock()

    def start(self) -> None:
        if not self._running.locked() and self._is_due() and self._running.acquire(blocking=False):
            threading.Thread(target=self._run, name=self._work.__name__, daemon=True).start()

    def _run(self) -> None:
        try:
            self._work()
        except Exception:
            logger.exception("Background work failed: %s", self._work.__name__)
        finally:
            self._running.release()
            connection.close()
