"""From a fork to a task's program: its variables, streams, limits, CPUs and container."""

from __future__ import annotations

import fcntl
import os
import signal
import subprocess
import termios
from pathlib import Path
from typing import NoReturn

from agents.protocol import node_variables
from agents.slurm_commands import binding, containers, step
from agents.slurm_commands.job import Job
from agents.slurm_commands.step import Request, Task

# These describe a node, so a task gets its own node's and not srun's.
_LOCAL = (
    *("GPUYARD_CPUS", "GPUYARD_NODE", "GPUYARD_PROGRESS_FILE", "GPUYARD_SIMULATED_SPEED"),
    *("GPUYARD_CURVES_FILE", "GPUYARD_GPU_MEMORY_MIB"),
    *("GPUYARD_JOB_DIR", "GPUYARD_WORKER_KEY", "SLURMD_NODENAME", "SLURM_TOPOLOGY_ADDR"),
)
_ALSO_NAME_GPUS = ("GPU_DEVICE_ORDINAL", "ROCR_VISIBLE_DEVICES", "ZE_AFFINITY_MASK")


def environment(job: Job, request: Request, task: Task) -> dict[str, str]:
    def chosen(variable: str) -> str:
        return ",".join(job.env[variable].split(",")[n] for n in task.gpus)

    visible = chosen("CUDA_VISIBLE_DEVICES")
    env = {"PATH": job.env["PATH"]} | node_variables.of(job.env)
    if len(request.tasks) > 1:  # each may be a torchrun, and only one can have the port
        env.pop(node_variables.HOSTS_RENDEZVOUS, None)
    env |= {name: value for name, value in request.env.items() if name not in _ALSO_NAME_GPUS}
    env |= {name: os.environ[name] for name in request.secrets if name in os.environ}
    env |= {name: job.env[name] for name in _LOCAL if name in job.env} | task.env
    env["CUDA_VISIBLE_DEVICES"] = visible  # if it were unset, the task would see them all
    env["GPUYARD_GPU_UUIDS"] = chosen("GPUYARD_GPU_UUIDS")
    env["PET_NPROC_PER_NODE"] = str(len(task.gpus) or 1)
    if visible:
        env |= {name: visible for name in _ALSO_NAME_GPUS if name in job.env}
        env["SLURM_STEP_GPUS"] = visible
    return env


def become(
    job: Job, request: Request, task: Task, env: dict[str, str], descriptors: list[int]
) -> NoReturn:
    """As in Slurm, a program that cannot be run exits with the number of its error."""
    code = 1
    try:
        _take_over(descriptors)
        os.chdir(request.cwd)
        env["SLURM_TASK_PID"] = str(os.getpid())
        _bind(request, task, env)
        if prolog := request.options.get("task-prolog"):
            _run_prolog(prolog, env)
        argv, env = containers.enter(job, request.options, task.argv, env, len(descriptors) - 3)
        step.set_soft_limits(job.limits | request.limits)
        os.execve(_program(argv[0], env.get("PATH", os.defpath)), argv, env)
    except Exception as error:
        why = str(error)
        if isinstance(error, OSError) and error.errno:
            code, why = error.errno, f"{error.filename or task.argv[0]}: {error.strerror}"
        os.write(2, os.fsencode(f"srun: error: {job.peers[job.rank].name}: {why}\n"))
    finally:
        os._exit(code)


def _take_over(descriptors: list[int]) -> None:
    """They become 0, 1, 2 and so on, and nothing else stays open."""
    os.setsid()
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        signal.signal(number, signal.SIG_DFL)
    copies = [fcntl.fcntl(each, fcntl.F_DUPFD, len(descriptors)) for each in descriptors]
    for target, copy in enumerate(copies):
        os.dup2(copy, target)
    highest = max(int(path.name) for path in Path("/proc/self/fd").iterdir())
    os.closerange(len(descriptors), highest + 1)
    if os.isatty(0):
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)


def _bind(request: Request, task: Task, env: dict[str, str]) -> None:
    options = request.options
    if cpus := binding.cpus(options, int(env["SLURM_LOCALID"]), len(request.tasks)):
        os.sched_setaffinity(0, cpus)
    mask = sum(1 << cpu for cpu in os.sched_getaffinity(0))
    reports = {"cpu-bind": f"mask {mask:#x}", "gpu-bind": f"GPUs {env['CUDA_VISIBLE_DEVICES']}"}
    for name, report in reports.items():
        if binding.is_verbose(options.get(name, "")):
            os.write(2, f"{name}: {env['SLURMD_NODENAME']}, task {task.rank}: {report}\n".encode())


def _run_prolog(program: str, env: dict[str, str]) -> None:
    """It prints lines such as `export NAME=value`, `unset NAME` and `print text`."""
    said = subprocess.run([program], env=env, stdout=subprocess.PIPE, check=True).stdout
    for line in os.fsdecode(said).splitlines():
        verb, _, rest = line.strip().partition(" ")
        name, _, value = rest.partition("=")
        if verb == "export":
            env[name.strip()] = value
        elif verb == "unset":
            env.pop(name.strip(), None)
        elif verb == "print":
            os.write(1, os.fsencode(f"{rest}\n"))


def _program(name: str, path: str) -> str:
    """As in Slurm, a program in the working folder is found without ./ before it."""
    found = (Path(folder, name) for folder in (*path.split(":"), ".") if "/" not in name)
    return next((str(p.absolute()) for p in found if os.access(p, os.X_OK) and p.is_file()), name)
