"""On a shared GPU, each job is judged, charted and advised by its own processes."""

import time

import pytest
from django.utils import timezone

from agents.protocol.messages import (
    FEATURES,
    GPU_SHARES,
    SHARES_BY_DRIVER,
    SHARES_BY_WATCHDOG,
    GpuProcess,
    Xid,
)
from portal.cluster import options
from portal.cluster.models import Node
from portal.monitoring.health import idle_jobs
from portal.monitoring.speeds import queries as speeds
from portal.monitoring.speeds import summary
from portal.reports import attention

LITTLE = {"utilization": 10, "memory_used_mib": 10_000}


def running(lab, agent, user=None, kept_by="", **fields):
    job = lab.submit(user, **fields)
    agent.start(job, share_kept_by=kept_by)
    return job


def efficiency(lab, job):
    return lab.api().get(f"/api/v1/jobs/{job.pk}/efficiency/").json()


def page(lab, job):
    return lab.browser().get(job.get_absolute_url()).text


@pytest.mark.parametrize(
    ("asked", "used_mib", "figures", "remedy"),
    [
        ({"gpus": 0.25}, 30_000, ("29.3 GiB", "19.4 GiB"), "0.5 of a GPU or more"),
        ({"gpus": 0.25}, 19_866, ("19,866 MiB", "19,865 MiB"), "0.35 of a GPU or more"),
        ({"gpus": 0.25}, 70_000, ("68.4 GiB", "19.4 GiB"), "a whole GPU"),
        ({"shared_gpu_memory_gib": 10}, 15_360, ("15 GiB", "10 GiB"), "a share of 18 GiB or more"),
    ],
)
def test_a_job_over_its_share_gets_both_figures_and_no_retry(lab, asked, used_mib, figures, remedy):
    agent = lab.agent(gpus=1, simulated=False)
    job = running(lab, agent, retries=2, **asked)
    agent.end(job, 143, "gpu_memory", over_share_mib=used_mib)
    assert (job.state, job.reason_code) == ("failed", "gpu_memory")
    assert job.reason_text == (
        f"Stopped on n1: it used {figures[0]} of GPU memory, and its share is {figures[1]}. "
        f"Use less, or ask for {remedy}. It is not retried with the same share."
    )
    assert efficiency(lab, job)["peak_memory_mib"] == used_mib


def test_a_share_is_launched_with_its_memory_and_retried_if_a_neighbour_may_be_to_blame(lab):
    agent = lab.agent(gpus=2)
    whole, job = lab.submit(), lab.submit(gpus=0.25, retries=1)
    assert [agent.wish(each).launch.gpu_memory_mib for each in (whole, job)] == [None, 19_865]
    agent.start(job)
    agent.end(job, 1, "gpu_memory")
    assert (job.state, "with a share of 19.4 GiB" in job.reason_text) == ("queued", True)


def test_a_jobs_chart_and_figures_are_its_own_and_the_cards_energy_is_counted_once(lab):
    agent = lab.agent(gpus=1, enforced=(SHARES_BY_WATCHDOG,))
    mine = running(lab, agent, gpus=0.25, kept_by="watchdog")
    theirs = running(lab, agent, lab.teammate, gpus=0.5, kept_by="driver")
    card = {"utilization": 80, "memory_used_mib": 33_000, "power_w": 360}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(time, "time", lambda: timezone.now().timestamp())
        agent.sample(100, {mine: (20, 3000), theirs: (60, 30_000)}, gpu0=card)
        lines = lab.browser().get(f"/charts/jobs/{mine.pk}/").json()["lines"]
    charted = {line["chart"]: set(line["values"]) - {None} for line in lines}
    assert {chart: values for chart, values in charted.items() if values} == {
        "utilization": {20},
        "memory_used_mib": {3000},
    }
    agent.session.close()
    found = [efficiency(lab, job) for job in (mine, theirs)]
    assert [(round(f["utilization"]), f["peak_memory_mib"]) for f in found] == [
        (20, 3000),
        (60, 30_000),
    ]
    assert [f["energy_kwh"] for f in found] == pytest.approx([0.0025, 0.0075], rel=0.1)
    share = {"gpus": 0.25, "memory_mib": 19_865, "kept_by": "watchdog", "is_simulated": True}
    assert (found[0]["share"], found[1]["share"]["kept_by"]) == (share, "driver")
    assert "The watchdog, which stops" in page(lab, mine)


def test_figures_that_the_driver_does_not_give_are_said_to_be_missing(lab):
    agent = lab.agent(gpus=1)
    job = running(lab, agent, gpus=0.25, kept_by="watchdog")
    agent.sample(10, {job: (0, 0)})  # it has no process on the card yet
    agent.sample(200, {job: (None, None)})
    found = efficiency(lab, job)
    assert (found["utilization"], found["peak_memory_mib"]) == (None, None)
    assert found["share"]["kept_by"] == "nothing"
    assert page(lab, job).count("Its node has given none for its own processes") == 2


def test_a_busy_neighbour_hides_no_idle_job_and_is_no_outsider(lab):
    options.change(idle_after_s=100, idle_below_percent=5)
    agent = lab.agent(gpus=1)
    idle, small, unknown, busy = (running(lab, agent, gpus=g) for g in (0.25, 0.1, 0.1, 0.5))
    uses = {idle: (1, 500), small: (1, 500), unknown: (None, 500), busy: (90, 500)}
    agent.sample(120, uses, gpu0={"processes": (GpuProcess(pid=7), GpuProcess(pid=8))})
    idle_jobs.check(timezone.now())
    assert [each.job for each in idle_jobs.every()] == [idle]
    assert [item.kind for item in attention.items()] == ["idle_job"]
    assert "under 5% of its share" in lab.owner.notices.get(event="alert").text


def test_a_programs_error_on_a_shared_gpu_is_blamed_on_nobody(lab):
    agent = lab.agent(gpus=1)
    jobs = [running(lab, agent, gpus=0.5) for _ in range(2)]
    agent.sample(gpu0={"xids": (Xid(code=31, at=timezone.now().timestamp()),)})
    assert all("may concern any job that shares" in job.events.last().text for job in jobs)


@pytest.mark.parametrize(("gpus", "teaches"), [(1, True), (0.5, False)])
def test_only_a_run_on_whole_gpus_teaches_speed(lab, gpus, teaches):
    agent = lab.agent(gpus=1)
    job = running(lab, agent, gpus=gpus)
    agent.progress(job, 50, 1000, 2.0)
    assert summary.of(job).time_left_s == pytest.approx(475, abs=10)
    agent.end(job)
    assert bool(speeds.workloads([job.workload])) == teaches


def test_a_job_that_used_little_is_told_of_a_share_in_which_it_then_fits(lab):
    agent = lab.agent(gpus=1)
    job = running(lab, agent)
    agent.sample(100, gpu0=LITTLE)
    assert efficiency(lab, job)["suggested_share"] is None, "it may yet grow"
    agent.end(job)
    suggested = efficiency(lab, job)["suggested_share"]
    assert suggested == {"gpus": 0.2, "shared_gpu_memory_gib": 12}
    assert "0.2 of a GPU would have done" in page(lab, job)
    for name, value in suggested.items():
        assert agent.wish(lab.submit(**{name: value})).launch.gpu_memory_mib >= 12_000


@pytest.mark.parametrize(
    "case",
    [
        {"sample": {"utilization": 90}},
        {"sample": {"memory_used_mib": 40_000}},
        {"sample": {"memory_used_mib": None}},
        {"sample": {"memory_used_mib": 0}},
        {"seconds": 10},
        {"unseen_s": 100},
        {"exit_code": 1},
        {"fields": {"gpus": 2}},
        {"fields": {"exclusive": True}},
        {"node": {"sharing": "never"}},
        {"node": {"features": sorted(set(FEATURES) - {GPU_SHARES})}},
    ],
    ids=str,
)
def test_no_share_is_suggested_unless_it_would_have_done_and_can_be_had(lab, case):
    agent = lab.agent(gpus=2)
    job = running(lab, agent, **case.get("fields", {}))
    sample = LITTLE | case.get("sample", {})
    agent.sample(case.get("seconds", 40), gpu0=sample, gpu1=sample)
    lab.wait(case.get("unseen_s", 0))
    agent.end(job, case.get("exit_code", 0))
    Node.objects.update(**case.get("node", {"sharing": "team"}))
    assert efficiency(lab, job)["suggested_share"] is None


def test_a_sweep_and_a_cancelled_session_are_told_too(lab):
    agent = lab.agent(gpus=3)
    sweep = lab.submit(array={"indices": [0, 1]})
    session = running(lab, agent, interactive=True)
    for task in sweep.tasks.all():
        agent.start(task)
    agent.sample(40, gpu0=LITTLE, gpu1=LITTLE, gpu2=LITTLE)
    for task in sweep.tasks.all():
        agent.end(task)
    lab.api().post(f"/api/v1/jobs/{session.pk}/cancel/")
    agent.end(session, 143, "stopped")
    assert [efficiency(lab, job)["suggested_share"]["gpus"] for job in (sweep, session)] == [
        0.2
    ] * 2


@pytest.mark.parametrize(
    ("facts", "words"),
    [
        ({"enforced": (SHARES_BY_DRIVER, SHARES_BY_WATCHDOG)}, "The driver refuses"),
        ({"enforced": (SHARES_BY_WATCHDOG,)}, "if it takes more simulated GPU memory"),
        ({"enforced": ()}, "The driver does not say"),
        ({"features": ()}, "It offers none"),
    ],
)
def test_a_nodes_page_names_the_means_that_keep_its_shares(lab, facts, words):
    lab.agent(**facts)
    assert words in lab.browser().get("/nodes/n1/").text
