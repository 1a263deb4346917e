"""What a node remembers of each worker: one folder, shared by the agent and the supervisor.

Every launch imports this, so it uses the standard library alone.
"""

from __future__ import annotations

import errno
import json
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from agents.protocol.logs import Log
from agents.protocol.os_helpers import sync_path, try_lock
from agents.protocol.worker import Cause, KeptBy, SignalTarget

VERSION = 1
SPARES = 6  # enough for a marker, a warning and each status of an ordinary life
SPARE_BYTES = 4096


class JournalError(Exception):
    pass


class LaunchError(Exception):
    pass


@dataclass(frozen=True)
class Order:
    """All that a supervisor needs to run one worker."""

    command: str
    script: str
    args: list[str]
    env: dict[str, str]
    workdir: str
    account: str  # "" is the agent's own
    cpus: int
    memory_mib: int
    time_limit_s: float | None
    grace_s: float
    log_cap_bytes: int
    scratch: str
    path_variables: dict[str, str] = field(default_factory=dict)  # to expand over `env`, in order
    prelude: str = ""
    umask: int = 0o022
    gpus: list[str] = field(default_factory=list)
    gpu_memory_mib: int | None = None  # what it may use, if it has a share of one GPU
    gpu_limit_command: list[str] = field(default_factory=list)  # see node/gpu_shares.py
    hidden_minors: list[int] = field(default_factory=list)
    cpuset: list[int] = field(default_factory=list)  # without one, `cpus` is a quota
    cgroup_parents: dict[str, str] = field(default_factory=dict)
    signal: str = ""
    signal_lead_s: float = 0.0
    signal_target: SignalTarget = "handlers"
    is_resumable: bool = False
    save_s: float = 0.0  # these two are from messages.Saving
    longest_save_s: float = 0.0
    batch: dict[str, Any] = field(default_factory=dict)  # a messages.Batch, for a Slurm script
    snapshot: str = ""  # the archive to run in
    outputs: list[str] = field(default_factory=list)
    outputs_cap_bytes: int = 0
    own_files_since: float | None = None
    earlier_files: dict[str, bool] = field(default_factory=dict)  # whether each archive is its own
    earlier_folder: str = ""
    container: dict[str, Any] = field(default_factory=dict)  # see node/orders.py
    portal: dict[str, Any] = field(default_factory=dict, repr=False)  # see node/orders.py
    is_leased: bool = False
    meters_cpu: bool = False

    @property
    def uses_docker(self) -> bool:
        return self.container.get("runtime") == "docker"

    @property
    def only_serves_srun(self) -> bool:
        """A Slurm script runs on its first node alone."""
        return bool(self.batch.get("rank"))


@dataclass(frozen=True)
class Status:
    started_at: float | None = None
    ending_at: float | None = None
    ended_at: float | None = None
    cause: Cause | None = None
    exit_code: int | None = None
    detail: str = ""
    time_limit_s: float | None = None  # the one that the supervisor enforces
    files_remarks: str = ""
    files_left_in: str = ""
    share_kept_by: KeptBy = ""
    over_share_mib: int | None = None


@dataclass(frozen=True)
class Terms:
    """What the portal may change while a worker runs."""

    time_limit_s: float | None = None  # in place of the order's
    lease_until: float = 0.0  # by `uptime_s`
    signals: list[dict[str, Any]] = field(default_factory=list)  # each a messages.Signal


class Record:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.key = folder.name
        self.log = Log(folder / "log")
        self.outputs = Log(folder / "outputs")  # one tar file
        self.keep_scratch = folder / "keep-scratch"  # 0.1's form of `files_left_in`
        self.control = folder / "control"  # a FIFO that wakes the supervisor
        self.lease_over = folder / "lease-over"  # for good, whatever renewal comes late
        self.cleared = folder / "cleared"  # what the supervisor starts now is not the job's
        self.cpu = folder / "cpu"  # the seconds that it has used, if they are metered
        self.agent_wake = folder.parent.parent / "wake"

    def create(self) -> None:
        self.folder.mkdir(mode=0o700, exist_ok=True)

    def reserve(self) -> None:
        """Set blocks aside, so that it can start, stop and record its end on a full disk."""
        for spare in self._spares():
            if not spare.exists() or spare.stat().st_size < SPARE_BYTES:
                with open(os.open(spare, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                    file.write(bytes(SPARE_BYTES))

    def _spares(self) -> list[Path]:
        return [self.folder / f"spare-{number}" for number in range(SPARES)]

    def order(self) -> Order | None:
        stored = self._read("order.json", Order)
        return Order(**stored) if stored else None

    def write_order(self, order: Order) -> None:
        write_json(self.folder / "order.json", asdict(order))

    def status(self) -> Status:
        return Status(**self._read("status.json", Status))

    def write_status(self, status: Status) -> None:
        write_json(self.folder / "status.json", asdict(status), self._spares())

    def terms(self) -> Terms:
        try:
            return Terms(**self._read("terms.json", Terms))
        except (JournalError, OSError):  # the stricter reading
            return Terms()

    def write_terms(self, terms: Terms) -> None:
        write_json(self.folder / "terms.json", asdict(terms))
        wake_up(self.control)

    def lease_left_s(self) -> float:
        return 0.0 if self.lease_over.exists() else self.terms().lease_until - uptime_s()

    def mark_started(self, boot_id: str) -> bool:
        """Take the one right to start this worker. It is on disk before the command runs."""
        marker, draft = self.folder / "started", self.folder / f"started.{os.getpid()}"
        if marker.exists():
            return False
        try:
            _write(draft, boot_id.encode(), self._spares())
            os.link(draft, marker)
        except FileExistsError:
            return False
        finally:
            draft.unlink(missing_ok=True)
        for path in (self.folder, self.folder.parent):
            sync_path(path)
        return True

    def started_in(self) -> str | None:
        """The boot in which it was started, or None if it never was."""
        try:
            return (self.folder / "started").read_text()
        except FileNotFoundError:
            return None

    def request_stop(self, warn_for_s: float = 0.0) -> None:
        """A later request without a warning cuts the wait short."""
        if not warn_for_s:
            (self.folder / "stop").touch()
        elif not self.warning_requested_s():
            write_json(self.folder / "warn.json", {"seconds": warn_for_s}, self._spares())
        wake_up(self.control)

    def stop_requested(self) -> bool:
        return (self.folder / "stop").exists()

    def request_stop_over_share(self, used_mib: int) -> None:
        if self.over_share_mib() is None:
            write_json(self.folder / "over-share.json", {"used_mib": used_mib}, self._spares())
        wake_up(self.control)

    def over_share_mib(self) -> int | None:
        """The GPU memory that it used when the watchdog found it over its share."""
        return read_json(self.folder / "over-share.json").get("used_mib")

    def warning_requested_s(self) -> float:
        return float(read_json(self.folder / "warn.json").get("seconds", 0))

    def supervised(self) -> bool:
        """A supervisor holds the folder's lock for as long as it lives."""
        descriptor = try_lock(self.folder)
        if descriptor is not None:
            os.close(descriptor)
        return descriptor is None

    def _read(self, name: str, kind: type[Order | Status | Terms]) -> dict[str, Any]:
        known = {field.name for field in fields(kind)}
        return {key: value for key, value in read_json(self.folder / name).items() if key in known}


def read_json(path: Path) -> dict[str, Any]:
    """The stored object, or an empty one if there is no file."""
    try:
        stored: dict[str, Any] = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except ValueError as error:
        raise JournalError(f"{path} is damaged: {error}") from None
    if stored.pop("version") > VERSION:
        raise JournalError(f"{path} was written by a newer gpuyard; upgrade the agent")
    return stored


def write_json(path: Path, content: dict[str, Any], spares: Sequence[Path] = ()) -> None:
    """Whole or not at all, and readable by this account alone."""
    draft = path.with_suffix(".draft")
    _write(draft, json.dumps({"version": VERSION, **content}).encode(), spares)
    draft.replace(path)


def _write(path: Path, content: bytes, spares: Sequence[Path]) -> None:
    """On a full disk it overwrites a spare. Freeing one would give its block to anybody."""
    try:
        with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            file.write(content)
            file.truncate()
            os.fsync(file.fileno())
    except OSError as error:
        spare = next((spare for spare in spares if spare.exists()), None)
        if spare is None or error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        _write(spare.replace(path), content, ())


def open_fifo(path: Path) -> int:
    with suppress(FileExistsError):
        os.mkfifo(path, 0o600)
    return os.open(path, os.O_RDWR | os.O_NONBLOCK)


def wake_up(fifo: Path) -> None:
    """Wake whoever listens. Only a hint: the files hold the truth."""
    with suppress(OSError):
        descriptor = os.open(fifo, os.O_WRONLY | os.O_NONBLOCK)
        try:
            os.write(descriptor, b".")
        finally:
            os.close(descriptor)


def current_boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def uptime_s() -> float:
    """The same for every process. Nobody can set it, and it counts a suspension too."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)
