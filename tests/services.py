"""Run a command with a throw-away PostgreSQL and Redis: python -m tests.services COMMAND..."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.support.waiting import free_port, is_listening, wait_for


def find(program, package):
    found = sorted(Path("/usr/lib/postgresql").glob(f"*/bin/{program}")) or [shutil.which(program)]
    return found[-1] or sys.exit(f"{program} is missing; install {package}")


@contextmanager
def running(command, stop_with, **options):
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, **options) as process:
        try:
            yield process
        finally:
            process.send_signal(stop_with)


@contextmanager
def postgresql() -> Iterator[str]:
    initdb, postgres, ready = (find(n, "PostgreSQL") for n in ("initdb", "postgres", "pg_isready"))
    port = free_port()
    with tempfile.TemporaryDirectory() as folder:
        options = {"cwd": folder}
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root
            options["user"] = "nobody"
            shutil.chown(folder, "nobody")
        create = [initdb, "-D", "db", "-U", "gpuyard", "-A", "trust", "-E", "UTF8", "--locale=C"]
        subprocess.run(create, check=True, stdout=subprocess.DEVNULL, **options)
        serve = [postgres, "-D", "db", "-p", str(port), "-h", "127.0.0.1", "-k", folder]
        with running(serve, signal.SIGINT, stderr=subprocess.DEVNULL, **options):
            wait_for(lambda: subprocess.call([ready, "-q", "-h", folder, "-p", str(port)]) == 0)
            yield f"postgresql://gpuyard@127.0.0.1:{port}/postgres"


@contextmanager
def redis(port: int | None = None) -> Iterator[str]:
    port = port or free_port()
    serve = [find("redis-server", "Redis"), "--port", str(port), "--bind", "127.0.0.1"]
    with running([*serve, "--save", "", "--databases", "1024"], signal.SIGKILL):
        wait_for(lambda: is_listening(port))
        yield f"redis://127.0.0.1:{port}/0"


if __name__ == "__main__":
    with ExitStack() as stack:
        os.environ["TEST_DATABASE_URL"] = stack.enter_context(postgresql())
        os.environ["TEST_REDIS_URL"] = stack.enter_context(redis())
        sys.exit(subprocess.call(sys.argv[1:]))
