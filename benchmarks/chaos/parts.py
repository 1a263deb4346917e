"""The processes of a run, kept alive as an init system would keep them."""

import signal
import subprocess
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

RESTART_EVERY_S = 0.3
# How a server says that it cannot start, for want of its database or of room in it.
NO_DATABASE = ("CommandError: The database does not answer", "database is full. Make room")
STOP_WITHIN_S = 90  # as under systemd


@dataclass
class Part:
    command: Sequence[object]
    account: str | None = None
    has_children: bool = False  # that are killed and frozen with it
    stop_signal: int = signal.SIGTERM
    process: subprocess.Popen[bytes] | None = None
    is_wanted: bool = True
    may_die: bool = False
    started_at: float = 0


class Parts:
    def __init__(self, folder: Path, env: Mapping[str, str]) -> None:
        self._folder, self._env = folder, env
        self._parts: dict[str, Part] = {}
        self._lock, self._closed = threading.RLock(), threading.Event()
        self.crashes: list[str] = []  # of parts that nobody killed
        self.refused_starts: list[str] = []  # while the database was out, as they should
        self.database_out_until = 0.0
        threading.Thread(target=self._keep_alive, daemon=True).start()

    def add(self, name: str, part: Part) -> None:
        with self._lock:
            self._parts[name] = part
            self.start(name)

    def named(self, prefix: str) -> list[str]:
        return [name for name in self._parts if name.startswith(prefix)]

    def start(self, name: str) -> None:
        with self._lock, self.log_of(name).open("ab") as log:
            part = self._parts[name]
            part.is_wanted = True
            if part.process:
                return
            part.started_at = time.monotonic()
            part.process = subprocess.Popen(
                [str(word) for word in part.command],
                env=self._env,
                cwd=self._folder,
                user=part.account,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def kill(self, name: str) -> None:
        """With SIGKILL. It stays dead until it is started."""
        with self._lock:
            part = self._parts[name]
            process, part.process, part.is_wanted = part.process, None, False
            if process is None or process.poll() is not None:
                return
            parent = psutil.Process(process.pid)
            parent.suspend()  # or it could fork meanwhile
            _signal_all(parent.children() if part.has_children else [], signal.SIGKILL)
            process.kill()
            process.wait()

    def stop(self, name: str) -> None:
        """As an admin would. It stays stopped until it is started."""
        with self._lock:
            part = self._parts[name]
            process, part.is_wanted = part.process, False
        if process:
            process.send_signal(part.stop_signal)
            with suppress(subprocess.TimeoutExpired):
                process.wait(STOP_WITHIN_S)
            if process.poll() is None:
                self.crashes.append(f"{name} did not stop within {STOP_WITHIN_S} s")
        self.kill(name)

    @contextmanager
    def frozen(self, name: str) -> Iterator[None]:
        """With SIGSTOP: its connections stay open, and nothing answers."""
        with self._lock:
            part, stopped = self._parts[name], []
            if part.process and part.process.poll() is None:
                stopped = [psutil.Process(part.process.pid)]
                stopped[0].suspend()
                stopped += stopped[0].children() if part.has_children else []
            _signal_all(stopped, signal.SIGSTOP)
        try:
            yield
        finally:
            _signal_all(stopped, signal.SIGCONT)

    @contextmanager
    def dying(self, name: str) -> Iterator[None]:
        """Meanwhile it is expected to exit by itself. It is still started again."""
        self._parts[name].may_die = True
        try:
            yield
        finally:
            self._parts[name].may_die = False

    def log_of(self, name: str) -> Path:
        return self._folder / f"{name}.log"

    def close(self) -> None:
        self._closed.set()
        for name in reversed(self._parts):
            self.kill(name)

    def _keep_alive(self) -> None:
        while not self._closed.wait(RESTART_EVERY_S):
            with self._lock:
                for name, part in self._parts.items():
                    if part.is_wanted and part.process and part.process.poll() is not None:
                        self._note_exit(name, part, part.process.returncode)
                        part.process = None
                        self.start(name)

    def _note_exit(self, name: str, part: Part, code: int) -> None:
        said = self.log_of(name).read_text(errors="replace")[-600:]
        if part.started_at < self.database_out_until and any(w in said for w in NO_DATABASE):
            self.refused_starts.append(name)
        elif not part.may_die:
            self.crashes.append(f"{name} exited with {code}: {said}")


def _signal_all(processes: Sequence[psutil.Process], number: int) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)
