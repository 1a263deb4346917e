"""Confine a worker with cgroups, v1 or v2, as far as the node allows."""

import os
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from agents.supervisor import device_filter, scopes

NVIDIA_MAJOR = 195
CPU_PERIOD_US = 100_000
# What can be enforced, and the controller that does it.
CONTROLLERS = {
    "processes": "",
    "memory": "memory",
    "cpus": "cpu",
    "cpuset": "cpuset",
    "gpus": "devices",
}
# NVIDIA's driver tells cgroups apart by one of these.
GPU_MEMORY_CONTROLLERS = ("dmem", "misc")
LIMIT_GPU_WITHIN_S = 30


class Cgroup:
    """One worker's folders. `parents` says in which hierarchy each thing is enforced."""

    def __init__(self, key: str, parents: Mapping[str, str]) -> None:
        self._key, self._has_scope = key, str(scopes.SLICE) in parents.values()
        self.folders = {
            what: scopes.job_folder(key) if self._has_scope else Path(parent, f"gpuyard-{key}")
            for what, parent in parents.items()
        }

    def start_scope(self, pid: int) -> None:
        """The supervisor moves into it. That comes first, where the node has systemd."""
        if self._has_scope:
            scopes.start(self._key, pid)

    def create(
        self, cpus: int, memory_mib: int, hidden_minors: Sequence[int], cpuset: Sequence[int] = ()
    ) -> None:
        """A job with CPUs of its own gets no quota, which would only stall its threads."""
        for what, folder in self.folders.items():
            _enable(folder.parent, CONTROLLERS[what])
            folder.mkdir(exist_ok=True)
            if what == "memory":
                _limit_memory(folder, memory_mib << 20)
            elif what == "cpus" and not cpuset:
                _limit_cpus(folder, cpus)
            elif what == "cpuset":
                _pin(folder, cpuset)
            elif what == "gpus":
                _hide_gpus(folder, hidden_minors)

    def limit_gpu_memory(self, command: Sequence[str]) -> bool:
        """Whether the command, given our folder, got the driver to limit it."""
        folder = self.folders["processes"]
        try:
            for parent in filter(_is_v2, reversed(folder.parents)):
                for controller in GPU_MEMORY_CONTROLLERS:
                    _enable(parent, controller)
            nothing = subprocess.DEVNULL
            child = subprocess.Popen([*command, str(folder)], stdin=nothing, stderr=nothing)
        except OSError:
            return False
        try:
            return child.wait(LIMIT_GPU_WITHIN_S) == 0
        except subprocess.TimeoutExpired:
            child.kill()  # with no wait: one that is stuck in the driver ignores it
            return False

    def join(self) -> None:
        for folder in set(self.folders.values()):
            _write(folder / "cgroup.procs", os.getpid())

    def pids(self) -> set[int]:
        found: set[int] = set()
        for folder in set(self.folders.values()):
            with suppress(OSError):
                found.update(map(int, (folder / "cgroup.procs").read_text().split()))
        return found - {0}  # 0 stands for a process in another PID namespace

    def kill(self) -> None:
        """All at once, which a forking process cannot outrun. Needs v2 and Linux 5.14."""
        if folder := self.folders.get("processes"):
            with suppress(OSError):
                _write(folder / "cgroup.kill", 1)

    def ran_out_of_memory(self) -> bool:
        folder = self.folders.get("memory")
        if folder is None:
            return False
        with suppress(OSError):
            events = folder / ("memory.events" if _is_v2(folder) else "memory.oom_control")
            counts = dict(line.split() for line in events.read_text().splitlines())
            return counts.get("oom_kill", "0") != "0"
        return False

    def remove(self) -> None:
        for folder in self.folders.values():
            with suppress(OSError):
                folder.rmdir()


def probe() -> dict[str, str]:
    """Where each thing can be enforced, found by trying it on an empty cgroup."""
    key = _trial_key()
    if os.geteuid() == 0 and scopes.are_available():
        with suppress(OSError), subprocess.Popen("cat", stdin=subprocess.PIPE) as stand_in:
            scopes.start(key, stand_in.pid)
            return _try_each(key, lambda _: [scopes.SLICE])
    return _try_each(key, candidates)


@contextmanager
def empty(parent: str) -> Iterator[Cgroup]:
    """One like a job's, to try something on."""
    trial = Cgroup(_trial_key(), {"processes": parent})
    with subprocess.Popen("cat", stdin=subprocess.PIPE) as stand_in:
        trial.start_scope(stand_in.pid)
        try:
            trial.create(cpus=1, memory_mib=1024, hidden_minors=[])
            yield trial
        finally:
            trial.remove()


def _trial_key() -> str:
    return f"probe-{os.getpid()}-{os.urandom(4).hex()}"


def _try_each(key: str, places: Callable[[str], list[Path]]) -> dict[str, str]:
    found = {}
    for what, controller in CONTROLLERS.items():
        for parent in places(controller):
            trial = Cgroup(key, {what: str(parent)})
            try:
                trial.create(cpus=1, memory_mib=1024, hidden_minors=[0])
            except OSError:
                continue
            finally:
                trial.remove()
            found[what] = str(parent)
            break
    return found


def candidates(controller: str) -> list[Path]:
    """Without a scope: under our own cgroup on v1. At the top on v2, where ours is a leaf."""
    own = {}
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, names, path = line.split(":", 2)
            own.update(dict.fromkeys(names.split(","), path))
    v1, v2 = [], []
    for line in Path("/proc/self/mountinfo").read_text().splitlines():
        mount, _, filesystem = line.partition(" - ")
        root, point = mount.split()[3:5]
        kind, options = filesystem.split()[0], filesystem.split()[-1].split(",")
        if kind == "cgroup2":
            v2.append(Path(point))
        elif kind == "cgroup" and controller in options and controller in own:
            v1.append(Path(point, os.path.relpath(own[controller], root)))
    return v1 + v2


def _enable(parent: Path, controller: str) -> None:
    if _is_v2(parent) and controller in (parent / "cgroup.controllers").read_text().split():
        subtree = parent / "cgroup.subtree_control"
        if controller not in subtree.read_text().split():
            _write(subtree, f"+{controller}")


def _limit_memory(folder: Path, limit: int) -> None:
    v2 = _is_v2(folder)
    _write(folder / ("memory.max" if v2 else "memory.limit_in_bytes"), limit)
    with suppress(FileNotFoundError):  # no swap accounting
        _write(
            folder / ("memory.swap.max" if v2 else "memory.memsw.limit_in_bytes"),
            0 if v2 else limit,
        )


def _limit_cpus(folder: Path, cpus: int) -> None:
    quota = min(cpus, os.cpu_count() or cpus) * CPU_PERIOD_US
    if _is_v2(folder):
        _write(folder / "cpu.max", f"{quota} {CPU_PERIOD_US}")
        return
    # v1 refuses a quota above the parent's, which then is the tighter limit anyway.
    ceiling, period = (
        int((folder.parent / f"cpu.cfs_{n}_us").read_text()) for n in ("quota", "period")
    )
    if ceiling < 0 or quota * period < ceiling * CPU_PERIOD_US:
        _write(folder / "cpu.cfs_quota_us", quota)


def _pin(folder: Path, cpus: Sequence[int]) -> None:
    """None means all. Memory may lie anywhere, but Linux takes it near the CPU first."""
    listed = ",".join(map(str, cpus))
    if not _is_v2(folder):  # there a new cpuset is empty, and inherits nothing
        _write(folder / "cpuset.mems", (folder.parent / "cpuset.mems").read_text())
        listed = listed or (folder.parent / "cpuset.cpus").read_text()
    _write(folder / "cpuset.cpus", listed or "\n")


def _hide_gpus(folder: Path, minors: Sequence[int]) -> None:
    if _is_v2(folder):
        device_filter.deny(folder, NVIDIA_MAJOR, minors)
        return
    for minor in minors:
        _write(folder / "devices.deny", f"c {NVIDIA_MAJOR}:{minor} rwm")


def _is_v2(folder: Path) -> bool:
    return (folder / "cgroup.controllers").exists()


def _write(control: Path, value: object) -> None:
    """Never creates the file: a missing one means that the controller is not there."""
    descriptor = os.open(control, os.O_WRONLY)
    try:
        os.write(descriptor, str(value).encode())
    finally:
        os.close(descriptor)
