"""The agent's loop: dial the portal, report, and converge on what it wants."""

import asyncio
import logging
import os
import random
import socket
import time
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from urllib.parse import urlsplit

from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import InvalidStatus, WebSocketException

from agents import host, protocol
from agents.devices.base import Backend, Reading
from agents.journal import JournalError, current_boot_id, open_fifo, poke, try_lock, uptime_s
from agents.launch import own_account
from agents.orders import Rules
from agents.protocol import Call, Desired, Inventory, Report
from agents.racing import first_of
from agents.snapshots import Snapshots
from agents.streams import Streams
from agents.workers import Workers

logger = logging.getLogger(__name__)

LOG_POLL_S = 0.2
ANSWER_TIMEOUT_S = 25.0
LONGEST_RETRY_S = 5.0
LOCK_WAIT_S = 10.0


@dataclass(frozen=True)
class Settings:
    url: str
    token: str = field(repr=False)
    state_dir: Path
    rules: Rules
    cpus: int
    memory_mib: int
    address: str = ""  # at which other nodes reach this one; else the one facing the portal


class Agent:
    def __init__(self, settings: Settings, backend: Backend) -> None:
        self._settings, self._backend = settings, backend
        self._boot_id = current_boot_id()
        _own(settings.state_dir)
        rules = settings.rules
        if backend.simulated:  # there are no device files to hide
            parents = {what: path for what, path in rules.cgroup_parents.items() if what != "gpus"}
            rules = replace(rules, cgroup_parents=parents, simulated=True)
        self._enforced = tuple(rules.cgroup_parents)
        folder = settings.state_dir
        snapshots = Snapshots(folder / "snapshots", settings.url, settings.token, self._on_arrival)
        self._workers = Workers(folder / "workers", rules, self._boot_id, snapshots)
        self._streams = Streams(folder / "workers", self._dial)
        self._has_arrival = False
        self._reading = Reading()
        self._news, self._answered = asyncio.Event(), asyncio.Event()
        self._sequence = 0

    async def run(self) -> None:
        wake = open_fifo(self._settings.state_dir / "wake")
        asyncio.get_running_loop().add_reader(wake, self._on_poke, wake)
        await self._backend.start()
        pause_s, last_problem = 0.1, ""
        while True:
            began = time.monotonic()
            problem = await self._connect_once()
            if time.monotonic() - began > LONGEST_RETRY_S:
                pause_s, last_problem = 0.1, ""
            if problem != last_problem:
                logger.warning(
                    "%s: %s Jobs run on; trying again.", self._settings.rules.node, problem
                )
            await asyncio.sleep(pause_s * random.uniform(0.5, 1))
            pause_s, last_problem = min(pause_s * 2, LONGEST_RETRY_S), problem

    def _on_poke(self, wake: int) -> None:
        os.read(wake, 4096)
        self._news.set()

    def _on_arrival(self) -> None:
        """From another thread. A report follows, since only a fresh answer may start a job."""
        self._has_arrival = True
        poke(self._settings.state_dir / "wake")

    async def _connect_once(self) -> str:
        """Serve one connection, and say why it ended."""
        url = self._settings.url
        try:
            async with self._dial(protocol.SOCKET_PATH) as connection:
                logger.info("%s: connected to %s", self._settings.rules.node, url)
                await first_of(self._report(connection), self._listen(connection))
        except InvalidStatus as error:
            if error.response.status_code == 403:
                return "The portal refuses this node's token. If it was retired, join it again."
            return f"The portal at {url} answered {error.response.status_code}."
        except (OSError, WebSocketException) as error:
            return f"No connection to {url}: {str(error) or 'timed out'}."
        return "The portal closed the connection."

    def _dial(self, path: str) -> connect:
        url = self._settings.url
        return connect(
            "ws" + url.removeprefix("http").rstrip("/") + path,
            additional_headers={"Authorization": f"Bearer {self._settings.token}"},
            max_size=None,
            compression=None,
            proxy=None if urlsplit(url).hostname in ("127.0.0.1", "localhost") else True,
        )

    async def _listen(self, connection: ClientConnection) -> None:
        async for message in connection:
            if isinstance(message, bytes):
                self._streams.answer(Call.model_validate_json(message))
                continue
            desired = Desired.model_validate_json(message)
            self._workers.converge(desired, self._reading)
            if desired.acknowledged == self._sequence:
                self._answered.set()
            if any(worker.launch for worker in desired.workers):
                self._news.set()

    async def _report(self, connection: ClientConnection) -> None:
        """At once when something changed, and at every heartbeat."""
        known_inventory, known_workers, next_beat = None, None, 0.0
        while True:
            self._news.clear()
            inventory, samples = known_inventory, None
            if time.monotonic() >= next_beat:
                next_beat = time.monotonic() + protocol.HEARTBEAT_S
                self._reading = self._backend.read(self._workers.busy_gpus())
                inventory = self._inventory(connection)
                samples = self._workers.mark_outsiders(self._reading.samples)
            workers, logs = self._workers.reports(), self._workers.log_chunks()
            outputs = self._workers.output_chunks(workers)
            has_news = logs or outputs or self._has_arrival or workers != known_workers
            if samples is not None or has_news:
                self._has_arrival = False
                self._sequence += 1
                self._answered.clear()
                report = Report(
                    boot_id=self._boot_id,
                    sequence=self._sequence,
                    sent_at=time.time(),
                    inventory=inventory if inventory != known_inventory else None,
                    workers=workers,
                    samples=samples,
                    logs=logs,
                    outputs=outputs,
                    cpu_s={} if samples is None else self._workers.cpu_s(),
                    uptime_s=uptime_s(),
                    progress=self._workers.progress(
                        w.key for w in workers if w.ended_at or samples is not None
                    ),
                )
                await connection.send(report.model_dump_json())
                await asyncio.wait_for(self._answered.wait(), ANSWER_TIMEOUT_S)
                known_inventory, known_workers = inventory, workers
            await self._pause(
                report_again=bool(logs or outputs) and any(w.ended_at for w in workers),
                until=next_beat,
            )

    async def _pause(self, report_again: bool, until: float) -> None:
        # A running job's log goes at a bounded pace; an ended job's GPUs wait for its log.
        poll_s = (
            0.01 if report_again else LOG_POLL_S if len(self._workers) else protocol.HEARTBEAT_S
        )
        with suppress(TimeoutError):
            await asyncio.wait_for(self._news.wait(), min(poll_s, max(until - time.monotonic(), 0)))

    def _inventory(self, connection: ClientConnection) -> Inventory:
        settings = self._settings
        return Inventory(
            address=settings.address or connection.local_address[0],
            hostname=socket.gethostname(),
            account=own_account().pw_name,
            is_root=os.geteuid() == 0,
            cpus=settings.cpus,
            memory_mib=settings.memory_mib,
            simulated=self._backend.simulated,
            enforced=self._enforced,
            devices=self._reading.devices,
            driver=self._reading.driver,
            problem=self._reading.problem,
            ephemeral_ports=host.ephemeral_ports(),
            busy_ports=host.busy_ports(),
            features=settings.rules.features,
        )


def _own(state_dir: Path) -> None:
    """Lock the folder for this process's life, waiting a little for a predecessor to leave."""
    state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    deadline = time.monotonic() + LOCK_WAIT_S
    while try_lock(state_dir) is None:
        if time.monotonic() > deadline:
            raise JournalError(f"another agent is using {state_dir}")
        time.sleep(0.1)
