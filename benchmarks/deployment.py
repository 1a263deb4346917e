"""The portal as a lab runs it: web, workers and beat, on a throw-away PostgreSQL and Redis."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
import psutil

from tests import services
from tests.support.waiting import free_port, wait_for

BIN = Path(sys.executable).parent
WORKERS = ("scheduler", "telemetry", "forecast")


class Deployment:
    def __init__(self, folder: Path, database_url: str, redis_url: str) -> None:
        self.folder, self.port = folder, free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.env = os.environ | {"DATABASE_URL": database_url, "REDIS_URL": redis_url}
        self.env |= {"GPUYARD_DATA_DIR": f"{folder}/data", "PYTHONDONTWRITEBYTECODE": ""}
        self.processes: dict[str, psutil.Popen] = {}

    def start(self) -> None:
        for queue in WORKERS:
            self.spawn(queue, "gpuyard-server", "worker", "--queue", queue)
        self.spawn("beat", "gpuyard-server", "beat")
        self.start_web("web", self.port)

    def start_web(self, name: str, port: int) -> None:
        self.spawn(name, "gpuyard-server", "web", "--port", str(port))
        wait_for(lambda: _is_ready(port), 300)

    def spawn(self, name: str, program: str, *words: str) -> None:
        self.processes[name] = psutil.Popen(
            [str(BIN / program), *words], env=self.env, stdout=subprocess.DEVNULL, stderr=sys.stderr
        )

    def manage(self, *words: str) -> str:
        """The last line of its output."""
        command = [str(BIN / "gpuyard-server"), *words]
        return subprocess.check_output(command, env=self.env, text=True).splitlines()[-1]

    def stop(self) -> None:
        for process in self.processes.values():
            process.terminate()
        for process in self.processes.values():
            process.wait()


def _is_ready(port: int) -> bool:
    with suppress(httpx.TransportError):
        return httpx.get(f"http://127.0.0.1:{port}/healthz").is_success
    return False


@contextmanager
def deployment() -> Iterator[Deployment]:
    """Not started yet."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        urls = stack.enter_context(services.postgresql()), stack.enter_context(services.redis())
        site = Deployment(folder, *urls)
        stack.callback(site.stop)
        yield site
