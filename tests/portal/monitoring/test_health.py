"""Faults, outsiders and idle jobs: who is told, what is kept off, and what resolves it."""

import pytest
from django.utils import timezone

from agents.protocol.messages import GpuProcess, Inventory, Sample, Xid
from portal.cluster import options
from portal.core.audit.models import Entry
from portal.monitoring.health import failing_nodes, idle_jobs, xids
from portal.people.models import User
from portal.reports import attention

IDLE, UNKNOWN = {"utilization": 0}, {"utilization": None}


def alerts(user):
    return [notice.title for notice in user.notices.filter(event="alert").order_by("id")]


def kinds():
    return [item.kind for item in attention.items()]


def states(lab, node="n1"):
    return [gpu["state"] for gpu in lab.api().get(f"/api/v1/nodes/{node}/").json()["gpus"]]


def act(lab, agent, what, **data):
    path = f"/api/v1/nodes/{agent.name}/gpus/{agent.devices[0].uuid}/{what}/"
    assert lab.api(lab.admin).post(path, data).status_code == 200


def running(lab, agent, user=None, **fields):
    job = lab.submit(user, **fields)
    agent.start(job)
    return job


@pytest.mark.parametrize(
    "trouble",
    [{"xids": (Xid(code=79, at=5),)}, {"xids": (Xid(code=999, at=5),)}, {"ecc_errors": 2}],
)
def test_a_fault_is_told_once_survives_a_restart_and_stays_cleared(lab, trouble):
    agent = lab.agent(gpus=2)
    job = running(lab, agent, interruptible=True)
    agent.sample(20, gpu0=trouble)
    lab.tick()
    agent.end(job, 143, "stopped")
    assert (job.state, job.attempts.first().outcome) == ("starting", "preempted")
    agent.connect()
    agent.sample(gpu0=trouble)
    assert (states(lab), kinds()) == (["faulty", "held"], ["faulty_gpu"])
    assert (alerts(lab.admin), len(alerts(lab.owner))) == (["GPU 0 of n1 is out of service"], 1)
    act(lab, agent, "clear-fault")
    agent.connect()
    agent.sample(10, gpu0=trouble)
    assert (states(lab), kinds()) == (["free", "held"], [])
    assert [e.actor for e in Entry.objects.filter(kind="GPU").order_by("id")] == [
        "gpuyard",
        "admin",
    ]


@pytest.mark.parametrize("code", [13, 31, 43, 45])
def test_a_programs_own_xid_is_noted_on_its_job_and_retires_nothing(lab, code):
    agent = lab.agent(gpus=1)
    job = running(lab, agent)
    agent.sample(20, gpu0={"xids": (Xid(code=code, at=timezone.now().timestamp()),)})
    assert (kinds(), job.events.filter(text__contains=f"XID {code}").count()) == ([], 1)


def test_an_xid_is_noted_on_the_job_that_it_ended_and_not_on_the_next(lab):
    agent = lab.agent(gpus=1)
    crashed, following = running(lab, agent), lab.submit()
    xid = Xid(code=43, at=timezone.now().timestamp())
    agent.end(crashed, 1)
    agent.start(following)
    agent.sample(gpu0={"xids": (xid,)})
    noted = [job.events.filter(text__contains="XID 43").count() for job in (crashed, following)]
    assert noted == [1, 0]


def test_the_xids_that_fault_a_gpu_are_those_that_need_more_than_a_restart_of_the_program():
    restart_it = {8, 11, 13, 25, 31, 32, 39, 40, 41, 60, 68, 69, 70, 71, 72, 75, 76, 77, 80, 94}
    restart_it |= {82, 83, 84, 85, 86, 88, 89, *range(96, 106), *range(126, 136), 139}
    ignore = {14, 37, 38, 43, 44, 63, 66, 67, 92, 93, 106, 107, 108, 121, 137, 141, 152, 153}
    ignore |= {157, 160, 161}
    reset = {46, 62, 64, 95, 109, 110, 119, 120, 136, 140, 143, 155, 156, 158}
    for can_tell in (True, False):
        assert not any(xids.is_fault(code, can_tell) for code in restart_it | ignore)
        assert all(xids.is_fault(code, can_tell) for code in (*reset, 48, 74, 79))


@pytest.mark.parametrize(
    ("needs_reset", "state"), [(False, "free"), (True, "faulty"), (None, "faulty")]
)
def test_the_driver_says_whether_an_nvlink_error_needs_a_reset(lab, needs_reset, state):
    lab.agent(gpus=1).sample(gpu0={"xids": (Xid(code=145, at=5),), "needs_reset": needs_reset})
    assert states(lab) == [state]


@pytest.mark.parametrize("is_listed", [True, False])
def test_a_gpu_that_is_not_ready_keeps_its_job_gets_no_other_and_returns_by_itself(lab, is_listed):
    agent = lab.agent(gpus=2)
    job, well = running(lab, agent, interruptible=True), agent.devices
    if is_listed:
        agent.devices = tuple(d.model_copy(update={"not_ready": "No CUDA."}) for d in well)
    else:
        agent.devices, agent.facts["unsure_because"] = (), "No CUDA."
    agent.connect()
    agent.sample(20)
    assert alerts(lab.admin) == []
    agent.sample(60)
    waiting = lab.submit()
    lab.tick(job)
    assert (job.state, waiting.state, states(lab)) == ("running", "queued", ["held", "unreachable"])
    assert alerts(lab.admin) == ["GPU 0, 1 of n1 cannot take new jobs"]
    agent.devices, agent.facts["unsure_because"] = well, ""
    agent.connect()
    lab.tick(waiting)
    assert waiting.state == "starting"


def test_a_lost_gpu_is_told_once_as_xid_79_and_stays_faulty_when_it_is_back(lab):
    agent = lab.agent(gpus=2)
    lost, other = agent.devices
    samples = {lost.uuid: Sample(xids=(Xid(code=79, at=5),))}
    agent.report(inventory=Inventory(devices=(other,), **agent.facts), samples=samples)
    assert (states(lab)[0], alerts(lab.admin)) == ("missing", ["GPU 0 of n1 is out of service"])
    agent.connect()
    assert (states(lab)[0], "XID 79" in attention.items()[0].text) == ("faulty", True)


def test_only_lasting_throttling_is_a_fault_and_a_firm_job_runs_on(lab):
    agent = lab.agent(gpus=1)
    job = running(lab, agent)
    for throttled, seconds in ((True, 200), (False, 0), (True, 200)):
        agent.sample(seconds, gpu0={"throttled": throttled})
    assert kinds() == []
    agent.sample(100, gpu0={"throttled": True})
    lab.tick(job)
    assert (kinds(), job.state, len(alerts(lab.owner))) == (["faulty_gpu"], "running", 1)


def test_an_interruptible_job_that_a_lost_gpu_kills_is_queued_again(lab):
    agent = lab.agent(gpus=2)
    job = running(lab, agent, interruptible=True)
    agent.devices = agent.devices[1:]
    agent.connect()
    agent.end(job, 1)
    assert (job.state, job.reason_code, kinds()) == ("queued", "requeued", ["missing_gpu"])
    assert alerts(lab.admin) == ["GPU 0 of n1 stopped answering"]


def test_an_outsider_keeps_its_gpu_from_jobs_until_it_ends_or_is_allowed(lab):
    agent = lab.agent(gpus=2)
    User.objects.filter(pk=lab.outsider.pk).update(unix_account="guest")
    desktop = {"processes": (GpuProcess(pid=1, name="gnome-remote-de", is_outside=True),)}
    python = {"processes": (GpuProcess(pid=7, account="guest", name="python"),)}
    agent.sample(gpu0=python, gpu1=desktop)
    assert kinds() == []  # it may be the last process of a job
    agent.sample(30, gpu0=python, gpu1=desktop)
    job = lab.submit(gpus=2)
    assert (states(lab), job.state) == (["occupied", "free"], "queued")
    assert "python (process 7) of outsider" in attention.items()[0].text
    assert len(alerts(lab.admin)) == len(alerts(lab.outsider)) == 1
    agent.sample(gpu0={"processes": None})
    assert states(lab)[0] == "occupied"
    agent.sample()
    assert states(lab)[0] == "free"
    agent.sample(10, gpu0=python)
    act(lab, agent, "allow")
    agent.sample(10, gpu0=python)
    lab.tick(job)
    assert job.state == "starting"


def test_a_drain_keeps_new_jobs_off_and_stops_none(lab):
    agent, admin = lab.agent(gpus=3), lab.api(lab.admin)
    act(lab, agent, "drain", reason="Noisy fan")
    first = running(lab, agent, interruptible=True)
    assert admin.post("/api/v1/nodes/n1/drain/", {}).status_code == 400
    assert admin.post("/api/v1/nodes/n1/drain/", {"reason": "New driver"}).json()["drain_reason"]
    second = lab.submit()
    lab.tick(first)
    assert agent.session.refresh().is_drained, "so that it lets go of the driver"
    assert (first.state, second.state) == ("running", "queued")
    assert states(lab) == ["drained", "held", "drained"]
    admin.post("/api/v1/nodes/n1/resume/")
    lab.tick()
    assert states(lab) == ["drained", "held", "held"]


@pytest.mark.parametrize(("elsewhere", "is_out"), [(0, True), (1, False)])
def test_a_node_is_taken_out_only_if_the_same_work_succeeds_elsewhere(lab, elsewhere, is_out):
    exit_codes = {lab.agent("good"): elsewhere, lab.agent("bad"): 1}
    for _ in range(5):
        assert kinds() == []
        for agent, code in exit_codes.items():
            agent.end(running(lab, agent, only_nodes=[agent.name]), code)
            failing_nodes.check(timezone.now())
    assert [item.node for item in attention.items()] == ["bad"] * is_out
    lab.api(lab.admin).post("/api/v1/nodes/bad/resume/")
    failing_nodes.check(timezone.now())
    assert kinds() == []


def test_where_many_jobs_fail_anyway_it_takes_a_longer_streak_to_blame_a_node(lab):
    good, bad = lab.agent("good"), lab.agent("bad")
    for _ in range(3):
        good.end(running(lab, good, command="buggy", only_nodes=["good"]), 1)
    is_out = []
    for _ in range(11):
        good.end(running(lab, good, only_nodes=["good"]))
        bad.end(running(lab, bad, only_nodes=["bad"]), 1)
        failing_nodes.check(timezone.now())
        is_out.append(bool(bad.node.fault))
    assert is_out == [False] * 10 + [True]  # (3 / 14) ** 11 is 4e-8


@pytest.mark.parametrize(
    ("detail", "image", "is_out"),
    [
        ("Its container did not start. manifest unknown", "typo", False),
        ("Its container did not start. no space left on device", "right", True),
        ("The Unix account x does not exist on this node.", "typo", True),
    ],
)
def test_a_launch_error_counts_only_if_the_job_cannot_be_its_cause(lab, detail, image, is_out):
    good, bad = lab.agent("good"), lab.agent("bad")
    for _ in range(failing_nodes.IN_A_ROW):
        good.end(running(lab, good, image="right", only_nodes=["good"]))
        bad.end(lab.submit(image=image, only_nodes=["bad"]), None, "launch_error", detail=detail)
    failing_nodes.check(timezone.now())
    assert bool(bad.node.fault) == is_out


def watch(agent, seconds, **samples):
    agent.sample(seconds, **samples)
    idle_jobs.check(timezone.now())


def test_an_idle_job_is_warned_may_extend_is_warned_anew_and_then_reclaimed(lab):
    options.change(idle_after_s=100, reclaim_after_s=50)
    agent = lab.agent(gpus=1)
    job = running(lab, agent)
    watch(agent, 300)  # which excuses nothing later
    watch(agent, 80, gpu0=IDLE)
    assert kinds() == []
    watch(agent, 40, gpu0=IDLE)
    watch(agent, 20, gpu0=IDLE)
    assert (kinds(), len(alerts(lab.owner))) == (["idle_job"], 1)
    assert lab.api().post(f"/api/v1/jobs/{job.pk}/extend/", {"hours": 0.03}).status_code == 200
    watch(agent, 100, gpu0=IDLE)
    assert len(alerts(lab.owner)) == 1
    watch(agent, 20, gpu0=IDLE)
    lab.tick(job)
    assert (job.state, len(alerts(lab.owner))) == ("running", 2)
    watch(agent, 50, gpu0=IDLE)
    agent.end(job, 143, "stopped")
    assert (job.state, job.reason_code, kinds()) == ("cancelled", "idle", [])


def test_nothing_acts_on_missing_samples_and_a_job_that_works_somewhere_is_not_reclaimed(lab):
    options.change(idle_after_s=100, reclaim_after_s=0)
    agent = lab.agent(gpus=2)
    job = running(lab, agent, gpus=2)
    watch(agent, 200, gpu0=UNKNOWN, gpu1=UNKNOWN)
    assert kinds() == []
    for _ in range(3):
        watch(agent, 100, gpu0=IDLE)
    lab.tick(job)
    assert (job.state, idle_jobs.of(job).idle_gpus, len(alerts(lab.owner))) == ("running", 1, 1)
    watch(agent, 20)
    assert kinds() == []


def test_a_jobs_efficiency_counts_its_own_gpus_while_it_held_them(lab):
    agent = lab.agent(gpus=2)
    agent.sample(50, gpu0={"memory_used_mib": 9000})
    job = running(lab, agent)
    agent.sample(90, gpu0={"utilization": 20, "memory_used_mib": 3000})
    agent.sample(90, gpu0={"utilization": 60})
    agent.end(job)
    found = lab.api().get(f"/api/v1/jobs/{job.pk}/efficiency/").json()
    assert found["utilization"] == pytest.approx(40, abs=3)
    assert (found["peak_memory_mib"], found["energy_kwh"]) == (3000, pytest.approx(0.005, rel=0.1))


def test_a_sweep_of_idle_tasks_is_told_of_once(lab):
    options.change(idle_after_s=100)
    agent = lab.agent(gpus=2)
    for task in lab.submit(array={"indices": [0, 1]}).tasks.all():
        agent.start(task)
    watch(agent, 120, gpu0=IDLE, gpu1=IDLE)
    assert (kinds(), len(alerts(lab.owner))) == (["idle_job"] * 2, 1)
