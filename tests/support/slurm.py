"""A private Slurm cluster: Debian's real daemons, with made-up GPUs. It needs root.

The daemons live in a network namespace that has only loopback, so clusters can share port numbers
and nothing outside can reach them. `Cluster.env` has a PATH whose Slurm commands enter it.
"""

import ctypes
import os
import select
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

SYSTEM_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"
COMMANDS = (
    *("sacct", "sacctmgr", "salloc", "sbatch", "scancel", "scontrol", "sinfo", "squeue", "srun"),
)
PROGRAMS = ("ip", "munged", "nsenter", "sbatch", "slurmctld", "slurmd", "unshare")
ACCOUNTING_PROGRAMS = ("mariadb-install-db", "mariadbd", "slurmdbd")
CONTROLLER_PORT, DATABASE_PORT, ACCOUNTING_PORT, FIRST_NODE_PORT = 6817, 3306, 6819, 7001
PROFILES: dict[str, dict[str, object]] = {
    "default": {},
    # Slurm at its quickest: it schedules at every event.
    "fast": {
        "SchedulerParameters": (
            "batch_sched_delay=0,sched_min_interval=0,sched_interval=1,bf_interval=1"
        ),
        "MinJobAge": 10,
        "SlurmctldDebug": "error",
        "SlurmdDebug": "error",
    },
}


@dataclass(frozen=True)
class Node:
    name: str
    gpu_type: str
    gpus: int = 4
    cpus: int = 64
    memory_mib: int = 512 << 10
    runs: bool = True  # without a slurmd it only stands in Slurm's lists
    shards: int = 0  # of each GPU


TWO_NODES = (Node("gpu1", "a100"), Node("gpu2", "v100"))
PARTITIONS = {"gpu": "Nodes=ALL Default=YES", "short": "Nodes=ALL MaxTime=60"}


def is_installed(programs: Sequence[str] = PROGRAMS) -> bool:
    return os.geteuid() == 0 and all(shutil.which(name, path=SYSTEM_PATH) for name in programs)


class Cluster:
    """`with Cluster() as slurm: slurm.run("sbatch", "--wrap", "true")`."""

    def __init__(
        self,
        nodes: Sequence[Node] = TWO_NODES,
        profile: str = "fast",
        accounting: bool = False,
        settings: Mapping[str, object] | None = None,
        partitions: Mapping[str, str] = PARTITIONS,
    ) -> None:
        """`accounting` adds slurmdbd and MariaDB, for sacct. `settings` go into slurm.conf."""
        self.nodes, self.accounting, self._partitions = nodes, accounting, partitions
        self._settings = {**PROFILES[profile], **(settings or {})}
        self._listeners: list[socket.socket] = []
        self._daemons: dict[str, subprocess.Popen[bytes]] = {}

    def __enter__(self) -> Self:
        # Short, since sockets lie in it; and open, since jobs of any account read slurm.conf.
        self.folder = Path(tempfile.mkdtemp(prefix="slurm-", dir="/tmp"))
        self.folder.chmod(0o755)
        self.work, self.conf = self.folder / "work", self.folder / "slurm.conf"
        self.env = {"PATH": f"{self.folder}/bin:{os.environ['PATH']}", "SLURM_CONF": str(self.conf)}
        self._namespace = ""
        try:
            self._start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        """Whatever is in the namespace was started from here, jobs included."""
        while pids := self._inhabitants():
            for pid in pids:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            time.sleep(0.02)
        for listener in self._listeners:
            listener.shutdown(socket.SHUT_RDWR)
            listener.close()
        for daemon in self._daemons.values():
            daemon.kill()
            daemon.wait()
        shutil.rmtree(self.folder, ignore_errors=True)

    def run(self, *words: object, stdin: str = "", check: bool = True) -> str:
        """A command inside the namespace, in the folder `work`. Returns its output."""
        done = subprocess.run(
            [*self.inside, *map(str, words)],
            env={"PATH": SYSTEM_PATH, "SLURM_CONF": str(self.conf)},
            cwd=self.work,
            input=stdin,
            capture_output=True,
            text=True,
        )
        if check and done.returncode:
            raise RuntimeError(f"{words[0]} exited with {done.returncode}: {done.stderr}")
        return done.stdout

    def sbatch(self, command: str, *flags: object) -> int:
        return int(self.run("sbatch", "--parsable", *flags, "--wrap", command))

    def kill_controller(self) -> None:
        """With SIGKILL, so it forgets what it had not saved."""
        controller = self._daemons.pop("slurmctld")
        controller.kill()
        controller.wait()

    def start_controller(self, forget_jobs: bool = False) -> None:
        for saved in self.folder.glob("state/job_state*") if forget_jobs else ():
            saved.unlink()
        self._spawn("slurmctld", "slurmctld", "-D")
        self._wait(lambda: self._listens(CONTROLLER_PORT))

    def forward(self, port: int) -> None:
        """Let what runs inside reach this port of the machine's own loopback."""
        with ThreadPoolExecutor(1) as thread:  # only that thread enters the namespace
            listener = thread.submit(self._listen_inside, port).result()
        self._listeners.append(listener)
        threading.Thread(target=_relay, args=(listener, port), daemon=True).start()

    def _listen_inside(self, port: int) -> socket.socket:
        with self.namespace_file.open() as namespace:
            if ctypes.CDLL(None).setns(namespace.fileno(), 0):
                raise OSError("cannot enter the namespace")
        return socket.create_server(("127.0.0.1", port))

    def logs(self) -> str:
        files = sorted(self.folder.glob("*.log"))
        return "\n".join(f"--- {path.name}\n{path.read_text()[-3000:]}" for path in files)

    def _start(self) -> None:
        for name in ("bin", "dev", "spool", "state", "work"):
            (self.folder / name).mkdir()
        self.work.chmod(0o1777)
        self._make_namespace()
        self._write_files()
        secret = self.folder / "munge.key"
        secret.touch(0o600)
        secret.write_bytes(os.urandom(128))
        files = {"socket": "sock", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        self._spawn(
            "munged", "munged", "-F", *(f"--{k}={self.folder}/munge.{v}" for k, v in files.items())
        )
        self._wait((self.folder / "munge.sock").exists)
        if self.accounting:
            self._start_accounting()
        self.start_controller()
        running = [node.name for node in self.nodes if node.runs]
        for name in running:
            (self.folder / "spool" / name).mkdir()
            self._spawn(f"slurmd-{name}", "slurmd", "-D", "-N", name)
        idle = ("sinfo", "--noheader", "--Node", "--format=%N:%T")
        self._wait(
            lambda: {f"{n}:idle" for n in running} <= {*self.run(*idle, check=False).split()}
        )

    def _make_namespace(self) -> None:
        """It lasts as long as the process that holds it, which ends with our end of its input."""
        holder = subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE)
        self._daemons["namespace"] = holder
        self.namespace_file = Path(f"/proc/{holder.pid}/ns/net")
        self._wait(lambda: self.namespace_file.readlink() != Path("/proc/self/ns/net").readlink())
        self._namespace = str(self.namespace_file.readlink())
        self.inside = ["/usr/bin/nsenter", f"--net={self.namespace_file}"]
        self.run("ip", "link", "set", "lo", "up")
        # Slurm resolves no address at all on a machine whose only one is 127.0.0.1.
        self.run("ip", "address", "add", "127.0.0.2/8", "dev", "lo")

    def _write_files(self) -> None:
        here, host = self.folder, socket.gethostname().partition(".")[0]
        for name in COMMANDS:
            (here / "bin" / name).write_text(
                f"#!/bin/bash\nexport SLURM_CONF={self.conf}\n"
                f'[ "$(/bin/readlink /proc/self/ns/net)" = "{self._namespace}" ] && '
                f'exec /usr/bin/{name} "$@"\nexec {" ".join(self.inside)} /usr/bin/{name} "$@"\n'
            )
            (here / "bin" / name).chmod(0o755)
        for index in range(max(node.gpus for node in self.nodes)):
            os.mknod(here / f"dev/nvidia{index}", 0o20666, os.makedev(1, 3))  # the null device
        alike = defaultdict(list)  # slurmctld reads the whole file for each node
        for node in (node for node in self.nodes if node.gpus):
            alike[f"Type={node.gpu_type} File={here}/dev/nvidia[0-{node.gpus - 1}]"].append(
                node.name
            )
        _write(
            here / "gres.conf",
            {},
            *(f"NodeName={','.join(v)} Name=gpu {k}" for k, v in alike.items()),
        )
        if self._release() >= "24":  # its slurmd would want systemd
            _write(here / "cgroup.conf", {"CgroupPlugin": "disabled"})
        machines = (
            f"NodeName={n.name} NodeHostname={host} NodeAddr=127.0.0.1 Port={port} Sockets=1 "
            f"CoresPerSocket={n.cpus} RealMemory={n.memory_mib} Feature={n.gpu_type}"
            + (f" Gres=gpu:{n.gpu_type}:{n.gpus}" if n.gpus else "")
            + (f",shard:{n.shards * n.gpus}" if n.shards else "")
            for port, n in enumerate(self.nodes, FIRST_NODE_PORT)
        )
        partitions = (f"PartitionName={name} {rest}" for name, rest in self._partitions.items())
        _write(self.conf, self._usual_settings(host) | self._settings, *machines, *partitions)

    def _release(self) -> str:
        self.conf.touch()
        return self.run("slurmctld", "-V").split()[-1]

    def _usual_settings(self, host: str) -> dict[str, object]:
        here = self.folder
        accounting: dict[str, object] = {
            "AccountingStorageType": "accounting_storage/slurmdbd",
            "AccountingStorageHost": "127.0.0.1",
            "AccountingStoragePort": ACCOUNTING_PORT,
            "AccountingStoragePass": f"{here}/munge.sock",
            "AccountingStorageTRES": ",".join(
                ["gres/gpu", *sorted({f"gres/gpu:{n.gpu_type}" for n in self.nodes if n.gpus})]
            ),
        }
        return {
            "ClusterName": "test",
            "SlurmctldHost": f"{host}(127.0.0.1)",
            "SlurmctldPort": CONTROLLER_PORT,
            "SlurmUser": "root",
            "AuthInfo": f"socket={here}/munge.sock",
            "StateSaveLocation": here / "state",
            "SlurmdSpoolDir": here / "spool/%n",
            "SlurmctldPidFile": here / "slurmctld.pid",
            "SlurmdPidFile": here / "slurmd-%n.pid",
            "MailProg": "/bin/true",
            "ProctrackType": "proctrack/linuxproc",
            "TaskPlugin": "task/none",
            "SelectType": "select/cons_tres",
            "SelectTypeParameters": "CR_Core_Memory",
            "DefMemPerCPU": 1024,
            "GresTypes": "gpu" + ",shard" * any(node.shards for node in self.nodes),
            "SlurmdParameters": "config_overrides",  # nodes claim more than the machine has
            "MaxJobCount": 50_000,
            **(accounting if self.accounting else {}),
        }

    def _start_accounting(self) -> None:
        here = self.folder
        own = ("--no-defaults", "--user=root", f"--datadir={here}/db", "--innodb-log-file-size=8M")
        self.run("mariadb-install-db", *own, "--auth-root-authentication-method=normal")
        self._spawn("mariadb", "mariadbd", *own, f"--socket={here}/db.sock", "--skip-grant-tables")
        self._wait(lambda: self._listens(DATABASE_PORT))
        settings = {
            "AuthInfo": f"socket={here}/munge.sock",
            "DbdHost": "localhost",
            "DbdPort": ACCOUNTING_PORT,
            "SlurmUser": "root",
            "StorageType": "accounting_storage/mysql",
            "StorageHost": "127.0.0.1",
            "StoragePort": DATABASE_PORT,
            "StorageUser": "root",
            "PidFile": here / "slurmdbd.pid",
        }
        _write(here / "slurmdbd.conf", settings)
        (here / "slurmdbd.conf").chmod(0o600)
        self._spawn("slurmdbd", "slurmdbd", "-D")
        self._wait(lambda: self._listens(ACCOUNTING_PORT))

    def _spawn(self, name: str, *words: str) -> None:
        with (self.folder / f"{name}.log").open("ab") as log:
            self._daemons[name] = subprocess.Popen(
                [*self.inside, "setpriv", "--pdeathsig=KILL", *words],  # even if we are killed
                env={"PATH": SYSTEM_PATH, "SLURM_CONF": str(self.conf)},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def _listens(self, port: int) -> bool:
        tables = Path(f"/proc/{self._daemons['namespace'].pid}/net").glob("tcp*")
        rows = (row.split() for table in tables for row in table.read_text().splitlines()[1:])
        return any(row[1].endswith(f":{port:04X}") and row[3] == "0A" for row in rows)

    def _wait(self, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + 120
        while not condition():
            dead = [name for name, daemon in self._daemons.items() if daemon.poll() is not None]
            if dead or time.monotonic() > deadline:
                raise RuntimeError(f"Slurm did not start; gone: {dead}\n{self.logs()}")
            time.sleep(0.05)

    def _inhabitants(self) -> list[int]:
        found = []
        for link in Path("/proc").glob("[0-9]*/ns") if self._namespace else ():
            with suppress(OSError):
                if str((link / "net").readlink()) == self._namespace:
                    found.append(int(link.parent.name))
        return found


def _relay(listener: socket.socket, port: int) -> None:
    def carry(inner: socket.socket) -> None:
        with suppress(OSError), inner, socket.create_connection(("127.0.0.1", port)) as outer:
            while True:
                for source in select.select([inner, outer], [], [])[0]:
                    if not (data := source.recv(1 << 16)):
                        return
                    (outer if source is inner else inner).sendall(data)

    with suppress(OSError):
        while True:
            threading.Thread(target=carry, args=(listener.accept()[0],), daemon=True).start()


def _write(path: Path, settings: Mapping[str, object], *lines: str) -> None:
    path.write_text(
        "".join(f"{line}\n" for line in (*(f"{k}={v}" for k, v in settings.items()), *lines))
    )
