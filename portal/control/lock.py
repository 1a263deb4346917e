"""The lock that keeps ticks apart. It never waits, and dies with its holder."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from django.conf import settings
from django.db import connection

from agents.journal import try_lock

ADVISORY_KEY = int.from_bytes(b"gpuyard")


def tick_lock() -> AbstractContextManager[bool]:
    """Gives True to the one holder."""
    return _advisory_lock() if connection.vendor == "postgresql" else _folder_lock()


@contextmanager
def _advisory_lock() -> Iterator[bool]:
    with connection.cursor() as cursor:
        cursor.execute("SELECT pg_try_advisory_lock(%s)", [ADVISORY_KEY])
        held = bool(cursor.fetchone()[0])
        try:
            yield held
        finally:
            if held:
                cursor.execute("SELECT pg_advisory_unlock(%s)", [ADVISORY_KEY])


@contextmanager
def _folder_lock() -> Iterator[bool]:
    descriptor = try_lock(settings.DATA_DIR)
    try:
        yield descriptor is not None
    finally:
        if descriptor is not None:
            os.close(descriptor)
