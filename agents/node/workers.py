"""The agent's side of its workers: start supervisors, adopt them, and report on them."""

from __future__ import annotations

import logging
import os
import shutil
import signal
import threading
import time
from collections.abc import Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path

from agents.node.cpusets import Topology
from agents.node.devices.base import Reading
from agents.node.downloads import Downloads
from agents.node.orders import Rules, order_for
from agents.node.reconcile import Action, Phase, reconcile
from agents.node.salvage import salvage
from agents.node.spawner import Spawner
from agents.protocol.curve_file import CurveFile, curves_key
from agents.protocol.logs import Log
from agents.protocol.messages import (
    Assignment,
    Desired,
    Launch,
    LogChunk,
    Progress,
    WorkerReport,
)
from agents.protocol.os_helpers import try_lock
from agents.protocol.progress import Tracker
from agents.supervisor import processes
from agents.supervisor.cgroups import Cgroup
from agents.supervisor.journal import JournalError, LaunchError, Order, Record, Status, Terms
from agents.supervisor.launch import Collected
from agents.supervisor.runtimes import engine

logger = logging.getLogger(__name__)

UPLOAD_BYTES = 1 << 20  # in one report
FORGOTTEN = ".forgotten"
FULL_BELOW_BYTES = 1 << 20
NO_RECORD = "unknown"  # in place of a boot id
_spawner = Spawner()


class Workers:
    def __init__(self, folder: Path, rules: Rules, boot_id: str, downloads: Downloads) -> None:
        folder.mkdir(mode=0o700, exist_ok=True)
        self._folder, self._rules, self._boot_id = folder, rules, boot_id
        for path in folder.glob(f"*{FORGOTTEN}"):
            shutil.rmtree(path)
        self._records = {path.name: Record(path) for path in folder.iterdir()}
        self._spawned: set[str] = set()
        self._downloads = downloads
        self._desired = Desired(acknowledged=0)
        self._trackers: dict[str, Tracker] = {}
        self._curve_files: dict[str, CurveFile] = {}
        self._removers = ThreadPoolExecutor(4)  # an engine may take long, and heartbeats go on
        self._removals: dict[str, Future[bool]] = {}
        self._salvages: dict[str, Future[Collected]] = {}

    def __len__(self) -> int:
        return len(self._records)

    def converge(self, desired: Desired, reading: Reading) -> None:
        self._desired = desired
        if self._records and self.is_disk_full():
            self._drop_uploaded_logs()
        assignments = {worker.key: worker for worker in desired.workers}
        phases = {key: _phase(record) for key, record in self._records.items()}
        for key, assignment in assignments.items():
            if phases.get(key) is Phase.LIVE:
                try:
                    _pass_on_terms(self._records[key], assignment)
                except OSError:
                    logger.exception("Could not store the terms of worker %s; trying again", key)
        for key, action in reconcile(desired, phases).items():
            try:
                self._act(key, action, assignments.get(key) or Assignment(key=key), reading)
            except OSError as error:
                logger.error(
                    "Could not %s worker %s; trying again: %s", action.name.lower(), key, error
                )

    def is_disk_full(self) -> bool:
        disk = os.statvfs(self._folder)
        blocks = disk.f_bfree if os.geteuid() == 0 else disk.f_bavail
        return bool(disk.f_blocks) and blocks * disk.f_frsize < FULL_BELOW_BYTES

    def _drop_uploaded_logs(self) -> None:
        """Or jobs whose own logs fill the disk would wait for room for ever."""
        for key, stored in self._desired.log_offsets.items():
            if record := self._records.get(key):
                with suppress(OSError):
                    record.log.drop_before(stored)

    def reports(self) -> tuple[WorkerReport, ...]:
        for key in [key for key in self._spawned if not self._records[key].supervised()]:
            self._spawned.remove(key)
            detail = "The job's supervisor exited before it could start."
            with suppress(OSError):  # it has no marker then, and is started anew
                self._end_unstarted(self._records[key], Status(cause="launch_error", detail=detail))
        reports = []
        for key, record in self._records.items():
            # In this order: a supervisor that is gone has written all that it ever will.
            supervised, status = record.supervised(), _status(record)
            if not supervised and status.ended_at is None and record.started_in() is not None:
                status = self._clear_up_orphan(record, status)
            ends = {
                "log_end": record.log.end(),
                "outputs_end": record.outputs.end() if status.ended_at else 0,
                "curves_end": self._curves_end(record),
            }
            reports.append(WorkerReport(key=key, **{**ends, **asdict(status)}))
        return tuple(reports)

    def _curves_end(self, record: Record) -> int:
        with suppress(JournalError, OSError):
            if record.key not in self._curve_files and (order := record.order()):
                self._curve_files[record.key] = CurveFile(order.scratch)
        return self._curve_files[record.key].end() if record.key in self._curve_files else 0

    def log_chunks(self) -> tuple[LogChunk, ...]:
        logs = {key: record.log for key, record in self._records.items()}
        curves = {curves_key(key): file for key, file in self._curve_files.items()}
        return _next_chunks({**logs, **curves}, self._desired.log_offsets)

    def output_chunks(self, reports: Iterable[WorkerReport]) -> tuple[LogChunk, ...]:
        packed = {r.key: self._records[r.key].outputs for r in reports if r.outputs_end}
        return _next_chunks(packed, self._desired.output_offsets)

    def progress(self, keys: Iterable[str]) -> dict[str, Progress]:
        found = {}
        for key in keys:
            record = self._records[key]
            with suppress(JournalError, OSError, ValueError):  # what a job prints must not stop us
                if key not in self._trackers and (order := record.order()):
                    self._trackers[key] = Tracker(record.log, order.scratch)
                if key in self._trackers and (seen := self._trackers[key].read(time.monotonic())):
                    found[key] = seen
        return found

    def cpu_s(self) -> dict[str, float]:
        found = {}
        for key, record in self._records.items():
            with suppress(OSError, ValueError):  # not metered, or being written
                found[key] = float(record.cpu.read_text())
        return found

    def busy_gpus(self) -> dict[str, str]:
        """A worker that runs on each GPU."""
        return {uuid: key for key, order in self.live_orders().items() for uuid in order.gpus}

    def live_orders(self) -> dict[str, Order]:
        live = (record for record in self._records.values() if _phase(record) is Phase.LIVE)
        return {record.key: order for record in live if (order := record.order())}

    def _act(self, key: str, action: Action, assignment: Assignment, reading: Reading) -> None:
        record = self._records.get(key) or Record(self._folder / key)
        record.create()
        self._records[key] = record
        if action not in (Action.STOP, Action.FORGET):
            record.reserve()
        if action is Action.START and assignment.launch:
            _pass_on_terms(record, assignment)
            self._start(record, assignment.launch, reading)
        elif action is Action.STOP:
            record.request_stop(assignment.warn_for_s)
        elif action is Action.SKIP:
            self._end_unstarted(record, Status(cause="stopped"))
        elif action is Action.PRESUME_LOST:
            record.mark_started(NO_RECORD)
        elif action is Action.FORGET:
            holds_files = _status(record).files_left_in or record.keep_scratch.exists()
            if (order := record.order()) and not holds_files:
                # It may hold many files, and heartbeats must not wait.
                scratch = order.container.get("holder", order.scratch)
                threading.Thread(target=shutil.rmtree, args=(scratch, True)).start()
            if order and order.uses_docker:
                # The engine may have made one, never started, after its client was killed.
                self._removers.submit(engine.Container(record, order).remove)
            del self._records[key]
            self._trackers.pop(key, None)
            self._curve_files.pop(key, None)
            self._spawned.discard(key)
            # Half a record would look like a worker that never started.
            shutil.rmtree(record.folder.rename(record.folder.with_suffix(FORGOTTEN)))

    def _start(self, record: Record, launch: Launch, reading: Reading) -> None:
        if record.key in self._spawned:  # it died a moment ago, which `reports` will record
            return
        try:
            snapshot = self._downloads.snapshot(launch.snapshot) if launch.snapshot else None
            earlier = {self._downloads.files_of(f.key): f.is_own for f in launch.earlier_files}
            if (launch.snapshot and snapshot is None) or None in earlier:
                return
            files = {str(path): is_own for path, is_own in earlier.items()}
            order = order_for(record.key, launch, self._rules, reading, snapshot, files)
            record.write_order(replace(order, cpuset=self._cpuset_for(order, reading)))
        except LaunchError as error:
            self._end_unstarted(record, Status(cause="launch_error", detail=str(error)))
            return
        lock = try_lock(record.folder)
        if lock is None:
            return
        try:
            _spawner.spawn(lock, record.folder, launch.secrets)
            self._spawned.add(record.key)
        finally:
            os.close(lock)
        logger.info(
            "%s: started job %s, attempt %s", self._rules.node, launch.job_id, launch.attempt
        )

    def _cpuset_for(self, order: Order, reading: Reading) -> list[int]:
        # The local agent's nodes share one machine, and would all choose the same CPUs.
        if "cpuset" not in order.cgroup_parents or self._rules.as_own_account:
            return []
        taken = {cpu for other in self.live_orders().values() for cpu in other.cpuset}
        gpus = [device.pci_bus_id for device in reading.devices if device.uuid in order.gpus]
        return self._topology.choose(order.cpus, gpus, taken)

    @cached_property
    def _topology(self) -> Topology:
        return Topology(os.sched_getaffinity(0))

    def _end_unstarted(self, record: Record, status: Status) -> None:
        if record.mark_started(self._boot_id):
            record.write_status(replace(status, ended_at=time.time()))

    def _clear_up_orphan(self, record: Record, status: Status) -> Status:
        """Its supervisor is dead. It has ended once none of its processes is left."""
        order, boot_id = record.order(), record.started_in()
        cgroup = Cgroup(record.key, order.cgroup_parents if order else self._rules.cgroup_parents)
        if status.cause is None:
            detail = {
                self._boot_id: "The job's supervisor was killed.",
                NO_RECORD: "The node's journal has no record of the job.",
            }.get(boot_id or "", "The node rebooted.")
            status = replace(status, ending_at=time.time(), cause="lost", detail=detail)
        if left := cgroup.pids() | processes.marked(record.key):
            cgroup.kill()
            processes.signal_all(left, signal.SIGKILL)
        elif not order or record.key in self._salvages or self._has_no_container(record, order):
            cgroup.remove()
            status = self._ended_once_packed(record, order, status)
        if status != _status(record):
            with suppress(OSError):  # a full disk must not silence the node
                record.write_status(status)
        return status

    def _ended_once_packed(self, record: Record, order: Order | None, status: Status) -> Status:
        if order and order.outputs and status.started_at:
            if record.key not in self._salvages:
                self._salvages[record.key] = self._removers.submit(salvage, order, record)
            if not self._salvages[record.key].done():
                return status
            remarks, left_in = self._salvages.pop(record.key).result()
            status = replace(status, files_remarks=remarks, files_left_in=left_in)
        return replace(status, ended_at=time.time())

    def _has_no_container(self, record: Record, order: Order) -> bool:
        if not order.uses_docker:
            return True
        if record.key not in self._removals:
            self._removals[record.key] = self._removers.submit(_remove_container, record, order)
        return self._removals[record.key].done() and self._removals.pop(record.key).result()


def _remove_container(record: Record, order: Order) -> bool:
    if not (is_gone := engine.Container(record, order).remove()):
        time.sleep(1)  # before the next try
    return is_gone


def _pass_on_terms(record: Record, assignment: Assignment) -> None:
    if assignment.time_limit_s or assignment.lease_until or assignment.signals:
        known = record.terms()
        lease_until = max(assignment.lease_until, known.lease_until)
        signals = [each.model_dump() for each in assignment.signals]
        terms = Terms(assignment.time_limit_s, lease_until, signals)
        if terms != known:
            record.write_terms(terms)


def _next_chunks(
    logs: Mapping[str, Log | CurveFile], stored: Mapping[str, int]
) -> tuple[LogChunk, ...]:
    """In equal parts, so that a chatty job delays no other."""
    behind = {key: at for key, at in stored.items() if key in logs and logs[key].end() > at}
    reads = {key: logs[key].read(at, UPLOAD_BYTES // len(behind)) for key, at in behind.items()}
    return tuple(LogChunk(key=key, offset=at, data=data) for key, (at, data) in reads.items())


def _status(record: Record) -> Status:
    try:
        return record.status()
    except JournalError:  # one damaged file must not blind the node; the marker still holds
        return Status()


def _phase(record: Record) -> Phase:
    if _status(record).ended_at is not None:
        return Phase.ENDED
    return Phase.LIVE if record.supervised() or record.started_in() is not None else Phase.UNSTARTED
