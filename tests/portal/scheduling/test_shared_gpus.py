"""Several jobs on one GPU, through the tick."""

import time

import pytest

from portal.cluster.models import Gpu, Node
from portal.core.audit.models import Entry
from portal.jobs import services as jobs
from portal.jobs.models import GpuClaim
from portal.monitoring.health import faults
from portal.notifications.models import Notice
from portal.people.models import Team
from portal.scheduling import schedule
from tests.portal.scheduling.test_bookings import reserve


def held():
    return list(GpuClaim.objects.filter(ended_at=None).values_list("share", flat=True))


def running(lab, agent, *shares, **fields):
    started = [lab.submit(gpus=share, **fields) for share in shares]
    for job in started:
        agent.start(job)
    return started


def states(lab, *some):
    lab.tick(*some)
    return [job.state for job in some]


def choose(lab, sharing, **which):
    return lab.api(lab.admin).post("/api/v1/node-sharing/", {"sharing": sharing, **which})


def while_deciding(monkeypatch, change):
    real = schedule.decide
    monkeypatch.setattr(schedule, "decide", lambda *args: (change(), real(*args))[1])


def test_a_share_is_claimed_and_shown_and_its_room_is_handed_on(lab):
    agent = lab.agent(gpus=1)
    first, _ = running(lab, agent, 0.333, 0.667)
    late = lab.submit(gpus=0.3)
    assert (held(), late.state) == ([333, 667], "queued")
    agent.end(first)
    lab.tick(late)
    assert (held(), late.reason_text) == ([667, 300], "Placed on n1 with 0.3 of a GPU.")
    (attempt,) = lab.api().get(f"/api/v1/jobs/{first.pk}/").json()["attempts"]
    assert attempt["placement"][0]["gpu_share"] == 0.333
    assert "0.333 of GPU 0 (a100, up to 25.8 GiB)" in lab.browser().get(f"/jobs/{first.pk}/").text


def test_a_cap_lowered_during_a_round_counts_shares_exactly(lab, monkeypatch):
    lab.agent()
    asked = [jobs.submit(lab.owner, {"command": "true", "gpus": 0.25}) for _ in range(6)]
    while_deciding(monkeypatch, lambda: Team.objects.update(max_gpus=1))
    assert sorted(states(lab, *asked)) == ["queued"] * 2 + ["starting"] * 4


@pytest.mark.parametrize(("choice", "starts"), [("never", 0), ("team", 1), ("anyone", 2)])
def test_a_choice_made_during_a_round_holds(lab, monkeypatch, choice, starts):
    lab.agent(gpus=1)
    Node.objects.update(sharing="anyone")
    asked = [jobs.submit(u, {"command": "true", "gpus": 0.5}) for u in (lab.owner, lab.outsider)]
    while_deciding(monkeypatch, lambda: choose(lab, choice, all=True))
    assert states(lab, *asked).count("starting") == starts


def test_a_stricter_choice_stops_no_job_and_lets_no_more_in(lab):
    agent = lab.agent(gpus=1)
    lab.agent("spare", gpus=1, kind="t4")  # so that shares are still accepted
    there = {"gpu_types": ["a100"], "interruptible": True}
    choose(lab, "anyone", nodes=["n1"])
    both = [running(lab, agent, 0.25, user=u, **there)[0] for u in (lab.owner, lab.outsider)]
    choose(lab, "team", nodes=["n1"])
    late = lab.submit(gpus=0.25, **there)
    choose(lab, "never", nodes=["n1"])
    lab.wait(400, step_s=200)
    assert states(lab, *both, late) == ["running", "running", "queued"]


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_a_gpu_is_quarantined_until_every_sharer_that_would_not_die_is_gone(lab, order):
    agent = lab.agent(gpus=1)
    *stuck, neighbour = running(lab, agent, 0.25, 0.25, 0.25)
    for job in stuck:
        agent.observe(job, ending_at=time.time(), cause="exit", exit_code=1)
    lab.wait(160, *stuck)
    late = lab.submit(gpus=0.25)
    assert (held(), [job.state for job in stuck]) == ([250], ["failed"] * 2)
    agent.end(stuck[order[0]], 1)
    assert states(lab, neighbour, late) == ["running", "queued"]
    agent.end(stuck[order[1]], 1)
    assert states(lab, neighbour, late) == ["running", "starting"]


def test_a_fault_reaches_every_sharer_and_a_drain_only_keeps_new_ones_off(lab):
    agent = lab.agent(gpus=1)
    sharers = running(lab, agent, 0.2, 0.2, interruptible=True) + running(lab, agent, 0.2)
    Gpu.objects.update(drain_reason="A fan")
    late = lab.submit(gpus=0.2)
    assert states(lab, *sharers, late) == ["running"] * 3 + ["queued"]
    faults.take_out(Gpu.objects.get(), "XID 79.")
    assert states(lab, *sharers) == ["stopping", "stopping", "running"]
    assert Notice.objects.filter(user=lab.owner, title__contains="hardware fault").count() == 3


def test_a_booking_moves_every_interruptible_sharer_and_lets_its_team_share(lab):
    agent = lab.agent(gpus=1)
    guests = running(lab, agent, 0.25, 0.25, user=lab.outsider, interruptible=True)
    assert reserve(lab, "vision", hours=(-1, 5), gpus=1).status_code == 201
    assert states(lab, *guests) == ["stopping"] * 2
    for job in guests:
        agent.end(job, cause="stopped")
    own = [lab.submit(gpus=0.5) for _ in range(2)]
    assert states(lab, *guests, *own) == ["queued"] * 2 + ["starting"] * 2


def test_admins_choose_for_many_nodes_and_each_change_is_audited(lab):
    for name, kind in {"a1": "a100", "a2": "a100", "t1": "t4"}.items():
        lab.agent(name, 1, kind)
    Node.objects.filter(name="a2").update(rack="r2")
    assert choose(lab, "never", nodes=["a[1-2]"], rack="r2").json()["changed"] == ["a2"]
    done = choose(lab, "never", gpu_type="A100").json()
    assert (done["nodes"], done["changed"]) == (["a1", "a2"], ["a1"])
    lab.api(lab.admin).patch("/api/v1/nodes/t1/", {"sharing": "anyone"})
    for which, words in [
        ({}, "either all nodes, or some"),
        ({"all": True, "rack": "r2"}, "either all nodes, or some"),
        ({"nodes": ["a[1-3]"]}, "There is no node a3."),
        ({"nodes": ["a[1"]}, "brackets"),
        ({"nodes": [","]}, "either all nodes, or some"),
        ({"rack": "r9"}, "No node matches."),
    ]:
        refused = choose(lab, "team", **which)
        assert (refused.status_code, words in refused.text) == (400, True), refused.text
    entries = Entry.objects.filter(kind="node", action="changed").order_by("pk")
    assert [(e.actor, e.subject, e.before["sharing"], e.after["sharing"]) for e in entries] == [
        ("admin", "a2", "team", "never"),
        ("admin", "a1", "team", "never"),
        ("admin", "t1", "team", "anyone"),
    ]
    page = lab.browser(lab.admin).get("/node-sharing/").text
    assert ("<code>a[1-2]</code>" in page, "not isolated" in page) == (True, True)
