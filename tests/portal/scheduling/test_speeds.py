import pytest
from django.core.cache import cache

from portal.monitoring.speeds import recording
from portal.monitoring.speeds.models import AttemptSpeed
from portal.scheduling import snapshot


def run(lab, agent, seconds=100, rate=None, **fields):
    """On this agent's node, to the end."""
    job = lab.submit(**{"command": "train", **fields})
    agent.start(job)
    lab.wait(seconds)
    if rate:
        agent.progress(job, 1000, 1000, rate)
    agent.end(job)
    return job


def speed(lab, job):
    return lab.api().get(f"/api/v1/jobs/{job.pk}/speed/").json()


def figures(lab, job, name):
    return {(f["gpu_type"], f["node"]): (f[name], f["basis"]) for f in speed(lab, job)["speeds"]}


def placed_on(job):
    return job.attempts.last().workers.get().node.name


def test_a_running_job_shows_its_speeds_their_sources_and_the_time_left(lab):
    agent, _ = lab.agent(), lab.agent("n2", kind="v100")
    job = lab.submit()
    agent.start(job)
    assert speed(lab, job)["time_left_s"] is None
    assert "The time left is unknown" in lab.browser().get(f"/jobs/{job.pk}/").text
    agent.progress(job, 100, 2300, 11)
    lab.wait(20)
    assert speed(lab, job)["time_left_s"] == pytest.approx(180, abs=10)
    assert figures(lab, job, "steps_per_s") == {
        ("a100", None): (11, "output"),
        ("a100", "n1"): (11, "output"),
        ("v100", None): (pytest.approx(5), "prior"),
    }
    assert "100 of 2,300 steps" in lab.browser().get(f"/jobs/{job.pk}/").text
    assert "2,300" not in lab.browser(lab.teammate).get(f"/jobs/{job.pk}/").text


def test_with_no_progress_shown_past_run_times_tell_the_speed(lab):
    a100, v100 = lab.agent(), lab.agent("n2", kind="v100")
    run(lab, a100, 200, gpu_types=["a100"])
    run(lab, v100, 100, gpu_types=["v100"])
    job = lab.submit(command="train")
    v100.start(job)
    assert figures(lab, job, "run_time_s")["a100", None] == (
        pytest.approx(200, rel=0.1),
        "run_time",
    )
    assert (placed_on(job), speed(lab, job)["basis"]) == ("n2", "run_time")


def test_runs_share_a_history_by_their_tag_or_else_by_owner_and_command(lab):
    run(lab, lab.agent(), rate=10, workload="bert")

    def knows(user=None, **fields):
        job = lab.submit(user, **fields)
        found = lab.api(lab.admin).get(f"/api/v1/jobs/{job.pk}/speed/").json()
        return found["speeds"][0]["basis"] == "output"

    assert knows(command="train --lr 2", workload="bert")
    assert not knows(command="train")
    assert not knows(lab.teammate, command="train", workload="bert")


def test_a_bar_that_covered_little_of_the_run_is_not_believed(lab):
    job = run(lab, lab.agent(), 600, rate=100)
    assert figures(lab, job, "run_time_s")["a100", None] == (
        pytest.approx(600, rel=0.1),
        "run_time",
    )


def test_a_server_that_is_slower_than_its_twins_shows_up_for_the_admin_and_is_taken_last(lab):
    agents = {name: lab.agent(name, 1) for name in ("n1", "n2", "n3")}
    jobs = [lab.submit(command="train") for _ in agents]
    for job in jobs:
        agent = agents[placed_on(job)]
        agent.start(job)
        agent.progress(job, 10, 1000, 6 if agent.name == "n1" else 10)
        agent.end(job)
    cache.clear()
    nodes = lab.api().get("/api/v1/nodes/").json()["results"]
    assert {node["name"]: node["speed"] for node in nodes} == {"n1": 0.6, "n2": 1, "n3": 1}
    for page in ("/", "/nodes/n1/"):
        assert "60% of the usual speed" in lab.browser(lab.admin).get(page).text
    assert placed_on(lab.submit(command="something else")) == "n2"


def test_only_the_latest_runs_of_a_workload_count(lab, monkeypatch):
    monkeypatch.setattr(recording, "RUNS_KEPT", 2)
    agent = lab.agent()
    jobs = [run(lab, agent, 0, rate) for rate in (1, 1, 1, 50, 50)]
    assert AttemptSpeed.objects.exclude(workload="").count() == 2
    assert figures(lab, jobs[0], "steps_per_s")["a100", None] == (50, "output")


@pytest.mark.parametrize(("resumable", "done"), [(True, 400), (False, 0)])
def test_after_a_failure_only_a_resumable_job_keeps_its_progress(lab, resumable, done):
    agent, job = lab.agent(), lab.submit(resumable=resumable, retries=1)
    agent.start(job)
    agent.progress(job, 400, 1000, 10)
    agent.end(job, 1)
    lab.wait(5, job)
    (run,) = snapshot.current().running
    assert (run.job.attempts, run.job.profile.done, run.job.profile.total) == (1, done, 1000)
