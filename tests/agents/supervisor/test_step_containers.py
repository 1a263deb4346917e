"""srun --container-image in real runtimes, under a root agent."""

import subprocess
from pathlib import Path

import pytest

from agents.protocol.messages import Batch, Peer
from agents.supervisor import cgroups, processes
from tests.agents.supervisor.test_containers import (
    LOADS_CUDA,
    NOBODY,
    as_if_with_gpus,
    yard,  # noqa: F401
)
from tests.support.mpi import PROGRAM
from tests.support.registry import registry, trusting
from tests.support.waiting import is_alive, wait_for

pytestmark = pytest.mark.needs("root", "containers")


@pytest.fixture
def lab(yard):  # noqa: F811
    return yard


def start(lab, body, **env):
    slurm = {"JOB_ID": "7", "JOB_NAME": "a", "JOB_USER": "nobody", "JOB_CPUS_PER_NODE": "2"}
    slurm |= {"JOBID": "7", "NODELIST": "n"}
    env |= {f"SLURM_{name}": value for name, value in slurm.items()}
    batch = Batch(
        rank=0,
        peers=(Peer(name="n", address="127.0.0.1", port=0, gpus=2),),
        secret="",
        may_requeue=False,
        stdout="/dev/null",
        stderr="/dev/null",
        append=False,
        mounts=(f"{lab.folder}/work",),
    )
    fields = lab.fields(env=env | {"SLURMD_NODENAME": "n", "IMAGE": lab.image}, batch=batch)
    gpus = tuple(device.uuid for device in lab.node.reading.devices)
    fields |= {"container": None, "script": f"#!/bin/bash\n{body}\n", "gpus": gpus, "grace_s": 1.5}
    return lab.node.start(**fields)


def run(lab, body, **env):
    key = start(lab, body, **env)
    return lab.node.ended(key).exit_code, lab.node.output(key).decode()


def test_tasks_get_the_image_with_their_mounts_variables_gpus_and_streams(lab):
    body = """
        export ODD=$'it\\'s $(odd)\\n,x'
        echo in | srun -l -n2 --gpus-per-task=1 --container-image "$IMAGE" \\
            --container-mounts=../data:/data,../private:/kept:ro --container-workdir=/data sh -c '
            echo $(cat /etc/image -) $PWD $SLURM_PROCID $CUDA_VISIBLE_DEVICES $ODD; : >made
            (: >/kept/x) 2>/dev/null || echo read-only; [ -e "$HOME" ] || echo no home; exit 9'
        echo $?
        srun --container-image "$IMAGE" --container-mount-home sh -c 'pwd; cd "$0" && echo home' ~
    """
    code, output = run(lab, body)
    lines = [f"{n}: tiny in /data {n} {n} it's $(odd) ,x" for n in (0, 1)]
    wanted = {*lines, "1: read-only", "9", f"{lab.folder}/work", "home"}
    assert (code, wanted - {*output.splitlines()}) == (0, set()), output
    assert (lab.folder / "data/made").stat().st_uid == NOBODY.pw_uid


def test_a_container_with_a_name_keeps_its_changes_until_the_job_ends(lab):
    body = """
        srun --container-image "$IMAGE" --container-name=mine sh -c 'echo kept >/installed'
        srun -n2 --container-name=mine cat /installed
        srun --container-image "$IMAGE" sh -c '[ -e /installed ] || echo fresh'
        srun --container-name=other cat /etc/image
    """
    code, output = run(lab, body)
    assert (code, output.splitlines()[:3]) == (1, ["kept", "kept", "fresh"]), output
    assert "There is no container other yet" in output
    if lab.runtime == "podman":
        assert "gpuyard-" not in lab.outside("podman ps --all; podman images --all")


def test_an_sbatch_line_puts_the_script_in_the_container_or_else_its_steps(lab):
    line = {"SLURM_CONTAINER_IMAGE": lab.image}
    assert run(lab, "cat /etc/image; exit 3", **line) == (3, "tiny\n")
    assert run(lab, "[ -e /etc/image ] || srun cat /etc/image", **line) == (0, "tiny\n")


@pytest.mark.parametrize("yard", ["apptainer"], indirect=True)
def test_a_task_has_its_own_library_path_and_finds_the_drivers_libraries(lab):
    as_if_with_gpus(lab)
    body = f"srun --container-image $IMAGE sh -c '{LOADS_CUDA}'"
    assert run(lab, body, LD_LIBRARY_PATH="/mine") == (0, "/mine:/.singularity.d/libs\nloaded\n")


@pytest.mark.needs("mpi")
def test_mpi_ranks_in_containers_find_each_other(lab):
    work, kinds = lab.folder / "work", ("openmpi", "mpich")
    (work / "sum.c").write_text(PROGRAM)
    for kind in kinds:
        subprocess.run([f"mpicc.{kind}", "-o", kind, "sum.c"], cwd=work, check=True)
    mounts = "/usr:/usr:ro,/usr/lib:/lib:ro,/etc/alternatives,/etc/openmpi"
    srun = f'srun -n2 --container-image "$IMAGE" --container-mounts {mounts}'
    _, output = run(lab, f"{srun} ./openmpi; {srun} ./mpich; {srun} --mpi=pmi2 ./mpich")
    assert output.count("of 2 on n: sum 1") == 6, output


def test_tasks_have_the_jobs_ipc_namespace_so_that_mpi_uses_shared_memory(lab):
    body = 'ipcmk --shmem 4711; srun -n2 --container-image "$IMAGE" cat /proc/sysvipc/shm'
    code, output = run(lab, body)
    assert (code, output.split().count("4711")) == (0, 2), output


def test_a_cancelled_step_was_in_the_jobs_cgroup_and_leaves_nothing(lab):
    task = "(trap '' TERM; setsid sleep 600) & trap 'echo saved' TERM; sleep 600 & wait; sleep 600"
    key = start(lab, f'srun --container-image "$IMAGE" bash -c "{task}"')
    cgroup = cgroups.Cgroup(key, lab.node.rules.cgroup_parents)
    wait_for(lambda: len(processes.named(cgroup.pids(), "sleep")) == 2)
    pids = cgroup.pids()
    lab.node.stop(key)
    assert lab.node.ended(key).cause == "stopped"
    assert b"saved" in lab.node.output(key)
    assert not any(map(is_alive, pids))
    assert lab.folder.name not in Path("/proc/mounts").read_text()
    if lab.runtime == "podman":
        assert "gpuyard-" not in lab.outside("podman ps --all")


def test_an_image_is_pulled_by_the_name_that_pyxis_gives_it(lab):
    with registry(lab.folder / "image") as address:
        settings = "~/.config/containers/registries.conf"
        lab.outside(f"install -D <(echo '{trusting(address)}') {settings}")
        pulled = run(lab, f"srun -n2 --container-image={address}#tiny:1 cat /etc/image")
        code, output = run(lab, f"srun --container-image={address}#absent:1 true")
    assert pulled == (0, "tiny\ntiny\n")
    assert (code, "Its container did not start" in output) == (1, True), output
