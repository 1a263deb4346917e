"""What is added to Django's PostgreSQL back end:

- A cursor whose plans PostgreSQL keeps. Without it, an idle tick costs PostgreSQL 4 times the CPU.
- A connection that is never replaced in silence, for the holder of the scheduler's lock.
- A check of pooled connections that recovers at once when PostgreSQL has restarted.
- Both ends give up a connection whose network has gone silent. Otherwise the locks of a machine
  that has lost its power would stop all scheduling, for two hours at Linux's defaults.
- No parallel workers. At 1,000 nodes, PostgreSQL would start them for each tick's queries, and
  spend a quarter of its CPU on that.
"""

import select
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any
from weakref import WeakKeyDictionary

import psycopg
from django.db import OperationalError
from django.db.backends.postgresql import base, operations
from psycopg_pool import ConnectionPool

TRUSTED_FOR_S = 1.0
PREPARED_AT_MOST = 300  # on each connection
# Each setting's name in PostgreSQL and in its client, and its value. All end a silence of 30 s.
KEEPALIVES = (
    ("tcp_keepalives_idle", "keepalives_idle", 10),
    ("tcp_keepalives_interval", "keepalives_interval", 5),
    ("tcp_keepalives_count", "keepalives_count", 4),
    ("tcp_user_timeout", "tcp_user_timeout", 30_000),
)
NO_PARALLEL_WORKERS = {"max_parallel_workers_per_gather": 0}
_checked_at: WeakKeyDictionary[object, float] = WeakKeyDictionary()


class PreparingCursor(psycopg.Cursor[Any]):
    """PostgreSQL keeps the plan, which takes longer to make than a small query takes to run."""

    def execute(self, query: Any, params: Any = None, **_: Any) -> Any:
        with self._preparing():
            return super().execute(query, params)

    def executemany(self, query: Any, params_seq: Any, **_: Any) -> None:
        """It keeps each execution's result, for `nextset()`."""
        with self._preparing():
            super().executemany(query, params_seq, returning=True)

    @contextmanager
    def _preparing(self) -> Iterator[None]:
        """Only for this query, or psycopg would remember all others too, with their values."""
        self.connection.prepare_threshold, self.connection.prepared_max = 0, PREPARED_AT_MOST
        try:
            yield
        finally:
            self.connection.prepare_threshold = None


class DatabaseOperations(operations.DatabaseOperations):
    def last_executed_query(self, cursor: Any, sql: Any, params: Any) -> Any:
        """For Django's log of queries. psycopg keeps no text of a prepared one."""
        return super().last_executed_query(cursor, sql, params) or sql


class DatabaseWrapper(base.DatabaseWrapper):
    ops_class = DatabaseOperations
    _kept: psycopg.Connection[Any] | None = None

    @contextmanager
    def keeping_connection(self) -> Iterator[psycopg.Connection[Any]]:
        """For the holder of a session's lock. Django would replace a lost connection in silence."""
        self._kept = self.connection
        try:
            yield self.connection
        finally:
            self._kept = None

    def cursor_of(self, kind: type[psycopg.Cursor[Any]]) -> Any:
        """As `cursor()`, which has no choice of kind."""
        self.ensure_connection()
        with self.wrap_database_errors:
            return self._prepare_cursor(kind(self.connection))  # type: ignore[attr-defined]

    def check_kept_connection(self) -> None:
        if self._kept and (self._kept.closed or self._kept is not self.connection):
            raise OperationalError("The connection that held the scheduler's lock was lost.")

    def connect(self) -> None:
        self.check_kept_connection()
        super().connect()

    def get_connection_params(self) -> dict[str, Any]:
        return {name: value for _, name, value in KEEPALIVES} | super().get_connection_params()

    def _configure_connection(self, connection: psycopg.Connection[Any]) -> bool:
        """For each new connection. True tells Django that there may be something to commit."""
        super()._configure_connection(connection)  # type: ignore[misc]
        wanted = {name: value for name, _, value in KEEPALIVES} | NO_PARALLEL_WORKERS
        connection.execute("; ".join(f"SET {name} = {value}" for name, value in wanted.items()))
        return True

    def get_new_connection(self, conn_params: dict[str, Any]) -> Any:
        """The pool's own check sleeps 1, 2, 4 and 8 s between dead connections, and then fails."""
        while True:
            connection = super().get_new_connection(conn_params)
            if self.pool is None or _is_alive(connection):
                return connection
            connection.close()
            self.pool.putconn(connection)


def _is_alive(connection: psycopg.Connection[Any]) -> bool:
    """A server that has hung up leaves something to read. One that has vanished must be asked."""
    with suppress(psycopg.Error):
        now, socket = time.monotonic(), select.poll()
        socket.register(connection, select.POLLIN)
        if socket.poll(0) or now - _checked_at.get(connection, -TRUSTED_FOR_S) >= TRUSTED_FOR_S:
            ConnectionPool.check_connection(connection)
            _checked_at[connection] = now
        return True
    return False
