"""The nodes that `up` serves itself: whose jobs they run, and which of them come back."""

from importlib import import_module

import pytest
from django.apps import apps
from django.core.management import CommandError
from rest_framework.test import APIClient

from agents.protocol.frames import RefusedError
from portal.cluster import services as inventory
from portal.cluster.models import Node
from portal.interactive import calls
from portal.jobs import services as jobs
from portal.jobs.models import Job
from portal.people import tokens
from portal.people.models import User
from portal.server import local_agent
from scheduler import cluster_file


def local(lab, trusted=False, **facts):
    agent = lab.agent(**facts)
    Node.objects.filter(name=agent.name).update(local=True, trusted=trusted)
    return agent


def up(*names, **flags):
    text = "".join(
        f'[[nodes]]\nname="{name}"\ngpu_type="a100"\ngpus=1\ngpu_memory_gib=80\n' for name in names
    )
    cluster = local_agent.enrol(cluster_file.parse(text.encode()), "http://portal", **flags)
    return [node.name for node in cluster.nodes]


def without_admin_scope(user):
    secret = tokens.issue(user, "limited", ["read", "write"])[1]
    return APIClient(headers={"Authorization": f"Bearer {secret}"})


def test_a_member_is_refused_with_the_cause_even_under_the_starters_unix_account(lab):
    local(lab, account="lab")
    for member in (lab.owner, lab.user("twin", "vision", unix_account="lab")):
        answer = lab.api(member).post("/api/v1/jobs/", {"command": "ls"})
        assert (answer.status_code, "--trust-members" in answer.text) == (400, True)
    assert lab.submit(lab.admin).state == "starting"


def test_sharing_is_as_the_cluster_file_says_or_else_as_an_admin_left_it(lab):
    text = b'[[nodes]]\nname="a"\ngpus=0\nsharing="never"'
    local_agent.enrol(cluster_file.parse(text), "http://portal")
    up("a", "b")
    assert dict(Node.objects.values_list("name", "sharing")) == {"a": "never", "b": "team"}


def test_a_members_job_waits_for_a_joined_node_while_the_local_one_is_free(lab):
    local(lab)
    lab.agent("far", gpus=1)
    first, second = lab.submit(), lab.submit()
    assert (first.attempts.get().workers.get().node.name, second.state) == ("far", "queued")


def test_a_token_without_the_admin_scope_runs_nothing_on_the_local_agent(lab):
    local(lab)
    limited = without_admin_scope(lab.admin)
    assert "admin scope" in limited.post("/api/v1/jobs/", {"command": "ls"}).text
    lab.agent("far", gpus=1)
    lab.submit()
    job = Job.objects.get(pk=limited.post("/api/v1/jobs/", {"command": "ls"}).json()["id"])
    lab.tick(job)
    assert job.state == "queued"


def test_someone_who_stops_being_an_admin_starts_and_enters_nothing_there(lab):
    agent, boss = local(lab, gpus=2), lab.user("boss", "ops", is_admin=True)
    running, ending, waiting = (lab.submit(boss) for _ in range(3))
    agent.start(running)
    assert calls.place_of(running)
    lab.api(lab.admin).patch("/api/v1/users/boss/", {"is_admin": False})
    agent.end(ending)
    lab.tick(waiting)
    assert (waiting.state, waiting.reason_code) == ("queued", "admins_only")
    assert "--trust-members" in lab.browser(lab.admin).get("/attention/").text
    with pytest.raises(RefusedError, match="only admins"):
        calls.place_of(Job.objects.get(pk=running.pk))


def test_the_demos_own_jobs_run_and_its_users_get_no_right(lab):
    local(lab)
    job = jobs.submit(lab.owner, {"command": "true"}, trusted=True)
    lab.tick(job)
    assert (job.state, User.objects.get(pk=lab.owner.pk).is_admin) == ("starting", False)
    assert lab.api().post("/api/v1/jobs/", {"command": "ls"}).status_code == 400


def test_each_start_decides_on_trust_anew_and_the_node_page_cannot(lab):
    up("a", trust_members=True)
    assert not Node.objects.get().admins_only
    up("a")
    answer = lab.api(lab.admin).patch("/api/v1/nodes/a/", {"trusted": True})
    assert (answer.status_code, "--trust-members" in answer.text) == (400, True)
    lab.browser(lab.admin).post("/nodes/a/options/", {"rack": "r", "trusted": "on"})
    assert Node.objects.get().admins_only


def test_a_node_that_an_admin_retired_stays_so_until_it_is_brought_back(lab):
    up("a", "b")
    lab.api(lab.admin).post("/api/v1/nodes/a/retire/")
    assert up("a", "b") == up("a", "b") == ["b"]
    assert Node.objects.get(name="a").retired_at
    with pytest.raises(CommandError, match="no node named c"):
        local_agent.bring_back(["c"])
    local_agent.bring_back(["a"])
    assert up("a", "b") == ["a", "b"]


def test_a_node_that_was_only_left_out_of_the_cluster_file_returns_with_it(lab):
    assert (up("a", "b"), up("b"), up("a", "b")) == (["a", "b"], ["b"], ["a", "b"])


def test_an_upgrade_tells_the_nodes_that_admins_retired_from_those_left_out(lab):
    up("a", "b")
    lab.api(lab.admin).post("/api/v1/nodes/a/retire/")
    inventory.retire(Node.objects.get(name="b"))
    migration = import_module("portal.cluster.migrations.0011_dropped_local_nodes")
    migration.disown_dropped_nodes(apps, None)
    assert up("a", "b") == ["b"]
