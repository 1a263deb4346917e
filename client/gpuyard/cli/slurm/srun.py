"""`srun` outside a job. It gets a job, or takes that of salloc, and runs the job's own srun."""

import json
import os
import secrets
import shlex
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import click

from gpuyard.cli.common import EXIT_INTERRUPTED
from gpuyard.cli.slurm import allocation, launch_options
from gpuyard.cli.slurm.launch_options import Launch
from gpuyard.cli.submission import origin
from gpuyard.client import Client
from gpuyard.console import echo
from gpuyard.errors import GpuyardError

VERSION = "slurm 22.05.8"
AS_THEY_ARE = {
    "ignore_unknown_options": True,
    "allow_interspersed_args": False,
    "help_option_names": [],
}
FORWARDED = ("INT", "QUIT", "TERM", "USR1", "USR2", "ALRM")
LIMITS = ("CORE", "CPU", "DATA", "FSIZE", "MEMLOCK", "NOFILE", "NPROC", "RSS", "STACK", "AS")
NOT_FOUND = 127
_WITHOUT_STEPS = {"jobid", "pty", "overlap", "quiet", "unbuffered"}


@click.command(context_settings=AS_THEY_ARE)
@click.argument("words", nargs=-1, type=click.UNPROCESSED, metavar="[OPTIONS] COMMAND [ARGS]...")
@click.pass_context
def srun(context: click.Context, words: tuple[str, ...]) -> None:
    """Run COMMAND as the tasks of a new job, which ends with it, and exit with their code.

    It takes Slurm's options. With --pty the first task gets your terminal. With --jobid, or under
    salloc, it runs in that job.
    """
    launch = launch_options.read(words)
    if answered(context, launch):
        return
    if not launch.command:
        raise click.ClickException("No command was given.")
    try:
        if job_id := launch.options.get("jobid") or os.getenv("SLURM_JOB_ID"):
            sys.exit(_run_step(_running_job(job_id), list(words), launch))
        sys.exit(_run_in_new_job(launch))
    except KeyboardInterrupt:
        sys.exit(EXIT_INTERRUPTED)


def answered(context: click.Context, launch: Launch) -> bool:
    """Whether it only asked for help or for the version."""
    if asked := {"help", "usage", "version"} & launch.options.keys():
        echo(VERSION if "version" in asked else context.get_help())
    return bool(asked)


def _running_job(text: str) -> int:
    if not text.isdecimal():
        raise click.ClickException(f"A job's id is a number, not {text!r}.")
    job = Client().job(int(text))
    while job.state == "starting":  # squeue shows it as running, and its script may have begun
        time.sleep(0.1)
        job.refresh()
    if job.state != "running":
        raise click.ClickException(f"Job {job.id} is not running. {job.reason}")
    return job.id


def _run_in_new_job(launch: Launch) -> int:
    flags = [*launch_options.from_variables("SLURM", launch), *launch.for_job]
    line = ["srun", *launch.for_step, launch.command[0]]
    with allocation.allocated("srun", launch, flags, line, "pty" in launch.options) as held:
        held.exit_code = _run_step(held.job.id, [*launch.for_step, "--", *launch.command], launch)
        return held.exit_code


def _run_step(job_id: int, words: list[str], launch: Launch) -> int:
    from gpuyard import streams  # slow to import, and most commands need neither
    from gpuyard.cli import terminal

    name = secrets.token_hex(8)
    command = f"exec {allocation.PROGRAM} step {name}"
    if code := allocation.call(job_id, f"put {name}", json.dumps(_step(words)).encode()):
        if code != NOT_FOUND or launch.options.keys() - _WITHOUT_STEPS:
            text = f"Job {job_id} takes no steps, as it is no Slurm script or its agent is older."
            raise click.ClickException(f"{text} Give only --jobid and --pty, for one shell in it.")
        command = shlex.join(launch.command)
    else:
        _forward_signals(job_id, name)
    try:
        with streams.into(job_id, 0) as stream:
            return terminal.attach(stream, command, wants_terminal="pty" in launch.options)
    except BrokenPipeError:  # as in `srun yes | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except GpuyardError as error:
        job = Client().job(job_id)
        if job.state == "running" and not str(error).startswith("The job has ended"):
            raise
        echo(f"srun: error: Job {job_id} was ended. {job.wait().reason}", err=True)
        return 128 + signal.SIGTERM


def _step(words: list[str]) -> dict[str, object]:
    """With all that its tasks inherit."""
    import resource  # Windows has none

    os.umask(umask := os.umask(0))
    limits = {name: resource.getrlimit(getattr(resource, f"RLIMIT_{name}"))[0] for name in LIMITS}
    env = origin("srun", with_env=True)["env"]
    return {"words": words, "env": env, "cwd": str(Path.cwd()), "umask": umask, "limits": limits}


def _forward_signals(job_id: int, name: str) -> None:
    """Each takes a connection of its own, so it never queues behind the input."""

    def send(number: int) -> None:
        with suppress(GpuyardError):
            if not allocation.call(job_id, f"signal {name} {number}"):
                return
        if number in (signal.SIGINT, signal.SIGQUIT, signal.SIGTERM):
            os._exit(128 + number)  # the step cannot be told, so hanging up must end it

    def forward(number: int, _: object) -> None:
        threading.Thread(target=send, args=(number,), daemon=True).start()

    signal.signal(signal.SIGTTIN, signal.SIG_IGN)  # in the background it gets no input
    for each in FORWARDED:
        signal.signal(signal.Signals[f"SIG{each}"], forward)
