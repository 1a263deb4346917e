"""The processes of a run, kept alive as an init system would keep them."""

import subprocess
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

RESTART_EVERY_S = 0.3


@dataclass
class Part:
    command: Sequence[object]
    account: str | None = None
    kill_children: bool = False
    process: subprocess.Popen[bytes] | None = None
    is_wanted: bool = True


class Parts:
    def __init__(self, folder: Path, env: Mapping[str, str]) -> None:
        self._folder, self._env = folder, env
        self._parts: dict[str, Part] = {}
        self._lock, self._closed = threading.RLock(), threading.Event()
        self.crashes: list[str] = []  # of parts that nobody killed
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
            part.process = part.process or subprocess.Popen(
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
            for child in parent.children() if part.kill_children else ():
                with suppress(psutil.NoSuchProcess):
                    child.kill()
            process.kill()
            process.wait()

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
                        said = self.log_of(name).read_text(errors="replace")[-400:]
                        self.crashes.append(f"{name} exited with {part.process.returncode}: {said}")
                        part.process = None
                        self.start(name)
