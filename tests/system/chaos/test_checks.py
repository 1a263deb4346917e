"""The chaos run's checker, on made-up ledgers: it must catch each kind of violation."""

import subprocess
from dataclasses import replace

import pytest

from benchmarks.chaos import checks, ledger, workload
from benchmarks.chaos.evidence import Ending, Evidence
from benchmarks.chaos.stack import processes_of
from benchmarks.chaos.workload import JobSpec, Shape
from scheduler.gpu_shares import memory_of
from tests.support.waiting import wait_for

A, B = (JobSpec(name, "user-1", (Shape(2),), lines_a_step=3) for name in "ab")
SUCCEEDED = {
    1: Ending("a", "succeeded", 0, ["succeeded"]),
    2: Ending("b", "succeeded", 0, ["succeeded"]),
}
A_STARTS, A_ENDS = "start a 1 1 0 g0,g1 0", "done a 1 1 0 g0,g1 3"
B_STARTS, B_ENDS = "start b 2 1 0 g1,g2 0", "done b 2 1 0 g1,g2 3"
IN_TURN = (A_STARTS, A_ENDS, B_STARTS, B_ENDS)


def whole(run):
    return workload.output(run.job, run.attempt, run.rank, run.lines)


def caught(*lines, **changes):
    """A short line is from a whole job on n1, as it was submitted."""
    book = "\n".join(line + " n1 0 0" * (len(line.split()) == 7) for line in lines)
    runs, notes = ledger.runs(book), ledger.notes(book)
    evidence = Evidence({"a": A, "b": B}, {"a": 1, "b": 2}, SUCCEEDED, runs, notes, whole)
    return {
        kind for kind, found in checks.violations(replace(evidence, **changes)).items() if found
    }


def test_a_clean_run_passes():
    assert caught(*IN_TURN) == set()


@pytest.mark.parametrize(
    "ending",
    [
        None,
        Ending("b", "queued", None, [None]),
        Ending("b", "cancelled", None, ["cancelled"]),
        Ending("b", "failed", None, ["lost"]),
        Ending("b", "succeeded", 0, ["succeeded"]),  # the portal's word, without the job's
    ],
)
def test_a_lost_job_is_caught(ending):
    endings = {1: SUCCEEDED[1]} | ({2: ending} if ending else {})
    assert caught(A_STARTS, A_ENDS, endings=endings) == {"acknowledged jobs lost"}


def test_an_attempt_that_a_fault_cost_is_caught():
    endings = SUCCEEDED | {2: Ending("b", "succeeded", 0, ["lost", "succeeded"])}
    again = (line.replace("2 1 0", "2 2 0") for line in (B_STARTS, B_ENDS))
    assert caught(A_STARTS, A_ENDS, *again, endings=endings) == {"acknowledged jobs lost"}


def test_each_kind_of_second_start_is_caught():
    twice = {"attempts started twice"}
    assert caught(*IN_TURN, B_STARTS) == twice
    assert caught(*IN_TURN, "start b 2 2 0 g3,g4 0") == twice
    assert caught(*IN_TURN, endings=SUCCEEDED | {3: SUCCEEDED[2]}) == twice
    retried = {
        "specs": {"a": A, "b": replace(B, user="user-3", failures=1, retries=1)},
        "endings": SUCCEEDED | {2: Ending("b", "succeeded", 0, ["failed", "succeeded"])},
    }
    lines = [A_STARTS, A_ENDS, B_STARTS, "start b 2 2 0 g3,g4 0", "done b 2 2 0 g3,g4 3"]
    assert caught(*lines, **retried) == set()
    assert caught(*lines, "alive b 2 1 0 g1,g2 0", **retried) == twice


def test_a_whole_job_with_company_is_caught_even_if_only_a_straggler_holds_the_gpu():
    uncapped, found = {"a": A, "b": replace(B, user="user-3")}, {"whole jobs with company"}
    assert caught(A_STARTS, B_STARTS, A_ENDS, B_ENDS, specs=uncapped) == found
    assert caught(*IN_TURN, "alive a 1 1 0 g0,g1 0", specs=uncapped) == found


def at_once(*jobs, node="n1"):
    """Each is a user, GPUs, and the thousandths that it has of each."""
    specs, starts, ends = {}, [], []
    for job, (user, gpus, share) in enumerate(jobs):
        specs[f"j{job}"] = JobSpec(f"j{job}", user, (Shape(len(gpus.split(",")), share=share),))
        memory_mib = memory_of(share, 80 << 10) if share < 1000 else 0
        for lines, event in ((starts, "start"), (ends, "done")):
            lines.append(f"{event} j{job} {job} 1 0 {gpus} 0 {node} 0 {memory_mib}")
    ids = {name: job for job, name in enumerate(specs)}
    endings = {job: Ending(name, "succeeded", 0, ["succeeded"]) for name, job in ids.items()}
    return caught(*starts, *ends, specs=specs, acknowledged=ids, endings=endings)


def test_a_whole_job_beside_the_smallest_share_is_caught_whichever_came_first():
    pair = ("user-3", "g0,g1", 1000), ("user-3", "g1", 1)
    assert at_once(*pair) == at_once(*reversed(pair)) == {"whole jobs with company"}


def test_a_card_that_is_one_thousandth_over_a_whole_is_caught():
    two = [("user-3", "g0", 333)] * 2
    assert at_once(*two, ("user-3", "g0", 334)) == set()
    assert at_once(*two, ("user-3", "g0", 335)) == {"cards over a whole"}
    assert at_once(*two, ("user-3", "g1", 335)) == set()


def test_two_teams_on_a_card_are_caught_unless_the_node_allows_anyone():
    one, teammate, other = (("user-1", "g0", 250), ("user-2", "g0", 250), ("user-3", "g0", 250))
    assert at_once(one, teammate, node="n3") == at_once(one, other, node="n1") == set()
    assert at_once(one, teammate, other, node="n3") == {"two teams on a card"}
    assert at_once(one, node="n2") == {"shares where none may be"}


@pytest.mark.parametrize(("user", "gpus"), [("user-1", "g0,g1"), ("user-2", "0,1,2,3,4,5,6")])
def test_a_users_or_a_teams_cap_that_is_exceeded_by_one_thousandth_is_caught(user, gpus):
    held = (user, gpus, 1000), ("user-1", "h0", 750)
    assert at_once(*held, ("user-1", "h1", 250)) == set()
    assert at_once(*held, ("user-1", "h1", 251)) == {"caps exceeded"}


def test_a_held_job_that_starts_before_its_release_is_sent_is_caught():
    held, releasing, found = "# held b 0", "# releasing b 0", {"held jobs that started"}
    assert caught(held, A_STARTS, A_ENDS, releasing, B_STARTS, B_ENDS) == set()
    assert caught(A_STARTS, A_ENDS, held, B_STARTS, releasing, B_ENDS) == found
    assert caught(A_STARTS, A_ENDS, held, releasing, held, B_STARTS, B_ENDS) == found
    assert caught(A_STARTS, A_ENDS, B_STARTS, held, B_ENDS, releasing) == found


@pytest.mark.parametrize(
    ("story", "allowed"),
    [
        ("editing 1, edited 1, start, done", {1}),
        ("editing 1, edited 1, editing 2, edited 2, start, done", {2}),
        ("editing 1, edited 1, editing 2, start, done", {1, 2}),  # it never got an answer
        ("editing 1, edited 1, editing 2, start, refused 2, done", {1}),
        ("editing 1, start, edited 1, done", {1}),  # only a job that waits can be edited
        ("start, editing 1, done", {0}),
    ],
)
def test_a_job_that_runs_other_than_as_its_last_acknowledged_edit_is_caught(story, allowed):
    specs = {"a": A, "b": replace(B, shapes=B.shapes * 3)}
    for edition in range(3):
        own = {"start": f"{B_STARTS} n1 {edition} 0", "done": f"{B_ENDS} n1 {edition} 0"}
        lines = [own.get(each) or f"# {each.replace(' ', ' b ')}" for each in story.split(", ")]
        found = set() if edition in allowed else {"jobs that ran other than as edited"}
        assert caught(A_STARTS, A_ENDS, *lines, specs=specs) == found


@pytest.mark.parametrize(("shape", "gpus"), [(Shape(1), "g1,g2"), (Shape(share=250), "g1")])
def test_an_edits_variables_with_other_gpus_or_without_its_share_are_caught(shape, gpus):
    specs = {"a": A, "b": replace(B, shapes=(Shape(2), shape))}
    lines = [f"{line.replace('g1,g2', gpus)} n1 1 0" for line in (B_STARTS, B_ENDS)]
    found = caught("# editing b 1", "# edited b 1", A_STARTS, A_ENDS, *lines, specs=specs)
    assert found == {"jobs that ran other than as edited"}


@pytest.mark.parametrize(
    ("outcomes", "lasted_s", "found"),
    [
        ("timed_out failed succeeded", [3, 1, 1], None),
        ("preempted failed timed_out succeeded", [1, 1, 3, 1], None),
        ("timed_out timed_out", [3, 3], None),
        ("timed_out failed", [3, 1], "continuations that spent a retry"),
        ("timed_out", [3], "acknowledged jobs lost"),  # it was not continued
        ("timed_out timed_out succeeded", [3, 3, 1], "acknowledged jobs lost"),  # once too often
        ("timed_out failed succeeded", [2, 1, 1], "acknowledged jobs lost"),  # before its limit
    ],
)
def test_a_continuation_that_spends_a_retry_or_is_miscounted_is_caught(outcomes, lasted_s, found):
    spec = replace(B, overruns=1, continuations=1, failures=1, retries=1, interruptible=True)
    outcomes = outcomes.split()
    state, code = ("succeeded", 0) if outcomes[-1] == "succeeded" else ("failed", 7)
    endings = SUCCEEDED | {2: Ending("b", state, code, outcomes, lasted_s)}
    last = [line.replace("2 1 0", f"2 {len(outcomes)} 0") for line in (B_STARTS, B_ENDS)]
    caught_now = caught(A_STARTS, A_ENDS, *last, specs={"a": A, "b": spec}, endings=endings)
    assert caught_now == ({found} if found else set())


@pytest.mark.parametrize("lines", [3, 200_000])
@pytest.mark.parametrize(
    "damage",
    [
        lambda log: log[1:],
        lambda log: log[:-1],
        lambda log: log[:20] + log[21:],
        lambda log: log + log[-11:],
        lambda log: log.replace(b"\n", b"\0", 1),
        lambda log: b"",
    ],
)
def test_a_lost_or_doubled_byte_is_caught_below_the_cap_and_at_a_capped_logs_ends(lines, damage):
    def capped(run):
        log, half = whole(run), workload.LOG_CAP_BYTES // 2
        return log if len(log) <= 2 * half else log[:half] + b"[left out]" + log[-half:]

    specs = {"a": A, "b": replace(B, lines_a_step=lines)}
    book = (*IN_TURN[:3], f"done b 2 1 0 g1,g2 {lines}")
    assert caught(*book, specs=specs, log_of=capped) == set()
    damaged = {"log_of": lambda run: damage(capped(run)) if run.job == 2 else whole(run)}
    assert caught(*book, specs=specs, **damaged) == {"logs with bytes lost"}


def test_the_real_script_writes_what_is_expected_and_its_straggler_is_found(tmp_path):
    spec = replace(A, steps=2, straggler=True)
    told = {"GPUYARD_JOB_ID": "1", "GPUYARD_ATTEMPT": "2", "NODE_RANK": "1", "GPUYARD_NODE": "n1"}
    env = spec.submission(tmp_path / "ledger")["env"] | told | {"GPUYARD_GPU_UUIDS": "g0"}
    with (tmp_path / "log").open("wb") as log:
        subprocess.run(["bash", "-c", workload.SCRIPT], env=env, stdout=log, check=True)
    left = processes_of(tmp_path)
    for process in left:
        if "bash" in process.info["cmdline"]:
            process.kill()
    wait_for(lambda: not processes_of(tmp_path))
    (run,) = ledger.runs((tmp_path / "ledger").read_text())
    assert (run.is_done, run.lines, (tmp_path / "log").read_bytes()) == (True, 6, whole(run))
    assert caught(*IN_TURN, left_over=left) == {"processes left over"}


def test_the_seed_decides_the_jobs():
    assert workload.specs(50, 1) == workload.specs(50, 1) != workload.specs(50, 2)


def test_a_release_is_asked_for_nothing_new_before_the_job_that_starts_its_upgrade():
    specs = workload.specs(200, 1, upgrades=True)
    first_new = [spec.is_new_to_the_release for spec in specs].index(True)
    assert 0 < specs.index(workload.SPANNING) < first_new
