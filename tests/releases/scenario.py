"""A small lab's work, made through a release's API, and the checks that it is whole."""

import tempfile
from datetime import UTC, datetime, timedelta
from pathlib import Path

from tests.support.site import gate, text
from tests.support.waiting import wait_for

SNAPSHOT, FAILED, SWEEP = 1, 2, 3  # jobs' ids; the sweep's tasks follow it
RUNNING = 6, 7  # in the recorded data folder


def fill(site):
    def made(path, as_user="admin", **body):
        answer = site.rest("POST", path, as_user, json=body)
        assert answer.is_success, answer.text

    client = site.client("user", "--team", "vision")
    assert site.rest("PATCH", "options/", json={"keep_logs_days": None}).is_success
    made("teams/", name="speech", max_gpus=3)
    soon = datetime.now(UTC) + timedelta(30)
    window = {"starts_at": str(soon), "ends_at": str(soon + timedelta(1))}
    made("reservations/", team="vision", reason="deadline", gpus=2, **window)
    made("templates/", "user", name="train", spec={"command": "echo $WORD", "env": {"WORD": "é"}})
    made("plans/", "user", model="vit-micro", gpus=1)
    (site.folder / "project").mkdir()
    (site.folder / "project/run.sh").write_text("echo trained; echo weights >model.pt")
    snapshot = client.snapshot(site.folder / "project")
    client.submit("sh run.sh", snapshot=snapshot, outputs=["model.pt"], workload="resnet").wait()
    client.submit("echo last words; exit 3", workdir="/").wait()
    client.submit("echo $LR", grid={"LR": [1, 2]}, workdir="/").wait()
    wait_for(lambda: site.rest("GET", "plans/1/", "user").json()["state"] == "ready", 300)


def assert_whole(site):
    def read(path):
        answer = site.rest("GET", path, "user")
        assert answer.is_success, answer.text
        return answer.json()

    client = site.client()
    trained, failed = client.job(SNAPSHOT), client.job(FAILED)
    for job in (trained, trained.rerun().wait()):
        assert (job.state, job.data["team"], text(job)) == ("succeeded", "vision", "trained\n")
        assert files_of(job) == {"model.pt": "weights\n"}
        (slot,) = job.data["attempts"][0]["placement"]
        assert len(slot["gpus"]) * slot["gpu_share"] == job.data["spec"]["gpus"] > 0
    assert (failed.exit_code, text(failed)) == (3, "last words\n")
    assert [text(task) for task in client.job(SWEEP).tasks()] == ["1\n", "2\n"]
    assert {row["job"] for row in client.usage()} >= {str(SNAPSHOT), str(FAILED)}
    assert text(client.submit_template("train", workdir="/").wait()) == "é\n"
    assert site.rest("GET", "teams/speech/").json()["max_gpus"] == 3
    booking = read("reservations/1/")
    assert (booking["team"], booking["reason"], len(booking["gpus"])) == ("vision", "deadline", 2)
    assert read("plans/1/")["result"]["stages"]
    assert read("plans/1/file/")["graph"]


def start_jobs(site, go, node, kinds=("outputs", "script", "lease")):
    """Jobs that print a line, and end once the file `go` exists."""
    client, body = site.client(), f"echo before; {gate(go)}; "
    (folder := Path(f"{go}-{node}")).mkdir()
    script = f"#!/bin/bash\n#SBATCH --nodelist={node}\n{body}srun echo after\n"
    plain = {"command": f"{body}echo after | tee result", "only_nodes": [node], "gpus": 1}
    fields = {
        "outputs": plain | {"outputs": ["result"], "snapshot": folder},
        "script": {"script": script, "workdir": str(folder)},
        "lease": plain | {"lease_s": 3600, "workdir": str(folder)},
    }
    (folder / "code.py").touch()
    jobs = [client.submit(**fields[kind]) for kind in kinds]
    wait_for(lambda: all(text(job) == "before\n" for job in jobs))
    return jobs


def assert_ended_well(jobs):
    for job in jobs:
        assert (job.wait().state, text(job)) == ("succeeded", "before\nafter\n"), job.reason
        assert len(job.data["attempts"]) == 1
    assert files_of(jobs[0])["result"] == "after\n"  # 0.1's agent sends the code back too


def files_of(job):
    with tempfile.TemporaryDirectory() as folder:
        return {path.name: path.read_text() for path in job.download(folder)}
