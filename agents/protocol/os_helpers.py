"""Small calls to the operating system that both sides make. Standard library alone."""

from __future__ import annotations

import fcntl
import os
import pwd
import resource
import stat
from pathlib import Path


def try_lock(folder: Path) -> int | None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return None
    return descriptor


def sync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def own_account() -> pwd.struct_passwd:
    uid = os.geteuid()
    try:
        return pwd.getpwuid(uid)
    except KeyError:  # a container's arbitrary uid
        return pwd.struct_passwd((str(uid), "", uid, os.getegid(), "", os.getenv("HOME", "/"), ""))


def allow_many_files() -> None:
    """Each simulated node and each stream keeps a few open, in the agent and in the server."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65536)), hard))


def read_untrusted(path: Path, most_bytes: int) -> bytes:
    """The start of a job's file. Nothing if it is missing, a link, or no plain file."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            is_plain = stat.S_ISREG(os.fstat(descriptor).st_mode)
            return os.read(descriptor, most_bytes) if is_plain else b""
        finally:
            os.close(descriptor)
    except OSError:
        return b""
