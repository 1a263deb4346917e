"""gpuyard and Slurm at its quickest, one after the other on the same two simulated nodes.

    python -m benchmarks.beside_slurm

It needs root, PostgreSQL, Redis and Slurm's daemons. Times are the jobs' own readings of the clock.
"""

import ctypes
import os
import random
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Protocol

import httpx

from benchmarks.deployment import BIN, Deployment, deployment
from gpuyard import Client
from tests.support import slurm
from tests.support.waiting import wait_for

SAMPLES, TRIVIAL_JOBS, QUEUED_JOBS = 30, 300, 10_000
LISTED_JOBS = 50  # as many as `gpuyard jobs` shows
SETTLE_S = 10  # for the work that follows a cancel
TYPES, GPUS = ("a100", "v100"), 4
CLONE_NEWNET = 0x40000000


class Contender(Protocol):
    def submit(self, command: str, gpus: int = 1, gpu_type: str = "") -> None: ...

    def submit_many(self, commands: list[str]) -> None: ...

    def list_queue(self) -> None: ...

    def run_listing_command(self) -> None: ...

    def cancel_queued(self) -> None: ...


class Slurm:
    def __init__(self, cluster: slurm.Cluster) -> None:
        self._env = {"SLURM_CONF": str(cluster.conf), "PATH": slurm.SYSTEM_PATH}
        self._work = cluster.work

    def submit(self, command: str, gpus: int = 1, gpu_type: str = "") -> None:
        gres = ":".join(filter(None, ["gpu", gpu_type, str(gpus)]))
        self._run("sbatch", f"--gres={gres}", input=f"#!/bin/bash\n{command}".encode())

    def submit_many(self, commands: list[str]) -> None:
        """Slurm takes distinct jobs one at a time."""
        for command in commands:
            self.submit(command)

    def list_queue(self) -> None:
        self._run("squeue")

    def run_listing_command(self) -> None:
        self._run("squeue")

    def cancel_queued(self) -> None:
        self._run("scancel", "--state=PENDING", f"--user={os.getuid()}")
        wait_for(lambda: not self._run("squeue", "--noheader", "--states=PENDING"), 300)

    def _run(self, program: str, *words: str, input: bytes = b"") -> bytes:
        command = [f"/usr/bin/{program}", *words]
        return subprocess.run(
            command, env=self._env, cwd=self._work, input=input, check=True, capture_output=True
        ).stdout


class Gpuyard:
    def __init__(self, site: Deployment) -> None:
        site.manage("adduser", "bench", "--admin", "--unix-account", "nobody")
        token = site.manage("token", "bench")
        self._client = Client(site.url, token)
        self._env = site.env | {"GPUYARD_URL": site.url, "GPUYARD_TOKEN": token}
        self._http = httpx.Client(
            base_url=f"{site.url}/api/v1/", headers={"Authorization": f"Bearer {token}"}
        )
        for kind in TYPES:
            invitation = self._http.post("join-tokens/", json={}).json()["token"]
            options = f"--name={kind}", f"--simulate={kind}:{GPUS}:80", "--cpus=64"
            state = f"--state-dir={site.folder / kind}"
            site.spawn(kind, "gpuyard-agent", "join", site.url, invitation, *options, state)
        wait_for(lambda: [n["state"] for n in self._client.nodes()] == ["online"] * len(TYPES))

    def submit(self, command: str, gpus: int = 1, gpu_type: str = "") -> None:
        types = [gpu_type] if gpu_type else []
        self._client.submit(command, gpus=gpus, gpu_types=types, workdir="/tmp")

    def submit_many(self, commands: list[str]) -> None:
        self._client.submit_many(commands, gpus=1, workdir="/tmp")

    def list_queue(self) -> None:
        self._http.get("jobs/", params={"state": "queued"}).raise_for_status().json()

    def run_listing_command(self) -> None:
        subprocess.run([BIN / "gpuyard", "jobs"], env=self._env, check=True, capture_output=True)

    def cancel_queued(self) -> None:
        self._client.cancel(state="queued")


class Ledger:
    """A file in which jobs note the time."""

    def __init__(self, path: Path) -> None:
        self.path, self.stamp = path, f"echo $EPOCHREALTIME >> {path}"
        path.touch()
        path.chmod(0o666)

    def times(self, count: int) -> list[float]:
        while len(lines := self.path.read_text().split()) < count:
            time.sleep(0.1)
        return sorted(map(float, lines))


def start_delay_s(side: Contender, ledger: Ledger) -> float:
    sent = []
    for number in range(1, SAMPLES + 1):
        time.sleep(random.uniform(0.5, 1.5))  # so as not to fall in step with a timer
        sent.append(time.time())
        side.submit(ledger.stamp)
        ledger.times(number)
    return median(start - at for start, at in zip(ledger.times(SAMPLES), sent, strict=True))


def handover_s(side: Contender, ledger: Ledger) -> float:
    for _ in range(SAMPLES + 1):
        pause = f"sleep {random.uniform(0.2, 1.2):.2f}"
        side.submit(f"{ledger.stamp}; {pause}; {ledger.stamp}", GPUS, TYPES[0])
    times = ledger.times(2 * (SAMPLES + 1))
    return median([start - end for end, start in pairwise(times)][1::2])


def trivial_jobs_s(side: Contender, ledger: Ledger) -> float:
    began = time.time()
    for _ in range(TRIVIAL_JOBS):
        side.submit(ledger.stamp)
    return ledger.times(TRIVIAL_JOBS)[-1] - began


def short_listing_command_s(side: Contender, ledger: Ledger) -> float:
    """It fills the cluster, so that these jobs and all later ones stay in the queue."""
    for kind in TYPES:
        side.submit(f"{ledger.stamp}; while [ -e {ledger.path} ]; do sleep 1; done", GPUS, kind)
    ledger.times(len(TYPES))
    for _ in range(LISTED_JOBS - len(TYPES)):
        side.submit("true")
    return _median_s(side.run_listing_command)


def submissions_a_second(side: Contender, _: Ledger) -> float:
    _empty_the_queue(side)
    began = time.time()
    for _job in range(QUEUED_JOBS):
        side.submit("true")
    return QUEUED_JOBS / (time.time() - began)


def listing_s(side: Contender, _: Ledger) -> float:
    return _median_s(side.list_queue)


def long_listing_command_s(side: Contender, _: Ledger) -> float:
    return _median_s(side.run_listing_command)


def distinct_jobs_a_second(side: Contender, _: Ledger) -> float:
    _empty_the_queue(side)
    began = time.time()
    side.submit_many([f"echo {number}" for number in range(QUEUED_JOBS)])
    return QUEUED_JOBS / (time.time() - began)


def _empty_the_queue(side: Contender) -> None:
    side.cancel_queued()
    time.sleep(SETTLE_S)


def _median_s(work: Callable[[], None]) -> float:
    took = []
    for _ in range(SAMPLES):
        time.sleep(random.uniform(0.1, 0.3))
        began = time.time()
        work()
        took.append(time.time() - began)
    return median(took)


TRIALS: dict[str, Callable[[Contender, Ledger], float]] = {
    "Submit to process start, median (s)": start_delay_s,
    "One job's end to the next one's start, median (s)": handover_s,
    f"{TRIVIAL_JOBS} trivial jobs on {GPUS * len(TYPES)} GPUs (s)": trivial_jobs_s,
    f"`gpuyard jobs` or `squeue` as a process, {LISTED_JOBS} jobs (s)": short_listing_command_s,
    "Submissions a second, one client": submissions_a_second,
    f"First page of a queue of {QUEUED_JOBS:,}, median (s)": listing_s,
    "The same commands, which show 50 of that queue and all of it (s)": long_listing_command_s,
    "Distinct jobs a second, with `submit_many` or a loop of `sbatch`": distinct_jobs_a_second,
}


def measure(side: Contender, folder: Path) -> list[float]:
    figures = []
    for trial in TRIALS.values():
        figures.append(trial(side, Ledger(folder / f"{type(side).__name__}-{trial.__name__}")))
        time.sleep(2)  # the last jobs are cleared away
    return figures


@contextmanager
def entered(namespace: Path) -> Iterator[None]:
    """So that Slurm's commands need no wrapper, which would count against them."""

    def enter(descriptor: int) -> None:
        if ctypes.CDLL(None, use_errno=True).setns(descriptor, CLONE_NEWNET):
            raise OSError(os.strerror(ctypes.get_errno()))

    with open("/proc/self/ns/net") as home, open(namespace) as away:
        enter(away.fileno())
        try:
            yield
        finally:
            enter(home.fileno())


@contextmanager
def shared_folder() -> Iterator[Path]:
    """The jobs that fill the cluster end once it is gone."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        yield Path(folder)


def main() -> None:
    with slurm.Cluster() as cluster, entered(cluster.namespace_file), shared_folder() as folder:
        theirs = measure(Slurm(cluster), folder)
    with shared_folder() as folder, deployment() as site:
        site.start()
        ours = measure(Gpuyard(site), folder)
    print("| | Slurm | gpuyard | Ratio |\n|---|---|---|---|")
    for name, their, our in zip(TRIALS, theirs, ours, strict=True):
        print(f"| {name} | {their:.4g} | {our:.4g} | {our / their:.2f} |")


if __name__ == "__main__":
    main()
