from contextlib import suppress
from typing import Any

import psycopg
from django.db.backends.postgresql import base
from psycopg_pool import ConnectionPool


class DatabaseWrapper(base.DatabaseWrapper):
    def get_new_connection(self, conn_params: dict[str, Any]) -> Any:
        """The pool's own check sleeps 1, 2, 4 and 8 s between dead connections, and then fails."""
        while True:
            connection = super().get_new_connection(conn_params)
            if self.pool is None:
                return connection
            with suppress(psycopg.Error):
                ConnectionPool.check_connection(connection)
                return connection
            connection.close()
            self.pool.putconn(connection)
