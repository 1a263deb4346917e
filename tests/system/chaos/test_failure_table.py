"""The failures of docs/admins/failures.md, on one production site. Each test leaves it whole."""

import json
import subprocess
import tempfile
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

import psycopg
import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect
from websockets.sync.server import serve

from agents.supervisor import cgroups
from benchmarks.chaos.parts import Part
from benchmarks.chaos.stack import BIN, Stack
from benchmarks.chaos.tick_cutter import MOMENTS
from gpuyard import Client
from portal.core import outages
from tests.support import waiting
from tests.support.site import gate, text
from tests.support.waiting import is_alive
from tests.system.chaos import test_full_database as full_database

pytestmark = [pytest.mark.needs("root", "services"), pytest.mark.timeout(900)]
DEADLINE = timedelta(seconds=10)  # the grace of 1 s included
WHOLE = "before\n" + "".join(f"{n}\n" for n in range(1, 50001))


@pytest.fixture(scope="module")
def stack():
    with tempfile.TemporaryDirectory(prefix="gpuyard-") as name, ExitStack() as cleanup:
        Path(name).chmod(0o755)
        made = Stack(Path(name), cleanup, GPUYARD_KILL_DEADLINE_S="9")
        made.mount_disks()
        made.relay_ticks()
        made.start(copies=1, nodes=3)
        yield made
        assert made.parts.crashes == []


@pytest.fixture
def client(stack):
    with Client(stack.url, stack.tokens["user-3"]) as made:
        wait_for(lambda: set(states(made).values()) == {"online"})
        yield made
        for job in made.jobs(state=["queued", "starting", "running"]):
            job.cancel()  # so that one failed test does not fail the rest


def wait_for(condition):
    """Not too often, since each look is a request or a new connection."""
    return waiting.wait_for(lambda: condition() or time.sleep(0.2), 120)


def states(client):
    return {node["name"]: node["state"] for node in client.nodes() if node["state"] != "retired"}


def gpu_states(client, name):
    return {gpu["state"] for n in client.nodes() if n["name"] == name for gpu in n["gpus"]}


def outcomes(job):
    return [attempt["outcome"] for attempt in job.data["attempts"]]


def ended_at(job):
    return datetime.fromisoformat(job.wait(120).data["ended_at"])


def ask(stack, query, *values):
    with psycopg.connect(stack.env["DATABASE_URL"]) as database:
        return database.execute(query, values).fetchone()[0]


def open_folder(stack):
    folder = Path(tempfile.mkdtemp(dir=stack.folder))
    folder.chmod(0o777)
    return folder


class Long:
    """A job that notes each start, and ends with 42 when it is let go."""

    def __init__(self, stack, client, node="n1", runs=True, **fields):
        self.folder = open_folder(stack)
        command = f"echo $$ >> starts; echo before; {gate('go')}; seq 50000; exit 42"
        fields = {"retries": 0, "only_nodes": [node] if node else [], **fields}
        self.job = client.submit(command, workdir=str(self.folder), **fields)
        if runs:
            wait_for(lambda: self.job.refresh().state == "running" and text(self.job))

    def pids(self):
        return [int(word) for word in (self.folder / "starts").read_text().split()]

    def let_go(self):
        (self.folder / "go").touch()

    def assert_whole(self):
        self.let_go()
        assert (self.job.wait(120).exit_code, outcomes(self.job)) == (42, ["failed"])
        assert (text(self.job), len(self.pids())) == (WHOLE, 1)


@contextmanager
def unreliable(portal_url):
    """Passes each message twice, but loses the first launch and the first report of an end."""
    lost = set()

    def is_lost(message):
        workers = json.loads(message)["workers"]
        kinds = {kind for kind in ("launch", "ended_at") if any(w.get(kind) for w in workers)}
        try:
            return kinds - lost
        finally:
            lost.update(kinds)

    def pass_on(source, target):
        with suppress(ConnectionClosed), closing(target):
            for message in source:
                if (kinds := is_lost(message)) == {"ended_at"}:
                    return  # with its connection, as it would be
                for _ in range(0 if kinds else 2):
                    target.send(message)

    def relay(agent):
        headers = {"Authorization": agent.request.headers["Authorization"]}
        url = portal_url.replace("http", "ws") + agent.request.path
        with connect(url, additional_headers=headers, proxy=None, max_size=None) as portal:
            threading.Thread(target=pass_on, args=(portal, agent), daemon=True).start()
            pass_on(agent, portal)

    with serve(relay, "127.0.0.1", 0, max_size=None) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.socket.getsockname()[1], lost


def test_lost_and_repeated_messages_start_a_job_once_and_lose_none_of_it(stack, client):
    relay = stack.relays["n1"]
    with unreliable(stack.url) as (port, lost):
        direct, relay.ports = relay.ports, [port]
        epoch = "SELECT epoch FROM inventory_node WHERE name = 'n1'"
        before, relay.mode = ask(stack, epoch), "drop"
        wait_for(lambda: states(client)["n1"] == "silent")
        relay.mode = "open"
        wait_for(lambda: ask(stack, epoch) > before)
        Long(stack, client).assert_whole()
        assert lost == {"launch", "ended_at"}
        relay.ports = direct
        stack.parts.kill("agent-n1")
        stack.parts.start("agent-n1")


def test_a_killed_tick_rolls_back_and_a_second_tick_leaves(stack, client):
    """A lock holds the tick up after it has written the attempt, and before the claims."""
    held_up = "SELECT count(*) FROM pg_locks WHERE NOT granted AND relation = %s::regclass"
    second = "from portal.scheduling.tick import tick; print(tick())"
    with psycopg.connect(stack.env["DATABASE_URL"]) as database:
        database.execute("LOCK TABLE jobs_gpuclaim IN SHARE MODE")
        long = Long(stack, client, runs=False)
        wait_for(lambda: ask(stack, held_up, "jobs_gpuclaim"))
        shell = [BIN / "gpuyard-server", "shell", "--no-imports", "-c", second]
        assert subprocess.check_output(shell, env=stack.env, text=True).split()[-1] == "None"
        stack.parts.kill("worker-1")
    wait_for(lambda: not ask(stack, "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory'"))
    assert (long.job.refresh().state, outcomes(long.job)) == ("queued", [])
    stack.parts.start("worker-1")
    long.assert_whole()


@pytest.mark.parametrize("moment", MOMENTS)
def test_a_tick_that_is_cut_off_from_the_database_starts_its_job_once(stack, client, moment):
    """PostgreSQL confirms at each cut that the session holds the scheduler's lock."""
    long = Long(stack, client, runs=False, held=True)
    stack.cutter.cut(moment)
    long.job.release()
    wait_for(lambda: stack.cutter.landed[moment])
    long.assert_whole()


def test_a_frozen_database_or_redis_only_delays_a_submission_and_its_job(stack, client):
    for name in ("postgresql", "redis"):
        with ThreadPoolExecutor() as threads:
            running = Long(stack, client)
            with stack.parts.frozen(name):
                submitting = threads.submit(Long, stack, client, runs=False)
                running.let_go()
                wait_for(lambda: not is_alive(running.pids()[0]))  # noqa: B023
            submitting.result().assert_whole()
            running.assert_whole()


def test_a_full_disk_under_postgresql_loses_nothing_and_is_named_as_the_cause(stack, client):
    long = Long(stack, client)
    write_to_its_log = "SELECT pg_logical_emit_message(true, 'x', repeat('x', %s))"
    ask(stack, write_to_its_log, 4 << 20)
    with psycopg.connect(stack.env["DATABASE_URL"]) as database:
        database.execute("CHECKPOINT")  # the log keeps that room, so a table runs out first
    with stack.rest("user-3") as rest, stack.full_database_disk():
        stored, refusal = full_database.submit_until_refused(rest)
        assert (refusal, text(long.job)) == (outages.NO_ROOM_IN_DATABASE, "before\n")
        with pytest.raises(psycopg.OperationalError):
            ask(stack, write_to_its_log, 100 << 20)
        wait_for(lambda: "PANIC" in stack.parts.log_of("postgresql").read_text())
        long.let_go()
        wait_for(lambda: not is_alive(long.pids()[0]))
    long.assert_whole()
    with stack.rest("user-3") as rest:
        full_database.assert_only_these_are_there_and_run(rest, stored)


def test_a_job_ends_while_the_database_is_dead_and_its_owner_is_told_to_try_later(stack, client):
    long = Long(stack, client)
    stack.parts.kill("postgresql")
    long.let_go()
    with stack.rest() as rest:
        refusal = rest.get("jobs/")
    wait_for(lambda: not is_alive(long.pids()[0]))
    back_at = datetime.now(UTC)
    stack.parts.start("postgresql")
    assert (refusal.status_code, refusal.headers["Retry-After"]) == (503, "2")
    long.assert_whole()
    assert ended_at(long.job) < back_at


def test_no_request_fails_for_the_dead_connections_that_a_restart_leaves_in_the_pool(stack, client):
    held_up = "SELECT count(*) FROM pg_locks WHERE NOT granted AND relation = %s::regclass"
    with ThreadPoolExecutor(12) as threads, psycopg.connect(stack.env["DATABASE_URL"]) as database:
        database.execute("LOCK TABLE jobs_template")  # so that each takes a connection
        for user in ("user-1", "user-2", "user-4") * 4:
            threads.submit(stack.rest(user).get, "templates/")
        wait_for(lambda: ask(stack, held_up, "jobs_template") >= 12)
    for name in stack.parts.named("agent"):  # or their reports would use up the dead ones
        stack.parts.kill(name)
    stack.parts.kill("postgresql")
    stack.parts.start("postgresql")
    wait_for(stack.has_database)
    status = stack.rest().get("me/").status_code
    for name in stack.parts.named("agent"):
        stack.parts.start(name)
    assert status == 200
    assert client.submit("true", workdir="/").wait(120).state == "succeeded"


def test_a_live_view_outlives_redis_and_what_was_submitted_meanwhile_runs(stack, client):
    url = stack.url.replace("http", "ws")
    headers = {"Authorization": f"Bearer {stack.tokens['user-1']}"}
    with connect(f"{url}/ws/cluster/", additional_headers=headers, proxy=None) as view:
        view.recv(60)
        stack.parts.kill("redis")
        long = Long(stack, client, runs=False)
        with suppress(TimeoutError):
            while view.recv(0.5):
                pass
        stack.parts.start("redis")
        assert len({view.recv(60) for _ in range(3)}) > 1
        long.assert_whole()


def test_a_log_waits_on_its_node_while_the_portals_disk_is_full(stack, client):
    long = Long(stack, client)
    stack.disks["portal"].fill()
    long.let_go()
    wait_for(lambda: long.job.refresh().state == "stopping")
    overdue_at = datetime.now(UTC) + DEADLINE
    wait_for(lambda: ask(stack, "SELECT ticked_at FROM control_pulse") > overdue_at)
    assert (long.job.refresh().state, len(text(long.job)) < len(WHOLE)) == ("stopping", True)
    stack.disks["portal"].free()
    long.assert_whole()


def test_a_node_tells_of_its_full_disk_and_gets_no_job_until_there_is_room(stack, client):
    wait_for(lambda: not any((stack.folder / "n1/workers").iterdir()))  # which would make room
    stack.disks["n1"].fill()
    with stack.rest() as rest:
        wait_for(lambda: "disk is full" in rest.get("attention/").text)
    assert gpu_states(client, "n1") == {"drained"}
    long = Long(stack, client, runs=False)
    elsewhere = client.submit("echo $GPUYARD_NODE", workdir="/").wait(120)
    assert elsewhere.state == "succeeded"
    assert text(elsewhere).strip() != "n1"
    assert long.job.refresh().state == "queued"
    stack.disks["n1"].free()
    long.assert_whole()


def test_when_one_member_of_a_gang_fails_all_stop_and_its_error_is_shown(stack, client):
    folder = open_folder(stack)
    command = (
        "[ $NODE_RANK = 0 ] && { trap 'exit 9' TERM; echo $$ > pid; sleep 600 & wait; };"
        f"{gate('pid')}; echo $GPUYARD_NODE; exit 5"
    )
    job = client.submit(command, gpus=2, nodes=2, retries=0, workdir=str(folder)).wait(120)
    assert (job.state, job.exit_code) == ("failed", 5)
    assert f"code 5 on {text(job, worker=1).strip()}" in job.reason
    assert not is_alive(int((folder / "pid").read_text()))


@pytest.mark.needs("freezer")
def test_a_process_that_sigkill_cannot_end_quarantines_its_gpu_until_it_is_gone(stack, client):
    """A v1 freezer holds it as a hung driver would: in the kernel, where no signal reaches."""
    long = Long(stack, client, retries=3)
    freezer = cgroups.candidates("freezer")[0] / f"gpuyard-test-{uuid.uuid4().hex}"
    freezer.mkdir()
    try:
        (freezer / "cgroup.procs").write_text(str(long.pids()[0]))
        (freezer / "freezer.state").write_text("FROZEN")
        assert long.job.cancel().wait(120).state == "cancelled"
        assert is_alive(long.pids()[0])
        assert gpu_states(client, "n1") == {"free", "quarantined"}
        whole_node = client.submit("true", gpus=4, only_nodes=["n1"], workdir="/")
        wait_for(lambda: whole_node.refresh().data["reason"]["code"] != "submitted")
        assert whole_node.state == "queued"
    finally:
        (freezer / "freezer.state").write_text("THAWED")
        long.let_go()
        wait_for(lambda: not (freezer / "cgroup.procs").read_text())
        freezer.rmdir()
    assert whole_node.wait(120).state == "succeeded"


def test_silent_nodes_get_no_jobs_lose_none_and_while_they_are_most_get_no_verdict(stack, client):
    kept, cancelled = Long(stack, client, "n1"), Long(stack, client, "n2")
    cut_at, unheard = time.monotonic(), "SELECT count(*) FROM inventory_node WHERE last_seen_at < "
    stack.relays["n1"].mode = stack.relays["n2"].mode = "black hole"
    wait_for(lambda: states(client)["n1"] == "silent")
    assert time.monotonic() - cut_at > 15  # nothing told the portal
    wait_for(lambda: ask(stack, f"{unheard} now() - interval '30 s'") == 2)
    cancelled.job.cancel()
    for job in [client.submit("echo $GPUYARD_NODE", workdir="/") for _ in range(5)]:
        assert text(job.wait(120)) == "n3\n"
    stop = "SELECT stop_requested_at FROM jobs_attempt WHERE job_id = %s"
    overdue_at = ask(stack, stop, cancelled.job.id) + DEADLINE
    wait_for(lambda: ask(stack, "SELECT ticked_at FROM control_pulse") > overdue_at)
    assert (kept.job.refresh().state, cancelled.job.refresh().state) == ("running", "stopping")
    assert "No word from n1" in kept.job.reason
    stack.relays["n1"].mode = "open"
    kept.assert_whole()
    assert cancelled.job.wait(120).state == "cancelled"  # now the silence is n2's own
    stack.relays["n2"].mode = "open"
    wait_for(lambda: gpu_states(client, "n2") == {"free"} and not is_alive(cancelled.pids()[0]))


def test_a_portal_that_is_just_back_gives_a_node_the_whole_deadline_again(stack, client):
    long = Long(stack, client)
    stack.parts.kill("agent-n1")
    long.job.cancel()
    stop = "SELECT stop_requested_at FROM jobs_attempt WHERE job_id = %s"
    wait_for(lambda: ask(stack, stop, long.job.id))
    stack.parts.kill("worker-1")
    wait_for(lambda: ask(stack, "SELECT looked_at < now() - interval '30 s' FROM control_pulse"))
    back_at = datetime.now(UTC)
    stack.parts.start("worker-1")
    assert ended_at(long.job) > back_at + DEADLINE
    stack.parts.start("agent-n1")
    wait_for(lambda: gpu_states(client, "n1") == {"free"})


def boot(stack, name):
    """With process ids and a boot id of its own. All that it runs dies with its first process."""
    boot_id = stack.folder / f"boot-{uuid.uuid4()}"
    boot_id.write_text(f"{uuid.uuid4()}\n")
    script = 'mount --bind "$0" /proc/sys/kernel/random/boot_id && exec "$@"'
    machine = ["unshare", "--pid", "--mount-proc", "--kill-child", "sh", "-c", script, boot_id]
    agent = [BIN / "gpuyard-agent", "run", "--state-dir", stack.folder / name]
    stack.parts.kill(f"agent-{name}")
    stack.parts.add(f"agent-{name}", Part([*machine, *agent]))
    known = "SELECT boot_id FROM inventory_node WHERE name = %s"
    wait_for(lambda: ask(stack, known, name) == boot_id.read_text().strip())


def test_a_reboot_proves_its_workers_dead_and_their_retries_apply(stack, client):
    boot(stack, "n3")
    once, twice = Long(stack, client, "n3"), Long(stack, client, "n3", retries=1)
    boot(stack, "n3")
    assert (once.job.wait(120).state, outcomes(once.job)) == ("failed", ["lost"])
    assert ("The node rebooted" in once.job.reason, text(once.job)) == (True, "before\n")
    twice.let_go()
    assert (outcomes(twice.job.wait(120)), len(twice.pids())) == (["lost", "failed"], 2)
    assert text(twice.job) == WHOLE


def test_a_silent_nodes_job_runs_again_only_once_an_admin_retires_the_node(stack, client):
    """The last test, since its node does not come back."""
    boot(stack, "n3")
    holder = Long(stack, client, "n1", gpus=4)
    long = Long(stack, client, None, gpus=4, retries=1, excluded_nodes=["n2"])
    stack.parts.kill("agent-n3")
    holder.assert_whole()
    wait_for(lambda: "No word from n3" in long.job.refresh().reason)
    assert client.submit("true", gpus=4, workdir="/").wait(120).state == "succeeded"
    assert outcomes(long.job.refresh()) == [None]
    with stack.rest() as rest:
        rest.post("nodes/n3/retire/").raise_for_status()
    long.let_go()
    assert (outcomes(long.job.wait(120)), text(long.job)) == (["lost", "failed"], WHOLE)
