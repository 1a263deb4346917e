"""Real jobs on one card, watched through the real pynvml and a stub of NVIDIA's library."""

import asyncio
import os
import signal
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from agents.node import gpu_shares, share_watchdog
from agents.node.devices.real import NvmlBackend
from agents.node.devices.simulated import SimulatedBackend
from agents.node.orders import Rules, order_for
from agents.node.share_watchdog import ShareWatchdog
from agents.protocol import messages
from agents.protocol.messages import GpuProcess, Sample, ShareUse
from agents.supervisor import cgroups
from tests.agents.conftest import launch
from tests.support.nvml import StubDriver
from tests.support.site import gate
from tests.support.waiting import wait_for

SHARE = {"gpus": ("GPU-A",), "gpu_memory_mib": 1000}


@pytest.fixture
def driver(tmp_path, monkeypatch):
    stub = StubDriver(tmp_path / "driver")
    for name, value in stub.env.items():
        monkeypatch.setenv(name, value)
    # Supervisors are forked from a process that an earlier test may have started.
    settings = (f"{name}={value}" for name, value in stub.env.items())
    monkeypatch.setattr(gpu_shares, "LIMIT_PROGRAM", ("env", *settings, *gpu_shares.LIMIT_PROGRAM))
    stub.card("GPU-A", utilization=90)
    return stub


async def until(condition):
    async with asyncio.timeout(120):
        while not (value := condition()):
            await asyncio.sleep(0.05)
    return value


def watchdog_of(node, backend):
    return ShareWatchdog(backend, node.folder, node.workers.live_orders, node.rules.cgroup_parents)


async def watching(node):
    await (backend := NvmlBackend()).start()
    watchdog = watchdog_of(node, backend)
    await until(lambda: any(not device.not_ready for device in watchdog.read().devices))
    node.reading = watchdog.read()
    return watchdog


@pytest.mark.needs("compiler")
def test_a_job_over_its_share_is_stopped_and_its_neighbours_run_on(node, driver, tmp_path):
    async def scenario():
        watchdog = await watching(node)
        task = asyncio.create_task(watchdog.run())  # and no portal is there
        orphan = f"(setsid env -i sh -c '{driver.use(1, 500, 5, '$$')}; exec sleep 99' &)"
        grows = f"{orphan}; {driver.use(1, 500, 20)}; {gate(tmp_path / 'go')}; {driver.use(1, 501)}"
        greedy = node.start(f"trap '' TERM; {grows}; sleep 99", grace_s=99, **SHARE)
        busy = node.start(f"{driver.use(1, 900, 60)}; sleep 99", **SHARE)
        idle = node.start(f"{driver.use(1, 300)}; sleep 99", **SHARE)
        unknown = node.start(f"{driver.use(1, -1)}; sleep 99", **SHARE)
        with (driver.folder / "1/users").open("a") as users:
            print(os.getpid(), 5000, 5, file=users)
        figures = {greedy: (25, 1000), busy: (60, 900), idle: (0, 300), unknown: (0, None)}
        uses = {k: ShareUse(utilization=u, memory_used_mib=mib) for k, (u, mib) in figures.items()}
        await until(lambda: watchdog.read().shares == uses)
        listed = await until(
            lambda: len(p := watchdog.read().samples["GPU-A"].processes) == 6 and p
        )
        assert [process.pid for process in listed if process.is_outside] == [os.getpid()]
        assert not node.report(greedy).ending_at, "its whole share is its own"
        assert watchdog.enforced == (messages.SHARES_BY_WATCHDOG,)

        (tmp_path / "go").touch()
        await until(lambda: node.report(greedy).ended_at)
        task.cancel()
        ended = node.report(greedy)
        assert (ended.cause, ended.over_share_mib) == ("gpu_memory", 1001)
        assert (ended.share_kept_by, ended.exit_code) == ("watchdog", 128 + signal.SIGKILL)
        assert [node.report(key).ending_at for key in (busy, idle, unknown)] == [None] * 3

    asyncio.run(scenario())


@pytest.mark.needs("compiler", "root")
def test_the_driver_limits_a_job_before_it_starts_and_the_watchdog_stays_behind_it(node, driver):
    async def scenario():
        watchdog = await watching(node)
        await until(lambda: messages.SHARES_BY_DRIVER in watchdog.enforced)
        limits = driver.folder / "1/limits"
        key = node.start(f"tail -1 {limits}; unshare --pid --fork sleep 99", **SHARE)
        folder, soft, hard = (await until(lambda: node.output(key))).decode().split()
        assert (Path(folder).name, int(soft), int(hard)) == (f"gpuyard-{key}", *[1000 << 20] * 2)

        supervisor = psutil.Process(node.supervisor(key))
        (inside,) = await until(
            lambda: [p for p in supervisor.children(True) if p.name() == "sleep"]
        )
        driver.set(1, users=f"{inside.pid} 2000 0\n")
        await until(lambda: watchdog.read() and node.report(key).ended_at)
        assert (node.report(key).share_kept_by, node.report(key).over_share_mib) == ("driver", 2000)

        limits.unlink()
        assert node.run("true", **SHARE)[0].share_kept_by == "watchdog"

    driver.set(1, limits="")
    parents = {"processes": cgroups.probe()["processes"]}
    node.rules = Rules("n", parents, as_own_account=True)
    node.restart()
    asyncio.run(scenario())


@pytest.mark.needs("compiler")
def test_a_node_says_when_it_cannot_watch_or_share(node, driver):
    async def scenario():
        watchdog = await watching(node)
        assert watchdog.enforced == ()
        assert messages.GPU_SHARES not in share_watchdog.offered(messages.FEATURES, node.reading)

    driver.set(1, compute_mode=3, users=f"{os.getpid()} -1 -1\n")
    asyncio.run(scenario())


def test_only_what_is_known_of_a_jobs_own_processes_counts(node):
    key = node.start("sleep 99 & echo $$ $!; wait")
    first, second = map(int, wait_for(lambda: node.output(key)).split())
    other, unseen = os.getpid(), 2**22

    def use(card_percent, *listed):
        processes = tuple(GpuProcess(pid=p, memory_mib=m, utilization=u) for p, m, u in listed)
        sample = Sample(utilization=card_percent, processes=processes if listed else None)
        found = node.owners().use_of(key, sample, card_mib=8000)
        return found.shown.utilization, found.shown.memory_used_mib, found.least_mib

    assert use(70) == (None, None, 0)
    assert use(70, (other, 500, None)) == (0, 0, 0)
    assert use(70, (unseen, 500, 70)) == (None, None, 0)
    assert use(70, (first, 100, None), (second, 200, None)) == (70, 300, 300)
    assert use(70, (first, 100, None), (other, 500, None)) == (None, 100, 100)
    assert use(0, (first, 100, None), (other, 500, None)) == (0, 100, 100)
    assert use(70, (first, 100, 5), (second, None, 6), (other, 500, 59)) == (11, None, 100)
    assert use(70, (first, 2**30, 5), (other, 500, 65)) == (5, None, 0)


def test_a_simulated_job_uses_what_it_says_and_is_stopped_even_during_its_grace(node, tmp_path):
    node.rules = replace(node.rules, simulated=True)
    node.restart()
    watchdog = watchdog_of(node, SimulatedBackend("n", "a100", 2, 1024))
    uuid, say = node.reading.devices[0].uuid, ">$GPUYARD_SIMULATED_GPU_FILE"
    share = {"gpus": (uuid,), "gpu_memory_mib": 400}
    silent = node.start(f"echo lots {say}; sleep 99", **share)
    on_term = f"trap 'echo 401 {say}' TERM"
    key = node.start(f"{on_term}; echo 400 7 {say}; while :; do sleep 1; done", grace_s=99, **share)
    wait_for(lambda: watchdog.read().shares[key] == ShareUse(utilization=7, memory_used_mib=400))
    reading = watchdog.read()
    assert 0 < (made_up := reading.shares[silent].memory_used_mib) < 400
    assert reading.samples[uuid].memory_used_mib == 400 + made_up
    node.stop(key)
    wait_for(lambda: watchdog.read() and node.report(key).ended_at)
    assert (node.report(key).cause, node.report(silent).ending_at) == ("stopped", None)


def test_frameworks_take_memory_as_they_need_it_unless_the_job_says_otherwise(node):
    def env(**changes):
        wish = launch(gpus=(node.reading.devices[0].uuid,), **changes)
        found = order_for("k", wish, node.rules, node.reading).env
        names = (
            "GPUYARD_GPU_MEMORY_MIB",
            "XLA_PYTHON_CLIENT_PREALLOCATE",
            "TF_FORCE_GPU_ALLOW_GROWTH",
        )
        return [found.get(name) for name in names]

    assert env() == [None, None, None]
    assert env(gpu_memory_mib=500) == ["500", "false", "true"]
    assert env(gpu_memory_mib=500, env={"XLA_PYTHON_CLIENT_PREALLOCATE": "true"})[1] == "true"
