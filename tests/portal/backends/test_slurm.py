"""The portal's side of a bridge. The test plays it; tests/system/slurm_bridge has the real one."""

import time

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from agents.node.orders import STANDARD_PATH
from agents.protocol.messages import GPU_SHARES, PRELUDES
from agents.protocol.slurm import BridgeReport, Holder, JobReport, Partition, Share, Site, SlurmNode
from portal.backends.base import SupersededError
from portal.backends.slurm import bridges
from portal.backends.slurm.models import Bridge
from portal.backends.slurm.session import BridgeSession
from portal.cluster.models import Node
from portal.jobs.models import GpuClaim, Worker
from portal.jobs.sbatch.models import SlurmName
from portal.monitoring.speeds.models import AttemptSpeed
from portal.people.models import Team
from portal.reports import attention
from portal.scheduling.whatif import runner
from scheduler import pools

PARTITIONS = Partition(name="cpu", is_default=True), Partition(name="gpu", longest_s=7200)
SACCT = """JobID|User|Account|Submit|Eligible|Start|End|ElapsedRaw|State|AllocTRES
1|kim|cv|1700000000|1700000000|1700000000|1700003600|3600|COMPLETED|gres/gpu=4,node=1
2|lee|speech|1700000000|1700000100|1700003600|Unknown|60|RUNNING|gres/gpu=4,node=1
3|lee|speech|1700000000|1700000000|1700000000|1700000001|1|COMPLETED|cpu=1,node=1
"""


def node(name, kind="a100", **more):
    facts = {"cpus": 64, "memory_mib": 512 << 10, "gpu_types": (kind,) * 4, "partitions": ("gpu",)}
    return SlurmNode(name=name, **facts | more)


class Slurm:
    def __init__(self, lab, *nodes):
        bridges.enrol("login", trusted=True)
        self.lab, self.session, self.wishes = lab, BridgeSession(Bridge.objects.get()), {}
        self.sequence = 0
        self.show(*nodes)

    def show(self, *nodes):
        names = tuple(each.name for each in nodes)
        site = Site(
            version="24.11.5", account="a", is_root=False, partitions=PARTITIONS, nodes=names
        )
        self.report(site=site, nodes=nodes)

    def report(self, **parts):
        self.sequence += 1
        report = BridgeReport(boot_id="", sequence=self.sequence, sent_at=time.time(), **parts)
        desired = self.session.receive(BridgeReport.model_validate_json(report.model_dump_json()))
        self.wishes |= {wish.key: wish for wish in desired.workers}
        return desired

    def key(self, job):
        return Worker.objects.filter(attempt__job=job, rank=0).last().key

    def wish(self, job):
        while desired := self.session.refresh():
            self.wishes |= {wish.key: wish for wish in desired.workers}
        return self.wishes[self.key(job)]

    def observe(self, job, logs=(), progress=None, **facts):
        seen = JobReport(key=self.key(job), slurm_id=7, **facts)
        self.wish(job)
        chunks = [{"key": seen.key, "offset": 0, "data": data} for data in logs]
        desired = self.report(
            jobs=(seen,), logs=chunks, progress={seen.key: progress} if progress else {}
        )
        self.lab.tick(job)
        return desired

    def start(self, job, name, *gpus, **more):
        shares = (Share(node=name, gpus=gpus, cpus=2),)
        return self.observe(job, started_at=timezone.now().timestamp(), shares=shares, **more)

    def end(self, job, **more):
        now = timezone.now().timestamp()
        return self.observe(job, ended_at=now, cause="exit", exit_code=0, **more)


@pytest.fixture
def slurm(lab):
    return Slurm(lab, node("s1"), node("s2", features=("ib",)))


def held(job):
    claims = GpuClaim.objects.filter(worker__attempt__job=job, ended_at=None)
    return sorted(claims.values_list("gpu__uuid", flat=True))


def script(*lines):
    return {"command": None, "script": "".join(f"#SBATCH {line}\n" for line in lines) + "true"}


def refusal(lab, **fields):
    spec = {k: v for k, v in ({"command": "true"} | fields).items() if v is not None}
    answer = lab.api().post("/api/v1/jobs/", spec)
    assert answer.status_code == 400
    return answer.text


def test_the_place_and_the_time_that_are_charged_are_slurms(lab, slurm):
    job = lab.submit(gpus=2)
    slurm.observe(job, waits_for="Priority")
    assert (job.state, held(job)) == ("starting", [])
    assert job.reason_text.startswith("Pending in Slurm as job 7: Priority.")
    lab.ahead += timezone.timedelta(seconds=20)
    slurm.start(job, "s2", 1, 3)
    assert (job.reason_text, held(job)) == ("Running on s2.", ["slurm-s2-1", "slurm-s2-3"])
    assert (GpuClaim.objects.first().started_at - job.submitted_at).total_seconds() >= 20
    assert AttemptSpeed.objects.get().node.name == "s2"


def test_a_gpu_has_one_open_claim_though_we_hear_of_its_next_job_first(lab, slurm):
    first, second = lab.submit(), lab.submit()
    slurm.start(first, "s1", 0)
    slurm.start(second, "s1", 0)
    assert (held(first), held(second)) == ([], ["slurm-s1-0"])
    slurm.end(first)
    earlier, later = GpuClaim.objects.all()
    assert (first.state, earlier.ended_at) == ("succeeded", later.started_at)


def test_jobs_that_wait_in_slurm_count_to_caps_wherever_the_others_land(lab, slurm):
    Team.objects.filter(name="vision").update(max_gpus=5)
    first, second, third = lab.submit(gpus=2), lab.submit(gpus=3), lab.submit()
    planned = second.attempts.get().workers.get().node.name
    slurm.start(first, planned, 0, 1)
    lab.tick(second, third)
    assert [job.state for job in (first, second, third)] == ["running", "starting", "queued"]


def test_a_free_type_is_chosen_before_a_wait_behind_direct_jobs(lab, monkeypatch):
    monkeypatch.setattr(pools, "MOST_WAITING", 1)
    busy = (Holder(id="1", gpus=(0, 1, 2, 3), cpus=4),)
    slurm = Slurm(lab, node("s1", holders=busy), node("s2", "v100"))
    jobs = [lab.submit(gpus=4), lab.submit()]
    assert [slurm.wish(job).launch.submission.gpu_types for job in jobs] == [("v100",), ("a100",)]
    slurm.observe(jobs[1], waits_for="Resources")
    assert lab.submit().reason_code == "slurm_busy"
    cluster = lab.api().get("/api/v1/cluster/").json()
    summary = cluster["gpu_types"][0]
    assert (cluster["queued_jobs"], cluster["running_jobs"]) == (3, 0)
    assert (summary["type"], summary["held"], summary["largest_on_one_node"]) == ("a100", 4, 0)


def test_an_end_waits_for_its_log(lab, slurm):
    job = lab.submit()
    slurm.start(job, "s1", 0)
    assert (slurm.end(job, log_ends=(5,)).forget, job.state) == ((), "running")
    assert slurm.end(job, log_ends=(5,), logs=[b"hello"]).forget == (slurm.key(job),)
    assert job.state == "succeeded"


def test_progress_is_taken_from_the_log_or_from_the_jobs_own_report(lab, slurm):
    barred, reporting = lab.submit(), lab.submit()
    slurm.start(barred, "s1", 0, logs=[b" 45%|##| 450/1000 [00:12<00:15, 36.50it/s]\n"])
    slurm.start(reporting, "s1", 1, progress={"source": "report", "done": 3, "total": 9})
    assert list(AttemptSpeed.objects.order_by("pk").values_list("done", "total")) == [
        (450, 1000),
        (3, 9),
    ]


def test_sbatch_is_told_a_partition_that_has_the_gpus_and_the_teams_account(lab, slurm):
    SlurmName.objects.create(kind="account", name="cv", team=lab.owner.own_teams[0])
    asked = slurm.wish(lab.submit(cpus=3, memory_mib=2048, excluded_nodes=["s1"])).launch.submission
    assert asked.flags == ("--mem=2048M", "--cpus-per-task=3", "--partition=gpu", "--account=cv")
    assert asked.excluded_nodes == ("s1",)


def test_a_scripts_site_options_reach_slurm_and_keep_it_off_our_own_nodes(lab, slurm):
    lab.agent("own")
    job = lab.submit(**script("-p gpu -C ib --qos=high", "--gres=gpu:1,nvme:100 -A grant -L x:1"))
    launch = slurm.wish(job).launch
    assert sorted(launch.submission.flags) == [
        *("--account=grant", "--constraint=ib", "--gres=nvme:100", "--licenses=x:1"),
        *("--partition=gpu", "--qos=high"),
    ]
    assert (job.attempts.get().workers.get().node.name, job.payload.warnings) == ("s2", [])
    assert not any(name.startswith("SLURM") for name in launch.env)


@pytest.mark.parametrize(
    ("fields", "why"),
    [
        ({"interactive": True}, "srun --pty"),
        ({"image": "python:3"}, "apptainer exec"),
        ({"lease_s": 600}, "Leases"),
        ({"min_gpu_memory_gib": 40}, "Name the GPU types"),
        ({"time_limit_s": 7201}, "partition gpu allows at most 2h"),
        (script("-p nope"), "there are gpu"),
        (script("-p gpu", "-t 3:00:00"), "Line 2"),
        (script("-G1 -C ib", "-w s1"), "None of the nodes"),
    ],
)
def test_what_cannot_work_in_slurm_is_refused_with_the_reason(lab, slurm, fields, why):
    assert why in refusal(lab, **fields)


def test_what_slurm_cannot_take_goes_to_our_own_nodes(lab, slurm):
    lab.agent("own", kind="t4")
    for fields in ({"time_limit_s": 7201}, {"interactive": True, "time_limit_s": 60}):
        assert lab.submit(**fields).attempts.get().workers.get().node.name == "own"
    assert "only through Slurm" in refusal(lab, interactive=True, gpu_types=["a100"])


def test_a_node_belongs_to_one_side_and_can_change_sides(lab):
    lab.agent("n1")
    slurm = Slurm(lab, node("n1"), node("s1"), node("s2"))
    assert Node.objects.get(name="n1").backend == "agent"
    assert "n1 are not used" in attention.items()[0].text
    job = lab.submit(only_nodes=["s1"])
    assert "n1" in slurm.wish(job).launch.submission.excluded_nodes
    slurm.start(job, "s1", 0)
    slurm.show(node("n1"))
    states = {each.name: each.shown_state for each in Node.objects.all()}
    assert (states["s1"], states["s2"], slurm.wish(job).stop) == ("drained", "retired", False)
    moved = lab.agent("s2", gpus=1).node
    assert (moved.backend, moved.pool) == ("agent", "")
    assert moved.gpus.filter(removed=False).count() == 1


def test_a_node_that_moves_to_slurm_is_rid_of_what_its_agent_last_reported(lab):
    lab.agent("n1", disk_full=True)
    Node.objects.update(unknown_workers=1)
    lab.api(lab.admin).post("/api/v1/nodes/n1/retire/")
    Slurm(lab, node("n1"))
    assert lab.submit().reason_code == "slurm_pending"


def test_nodes_fall_silent_while_slurm_does_not_answer(lab, slurm):
    job = lab.submit()
    slurm.report(problem="squeue failed: Unable to contact slurm controller")
    lab.tick(job)
    assert "Unable to contact" in job.reason_text
    lab.wait(40, job)
    assert {each.state for each in Node.objects.all()} == {"silent"}
    assert [item.kind for item in attention.items()] == ["silent_bridge"]


def test_a_retired_bridge_loses_its_jobs_and_its_say(lab, slurm):
    job = lab.submit()
    slurm.start(job, "s1", 0)
    assert lab.api(lab.admin).post("/api/v1/bridges/login/retire/").json()["state"] == "retired"
    lab.tick(job)
    assert (job.state, job.attempts.get().outcome) == ("failed", "lost")
    with pytest.raises(SupersededError):
        slurm.show(node("s1"))


def test_new_nodes_cost_a_number_of_statements_that_does_not_grow_with_them(lab):
    with CaptureQueriesContext(connection) as queries:
        Slurm(lab, *(node(f"s{n}") for n in range(200)))
    assert (Node.objects.count(), len(queries) < 60) == (200, True)


def test_imported_history_is_replayed_beside_what_really_happened(lab, slurm):
    SlurmName.objects.create(kind="account", name="cv", team=lab.owner.own_teams[0])
    api = lab.api(lab.admin)
    assert api.put("/api/v1/slurm-history/", SACCT, content_type="text/plain").json()["jobs"] == 2
    pk = api.post("/api/v1/what-if/", {"history": "slurm"}).json()["id"]
    runner.run_next()
    rows = api.get(f"/api/v1/what-if/{pk}/").json()["result"]["teams"]
    waits = {row["team"]: (row["before"]["avg_wait_s"], row["after"]["avg_wait_s"]) for row in rows}
    assert waits == {"speech": (3500, 0), "vision": (0, 0)}
    assert "Mean wait in Slurm" in lab.browser(lab.admin).get(f"/what-if/{pk}/").text
    without_gpus = SACCT.replace("gres/gpu", "cpu")
    refused = api.put("/api/v1/slurm-history/", without_gpus, content_type="text/plain")
    assert "AccountingStorageTRES" in refused.text
    assert api.get("/api/v1/slurm-history/").json()["jobs"] == 2


@pytest.mark.parametrize(("features", "rest"), [((PRELUDES,), "$PATH"), ((), STANDARD_PATH)])
def test_a_bridge_that_expands_nothing_gets_the_systems_folders_written_out(lab, features, rest):
    slurm = Slurm(lab, node("n1", bridge_features=features))
    job = lab.submit(origin={"host": "laptop", "only_tools": True, "env": {"PATH": "/e:/bin"}})
    assert slurm.wish(job).launch.env["PATH"] == f"/e:{rest}"


def sharded(name, shards=8, resource="shard"):
    features = (GPU_SHARES,) * (resource == "shard")
    return node(name, gpu_parts={resource: shards}, bridge_features=features)


def test_a_share_is_refused_where_slurm_has_no_shards(lab, slurm):
    assert "Slurm has no shards" in refusal(lab, gpus=0.5)
    assert "Slurm has no shards" in refusal(lab, **script("--gres=shard:1"))


def test_a_share_is_rounded_up_to_shards_and_counts_as_that(lab):
    slurm = Slurm(lab, sharded("s1"), sharded("s2"), node("s3"))
    Node.objects.filter(name="s2").update(sharing="never")
    Team.objects.filter(name="vision").update(max_gpus=1)
    jobs = [lab.submit(gpus=0.3) for _ in range(3)]
    asked = slurm.wish(jobs[0]).launch.submission
    assert (asked.shards, asked.excluded_nodes) == (3, ("s2", "s3"))
    assert "counts as 0.375 GPU" in jobs[0].payload.warnings[0]
    assert [job.state for job in jobs] == ["starting", "starting", "queued"]
    for job in jobs[:2]:
        slurm.start(job, "s1", 1)
    assert [*GpuClaim.objects.values_list("share", "ended_at")] == [(375, None)] * 2
    assert "memory is not known" in refusal(lab, shared_gpu_memory_gib=1)


def test_a_share_goes_only_where_its_shards_are_as_large(lab):
    slurm = Slurm(lab, sharded("s1", 4), sharded("s2", 100))
    job = lab.submit(gpus=0.2)
    asked = slurm.wish(job).launch.submission
    assert (asked.shards, asked.excluded_nodes) in [(1, ("s2",)), (20, ("s1",))]


def test_a_scripts_shards_are_slurms_own_and_its_mps_is_passed_on(lab):
    slurm = Slurm(lab, sharded("s1", 3), sharded("s2", 200, "mps"))
    job = lab.submit(**script("--gres=shard:2"))
    assert (job.resources.gpus, slurm.wish(job).launch.submission.shards) == (0.666, 2)
    job = lab.submit(**script("--gres=mps:50"))
    assert "--gres=mps:50" in slurm.wish(job).launch.submission.flags
    given = Share(node="s2", gpus=(0,), parts=50)
    slurm.observe(job, started_at=timezone.now().timestamp(), shares=(given,))
    assert GpuClaim.objects.get().share == 250


def test_a_gpus_shares_fit_though_we_hear_of_its_next_job_first(lab):
    slurm = Slurm(lab, sharded("s1"))
    jobs = [lab.submit(gpus=gpus) for gpus in (0.5, 0.5, 0.5, 1)]
    for job, holding in zip(jobs, ([0], [0, 1], [1, 2], [3]), strict=True):
        slurm.start(job, "s1", 0)
        assert [n for n, each in enumerate(jobs) if held(each)] == holding
