"""Getting the database ready for a command."""

import time
from functools import cache
from pathlib import Path
from typing import IO

from django.conf import settings
from django.core.management import CommandError, call_command
from django.db import OperationalError, connection
from django.db.migrations.executor import MigrationExecutor
from django.db.migrations.loader import MigrationLoader

from portal.core import locks, outages
from portal.server import database_version

MIGRATING, IN_USE = "migrate", "site"
LEAVING_S = 2  # for PostgreSQL to see that a stopped server's connections are gone


def migrate() -> None:
    _use_until_exit()
    upgrade()


def upgrade() -> None:
    with locks.take(MIGRATING):
        try:
            if not _up_to_date():
                call_command("migrate", verbosity=0, interactive=False)
        except OperationalError as error:  # on SQLite, a faulty migration raises this too
            if connection.vendor == "postgresql" and outages.cause_of(error) == outages.NO_DATABASE:
                raise CommandError(f"The database does not answer: {error}") from None
            raise


def migrate_if_new() -> None:
    """A short command sets up an empty database, but never changes one under a running server."""
    _use_until_exit()
    if _up_to_date():
        return
    with locks.take(MIGRATING):  # wait for a server that is starting
        if connection.introspection.table_names() and not _up_to_date():
            raise CommandError(
                "The database is from an older version. Start the server once to upgrade it."
            )
    upgrade()


def wait_until_migrated() -> None:
    _use_until_exit()
    while not _up_to_date():
        time.sleep(1)
    connection.close()


def lock_against_restore() -> IO[bytes]:
    """Waits for a restore, and keeps one away until it is closed."""
    lock = locks.take(IN_USE, shared=True)
    if restoring_mark().exists():
        lock.close()
        raise CommandError("A restore was cut short. Run it again, with --replace.")
    return lock


def lock_for_restore() -> IO[bytes]:
    """Shuts every other process out of the site. Call it before the first query."""
    connection.settings_dict["OPTIONS"].pop("pool", None)  # its connections would count
    if connection.vendor == "postgresql":  # a damaged SQLite file is replaced unread
        database_version.check()
    lock = locks.try_to_take(IN_USE)
    if lock is None or _others_are_connected():
        raise CommandError("The site is in use. Stop the server and its workers first.")
    return lock


def restoring_mark() -> Path:
    """It exists while database and files may be from different sites."""
    return settings.DATA_DIR / "restoring"


def refuse_later_release(loader: MigrationLoader) -> None:
    if unknown := loader.applied_migrations.keys() - loader.disk_migrations.keys():
        raise CommandError(
            f"The database is from a later release ({'.'.join(min(unknown))}). "
            "Install that again, or restore a backup from before the upgrade."
        )


_use_until_exit = cache(lock_against_restore)


def _others_are_connected() -> bool:
    """A server with another data folder, say."""
    if connection.vendor != "postgresql":
        return False
    deadline = time.monotonic() + LEAVING_S
    with connection.cursor() as cursor:
        while time.monotonic() < deadline:
            cursor.execute(
                "SELECT 1 FROM pg_stat_activity WHERE datname = current_database() "
                "AND backend_type = 'client backend' AND pid <> pg_backend_pid()"
            )
            if not cursor.fetchone():
                return False
            time.sleep(0.1)
    return True


def _up_to_date() -> bool:
    database_version.check()
    try:
        executor = MigrationExecutor(connection)
    except OperationalError as error:
        raise CommandError(f"The database does not answer: {error}") from None
    refuse_later_release(executor.loader)
    return not executor.migration_plan(executor.loader.graph.leaf_nodes())
