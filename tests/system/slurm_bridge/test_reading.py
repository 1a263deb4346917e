"""What the bridge makes of Slurm's words. The samples follow its real output."""

import pytest

from agents.protocol.slurm import version_caution
from agents.slurm_bridge import endings, listing, status_files, versions
from agents.slurm_bridge.listing import JobRow
from agents.slurm_bridge.nodes import NodeStates
from agents.slurm_bridge.poller import Poll
from agents.slurm_bridge.status_files import End

KEY = "ab" * 16
NODES = """\
n1@n1@mixed@2/62/0/64@524288@2048@gpu:A100:4(S:0-1),shard:8@gpu:A100:3(IDX:0,2-3),shard:0@gpu@ib@none@
n1@n1@mixed@2/62/0/64@524288@2048@gpu:A100:4(S:0-1),shard:8@gpu:A100:3(IDX:0,2-3),shard:0@long@ib@none@
n2@n2@idle+drain@0/0/8/8@1@0@gpu:2@gpu:(null):0(IDX:N/A)@gpu@(null)@fan | two
lines@
n3@n3@idle+not_responding@0/8/0/8@64@0@(null)@gpu:0@gpu@(null)@none@
n4@n4@idle+not_responding+powering_up@0/8/0/8@64@0@gpu:1g.5gb:2,gpu:3g.20gb:1@gpu:0@gpu@(null)@none@
"""


def seen(*polls):
    states = NodeStates()
    for poll in polls:
        states.update(poll, lambda row: bool(row.key))
    return states.nodes


def poll(at, **parts):
    return Poll(at, nodes=listing.nodes(NODES, "@"), nodes_began=at, **parts)


def test_nodes_have_their_types_partitions_and_conditions():
    found = {n.name: (n.gpu_types, n.condition, n.partitions) for n in seen(poll(1)).values()}
    assert found == {
        "n1": (("a100",) * 4, "", ("gpu", "long")),
        "n2": (("gpu",) * 2, "drained", ("gpu",)),
        "n3": ((), "down", ("gpu",)),
        "n4": (("1g.5gb", "1g.5gb", "3g.20gb"), "", ("gpu",)),
    }


def test_gpus_that_hidden_jobs_hold_show_as_held_once_two_polls_agree():
    assert seen(poll(1))["n1"].holders == ()
    (holder,) = seen(poll(1), poll(2))["n1"].holders
    assert (holder.id, holder.gpus, holder.cpus) == ("", (0, 2, 3), 2)


@pytest.mark.parametrize(
    ("gres", "parts"),
    [
        ("gpu:a100:4(S:0-1),shard:a100:32(S:0-1)", {"shard": 8}),
        ("gpu:2,shard:2K", {"shard": 1024}),
        ("gpu:a100:4,mps:400", {"mps": 100}),
        ("gpu:a100:1,gpu:t4:1,shard:a100:8,shard:t4:2", {"shard": 0}),
        ("gpu:a100:3,shard:8", {"shard": 0}),
        ("gpu:a100:4", {}),
    ],
)
def test_shards_are_counted_for_each_gpu_where_all_have_as_many(gres, parts):
    text = f"n1@n1@idle@0/8/0/8@64@0@{gres}@gpu:0@gpu@(null)@none@"
    assert listing.nodes(text, "@")["n1"].gpu_parts == parts


@pytest.mark.parametrize("gres", ["shard:1(IDX:1)", "shard:A100:1(0/2,1/2,0/2,0/2)"])
def test_a_direct_jobs_shards_are_a_share_of_its_gpu(gres):
    row = JobRow(7, 1000, "RUNNING", shown_id="7", nodes="n1")
    shares = listing.shares(f"JobId=7 JobName=x  Nodes=n1 CPU_IDs=0-1 Mem=9 GRES={gres} X=1")
    (holder,) = seen(poll(1, jobs=[row], shares={(7, 0, "n1"): shares[7]}))["n1"].holders
    assert (holder.gpus, holder.share) == ((1,), 500)


def test_a_site_that_keeps_jobs_private_shows_no_names():
    row = JobRow(7, 1000, "RUNNING", shown_id="7", account="kim", name="secret", nodes="n1")
    shares = listing.shares("JobId=7 JobName=x  Nodes=n1 CPU_IDs=0-1 Mem=9 GRES=gpu:1(IDX:2) X=1")
    parts = {"jobs": [row], "shares": {(7, 0, "n1"): shares[7]}}
    assert seen(poll(1, **parts))["n1"].holders[0].name == "secret"
    (holder,) = seen(poll(1, settings={"PrivateData": "jobs,usage"}, **parts))["n1"].holders
    assert (holder.name, holder.account, holder.gpus) == ("", "", (2,))


@pytest.mark.parametrize(
    ("printed", "code"), [("768", 3), ("9", 137), ("3:0", 3), ("0:9", 137), ("0:0", 0)]
)
def test_exit_codes_are_read_as_22_05_and_24_11_print_them(printed, code):
    text = f'4@4@0@root@FAILED@None@n1@{printed}@0@1@2@3@a|b "c"\nd@(null)@/gpuyard-{KEY}/job.sh@\n'
    (row,) = listing.jobs(text, "@")
    assert (row.exit_code, row.name, row.key) == (code, 'a|b "c"\nd', KEY)


def test_a_listing_that_is_cut_short_is_an_error_and_not_an_empty_queue():
    with pytest.raises(ValueError, match="fields"):
        listing.jobs("4@4@0@root@", "@")


def test_a_jobs_name_cannot_pose_as_another_jobs_gpus():
    name = "x\nJobId=2 JobName=y Nodes=n1 CPU_IDs=0 Mem=1 GRES=gpu:1(IDX:3)"
    text = "".join(
        f"JobId={n} JobName={its} UserId=u Nodes=n[1-2] CPU_IDs=0,2 Mem=5 GRES=gpu:1(IDX:{n})\n"
        for n, its in ((1, name), (2, "y"))
    )
    found = listing.shares(text, [name, "y"])
    assert {job: shares["n1"].gpus for job, shares in found.items()} == {1: (1,), 2: (2,)}
    assert 2 not in listing.shares(text)


@pytest.mark.parametrize(
    ("said", "is_final"),
    [
        ("sbatch: error: Batch job submission failed: Invalid account or account/partition", True),
        ("sbatch: error: Batch job submission failed: Unable to contact slurm controller", False),
        ("sbatch: error: Batch job submission failed: Socket timed out on send/recv", False),
        ("sbatch: error: QOSMaxSubmitJobPerUserLimit\nsbatch: error: Job violates policy", False),
        ("", False),
    ],
)
def test_only_a_plain_refusal_ends_a_job(said, is_final):
    assert versions.is_refusal(said) == is_final


def test_a_release_that_was_not_checked_is_named():
    assert version_caution("24.11.5") == ""
    assert "Slurm 20.11.9" in version_caution("20.11.9")


@pytest.mark.parametrize(
    ("state", "end", "expected"),
    [
        ("TIMEOUT", End(100, "terminated", 143), ("time_limit", 143)),
        ("TIMEOUT", None, ("time_limit", None)),  # which Slurm shows with the code 0
        ("CANCELLED", End(100, "exit", 143), ("cancelled", 143)),
        ("CANCELLED", End(100, "exit", 0), ("exit", 0)),
        ("CANCELLED", End(50, "exit", 1), ("exit", 1)),
        ("OUT_OF_MEMORY", End(100, "exit", 137), ("host_memory", 137)),
        ("NODE_FAIL", None, ("lost", None)),
        ("PREEMPTED", End(100, "terminated", 143), ("lost", 143)),
        (None, End(100, "exit", 2), ("exit", 2)),
        (None, None, ("lost", None)),
    ],
)
def test_slurms_word_and_the_jobs_own_make_its_end(state, end, expected):
    ended = endings.after_start(state and JobRow(1, 0, state, ended_at=100), end, False, 200)
    assert (ended.cause, ended.exit_code) == expected


def test_a_job_that_had_ended_before_slurm_requeued_it_is_not_run_again():
    row = JobRow(1, 0, "CANCELLED", restarts=1, submitted_at=100)
    assert endings.after_start(row, End(90, "exit", 0), True, 200).cause == "exit"
    assert endings.after_start(row, End(100.2, "exit", 0), True, 200).cause == "requeue"


@pytest.mark.parametrize(
    ("state", "nodes", "tries", "restarted_at", "cause"),
    [
        ("CANCELLED", "n1", 1, 0, "cancelled"),
        ("CANCELLED", "", 1, 995, "cancelled"),
        ("CANCELLED", "n1", 1, 995, None),
        ("FAILED", "n1", 1, 0, None),
        ("FAILED", "n1", 4, 0, "launch_error"),
    ],
)
def test_a_job_that_never_began_is_submitted_again_unless_someone_cancelled_it(
    state, nodes, tries, restarted_at, cause
):
    row = JobRow(1, 0, state, nodes=nodes, ended_at=1000)
    ended = endings.before_start(row, tries, restarted_at, "/x", 1001)
    assert (ended and ended.cause) == cause


def test_status_files_that_their_owner_has_spoilt_count_for_nothing():
    assert status_files.read({"start": "soon 1 0 n1 0\n"}, 1) == status_files.JobStatus()
    found = status_files.read(
        {"start": "1.5 7 0 n1 0,2\n", "end-0": "2 exit 0\n", "end-1": "2 ex"}, 2
    )
    assert (found.start.gpus, found.end) == ((0, 2), None)
