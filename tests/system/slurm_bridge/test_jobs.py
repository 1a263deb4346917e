import csv
import io
from datetime import UTC, datetime, timedelta

import pytest

from tests.support.site import gate
from tests.support.waiting import is_alive, wait_for
from tests.system.slurm_bridge.conftest import placement, started

pytestmark = pytest.mark.needs("slurm")
SAVING = "trap 'echo saved; exit 0' USR1; echo ready; while :; do sleep 1 & wait; done"


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with started(tmp_path_factory.mktemp("yard"), "--slurm", "--start-at-once") as yard:
        yield yard


def gpu_hours(yard, number):
    rows = csv.DictReader(io.StringIO(yard.site.rest("GET", "usage.csv").text))
    return sum(float(row["gpu_hours"]) for row in rows if row["job"] == str(number))


def test_slurms_nodes_appear_with_their_gpus(yard):
    seen = {n: (v["state"], [g["type"] for g in v["gpus"]]) for n, v in yard.nodes().items()}
    types = {"gpu1": "a100", "gpu2": "v100", "gpu3": "a100"}
    assert seen == {name: ("online", [kind] * 4) for name, kind in types.items()}
    assert "Serving 3 nodes of Slurm" in yard.site.output("server")


def test_a_job_runs_through_sbatch_with_a_live_log_and_its_true_place(yard):
    name = """a|b "c" 'd' $(e) --f"""
    command = f'echo "$GPUYARD_NODE $GPUYARD_GPU_UUIDS $SECRET"; {gate("go1")}; printf "\\x80end"'
    number = yard.submit(command, name=name, gpus=2, gpu_types=["v100"], env={"SECRET": "it's $x"})
    ((node, gpus),) = placement(yard.until(number, "running")).items()
    assert (node, len(gpus)) == ("gpu2", 2)
    assert wait_for(lambda: yard.log(number)) == f"gpu2 {','.join(gpus)} it's $x\n"
    assert yard.queue("%j") == [name]
    assert "it's" not in yard.slurm.run("scontrol", "write", "batch_script", *yard.queue(), "-")
    held = [gpu["uuid"] for gpu in yard.nodes()["gpu2"]["gpus"] if gpu["jobs"] == [number]]
    assert held == gpus
    (yard.work / "go1").touch()
    job = yard.until(number, "succeeded")
    assert (job["exit_code"], job["name"]) == (0, name)
    assert yard.log(number).endswith("\ufffdend")
    wait_for(lambda: not list(yard.site.folder.glob("data/agents/*/spool/*")))


def test_failures_have_their_codes_and_causes(yard):
    failing, killed = yard.submit("echo no >&2; exit 3"), yard.submit("kill -9 $$")
    slow = yard.submit("echo begun; sleep 300", time_limit_s=2)
    hungry = yard.submit("echo CUDA out of memory; exit 1")
    homeless = yard.submit("true", workdir="/proc/nowhere")
    assert (yard.until(failing, "failed")["exit_code"], yard.log(failing)) == (3, "no\n")
    assert yard.until(killed, "failed")["exit_code"] == 137
    assert yard.until(hungry, "failed")["reason"]["code"] == "gpu_memory"
    assert yard.until(homeless, "failed", says="working folder")["exit_code"] is None
    job = yard.until(slow, "failed")
    assert (job["attempts"][0]["outcome"], yard.log(slow)) == ("timed_out", "begun\n")


def test_cancel_ends_every_process_even_one_that_ignores_term(yard):
    number = yard.submit("trap '' TERM; (setsid sleep 300 & echo $!); echo $$; sleep 300")
    pids = wait_for(lambda: yard.log(number).count("\n") >= 2 and yard.log(number).split()[:2])
    yard.cancel(number)
    assert yard.until(number, "cancelled")["attempts"][0]["outcome"] == "cancelled"
    assert not yard.queue()
    assert not any(is_alive(int(pid)) for pid in pids)


def test_a_job_that_is_cancelled_in_slurm_is_cancelled_here(yard):
    number = yard.submit("sleep 300", retries=1)
    yard.until(number, "running")
    yard.slurm.run("scancel", *yard.queue())
    assert yard.until(number, "cancelled", says="in Slurm")["exit_code"] == 143


def test_a_command_runs_on_each_of_two_nodes_and_the_first_failure_is_shown(yard):
    command = 'echo "$NODE_RANK/$NNODES $GPUYARD_NODE $GPUYARD_GPU_UUIDS $MASTER_ADDR:$MASTER_PORT"'
    fine = yard.submit(command, gpus=6, gpu_types=["a100"])
    places = placement(yard.until(fine, "succeeded"))
    lines = [yard.log(fine, worker=rank).split() for rank in (0, 1)]
    assert [line[:3] for line in lines] == [
        [f"{rank}/2", node, ",".join(gpus)] for rank, (node, gpus) in enumerate(places.items())
    ]
    assert (list(places), lines[0][3]) == (["gpu1", "gpu3"], lines[1][3])
    broken = yard.submit(
        "[ $NODE_RANK = 1 ] && exit 7; sleep 300", gpus=2, nodes=2, gpu_types=["a100"]
    )
    uneven = yard.submit("echo $SLURM_GPUS_ON_NODE", gpus=3, nodes=2, gpu_types=["a100"])
    assert yard.until(broken, "failed", says="on gpu3")["exit_code"] == 7
    sizes = [len(gpus) for gpus in placement(yard.until(uneven, "succeeded")).values()]
    assert sizes == [int(yard.log(uneven, worker=rank)) for rank in (0, 1)]


def test_a_job_may_span_two_types_and_keeps_to_the_nodes_that_it_names(yard):
    number = yard.submit("true", gpus=8, only_nodes=["gpu2", "gpu3"])
    assert list(placement(yard.until(number, "succeeded"))) == ["gpu2", "gpu3"]


def test_a_script_runs_once_with_the_real_srun_and_writes_its_own_files(yard):
    script = """#!/bin/bash
#SBATCH -N2 --ntasks-per-node=2 --gpus-per-node=a100:2 -c2 --mem=2G -t 10 -p short
#SBATCH -J ddp -o logs/%x-%4j.out -e logs/%x.err -A physics -C a100
echo "once $SLURM_JOB_ID $SLURM_JOB_PARTITION $SLURM_JOB_ACCOUNT $SLURM_MEM_PER_NODE $1"
srun sh -c 'echo task $SLURM_PROCID $SLURMD_NODENAME $SLURM_STEP_ID' | sort
echo trouble >&2
"""
    number = yard.submit(script=script, args=["a b"])
    job = yard.until(number, "succeeded")
    slurm_id = job["attempts"][0]["slurm_job_id"]
    tasks = [f"task {n} {node} 0" for n, node in enumerate(["gpu1", "gpu1", "gpu3", "gpu3"])]
    expected = [f"once {slurm_id} short physics 2048 a b", *tasks]
    assert (yard.work / f"logs/ddp-{slurm_id:04}.out").read_text().splitlines() == expected
    assert (yard.work / "logs/ddp.err").read_text() == "trouble\n"
    assert sorted(yard.log(number).splitlines()) == sorted([*expected, "trouble"])
    assert job["warnings"] == []


def test_a_scripts_gpus_go_to_its_tasks_as_it_asked(yard):
    script = "#!/bin/sh\n#SBATCH -n2 --gpus-per-task=1\nsrun printenv CUDA_VISIBLE_DEVICES | sort\n"
    number = yard.submit(script=script)
    yard.until(number, "succeeded")
    assert yard.log(number).split() == ["0", "1"]


def test_a_script_that_requeues_itself_gets_a_second_attempt(yard):
    script = """#!/bin/bash
#SBATCH --gpus=1
echo "attempt $GPUYARD_ATTEMPT"
[ "$GPUYARD_ATTEMPT" = 1 ] && scontrol requeue "$SLURM_JOB_ID" && sleep 300
true
"""
    job = yard.until(yard.submit(script=script), "succeeded")
    assert [attempt["outcome"] for attempt in job["attempts"]] == ["requeued", "succeeded"]
    assert not yard.queue()


def test_a_job_is_warned_before_its_time_limit(yard):
    number = yard.submit(SAVING, time_limit_s=300, signal="USR1", signal_lead_s=297)
    job = yard.until(number, "failed")
    assert (job["reason"]["code"], job["exit_code"]) == ("time_limit", 0)
    assert yard.log(number) == "ready\nsaved\n"


def test_the_warning_before_a_preemption_reaches_sruns_tasks(yard):
    script = f"""#!/bin/bash
#SBATCH -n2 --gpus=v100:1 --requeue --signal=USR1@120
[ "$GPUYARD_ATTEMPT" = 2 ] || srun bash -c "{SAVING}"
"""
    number = yard.submit(script=script)
    yard.until(number, "running")
    wait_for(lambda: yard.log(number).count("ready") == 2)
    now = datetime.now(UTC)
    window = {"starts_at": now.isoformat(), "ends_at": (now + timedelta(hours=1)).isoformat()}
    made = yard.site.rest(
        "POST", "reservations/", json={**window, "nodes": ["gpu2"], "reason": "x", "team": None}
    ).json()
    yard.until(number, "queued")
    yard.site.rest("DELETE", f"reservations/{made['id']}/")
    job = yard.until(number, "succeeded")
    assert [attempt["outcome"] for attempt in job["attempts"]] == ["preempted", "succeeded"]
    assert yard.log(number, attempt=1).count("saved\n") == 2


def test_a_sweep_runs_each_task_once(yard):
    array = {"indices": list(range(16)), "max_parallel": None}
    number = yard.submit("echo $SLURM_ARRAY_TASK_ID >>tasks", array=array)
    assert yard.until(number, "succeeded")["tasks"]["succeeded"] == 16
    assert sorted(map(int, (yard.work / "tasks").read_text().split())) == list(range(16))


def test_direct_jobs_hold_gpus_and_ours_waits_in_slurms_queue_uncharged(yard):
    direct = yard.slurm.sbatch(gate("go2"), "--gres=gpu:v100:3", "--job-name=x|y\nJobId=1 z")

    def holders():
        return [(g["state"], g["slurm_job"]) for g in yard.nodes()["gpu2"]["gpus"]]

    holder = {
        "id": str(direct),
        "name": "x|y JobId=1 z",
        "account": "root",
        "gpus": [0, 1, 2],
        "gpu_share": 1,
    }
    wait_for(lambda: holders() == [("held", holder)] * 3 + [("free", None)])
    number = yard.submit("true", gpus=2, gpu_types=["v100"])
    job = yard.until(number, "starting", says="Resources")
    assert (job["reason"]["code"], placement(job), gpu_hours(yard, number)) == (
        "slurm_pending",
        {},
        0,
    )
    second = yard.submit("touch never", gpus=2, gpu_types=["v100"])
    yard.until(second, "starting", says="Pending in Slurm")
    yard.cancel(second)
    assert yard.until(second, "cancelled")["exit_code"] is None
    (yard.work / "go2").touch()
    yard.until(number, "succeeded")
    assert 0 < gpu_hours(yard, number) * 3600 < 2 * 2
    assert not (yard.work / "never").exists()


def test_a_node_that_slurm_drains_shows_so_and_one_that_we_drain_is_avoided(yard):
    yard.slurm.run("scontrol", "update", "node=gpu2", "state=drain", "reason=a bad fan")
    wait_for(lambda: yard.nodes()["gpu2"]["state"] == "drained")
    assert {(g["state"], g["note"]) for g in yard.nodes()["gpu2"]["gpus"]} == {
        ("drained", "Slurm has it drained: a bad fan")
    }
    yard.site.rest("POST", "nodes/gpu1/drain/", json={"reason": "mine"})
    assert list(placement(yard.until(yard.submit("true"), "succeeded"))) == ["gpu3"]
    yard.site.rest("POST", "nodes/gpu1/resume/")
    yard.slurm.run("scontrol", "update", "node=gpu2", "state=resume")
    wait_for(lambda: yard.nodes()["gpu2"]["state"] == "online")


def test_a_job_in_slurm_has_its_shells_tools_its_setup_and_its_likely_cause(yard):
    env = {"PATH": f"{yard.work}/tools:/usr/bin", "HF_HOME": "/Users/a/hf", "PYTHONPATH": "/lib"}
    origin = {"host": "laptop", "only_tools": True, "umask": 0o027, "env": env}
    command = 'echo "${PATH%%:*},$PYTHONPATH,$HF_HOME,$A,$(umask)"; trian'
    number = yard.submit(command, origin=origin, setup="export A=1", gpus=8, nodes=2)
    assert "no command trian" in yard.until(number, "failed")["reason"]["text"]
    assert f"{yard.work}/tools,/lib,,1,0027\n" in yard.log(number) + yard.log(number, worker=1)
