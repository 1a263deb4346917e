"""The agent's loop: dial the portal, report, and converge on what it wants."""

import asyncio
import os
import socket
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from websockets.asyncio.client import ClientConnection

from agents.node import commands, container_orders, host, portal_access, share_watchdog
from agents.node.devices.base import Backend, Reading
from agents.node.doctor import console, peers
from agents.node.doctor.examination import Doctor, Patient
from agents.node.downloads import Downloads
from agents.node.link import ANSWER_TIMEOUT_S, Link, own_folder
from agents.node.orders import Rules
from agents.node.streams import Streams
from agents.node.workers import Workers
from agents.protocol import messages, version
from agents.protocol.async_helpers import first_of
from agents.protocol.doctor import Findings
from agents.protocol.messages import Call, Desired, Inventory, Report, WorkerReport
from agents.protocol.os_helpers import own_account
from agents.supervisor.journal import current_boot_id, open_fifo, uptime_s, wake_up

LOG_POLL_S = 0.2
START_WAITS_S = 0.02
MAX_PROBLEM = 2000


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
        self._boot_id, self._version = current_boot_id(), version.current()
        own_folder(settings.state_dir)
        self._link = Link(settings.rules.node, settings.url, settings.token)
        rules = replace(settings.rules, portal=portal_access.of_agent(settings.url))
        if backend.simulated:  # there are no device files to hide
            parents = {what: path for what, path in rules.cgroup_parents.items() if what != "gpus"}
            rules = replace(rules, cgroup_parents=parents, simulated=True)
        self._enforced = tuple(rules.cgroup_parents)
        folder = settings.state_dir
        downloads = Downloads(folder / "snapshots", settings.url, settings.token, self._on_arrival)
        self._workers = Workers(folder / "workers", rules, self._boot_id, downloads)
        self._watchdog = share_watchdog.ShareWatchdog(
            backend, folder / "workers", self._workers.live_orders, rules.cgroup_parents
        )
        self._streams = Streams(folder / "workers", self._link.dial, rules.as_own_account)
        busy = self._workers.busy_gpus
        self._doctor = Doctor(Patient(settings.url, settings.token, folder, rules, backend, busy))
        self._meetings: set[asyncio.Task[None]] = set()
        self._has_arrival = False
        self._reading = Reading()
        self._news, self._answered = asyncio.Event(), asyncio.Event()
        self._connected = asyncio.Event()
        self._sequence, self._log_poll_s = 0, LOG_POLL_S

    async def run(self) -> None:
        wake = open_fifo(self._settings.state_dir / "wake")
        asyncio.get_running_loop().add_reader(wake, self._on_wake_up, wake)
        await self._backend.start()
        if not self._settings.rules.as_own_account:  # the local agent has no command line
            await console.serve(self._settings.state_dir, self._doctor, self._connected)
        if not self._backend.simulated:
            await asyncio.to_thread(container_orders.follow_toolkit, self._settings.rules)
        await first_of(self._link.keep(self._serve), self._watchdog.run())

    async def examine(self) -> Findings:
        """In place of `run`."""
        await self._backend.start()
        return await self._doctor.examine(without_agent=True)

    def _on_wake_up(self, wake: int) -> None:
        os.read(wake, 4096)
        self._news.set()

    def _on_arrival(self) -> None:
        """From another thread. A report follows, since only a fresh answer may start a job."""
        self._has_arrival = True
        wake_up(self._settings.state_dir / "wake")

    async def _serve(self, connection: ClientConnection) -> None:
        await first_of(self._report(connection), self._listen(connection))

    async def _listen(self, connection: ClientConnection) -> None:
        async for message in connection:
            if isinstance(message, bytes):
                self._answer(Call.model_validate_json(message))
                continue
            desired = Desired.model_validate_json(message)
            self._log_poll_s = max(desired.log_pause_s, LOG_POLL_S)
            allowed = self._doctor.heed(desired)
            needs_driver = self._doctor.is_at_work or self._watchdog.has_shares
            self._backend.let_go(desired.is_drained and not needs_driver)
            self._workers.converge(allowed, self._reading)
            self._connected.set()
            if desired.acknowledged == self._sequence:
                self._answered.set()
            if any(worker.launch for worker in desired.workers):
                self._news.set()

    def _answer(self, call: Call) -> None:
        if call.target == "doctor":
            self._meetings.add(task := asyncio.create_task(peers.answer(call, self._link.name)))
            task.add_done_callback(self._meetings.discard)
        else:
            self._streams.answer(call)

    async def _report(self, connection: ClientConnection) -> None:
        """At once when something changed, and at every heartbeat."""
        known_inventory, next_beat = None, 0.0
        known_workers: tuple[WorkerReport, ...] = ()
        while True:
            self._news.clear()
            inventory, samples = known_inventory, None
            if time.monotonic() >= next_beat:
                next_beat = time.monotonic() + messages.HEARTBEAT_S
                self._reading = self._watchdog.read()
                inventory = self._inventory(connection)
                samples = dict(self._reading.samples)
                for uuid in samples.keys() & self._doctor.gpus:  # its test job is no outsider
                    samples[uuid] = samples[uuid].model_copy(update={"processes": None})
            workers, logs = await self._reports_after(known_workers), self._workers.log_chunks()
            outputs = self._workers.output_chunks(workers)
            has_news = logs or outputs or self._has_arrival or _news(workers, known_workers)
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
                    shares={} if samples is None else self._reading.shares,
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

    async def _reports_after(self, known: Sequence[WorkerReport]) -> tuple[WorkerReport, ...]:
        """A start waits a moment for other news. So a very short job takes one report, not two."""
        workers, started = self._workers.reports(), {w.key for w in known if w.started_at}
        news = _news(workers, known)
        if not news or any(worker.key in started or worker.cause for worker in news):
            return workers
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._news.wait(), START_WAITS_S)
        self._news.clear()
        return self._workers.reports()

    async def _pause(self, report_again: bool, until: float) -> None:
        # A running job's log is sent at a bounded rate; an ended job's GPUs wait for its log.
        poll_s = self._log_poll_s if len(self._workers) else messages.HEARTBEAT_S
        poll_s = 0.01 if report_again else poll_s
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._news.wait(), min(poll_s, max(until - time.monotonic(), 0)))

    def _inventory(self, connection: ClientConnection) -> Inventory:
        settings = self._settings
        features = share_watchdog.offered(settings.rules.features, self._reading)
        return Inventory(
            address=settings.address or connection.local_address[0],
            hostname=socket.gethostname(),
            account=own_account().pw_name,
            is_root=os.geteuid() == 0,
            cpus=settings.cpus,
            memory_mib=settings.memory_mib,
            simulated=self._backend.simulated,
            enforced=self._enforced + self._watchdog.enforced,
            devices=self._reading.devices,
            driver=self._reading.driver,
            problem=self._reading.problem[:MAX_PROBLEM],
            unsure_because=self._reading.unsure_because,
            agent_version=self._version,
            disk_full=self._workers.is_disk_full(),
            ephemeral_ports=host.ephemeral_ports(),
            busy_ports=host.busy_ports(),
            features=(*features, *commands.found(settings.rules)),
        )


def _news(workers: Sequence[WorkerReport], known: Sequence[WorkerReport]) -> list[WorkerReport]:
    """Of no use to the portal are a worker that has yet to start, and one that is forgotten."""
    before = {worker.key: worker for worker in known}
    return [w for w in workers if w != (before.get(w.key) or WorkerReport(key=w.key))]
