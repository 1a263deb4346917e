"""Run a tick for each wake-up, but rest in between, or a stream of them would keep a core busy."""

import threading
import time

from portal.core import wakeups
from portal.scheduling import tick

RETRY_S = 0.05
# A rest is so many times as long as the tick took. A quick tick needs none while jobs start.
IDLE_REST_FACTOR, BUSY_REST_FACTOR, QUICK_TICK_S = 4, 2, 0.1
LONGEST_REST_S = 1.0
BUSY_FOR_S = 0.25  # after giving orders, since their outcome may free GPUs at once


class _Rest:
    """The worker runs other tasks meanwhile. One tick at its end answers all wake-ups."""

    def __init__(self) -> None:
        self._until = self._busy_until = 0.0
        self._timer: threading.Timer | None = None

    def begin(self, took_s: float, gave_orders: bool) -> None:
        now = time.monotonic()
        if gave_orders:
            self._busy_until = now + BUSY_FOR_S
        if now < self._busy_until:
            seconds = (took_s - QUICK_TICK_S) * BUSY_REST_FACTOR
        else:
            seconds = took_s * IDLE_REST_FACTOR
        self._until = now + min(seconds, LONGEST_REST_S)

    def postpones_tick(self) -> bool:
        left_s = self._until - time.monotonic()
        if left_s > 0 and self._timer is None:
            self._timer = threading.Timer(left_s, self._end)
            self._timer.daemon = True
            self._timer.start()
        return left_s > 0

    def _end(self) -> None:
        self._timer = None
        wakeups.send_again()


_rest = _Rest()


def run_tick() -> None:
    if _rest.postpones_tick():
        return
    began = time.monotonic()
    nodes_with_orders = tick.tick()
    took_s = time.monotonic() - began
    if nodes_with_orders is None:  # another tick runs, and may have read before the last commit
        time.sleep(RETRY_S)
        wakeups.send_again()
    else:
        _rest.begin(took_s, gave_orders=bool(nodes_with_orders))
