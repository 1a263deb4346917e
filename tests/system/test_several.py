"""Two of every server process, started at once on an empty database."""

import json
from collections import Counter

import psutil
import psycopg
import pytest

from gpuyard import Client
from tests import services
from tests.support.receivers import web_server
from tests.support.site import Site, text
from tests.support.waiting import free_port, is_listening, wait_for

pytestmark = pytest.mark.needs("services")


@pytest.fixture(scope="module")
def doubled(tmp_path_factory):
    with (
        services.postgresql() as database,
        services.redis() as redis,
        web_server() as receiver,
        Site(tmp_path_factory.mktemp("two"), postgresql=database, redis=redis, is_new=True) as site,
    ):
        site.env["GPUYARD_WEBHOOK_HOSTS"], port = receiver.host, free_port()
        site.receiver, site.other_url = receiver, f"http://127.0.0.1:{port}"
        site.spawn("server", "gpuyard-server", "web", "--port", site.port)
        site.spawn("other", "gpuyard-server", "web", "--port", port)
        for number in (1, 2):
            site.spawn(f"worker{number}", "gpuyard-server", "worker")
            site.spawn(f"beat{number}", "gpuyard-server", "beat")
        site.wait_until_ready().join("n1", "--simulate", "a100:2:80")
        wait_for(lambda: is_listening(port))
        yield site
        assert [name for name in site.processes if "Traceback" in site.output(name)] == []


def test_each_job_runs_once_and_each_notice_arrives_once(doubled):
    site = doubled
    site.rest("POST", "webhooks/", "user", json={"url": f"http://{site.receiver.host}/"})
    clients = site.client(), Client(site.other_url, site.token())
    command = f"echo $GPUYARD_JOB_ID >> {site.folder}/ledger"
    jobs = [c.submit(command, idempotency_key=f"{n}") for n in range(10) for c in clients]
    assert {job.wait().state for job in jobs} == {"succeeded"}
    assert Counter((site.folder / "ledger").read_text().split()) == {str(j.id): 1 for j in jobs}
    with psycopg.connect(site.env["DATABASE_URL"], autocommit=True) as database:
        left = "SELECT FROM jobs_jobevent WHERE untold <> '' UNION SELECT FROM notices_delivery"
        wait_for(lambda: not database.execute(left).rowcount)
    told = Counter(
        (b["job"]["id"], b["event"]) for b in (json.loads(b) for _, b in site.receiver.got)
    )
    assert told == {(job.id, event): 1 for job in jobs for event in ("started", "ended")}


def test_a_plan_and_a_replay_are_each_worked_out_once(doubled):
    def done(path, state, **body):
        number = doubled.rest("POST", path, json=body).json()["id"]
        return lambda: doubled.rest("GET", f"{path}{number}/").json()["state"] == state

    doubled.client().submit("true").wait()
    plan = done("plans/", "ready", model="vit-micro", gpus=1)
    replay = done("what-if/", "succeeded", policy="fifo")
    wait_for(lambda: plan() and replay(), 180)
    with psycopg.connect(doubled.env["DATABASE_URL"]) as database:
        assert database.execute("SELECT tries FROM plans_plan").fetchall() == [(1,)]


def test_one_beat_sends_and_the_other_takes_over_when_it_dies(doubled):
    def sending():
        lock = str(doubled.folder / "data/beat.lock")
        beats = {n: psutil.Process(p.pid) for n, p in doubled.processes.items() if "beat" in n}
        return [n for n, p in beats.items() if lock in [file.path for file in p.open_files()]]

    (first,) = wait_for(lambda: len(found := sending()) == 1 and found)
    doubled.kill(first)
    # Nothing but a beat's tick starts a job whose time has come.
    job = doubled.client().submit(script="#!/bin/sh\n#SBATCH --begin=now+3\necho late")
    assert text(job.wait(120)) == "late\n"
