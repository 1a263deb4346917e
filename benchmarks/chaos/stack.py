"""A production site of its own: PostgreSQL, Redis, two of each server process, and agents."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import httpx
import psutil

from benchmarks.chaos.disk import Disk
from benchmarks.chaos.parts import Part, Parts
from benchmarks.chaos.relay import Relay
from benchmarks.chaos.workload import GPUS_PER_NODE, LEDGER_VARIABLE

BIN = Path(sys.executable).parent
ROOT = Path(__file__).parents[2]
NODES = 4
START_WITHIN_S = 200
# The last node's agent is not root, and so has no cgroups to find its jobs' processes with.
NOT_ROOT = ("unshare", "--map-user=54321", "--map-group=54321")


class Stack:
    """`cleanup` ends all that it starts, jobs included."""

    def __init__(self, folder: Path, cleanup: ExitStack, **settings: str) -> None:
        self.folder, self._cleanup = folder, cleanup.enter_context(ExitStack())  # closed last
        self.ports = {name: _free_port() for name in ("postgresql", "redis", "web-1", "web-2")}
        self.disks: dict[str, Disk] = {}
        self.relays: dict[str, Relay] = {}
        self.url = self._relay().url
        self.tokens: dict[str, str] = {}
        self.env = {k: v for k, v in os.environ.items() if not k.startswith(("GPUYARD", "DJANGO"))}
        self.env |= {
            "DATABASE_URL": f"postgresql://gpuyard@127.0.0.1:{self.ports['postgresql']}/postgres",
            "REDIS_URL": f"redis://127.0.0.1:{self.ports['redis']}/0",
            "GPUYARD_DATA_DIR": str(folder / "data"),
            "GPUYARD_STOP_GRACE_S": "1",
            "GPUYARD_MIN_RUN_S": "1",
            "PYTHONDONTWRITEBYTECODE": "",  # compiling is half of each start
            **settings,
        }
        cleanup.callback(_end_jobs, folder)
        self.parts = cleanup.enter_context(closing(Parts(folder, self.env)))

    def mount_disks(self) -> None:
        """The portal's data folder and each node's state folder, so that they can be filled."""
        self.disks = {"portal": self._disk("data", 1024)}
        self.disks |= {f"n{n}": self._disk(f"n{n}", 64) for n in range(1, NODES + 1)}

    def start(self, copies: int = 2, nodes: int = NODES, wrapper: Sequence[object] = ()) -> None:
        """`wrapper` is put before the server's commands."""
        self._start_stores()
        people = [sys.executable, "-m", "benchmarks.chaos.people"]
        self.tokens = json.loads(subprocess.check_output(people, env=self.env, cwd=ROOT))
        server = (*wrapper, BIN / "gpuyard-server")
        for n in range(1, copies + 1):
            self.parts.add(f"web-{n}", Part([*server, "web", "--port", self.ports[f"web-{n}"]]))
            self.parts.add(f"worker-{n}", Part([*server, "worker"]))
            self.parts.add(f"beat-{n}", Part([*server, "beat"]))
        wait_for(self.is_up, "the portal")
        for n in range(1, nodes + 1):
            self._join(f"n{n}", as_root=n < NODES)
        wait_for(lambda: [n["state"] for n in self.nodes()] == ["online"] * nodes, "the agents")

    def is_up(self) -> bool:
        with suppress(httpx.TransportError):
            return httpx.get(f"{self.url}/healthz").is_success
        return False

    def has_database(self) -> bool:
        ready = [str(_postgresql("pg_isready")), "-q", "-d", self.env["DATABASE_URL"]]
        return subprocess.call(ready) == 0

    def rest(self, user: str = "admin") -> httpx.Client:
        headers = {"Authorization": f"Bearer {self.tokens[user]}"}
        return httpx.Client(base_url=f"{self.url}/api/v1/", headers=headers, timeout=30)

    def nodes(self) -> list[dict[str, object]]:
        with self.rest() as rest:
            return list(rest.get("nodes/").raise_for_status().json()["results"])

    def _start_stores(self) -> None:
        home, port = self.folder / "postgresql", self.ports["postgresql"]
        home.mkdir()
        shutil.chown(home, "nobody")
        create = [
            str(_postgresql("initdb")),
            "-D",
            ".",
            "-U",
            "gpuyard",
            "-A",
            "trust",
            "-E",
            "UTF8",
        ]
        subprocess.run(
            [*create, "--locale=C", "--no-sync"], user="nobody", cwd=home, capture_output=True
        ).check_returncode()
        serve = [_postgresql("postgres"), "-D", home, "-p", port, "-h", "127.0.0.1", "-k", home]
        self.parts.add("postgresql", Part(serve, account="nobody", kill_children=True))
        redis = ["redis-server", "--port", self.ports["redis"], "--bind", "127.0.0.1"]
        self.parts.add("redis", Part([*redis, "--save", ""]))
        wait_for(self.has_database, "PostgreSQL")

    def _join(self, name: str, as_root: bool) -> None:
        with self.rest() as rest:
            token = rest.post("join-tokens/", json={"trusted": not as_root}).json()["token"]
        self.relays[name] = self._relay()
        agent = [*(() if as_root else NOT_ROOT), str(BIN / "gpuyard-agent")]
        place = ["--state-dir", str(self.folder / name)]
        join = ["join", self.relays[name].url, token, "--name", name, "--cpus", "64", "--no-run"]
        made_up = ["--memory-gib", "64", "--simulate", f"a100:{GPUS_PER_NODE}:80"]
        subprocess.run(
            [*agent, *join, *made_up, *place], env=self.env, stdout=subprocess.DEVNULL, check=True
        )
        self.parts.add(f"agent-{name}", Part([*agent, "run", *place]))

    def _disk(self, name: str, size_mib: int) -> Disk:
        return self._cleanup.enter_context(closing(Disk(self.folder / name, size_mib)))

    def _relay(self) -> Relay:
        webs = [self.ports["web-1"], self.ports["web-2"]]
        return self._cleanup.enter_context(closing(Relay(webs)))


def processes_of(folder: Path) -> list[psutil.Process]:
    """This run's supervisors, and all that its jobs started."""
    return [
        process
        for process in psutil.process_iter(["cmdline", "environ"])
        if (process.info["environ"] or {}).get(LEDGER_VARIABLE) == str(folder / "ledger")
        or Path((process.info["cmdline"] or [""])[-1]).match(f"{folder}/*/workers/*")
    ]


def _end_jobs(folder: Path) -> None:
    for end in (psutil.Process.terminate, psutil.Process.kill):
        for process in (found := processes_of(folder)):
            with suppress(psutil.NoSuchProcess):
                end(process)
        psutil.wait_procs(found, timeout=5)


def wait_for(condition: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + START_WITHIN_S
    while time.monotonic() < deadline:
        with suppress(httpx.HTTPError):
            if condition():
                return
        time.sleep(0.3)
    raise TimeoutError(f"{what} did not come up")


def _free_port() -> int:
    """Below the ephemeral range, or a client could take it while its server is dead."""
    while True:
        port = 10_000 + int.from_bytes(os.urandom(2)) % 10_000
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def _postgresql(program: str) -> Path:
    debians = sorted(Path("/usr/lib/postgresql").glob(f"*/bin/{program}"))
    return debians[-1] if debians else Path(program)
