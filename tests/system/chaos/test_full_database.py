"""A full disk under SQLite. test_failure_table.py uses these helpers for PostgreSQL."""

import random
import shutil
from contextlib import closing
from itertools import count

import httpx
import pytest

from benchmarks.chaos.disk import Disk
from portal.core import outages
from tests.support import databases
from tests.support.site import Site, gate, text
from tests.support.waiting import is_alive, wait_for

pytestmark = pytest.mark.needs("root")
NAME = "on-a-full-disk"


def submit(rest, number):
    """Large, since the database first fills the room that it already has."""
    command = f"true {random.Random(number).randbytes(20_000).hex()}"
    job = {"name": NAME, "command": command, "workdir": "/", "held": True}
    return rest.post("jobs/", json=job, headers={"Idempotency-Key": f"{NAME}-{number}"})


def submit_until_refused(rest):
    """The ids that were acknowledged, and the refusal's words."""
    stored = []
    for number in count():
        answer = submit(rest, number)
        if answer.status_code != 201:
            assert (answer.status_code, answer.headers.get("Retry-After")) == (503, "2")
            return stored, answer.json()["detail"]
        stored.append(answer.json()["id"])


def assert_only_these_are_there_and_run(rest, stored):
    """And the one that was refused, once it is sent again."""
    late = submit(rest, len(stored)).raise_for_status().json()["id"]
    listed = rest.get("jobs/", params={"name": NAME, "page_size": 200}).json()["results"]
    assert sorted(job["id"] for job in listed) == [*stored, late]
    for job in {*stored[-1:], late}:
        rest.post(f"jobs/{job}/release/").raise_for_status()
        wait_for(lambda: rest.get(f"jobs/{job}/").json()["state"] == "succeeded")  # noqa: B023


@pytest.fixture
def disk(tmp_path):
    with closing(Disk(tmp_path / "disk", 32)) as made:
        shutil.copy(databases.sqlite_template(), made.folder / "gpuyard.sqlite3")
        yield made


def test_a_full_disk_under_sqlite_loses_nothing_and_is_named_as_the_cause(tmp_path, disk):
    """With `up`, whose logs and local agent are on that disk too."""
    with Site(tmp_path, GPUYARD_DATA_DIR=str(disk.folder)) as site:
        headers = {"Authorization": f"Bearer {site.token()}"}
        rest = httpx.Client(base_url=f"{site.url}/api/v1/", headers=headers, timeout=60)
        site.token("admin")  # a token's first use is noted, which is a write
        command = f"echo $$ > pid; echo before; {gate('go')}; seq 3"
        job = site.up().client().submit(command, workdir=str(tmp_path))
        wait_for(lambda: text(job))
        disk.fill(but_bytes=500_000)
        stored, refusal = submit_until_refused(rest)
        disk.fill()
        assert (bool(stored), refusal) == (True, outages.NO_ROOM_IN_DATABASE)
        health = httpx.get(f"{site.url}/healthz", timeout=60)
        assert (health.status_code, health.text) == (503, "the database's disk is full\n")
        assert site.rest("GET", f"jobs/{job.id}/log/").text == "before\n"
        site.kill("server")
        assert is_alive(int((tmp_path / "pid").read_text()))
        (tmp_path / "go").touch()
        disk.free()
        site.up()
        assert (job.wait(120).state, text(job)) == ("succeeded", "before\n1\n2\n3\n")
        assert_only_these_are_there_and_run(rest, stored)
        assert "Exception in ASGI application" not in site.output("server")
