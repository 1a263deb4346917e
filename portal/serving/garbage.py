"""Run the garbage collector each minute, and after every few MiB of requests and answers.

Requests, views and serializers refer to each other, so only the collector frees what they hold.
It counts objects, not bytes. Left to itself, it lets 100 submissions of 1 MB add 288 MiB to the
process; with this they add 27.
"""

import gc
from collections.abc import Callable
from itertools import cycle
from time import sleep

COLLECT_AFTER_BYTES = 16 << 20
COLLECT_EVERY_S = 60
# A large cluster's tick makes that many objects in passing. With young collections so rare,
# the older ones must follow closely, or discarded rows pile up for many minutes.
WORKER_THRESHOLDS = 100_000, 0, 0
# All requests wait for a collection, and freeing 100,000 objects at once takes 0.15 s.
WEB_THRESHOLDS = 8_000, 4, 1000
# A full collection stalls a large cluster's process for 0.3 s, and most requests' garbage is young.
_generations = cycle((1, 1, 1, 2))
_uncollected_bytes = 0  # without a lock, since a lost addition only delays a collection


def add(size: int) -> None:
    global _uncollected_bytes
    _uncollected_bytes += size
    if _uncollected_bytes >= COLLECT_AFTER_BYTES:
        _uncollected_bytes = 0
        gc.collect(next(_generations))


def keep_collecting(afterwards: Callable[[], None]) -> None:
    """Or a process that leaves few cycles grows for ten minutes and more between collections."""
    while True:
        before = _full_collections()
        sleep(COLLECT_EVERY_S)
        if _full_collections() == before:
            gc.collect()
        afterwards()


def _full_collections() -> int:
    return int(gc.get_stats()[-1]["collections"])
