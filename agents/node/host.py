"""What the machine has, apart from GPUs."""

import logging
import os
import shutil
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from agents.protocol.messages import RENDEZVOUS_PORTS
from agents.supervisor.runtimes import RUNTIMES, engine

logger = logging.getLogger(__name__)

SYSTEM_MEMORY_SHARE = 0.05  # never offered to jobs
ASK_DOCKER_EVERY_S = 15.0
LIST_PORTS_EVERY_S = 10  # Linux walks its whole table of connections, which takes milliseconds


def cpus() -> int:
    return len(os.sched_getaffinity(0))


def memory_mib() -> int:
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return int(total * (1 - SYSTEM_MEMORY_SHARE)) >> 20


def runtimes(names: Iterable[str] = RUNTIMES) -> dict[str, str]:
    """The container runtimes on the PATH, with their programs. The first is preferred."""
    return {name: str(Path(found).resolve()) for name in names if (found := shutil.which(name))}


def follow_docker(found: dict[str, str], socket: str) -> Callable[[], None]:
    """Keep Docker among the runtimes for as long as the engine at this socket answers.

    Returns what stops that.
    """

    def look() -> None:
        program = runtimes(["docker"]).get("docker")
        if program and engine.answers(socket):
            found["docker"] = program
        elif found.pop("docker", None) or not thread.is_alive():
            why = f"no engine answers at {socket}" if program else "its client is not on the PATH"
            logger.warning("Docker is not offered: %s.", why)

    def follow() -> None:
        while not stopped.wait(ASK_DOCKER_EVERY_S):
            look()

    thread, stopped = threading.Thread(target=follow, daemon=True), threading.Event()
    look()
    thread.start()
    return stopped.set


def ephemeral_ports() -> tuple[int, int]:
    try:
        low, high = Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split()
    except OSError:
        return 32768, 60999
    return int(low), int(high)


def busy_ports() -> tuple[int, ...]:
    """The rendezvous ports that some socket on this machine is bound to."""
    return _busy_ports(int(time.monotonic() // LIST_PORTS_EVERY_S))


@lru_cache(maxsize=1)
def _busy_ports(_period: int) -> tuple[int, ...]:
    ports: set[int] = set()
    for table in ("tcp", "tcp6"):
        with suppress(OSError):
            rows = Path("/proc/net", table).read_text().splitlines()[1:]
            ports.update(int(row.split()[1].rpartition(":")[2], 16) for row in rows)
    return tuple(sorted(port for port in ports if port in RENDEZVOUS_PORTS))
