"""A production site of its own: PostgreSQL, Redis, two of each server process, and agents."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import httpx
import psutil

from benchmarks.chaos.disk import Disk
from benchmarks.chaos.parts import Part, Parts
from benchmarks.chaos.relay import Relay
from benchmarks.chaos.tick_cutter import TickCutter
from benchmarks.chaos.workload import CARD_GIB, GPUS_PER_NODE, LEDGER_VARIABLE
from tests.releases.rehearse import install

BIN = Path(sys.executable).parent
ROOT = Path(__file__).parents[2]
NODES = 4
PORTAL = "portal"  # the name of its machine
START_WITHIN_S = 200
# The last node's agent is not root, and so has no cgroups to find its jobs' processes with.
NOT_ROOT = ("unshare", "--map-user=54321", "--map-group=54321")


class Stack:
    """`cleanup` ends all that it starts, jobs included."""

    def __init__(self, folder: Path, cleanup: ExitStack, **settings: str) -> None:
        self.folder, self._cleanup = folder, cleanup.enter_context(ExitStack())  # closed last
        self.ports = {name: self._port() for name in ("postgresql", "redis", "web-1", "web-2")}
        self.release = ""
        self.cutter: TickCutter | None = None
        self.disks: dict[str, Disk] = {}
        self.relays: dict[str, Relay] = {}
        self.url = self._relay().url
        self.tokens: dict[str, str] = {}
        self.env = {k: v for k, v in os.environ.items() if not k.startswith(("GPUYARD", "DJANGO"))}
        self.env |= {
            "DATABASE_URL": _database_url(self.ports["postgresql"]),
            "REDIS_URL": f"redis://127.0.0.1:{self.ports['redis']}/0",
            "GPUYARD_DATA_DIR": str(folder / "data"),
            "GPUYARD_STOP_GRACE_S": "1",
            "GPUYARD_MIN_RUN_S": "1",
            "PYTHONDONTWRITEBYTECODE": "",  # compiling is half of each start
            **settings,
        }
        cleanup.callback(_end_jobs, folder)
        self.parts = cleanup.enter_context(closing(Parts(folder, self.env)))

    def mount_disks(self, jobs: int = 200) -> None:
        """The portal's data folder, PostgreSQL's and each node's, so that they can be filled."""
        self.disks = {PORTAL: self._disk("data", 256 + jobs // 3)}
        self.disks["postgresql"] = self._disk("postgresql", 192 + jobs // 20)
        self.disks |= {f"n{n}": self._disk(f"n{n}", 64) for n in range(1, NODES + 1)}

    def copy_disks(self, target: Path) -> None:
        """They go with the site. The database is copied as a dump."""
        target.mkdir()
        folders = [disk.folder for name, disk in self.disks.items() if name != "postgresql"]
        subprocess.run(["cp", "-a", *folders, target], check=False)
        dump = [
            str(_postgresql("pg_dump")),
            "-f",
            f"{target}/database.sql",
            self.env["DATABASE_URL"],
        ]
        subprocess.run(dump, check=False)

    def relay_ticks(self) -> TickCutter:
        """Before the start: the workers then reach PostgreSQL through it."""
        cutter = TickCutter(self.ports["postgresql"], self.env["DATABASE_URL"])
        self.cutter = self._cleanup.enter_context(closing(cutter))
        return cutter

    def start(
        self, copies: int = 2, nodes: int = NODES, wrapper: Sequence[object] = (), release: str = ""
    ) -> None:
        """`wrapper` is put before the server's commands. `release` is a commit to start with."""
        self.release, names = release, [f"n{n}" for n in range(1, nodes + 1)]
        for machine in (PORTAL, *names) if release else ():
            self.install(machine, release)
        self._start_stores()
        self._add_people()
        server = (*wrapper, *self.program(PORTAL, "gpuyard-server"))
        relayed = ["env", f"DATABASE_URL={_database_url(self.cutter.port)}"] if self.cutter else []
        for n in range(1, copies + 1):
            self.parts.add(f"web-{n}", Part([*server, "web", "--port", self.ports[f"web-{n}"]]))
            self.parts.add(f"worker-{n}", Part([*relayed, *server, "worker"]))
            self.parts.add(f"beat-{n}", Part([*server, "beat"]))
        wait_for(self.is_up, "the portal")
        for number, name in enumerate(names, 1):
            self._join(name, as_root=number < NODES)
        wait_for(lambda: [n["state"] for n in self.nodes()] == ["online"] * nodes, "the agents")

    def install(self, machine: str, commit: str | None = None) -> None:
        """In place of the code that the machine had. By default, this working tree."""
        install(self._code(machine), commit)

    def program(self, machine: str, name: str) -> list[str]:
        if not self.release:
            return [str(BIN / name)]
        code = self._code(machine)
        return ["env", f"PYTHONPATH={code}:{code}/client", str(code / "bin" / name)]

    @contextmanager
    def full_database_disk(self) -> Iterator[None]:
        """Without room for its write-ahead log, PostgreSQL exits, and cannot start."""
        with self.parts.dying("postgresql"):
            self.disks["postgresql"].fill()
            try:
                yield
            finally:
                self.disks["postgresql"].free()
                wait_for(self.has_database, "PostgreSQL")

    def is_up(self) -> bool:
        with suppress(httpx.TransportError):
            return httpx.get(f"{self.url}/healthz").is_success
        return False

    def has_database(self) -> bool:
        ready = [str(_postgresql("pg_isready")), "-q", "-d", self.env["DATABASE_URL"]]
        return subprocess.call(ready) == 0

    def rest(self, user: str = "admin", timeout_s: float = 30) -> httpx.Client:
        headers = {"Authorization": f"Bearer {self.tokens[user]}"}
        return httpx.Client(base_url=f"{self.url}/api/v1/", headers=headers, timeout=timeout_s)

    def nodes(self) -> list[dict[str, object]]:
        with self.rest() as rest:
            return list(rest.get("nodes/").raise_for_status().json()["results"])

    def _start_stores(self) -> None:
        home, port = self.folder / "postgresql", self.ports["postgresql"]
        home.mkdir(exist_ok=True)
        shutil.chown(home, "nobody")
        create = [str(_postgresql("initdb")), "-D.", "-Ugpuyard", "-Atrust", "-EUTF8", "--locale=C"]
        if self.disks:
            create.append("--wal-segsize=1")  # so that a full disk soon stops the log too
        subprocess.run(
            [*create, "--no-sync"], user="nobody", cwd=home, capture_output=True, check=True
        )
        serve = [_postgresql("postgres"), "-D", home, "-p", port, "-h", "127.0.0.1", "-k", home]
        part = Part(serve, account="nobody", has_children=True, stop_signal=signal.SIGINT)
        self.parts.add("postgresql", part)
        redis = ["redis-server", "--port", self.ports["redis"], "--bind", "127.0.0.1"]
        self.parts.add("redis", Part([*redis, "--save", ""]))
        wait_for(self.has_database, "PostgreSQL")

    def _add_people(self) -> None:
        """By the script of the commit that runs, since it calls the portal's own code."""
        code = self._code(PORTAL) if self.release else ROOT
        if self.release:
            packed = subprocess.check_output(
                ["git", "archive", self.release, "benchmarks"], cwd=ROOT
            )
            subprocess.run(["tar", "-x"], input=packed, cwd=code, check=True)
        people = [sys.executable, "-m", "benchmarks.chaos.people"]
        env = self.env | {"PYTHONPATH": f"{code}/client"}
        self.tokens = json.loads(subprocess.check_output(people, env=env, cwd=code))

    def _join(self, name: str, as_root: bool) -> None:
        with self.rest() as rest:
            token = rest.post("join-tokens/", json={"trusted": not as_root}).json()["token"]
        self.relays[name] = self._relay()
        agent = [*(() if as_root else NOT_ROOT), *self.program(name, "gpuyard-agent")]
        place = ["--state-dir", str(self.folder / name)]
        join = ["join", self.relays[name].url, token, "--name", name, "--cpus", "64", "--no-run"]
        made_up = ["--memory-gib", "64", "--simulate", f"a100:{GPUS_PER_NODE}:{CARD_GIB}"]
        subprocess.run(
            [*agent, *join, *made_up, *place], env=self.env, stdout=subprocess.DEVNULL, check=True
        )
        self.parts.add(f"agent-{name}", Part([*agent, "run", *place]))

    def _code(self, machine: str) -> Path:
        return self.folder / "code" / machine

    def _port(self) -> int:
        """Bound but not listening: its server can share it, and nobody else is given it."""
        keeper = self._cleanup.enter_context(socket.socket())
        keeper.bind(("127.0.0.1", 0))
        keeper.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        return int(keeper.getsockname()[1])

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


def _database_url(port: int) -> str:
    return f"postgresql://gpuyard@127.0.0.1:{port}/postgres"


def _postgresql(program: str) -> Path:
    debians = sorted(Path("/usr/lib/postgresql").glob(f"*/bin/{program}"))
    return debians[-1] if debians else Path(program)
