"""Getting the database ready for a command."""

import fcntl
import time

from django.conf import settings
from django.core.management import CommandError, call_command
from django.db import OperationalError, connection
from django.db.migrations.executor import MigrationExecutor


def migrate() -> None:
    with (settings.DATA_DIR / "migrate.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not _up_to_date():
            call_command("migrate", verbosity=0, interactive=False)


def migrate_if_new() -> None:
    """A short command sets up an empty database, but never changes one under a running server."""
    if _up_to_date():
        return
    with (settings.DATA_DIR / "migrate.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # wait for a server that is starting
        if connection.introspection.table_names() and not _up_to_date():
            raise CommandError(
                "The database is from an older version. Start the server once to upgrade it."
            )
    migrate()


def wait_until_migrated() -> None:
    while not _up_to_date():
        time.sleep(1)
    connection.close()


def _up_to_date() -> bool:
    try:
        executor = MigrationExecutor(connection)
    except OperationalError as error:
        raise CommandError(f"The database does not answer: {error}") from None
    return not executor.migration_plan(executor.loader.graph.leaf_nodes())
