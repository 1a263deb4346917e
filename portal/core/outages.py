"""Failures that pass without a change to the portal, in words for those who meet them."""

import errno
import sqlite3

from django.db import InterfaceError, OperationalError
from psycopg.errors import DiskFull

NO_ROOM = "The portal's disk is full."
NO_ROOM_IN_DATABASE = "The disk of the portal's database is full."
NO_DATABASE = "The portal's database does not answer."
# PostgreSQL's classes for a deadlock, a lack of resources, an admin's hand, and a failed disk.
PASSING_SQLSTATES = ("40", "53", "57", "58")


def cause_of(error: BaseException | None) -> str | None:
    """None for any other failure."""
    if isinstance(error, OperationalError | InterfaceError):
        inner = error.__cause__
        is_full = getattr(inner, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL
        return NO_ROOM_IN_DATABASE if is_full or isinstance(inner, DiskFull) else NO_DATABASE
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return NO_ROOM
    return None


def is_the_databases_own(error: BaseException) -> bool:
    """Whether it would have met any other row just as well."""
    sqlstate = getattr(error.__cause__, "sqlstate", None) or ""
    return sqlstate.startswith(PASSING_SQLSTATES) or cause_of(error) == NO_ROOM_IN_DATABASE
