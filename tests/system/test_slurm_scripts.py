"""People's scripts, unchanged, through the look-alike commands and over two nodes."""

import re

import pytest

from tests.support.paths import BIN, ROOT
from tests.support.site import gate, text
from tests.support.waiting import is_alive, wait_for

TWO_NODES = "-N2 --ntasks-per-node=2 --gpus-per-node=2"


@pytest.fixture
def shell(site, tmp_path):
    assert site.cli("slurm", "install", tmp_path / "bin").returncode == 0
    env = {"GPUYARD_URL": site.url, "GPUYARD_TOKEN": site.token()}
    env["PATH"] = f"{tmp_path}/bin:{site.env['PATH']}"
    return lambda line: site.run("bash", "-ec", line, env=env, cwd=tmp_path)


@pytest.fixture
def batch(site, tmp_path):
    def submit(options, body):
        script = f"#!/bin/bash\n#SBATCH {options}\n{body}\n"
        return site.client().submit(script=script, workdir=str(tmp_path))

    return submit


def test_the_script_runs_once_with_its_arguments_variables_and_files(site, tmp_path):
    lines = ["\ufeff#!/bin/bash", f"#SBATCH -J ddp {TWO_NODES} -c4 --mem=1G"]
    lines += ["#SBATCH -o logs/%x-%j.out -e logs/%x.err", 'env; echo "said $1" >&2', ""]
    (tmp_path / "job.sh").write_bytes("\r\n".join(lines).encode())
    assert site.cli("run", "job.sh", "a b", cwd=tmp_path).returncode == 0
    job = next(site.client().jobs(name="ddp"))
    seen = re.findall(r"^SLURM_(\w+)=(.*)", (tmp_path / f"logs/ddp-{job.id}.out").read_text(), re.M)
    wanted = {
        "JOB_ID": str(job.id),
        "JOB_NAME": "ddp",
        "SUBMIT_DIR": str(tmp_path),
        "NNODES": "2",
        "NTASKS": "4",
        "NTASKS_PER_NODE": "2",
        "TASKS_PER_NODE": "2(x2)",
        "PROCID": "0",
        "CPUS_PER_TASK": "4",
        "CPUS_ON_NODE": "8",
        "JOB_CPUS_PER_NODE": "8(x2)",
        "NODEID": "0",
        "GPUS_ON_NODE": "2",
        "GPUS_PER_NODE": "2",
        "MEM_PER_NODE": "1024",
    }
    assert sorted(pair for pair in seen if pair[0] in wanted) == sorted(wanted.items())
    assert (tmp_path / "logs/ddp.err").read_text() == "said a b\n"
    assert "said a b" in text(job)


def test_srun_has_its_three_shapes_and_carries_output_and_exit_codes(batch):
    say = "sh -c 'echo {} $SLURM_PROCID $SLURM_LOCALID $SLURMD_NODENAME $GPUYARD_NODE'"
    body = f"""
        srun {say.format("each")}
        srun --ntasks-per-node=1 --kill-on-bad-exit=1 --wait=60 {say.format("launcher")}
        last=$(scontrol show hostnames | tail -1)
        srun -N1 -n1 -w $last {say.format("named")}
        echo in | srun -l -n2 cat
        srun --gpus-per-task=1 sh -c 'echo own $GPUYARD_GPU_UUIDS'
        srun --x11 bash || echo refused
        srun -K sh -c '[ $SLURM_PROCID = 3 ] && exit 200; sleep 999'
    """
    job = batch(TWO_NODES, body).wait()
    one, two = (slot["node"] for slot in job.data["attempts"][0]["placement"])
    rows = [("each", 0, 0, one), ("each", 1, 1, one), ("each", 2, 0, two), ("each", 3, 1, two)]
    rows += [("launcher", 0, 0, one), ("launcher", 1, 0, two), ("named", 0, 0, two)]
    wanted = {"{} {} {} {node} {node}".format(*row, node=row[3]) for row in rows}
    assert wanted | {"0: in", "1: in", "refused"} <= set(text(job).splitlines())
    assert len(set(re.findall(r"^own ([^,\n]+)$", text(job), re.M))) == 4
    assert (job.state, job.exit_code) == ("failed", 200)


def test_signals_reach_tasks_on_every_node_and_a_cancel_leaves_none(batch, tmp_path):
    task = f"""trap "echo got $SLURM_PROCID" USR1; echo pid $$; {gate("never")}"""
    body = f"srun bash -c '{task}' & {gate('go')}; kill -USR1 $!; wait"
    job = batch("-N2 --gpus-per-node=1", body)
    wait_for(lambda: text(job).count("pid") == 2)
    (tmp_path / "go").touch()
    wait_for(lambda: {"got 0", "got 1"} <= set(text(job).splitlines()))
    assert job.cancel().wait().state == "cancelled"
    assert not any(is_alive(int(pid)) for pid in re.findall(r"pid (\d+)", text(job)))


def test_a_script_that_traps_the_warning_requeues_itself_and_goes_on(batch, tmp_path):
    body = """
        trap 'echo saved >checkpoint; scontrol requeue $SLURM_JOB_ID' USR1
        echo "restart ${SLURM_RESTART_COUNT:-0}"
        [ -e checkpoint ] && exit
        srun sleep 999 & wait
    """
    job = batch("--time=1 --signal=B:USR1@58 --requeue", body).wait()
    assert [attempt["outcome"] for attempt in job.data["attempts"]] == ["requeued", "succeeded"]
    assert re.findall(r"restart \d", (tmp_path / f"slurm-{job.id}.out").read_text()) == [
        "restart 0",
        "restart 1",
    ]


def test_a_shell_pipeline_of_sbatch_and_dependencies(shell, tmp_path):
    (tmp_path / "train.sh").write_text(
        "#!/bin/bash\n#SBATCH --array=1-3%2 -G1\necho $(cat data) $1 $SLURM_ARRAY_TASK_ID\n"
    )
    done = shell(f"""
        export WORD=inherited
        a=$(sbatch --parsable -J prepare --wrap '{gate("go")}; echo $WORD >data')
        b=$(sbatch --parsable --dependency=afterok:$a train.sh arg)
        c=$(sbatch --parsable -d afternotok:$b --wrap 'touch never')
        d=$(sbatch --parsable -d afterok:$a --wrap 'touch never')
        squeue -h -j $b,$c -o '%j %t %r'
        scancel $d; touch go
        sbatch -Q --wait -d afterok:$b -o all --wrap "cat slurm-${{b}}_*.out"
        squeue -h -j $c,$d -t all -o %T
        sinfo -h -N -o '%N %G'
    """)
    assert done.stdout.splitlines() == [
        *("train.sh PD Dependency", "wrap PD Dependency", "CANCELLED", "CANCELLED"),
        *("a100 gpu:a100:4", "v100 gpu:v100:4"),
    ], done.stderr
    assert (tmp_path / "all").read_text() == "".join(f"inherited arg {n}\n" for n in (1, 2, 3))
    assert not (tmp_path / "never").exists()
    refused = shell("sbatch --gress=gpu:1 train.sh || squeue --sorted=P || echo both")
    assert (refused.stdout, "--gres" in refused.stderr) == ("both\n", True)


@pytest.mark.needs("torch")
def test_srun_torchrun_finds_its_first_node_with_scontrol(batch):
    body = f"""
        head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
        srun {BIN}/torchrun --nnodes $SLURM_NNODES --nproc_per_node 1 --rdzv_id $SLURM_JOB_ID \\
            --rdzv_backend c10d --rdzv_endpoint $head:$MASTER_PORT \\
            {ROOT}/examples/train.py --steps 50
    """
    job = batch("-N2 --ntasks-per-node=1 --gres=gpu:1 --mem=4G", body).wait()
    assert job.state == "succeeded", text(job)
    results = re.findall(r"rank (\d) of 2: loss \S+, weights (\S+)", text(job))
    assert sorted(results) == [("0", results[0][1]), ("1", results[0][1])]


@pytest.mark.needs("lightning")
def test_lightning_trains_under_srun_on_two_nodes(shell, tmp_path):
    done = shell(f"cp {ROOT}/examples/slurm/* .; sbatch --wait lightning.sbatch")
    (output,) = (path.read_text() for path in tmp_path.glob("logs/lightning-*.out"))
    assert done.returncode == 0, output
    results = re.findall(r"rank (\d) of 2 on (\w+): weights (\S+)", output)
    assert [len(set(column)) for column in zip(*results, strict=True)] == [2, 2, 1]


def test_steps_that_ask_for_shards_run_side_by_side_on_the_jobs_gpu(batch):
    tell = "echo $SLURM_SHARDS_ON_NODE $CUDA_VISIBLE_DEVICES $GPUYARD_GPU_MEMORY_MIB"
    step = "srun --exact -n1 --export=NONE --gres=shard:1 bash -c"
    steps = f"{step} 'touch a; {gate('b')}; {tell}' & {step} 'touch b; {gate('a')}; {tell}'; wait"
    job = batch("--gres=shard:2 --ntasks=2", f"{tell}; {steps}").wait()
    said = text(job).splitlines()
    assert (job.state, job.data["spec"]["gpus"], said) == ("succeeded", 0.25, [said[0]] * 3)
    assert re.fullmatch(r"2 \S+ \d+", said[0])
