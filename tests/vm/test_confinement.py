"""What a job can reach and use, under a root agent on cgroup v2."""

import re

import pytest

from tests.support.site import text
from tests.support.waiting import wait_for
from tests.vm.guest import PATIENCE_S
from tests.vm.node import AGENT, MINORS, SOCKETS, TRY_GPUS, UUIDS, ending, opened_gpus

IDENTITY = "/var/lib/gpuyard-agent/identity.json"
SAY_GPUS_AND_CPUS = "echo $GPUYARD_GPU_UUIDS; grep Cpus_allowed_list /proc/self/status"
# One in a session of its own, one that was orphaned, and one that hides and ignores TERM.
STRAYS = """setsid sleep 7001 &
    (sleep 7002 &)
    (env -i setsid sh -c 'trap "" TERM HUP; exec sleep 7003' &>/dev/null &)
    until [ $(pgrep -cfx 'sleep 700.') = 3 ]; do sleep 1; done"""


def gpus_of(job):
    return [UUIDS.index(uuid) for uuid in re.findall(r"GPU-[\d-]+", text(job))]


def test_everything_is_enforced(node):
    by_cgroups = {"processes", "memory", "cpus", "cpuset", "gpus"}
    assert set(node.facts()["enforced"]) - {"shares_by_driver"} == {
        *by_cgroups,
        "shares_by_watchdog",
    }


def test_two_users_reach_neither_each_others_gpus_and_files_nor_the_agents_token(node):
    introduce = f"id -un; id -G; echo $GPUYARD_GPU_UUIDS; {TRY_GPUS}"
    write = "tee ~/private $GPUYARD_JOB_DIR/private /dev/shm/private <<<classified >/dev/null"
    alices = node.hold(f"{introduce}; {write}; echo $$ $GPUYARD_JOB_DIR >/tmp/alices", gpus=2)
    pid, scratch = node.guest.output("cat /tmp/alices").split()
    agent = node.guest.output(f"systemctl show --value -p MainPID {AGENT}")
    closed = ["/home/alice/private", f"{scratch}/private", f"/proc/{pid}/environ", IDENTITY]
    closed += [f"/proc/{pid}/root/dev/shm/private", f"/proc/{agent}/environ", "/proc/$PPID/environ"]
    look = f"cat {' '.join(closed)} /dev/shm/private; kill {pid}; env; ps -eww -o args"
    bobs = node.client("bob").submit(f"{introduce}; {look}", gpus=1).wait()

    assert text(alices).split()[:2] == ["alice", "1001"]
    assert text(bobs).split()[:2] == ["bob", "1002"]
    assert not set(gpus_of(alices)) & set(gpus_of(bobs))
    for job, count in ((alices, 2), (bobs, 1)):
        assert opened_gpus(text(job)) == {MINORS[index] for index in gpus_of(job)}
        assert len(opened_gpus(text(job))) == count
    assert text(bobs).count("Permission denied") == len(closed)
    assert "cat: /dev/shm/private: No such file" in text(bobs)
    token = re.search(r'"token": "(.+?)"', node.guest.output(f"cat {IDENTITY}"))[1]
    assert token not in text(bobs)
    node.release(alices)
    assert alices.state == "succeeded"


def test_a_job_past_its_memory_is_killed_and_its_neighbour_runs_on(node):
    neighbour = node.hold(after="echo unharmed", owner="bob")
    for command in ("head -c 300M /dev/zero | tail", "cp /dev/zero /dev/shm/a; tail /dev/zero"):
        job = node.client().submit(command, memory_mib=48)
        assert ending(job) == ("failed", "host_memory")
    assert node.release(neighbour) == "unharmed\n"


def test_a_job_has_the_cpu_beside_its_gpu_and_cannot_take_another(node):
    for _ in set(SOCKETS):
        job = node.hold(f"taskset -c 0,1 sh -c '{SAY_GPUS_AND_CPUS}'", gpus=2, cpus=1)
        (socket,) = {SOCKETS[index] for index in gpus_of(job)}
        assert f"Cpus_allowed_list:\t{socket}\n" in text(job)


def test_a_job_that_finds_no_cpu_free_is_throttled_to_its_share(node):
    for _ in set(SOCKETS):
        node.hold(gpus=0, cpus=1, memory_mib=64)
    spin = """taskset -c 0 yes >/dev/null & taskset -c 1 yes >/dev/null &
        cd /sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup)
        until grep -q 'nr_throttled [1-9]' cpu.stat; do sleep 1; done; cat cpu.max"""
    assert (
        text(node.client().submit(spin, gpus=0, cpus=1, memory_mib=64).wait()) == "100000 100000\n"
    )


@pytest.mark.parametrize("end", ["exit", "cancel", "killed supervisor"])
def test_no_process_survives_its_job_and_its_scope_goes_too(node, end):
    job = node.hold(f"{STRAYS}; echo $PPID")
    supervisor = text(job).split()[0]
    if end == "exit":
        node.release(job)
    elif end == "cancel":
        job.cancel()
    else:
        node.guest.run(f"kill -KILL {supervisor}")
    job.wait()
    assert node.guest.run("pgrep -afx 'sleep 700.'", check=False).stdout == ""
    scopes = "systemctl list-units --all --no-legend 'gpuyard-*.scope'"
    wait_for(lambda: not node.guest.output(scopes), PATIENCE_S)


def test_a_job_is_in_a_scope_that_systemd_has_delegated(node):
    job = node.hold("echo $GPUYARD_WORKER_KEY; cat /proc/{self,$PPID}/cgroup; ulimit -l")
    key, own, supervisors, locked_memory, _ = text(job).split()
    scope = f"gpuyard-{key}.scope"
    assert own == f"0::/gpuyard.slice/{scope}/job"
    assert supervisors == f"0::/gpuyard.slice/{scope}/supervisor"
    assert node.guest.output(f"systemctl show --value -p Delegate {scope}") == "yes"
    assert node.guest.output("cd /sys/fs/cgroup; echo gpuyard*") == "gpuyard.slice"
    assert locked_memory == "unlimited"  # RDMA needs that
