"""Find and signal a worker's processes. Standard library alone, for a quick launch."""

from __future__ import annotations

import ctypes
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from agents.protocol.worker import WORKER_VARIABLE

_PR_SET_CHILD_SUBREAPER = 36


def become_subreaper() -> None:
    """Orphans become our children, so `setsid` and double forks do not escape."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def descendants(ancestor: int) -> set[int]:
    children: dict[int, list[int]] = {}
    for pid, stat in _each("stat"):
        parent = int(stat.rpartition(b")")[2].split()[1])
        children.setdefault(parent, []).append(pid)
    found, frontier = set(), [ancestor]
    while frontier:
        generation = children.pop(frontier.pop(), [])
        found.update(generation)
        frontier += generation
    return found


def worker_of(pid: int, folder: Path) -> str | None:
    """The key of the worker in this folder that it descends from, or "". None if it is not seen.

    The eldest counts, since a job's own command line may end in any folder's name.
    """
    key = ""
    try:
        while pid > 1:
            process = Path("/proc", str(pid))
            last_word = (process / "cmdline").read_bytes().rstrip(b"\0").rpartition(b"\0")[2]
            named = Path(os.fsdecode(last_word))
            if named.parent == folder and process.stat().st_uid == os.geteuid():
                key = named.name
            pid = int((process / "stat").read_bytes().rpartition(b")")[2].split()[1])
    except (OSError, IndexError):
        return key or None
    return key


def marked(key: str, variable: str = WORKER_VARIABLE) -> set[int]:
    """The worker's processes by their environment: the last resort once its supervisor is dead."""
    mark = f"{variable}={key}".encode()
    return {pid for pid, environ in _each("environ") if mark in environ.split(b"\0")}


def in_container(container_id: str) -> set[int]:
    """By the cgroup that an engine names after it, which no process of it can leave."""
    own = re.compile(rf"/(docker-|libpod-)?{container_id}(\.scope)?(/|$)".encode(), re.MULTILINE)
    return {pid for pid, cgroups in _each("cgroup") if own.search(cgroups) and is_alive(pid)}


def is_alive(pid: int) -> bool:
    return _stat(pid)[:1] not in ([], [b"Z"])


def parent_of(pid: int) -> int:
    return int(fields[1]) if (fields := _stat(pid)) else 0


def birth(pid: int) -> tuple[float, int]:
    """Sorts the eldest first."""
    return int(fields[19]) if (fields := _stat(pid)) else float("inf"), pid


def cpu_s(pids: Iterable[int]) -> float:
    """What they have used, with the children that they and we have waited for."""
    ticks = sum(int(field) for pid in pids for field in _stat(pid)[11:15])
    times = os.times()
    return ticks / os.sysconf("SC_CLK_TCK") + times.children_user + times.children_system


def _stat(pid: int) -> list[bytes]:
    """The fields after its name, or none once it is gone."""
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return []


def handling(pids: Iterable[int], number: int) -> set[int]:
    """Those that have set a handler for this signal."""
    found = set()
    for pid in pids:
        with suppress(OSError):
            caught = Path(f"/proc/{pid}/status").read_bytes().rpartition(b"\nSigCgt:")[2].split()[0]
            if int(caught, 16) >> (number - 1) & 1:
                found.add(pid)
    return found


def named(pids: Iterable[int], *names: str) -> set[int]:
    found = set()
    for pid in pids:
        with suppress(OSError):
            if os.fsdecode(Path(f"/proc/{pid}/comm").read_bytes()).strip() in names:
                found.add(pid)
    return found


def signal_all(pids: Iterable[int], number: int) -> None:
    """The eldest first, or a shell could see its command end and go on to the next."""
    for pid in sorted(pids, key=birth):
        with suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def _each(name: str) -> Iterator[tuple[int, bytes]]:
    for folder in Path("/proc").iterdir():
        if folder.name.isdigit():
            with suppress(OSError):
                if content := (folder / name).read_bytes():
                    yield int(folder.name), content
