"""A relay between the workers and PostgreSQL, which cuts a connection in the middle of a tick.

It keeps a statement back while it asks PostgreSQL whether that very session holds the scheduler's
lock. The tick waits for its answer meanwhile, so it cannot have let go before the cut.
"""

import socket
import threading
from collections import Counter
from contextlib import suppress

import psycopg

from benchmarks.chaos.relay import Relay

ANYWHERE, UNCOMMITTED, COMMITTED = MOMENTS = (
    "at any statement",
    "with writes uncommitted",
    "between a commit and its answer",
)
LOCK = int.from_bytes(b"gpuyard")  # as in portal/scheduling/lock.py, and in every release
HAS_WRITTEN = """
    SELECT backend_xid IS NOT NULL FROM pg_stat_activity JOIN pg_locks USING (pid)
    WHERE client_port = %s AND locktype = 'advisory' AND granted
        AND (classid::bigint << 32) + objid::bigint = %s
"""


class TickCutter(Relay):
    def __init__(self, port: int, database_url: str) -> None:
        self.landed: Counter[str] = Counter()
        self._url, self._lock = database_url, threading.Lock()
        self._watcher: psycopg.Connection | None = None
        self._wanted: dict[str, int] = {}  # with the statements to let pass first
        super().__init__([port])

    def cut(self, moment: str, after: int = 0) -> None:
        """Once, as soon as a tick comes to such a moment for the `after + 1`th time."""
        with self._lock:
            self._wanted[moment] = after

    def close(self) -> None:
        super().close()
        with self._lock:
            self._wanted.clear()
            if self._watcher:
                self._watcher.close()

    def cuts(self, server: socket.socket, request: bytes) -> bool:
        if not self._wanted:
            return False
        with self._lock:
            for moment in self._moments(server, request):
                if self._wanted.get(moment) == 0:
                    break
                if moment in self._wanted:
                    self._wanted[moment] -= 1
            else:
                return False
            del self._wanted[moment]
        if moment == COMMITTED:
            server.sendall(request)
            if b"COMMIT" not in server.recv(1 << 10):
                return True  # another fault came first
        self.landed[moment] += 1
        return True

    def _moments(self, server: socket.socket, request: bytes) -> list[str]:
        with suppress(psycopg.OperationalError):  # another fault has it
            if self._watcher is None or self._watcher.closed:
                self._watcher = psycopg.connect(self._url, autocommit=True)
            found = self._watcher.execute(HAS_WRITTEN, [server.getsockname()[1], LOCK]).fetchone()
            if found and found[0]:
                return [*([COMMITTED] if b"COMMIT\0" in request else []), UNCOMMITTED, ANYWHERE]
            return [ANYWHERE] if found else []
        return []
