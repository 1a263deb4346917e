"""Run a tick for each wake-up, but rest in between, or a stream of them would keep a core busy."""

import threading
import time

from portal.core import wakeups
from portal.scheduling import tick

RETRY_S = 0.05
# A rest is so many times as long as the tick took. A quick tick that gave orders needs none.
IDLE_REST_FACTOR, BUSY_REST_FACTOR, QUICK_TICK_S = 4, 2, 0.1
LONGEST_REST_S = 1.0


class _Rest:
    """The worker runs other tasks meanwhile. One tick at its end answers all wake-ups."""

    def __init__(self) -> None:
        self._until = 0.0
        self._timer: threading.Timer | None = None

    def begin(self, seconds: float) -> None:
        self._until = time.monotonic() + min(seconds, LONGEST_REST_S)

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
    elif nodes_with_orders:
        _rest.begin((took_s - QUICK_TICK_S) * BUSY_REST_FACTOR)
    else:
        _rest.begin(took_s * IDLE_REST_FACTOR)
