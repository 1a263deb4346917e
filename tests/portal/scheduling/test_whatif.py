from datetime import timedelta

import pytest
from django.utils import timezone

from portal.jobs.models import Job
from portal.people.models import Team
from portal.scheduling import snapshot
from portal.scheduling.whatif import changes, history, runner
from portal.scheduling.whatif.models import Replay
from tests.portal.monitoring.test_health import running


@pytest.fixture
def past(lab):
    """On one GPU, vision ran for an hour while speech waited."""
    agent = lab.agent(gpus=1)
    first = running(lab, agent)
    second = lab.submit(lab.outsider)
    for job in (first, second):
        agent.start(job)
        lab.wait(3600, step_s=3600)
        agent.end(job)
    return lab


def replay(lab, **change):
    api = lab.api(lab.admin)
    pk = api.post("/api/v1/what-if/", change).json()["id"]
    runner.run_next()
    return api.get(f"/api/v1/what-if/{pk}/").json()


def test_a_purchase_ends_the_wait_of_the_team_that_waited(past):
    found = replay(past, nodes=[{"gpu_type": "H100", "gpus": 8}])
    waits = {
        r["team"]: [r[side]["avg_wait_s"] for side in ("before", "after")]
        for r in found["result"]["teams"]
    }
    assert (found["state"], found["progress"]) == ("succeeded", 1)
    assert waits == {
        "speech": pytest.approx([3600, 0], abs=30),
        "vision": pytest.approx([0, 0], abs=1),
    }


def test_a_quota_is_tried_from_its_form_and_saved_only_on_request(past):
    browser = past.browser(past.admin)
    path = "/what-if/teams/vision/?name=vision&weight=1&guaranteed_gpus=0&max_gpus=0"
    assert "Team vision: cap 0" in browser.get(path).text
    page = browser.post(path)["Location"]
    runner.run_next()
    assert Replay.objects.get().result["teams"][1]["after"]["never_run"] == 1
    assert "0 → <strong>1" in browser.get(page).text
    assert Team.objects.get(name="vision").max_gpus is None
    browser.post(f"{page}act/", {"apply": ""})
    assert Team.objects.get(name="vision").max_gpus == 0


def test_a_replay_knows_earlier_lengths_and_the_progress_only_of_jobs_that_showed_it(past):
    past.ahead += timedelta(31)
    agent = past.agent("new", gpus=2)
    shows, silent = running(past, agent), running(past, agent)
    Job.objects.filter(pk__gte=shows.pk).update(submitted_at=timezone.now())
    past.wait(100)
    agent.progress(shows, 25, 100, 0.25)
    for job in (shows, silent):
        agent.end(job)
    trace = history.setting(history.records(timezone.now()), history.NO_CHANGE).trace
    assert [job.reported_work for job in trace.jobs] == [4 * trace.jobs[0].work, None]
    assert [run.seconds for _, run in trace.history.kept()] == pytest.approx([3600] * 2, abs=30)


def test_older_jobs_are_left_out_and_a_cancelled_replay_does_not_run(past):
    cancelled = changes.start(past.admin, {"policy": "fifo"})
    changes.cancel(cancelled)
    past.ahead += timedelta(31)
    assert "none to replay" in replay(past, policy="fifo")["problem"]
    assert Replay.objects.get(pk=cancelled.pk).state == "cancelled"


@pytest.mark.parametrize(
    "change", [{}, {"teams": {"x": {"weight": 2}}}, {"teams": {"vision": {"wieght": 2}}}]
)
def test_a_change_that_means_nothing_is_refused(lab, change):
    assert lab.api(lab.admin).post("/api/v1/what-if/", change).status_code == 400


def test_a_replay_takes_shares_from_history_and_keeps_their_lengths_apart(lab):
    agent = lab.agent(gpus=1)
    jobs = [lab.submit(gpus=0.5), lab.submit(shared_gpu_memory_gib=10), lab.submit()]
    for together in (jobs[:2], jobs[2:]):
        for job in together:
            agent.start(job)
        lab.wait(3600, step_s=3600)
        for job in together:
            agent.end(job)
    lab.tick()
    (row,) = replay(lab, policy="fifo")["result"]["teams"]
    assert row["before"]["avg_wait_s"] == pytest.approx(3600 / 3, abs=30)
    lengths = [run.workload for _, run in snapshot.current_history().kept()]
    assert [workload == jobs[2].workload for workload in lengths] == [False, False, True]
