"""What an earlier release stored opens whole."""

import sqlite3
from contextlib import closing

import pytest

from tests.support.paths import ROOT
from tests.support.site import Site, text

# Dumps of a portal with one job that succeeded, one that failed and one still queued.
RELEASES = sorted((ROOT / "tests/releases").glob("*.sql"))


@pytest.mark.parametrize("dump", RELEASES, ids=lambda path: path.stem)
def test_a_released_database_is_migrated_and_its_queued_job_runs(dump, tmp_path, monkeypatch):
    monkeypatch.delenv("TEST_DATABASE_URL", raising=False)
    (tmp_path / "data").mkdir()
    with closing(sqlite3.connect(tmp_path / "data/gpuyard.sqlite3")) as database:
        database.executescript(dump.read_text())
    with Site(tmp_path, is_new=True) as site:
        site.up()
        site.tokens["user"] = site.manage("token", "user")
        good, bad, waiting = (site.client().job(number) for number in (1, 2, 3))
        assert [(job.state, job.exit_code) for job in (good, bad)] == [
            ("succeeded", 0),
            ("failed", 3),
        ]
        assert good.data["spec"]["env"] == {"WORD": "kept"}
        assert {row["job"] for row in site.client().usage()} >= {"1", "2"}
        assert (waiting.wait().state, text(waiting)) == ("succeeded", "late\n")
        assert site.rest("GET", "options/", "user").json()["keep_logs_days"] is None
        assert good.rerun().wait().state == "succeeded"
