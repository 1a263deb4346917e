"""The real `docker` client under a root agent. Podman's service stands in for the engine."""

import json
import os
import pwd
import shutil
import signal
import socket
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest

from agents.node import host
from agents.node.container_gpus import GpuAccess
from agents.node.orders import Rules, order_for
from agents.protocol import container_needs, messages
from agents.protocol.messages import Container, GpuProcess, Sample
from agents.supervisor import cgroups, processes, shell_socket
from agents.supervisor.journal import Record
from agents.supervisor.runtimes import engine as engines
from agents.supervisor.runtimes.docker import Docker
from tests.agents.conftest import launch
from tests.agents.supervisor.test_containers import make_image
from tests.support import toolkit
from tests.support.engine import Engine
from tests.support.registry import registry, trusting
from tests.support.waiting import is_alive, wait_for

pytestmark = pytest.mark.needs("root", "containers", "docker")
NOBODY = pwd.getpwnam("nobody")
IMAGE = "localhost/tiny"


@pytest.fixture(scope="module")
def engine():
    with tempfile.TemporaryDirectory(prefix="gpuyard-engine-") as folder:
        image = make_image(Path(folder, "image"))
        with registry(image) as address, Engine(folder, trusting(address)) as made:
            made.load(image, IMAGE, "ENV NVIDIA_VISIBLE_DEVICES=all", "USER 0", "ENTRYPOINT /no")
            made.registry = address
            yield made


class Dock:
    def __init__(self, node, engine, folder):
        self.node, self.engine, self.folder = node, engine, folder
        for name in ("work", "data", "private"):
            (folder / name).mkdir()
            shutil.chown(folder / name, "nobody")

    def fields(self, image=IMAGE, mounts=("work", "data:ro", "absent"), **changes):
        mounts = tuple(f"{self.folder}/{each}" for each in mounts)
        container = Container(image=image, mounts=mounts)
        where = {"account": "nobody", "workdir": f"{self.folder}/work"}
        return {"container": container, **where, **changes}

    def start(self, command, **changes):
        key = self.node.start(
            f"{command}\necho up; sleep 600 & wait; wait", **self.fields(**changes)
        )
        wait_for(lambda: b"up\n" in self.node.output(key) or self.node.report(key).ended_at)
        assert not self.node.report(key).ended_at, self.node.report(key)
        return key

    def pids(self, key):
        return engines.pids_of(self.node.folder / key)

    def containers(self):
        return self.engine.docker("ps", "--all", "--quiet").split()

    def shell(self, key, command):
        """The connection to the supervisor, and what the shell prints."""
        connection, (output, writer) = shell_socket.new_socket(), os.pipe()
        connection.setblocking(True)
        with shell_socket.address(self.node.folder / key) as path, open(os.devnull) as nothing:
            connection.connect(path)
            request = json.dumps({"command": command, "term": "vt100"}).encode()
            socket.send_fds(connection, [request], [nothing.fileno(), writer, writer])
        os.close(writer)
        return connection, open(output)


@pytest.fixture
def dock(node, engine):
    parents = {what: path for what, path in cgroups.probe().items() if what != "gpus"}
    runtimes = {"docker": engine.program}
    node.rules = Rules("n", parents, runtimes=runtimes, docker_socket=engine.socket, simulated=True)
    node.restart()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        yield Dock(node, engine, Path(folder))


def test_it_runs_as_its_owner_without_privileges_and_with_only_the_allowed_mounts(dock):
    script = (
        'cat /etc/image /proc/self/status; echo "$1 $ODD $NVIDIA_VISIBLE_DEVICES $PWD"; : >made\n'
        f"[ -d ../../private ] || [ -e {dock.engine.socket} ] || echo hidden\n"
        "{ : >../../data/x; } 2>/dev/null || echo read-only; exit 9"
    )
    # Each would stop a client that saw it.
    env = {"ODD": "it's $(odd)", "DOCKER_API_VERSION": "0.1", "DOCKER_CONTENT_TRUST": "1"}
    workdir = f"{dock.folder}/work/new"
    fields = dock.fields(script=script, args=("--privileged",), env=env, workdir=workdir)
    report, output = dock.node.run(**fields)
    assert (report.cause, report.exit_code) == ("exit", 9), report.detail
    assert output.endswith(f"--privileged {env['ODD']} void {workdir}\nhidden\nread-only\n")
    status = dict(line.split(":\t", 1) for line in output.splitlines() if ":\t" in line)
    assert set(status["Uid"].split()) == {str(NOBODY.pw_uid)}
    assert (status["NoNewPrivs"], int(status["CapBnd"], 16)) == ("1", 0)
    assert {Path(workdir, name).stat().st_uid for name in ("", "made")} == {NOBODY.pw_uid}
    assert not dock.containers()


def test_the_engine_is_given_the_jobs_devices_and_cpus_and_its_owners_groups(dock, monkeypatch):
    """No GPU is here to hand over, so this reads the client's arguments."""
    rules, key = replace(dock.node.rules, simulated=False), "a" * 32
    uuid = dock.node.reading.devices[1].uuid
    files = {"GPU-other": "/dev/full", uuid: "/dev/zero"}
    rules.toolkit.access = GpuAccess(cdi=toolkit.cdi(files, "/dev/null"))
    monkeypatch.setattr(container_needs, "INFINIBAND", dock.folder)
    for name in ("uverbs0", "rdma_cm", "umad0"):
        (dock.folder / name).touch()
    order = order_for(key, launch(**dock.fields(gpus=(uuid,))), rules, dock.node.reading)
    monkeypatch.setattr(os, "getgrouplist", lambda _, gid: [gid, 44, 1234])
    words = Docker(replace(order, cpuset=[2, 5]), NOBODY, Record(dock.node.folder / key)).run(
        Path("/")
    )
    assert {f'--gpus="device={uuid}"', f"--env=NVIDIA_VISIBLE_DEVICES={uuid}"} <= set(words)
    devices = [word.removeprefix("--device=") for word in words if word.startswith("--device=")]
    assert devices == ["/dev/null", "/dev/zero", f"{dock.folder}/rdma_cm", f"{dock.folder}/uverbs0"]
    assert {"--group-add=44", "--group-add=1234", "--ulimit=memlock=-1:-1"} <= set(words)
    assert [word for word in words if word.startswith("--cpu")] == ["--cpuset-cpus=2,5"]
    assert order.env["CUDA_VISIBLE_DEVICES"] == "0"


def test_it_has_its_limits_and_is_killed_beyond_its_memory(dock):
    hog = "trap 'x=x; while :; do x=$x$x; done' USR1"
    key = dock.start(hog, memory_mib=96)
    limits = json.loads(dock.engine.docker("inspect", f"gpuyard-{key}"))[0]["HostConfig"]
    cpuset = ",".join(map(str, Record(dock.node.folder / key).order().cpuset))
    assert (limits["Memory"], limits["ShmSize"]) == (96 << 20, 96 << 20)
    assert (limits["CpusetCpus"], limits["NanoCpus"]) == (cpuset, 0 if cpuset else 10**9)
    processes.signal_all(processes.named(dock.pids(key), "bash"), signal.SIGUSR1)
    assert dock.node.ended(key).exit_code == 128 + signal.SIGKILL


def test_what_a_user_could_redirect_is_not_mounted_and_a_bad_image_is_a_launch_error(dock):
    (dock.folder / "work/link").symlink_to(dock.folder / "private")
    (dock.folder / "alias").symlink_to("work/link")
    for mount in ("work/link", "work/absent", "alias"):
        report, _ = dock.node.run("true", **dock.fields(mounts=("work", mount)))
        assert report.cause == "launch_error"
        assert f"users can change {dock.folder}/work." in report.detail
    report, _ = dock.node.run("true", **dock.fields("--privileged"))
    assert "Docker cannot run --privileged" in report.detail
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        report, _ = dock.node.run("true", **dock.fields(f"127.0.0.1:{closed.getsockname()[1]}/no"))
    assert (report.cause, report.exit_code) == ("launch_error", None)
    assert "connection refused" in report.detail


def test_an_image_is_pulled_from_a_registry(dock):
    report, output = dock.node.run(
        "cat /etc/image", **dock.fields(f"{dock.engine.registry}/tiny:1")
    )
    assert (report.exit_code, output.splitlines()[-1]) == (0, "tiny"), output


def test_signals_and_shells_reach_it_and_a_cancel_leaves_nothing(dock):
    traps = "trap 'echo warned' USR1; trap 'echo saved; exit' TERM"
    command = f"(trap '' TERM; setsid sleep 600) & {traps}"
    key = dock.start(command, signal="USR1", signal_target="main", grace_s=1.5)
    scratch = Path(Record(dock.node.folder / key).order().scratch)
    assert (scratch.stat().st_uid, scratch.parent.stat().st_uid) == (NOBODY.pw_uid, 0)
    connection, output = dock.shell(key, 'cat /etc/image; echo "$UID $PWD $TERM"; exit 3')
    with connection, output:
        assert output.read() == f"tiny\n{NOBODY.pw_uid} {dock.folder}/work vt100\n"
        assert connection.recv(16) == b"3"
    pids = dock.pids(key)
    connection, output = dock.shell(key, "echo in; sleep 600; :")
    with connection, output:
        assert output.readline() == "in\n"
        assert dock.pids(key) > pids
    wait_for(lambda: dock.pids(key) == pids)

    seen = Sample(processes=(GpuProcess(pid=min(pids)), GpuProcess(pid=os.getpid())))
    marked = dock.node.owners().with_outsiders_marked(seen).processes
    assert [process.is_outside for process in marked] == [False, True]
    assert dock.node.owners().of(min(pids)) == key

    dock.node.want(messages.Assignment(key=key, stop=True, warn_for_s=1))
    assert dock.node.ended(key).cause == "stopped"
    assert dock.node.output(key).endswith(b"warned\nsaved\n")
    assert not any(map(is_alive, pids))
    assert not dock.containers()


def test_a_new_agent_removes_the_container_of_a_killed_supervisor(dock):
    key = dock.start(":")
    pids = dock.pids(key)
    os.kill(dock.node.supervisor(key), signal.SIGKILL)
    dock.node.restart()
    assert dock.node.ended(key).cause == "lost"
    assert pids
    assert not any(map(is_alive, pids))
    assert not dock.containers()


def test_without_its_engine_docker_is_not_offered_and_a_job_has_not_ended(dock, monkeypatch):
    monkeypatch.setattr(host, "ASK_DOCKER_EVERY_S", 0.5)
    rules = Rules("n", runtimes={})
    unfollow = host.follow_docker(rules.runtimes, dock.engine.socket)
    assert messages.CONTAINERS in rules.features
    key = dock.start(":")
    pids = dock.pids(key)
    dock.engine.stop()
    try:
        dock.node.stop(key)
        wait_for(lambda: not any(map(is_alive, pids)) and dock.node.report(key).ending_at)
        wait_for(lambda: messages.CONTAINERS not in rules.features)
        assert not dock.node.report(key).ended_at
    finally:
        dock.engine.start()
    dock.node.ended(key)
    assert not dock.containers()
    wait_for(lambda: messages.CONTAINERS in rules.features)
    unfollow()
