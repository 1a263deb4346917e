"""`gpuyard shell`, `forward`, `tool` and `extend`."""

import json
import re
import shlex
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from typing import Any

import click

from gpuyard import units
from gpuyard.cli.common import EXIT_INTERRUPTED, PASS_THROUGH, job_argument, json_option
from gpuyard.cli.submission import allocation, allocation_options
from gpuyard.client import Client
from gpuyard.console import echo
from gpuyard.errors import GpuyardError, UnreachableError
from gpuyard.job import Job

EXIT_LOST = 255  # as ssh
LOOK_EVERY_S = 3.0

worker_option = click.option(
    "--worker", type=click.IntRange(min=0), default=0, help="The node's rank.  [0]"
)


@click.command(context_settings=PASS_THROUGH)
@click.argument("words", nargs=-1, type=click.UNPROCESSED, metavar="[JOB] [COMMAND]...")
@allocation_options
@worker_option
def shell(words: tuple[str, ...], worker: int, **options: Any) -> None:
    """Open a shell, or run a command, in your running JOB, and exit with its code.

    Without a JOB it makes an interactive one with these flags, which ends with the shell.
    """
    if words and words[0].isdecimal():
        if any(value is not False and value not in (None, ()) for value in options.values()):
            raise click.UsageError(
                "Those flags are for a new job. Leave them out, or leave out JOB."
            )
        job = Client().job(int(words[0]))
        _wait_until_running(job)
        sys.exit(_attach(job, worker, words[2:] if words[1:2] == ("--",) else words[1:]))
    fields = {"name": "shell", **allocation(**options)}
    job = Client().submit("sleep infinity", interactive=True, **fields)
    for name in {"SIGHUP", "SIGTERM"} & vars(signal).keys():
        signal.signal(signal.Signals[name], lambda number, _: sys.exit(128 + number))
    is_kept = False
    try:
        _tell("\n".join([*job.warnings, f"Job {job.id}: {job.url}"]))
        _wait_until_running(job)
        code = _attach(job, worker, words, may_return=True)
    except UnreachableError as error:
        _tell(f"{error} Job {job.id} goes on: `gpuyard shell {job.id}` opens a new shell in it.")
        code, is_kept = EXIT_LOST, True
    except KeyboardInterrupt:
        code = EXIT_INTERRUPTED
    finally:
        if not is_kept:
            job.cancel()
    sys.exit(code)


def _attach(job: Job, worker: int, words: tuple[str, ...], may_return: bool = False) -> int:
    from gpuyard import streams  # slow to import, and most commands need neither
    from gpuyard.cli import terminal

    try:
        with streams.into(job.id, worker) as stream:
            return terminal.attach(stream, words[0] if len(words) == 1 else shlex.join(words))
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
    except GpuyardError as error:
        if may_return and isinstance(error, UnreachableError):
            raise
        _tell(f"Error: {error}")
        return EXIT_LOST


def _ports(_context: click.Context, _option: click.Parameter, text: str) -> tuple[int, int]:
    found = re.fullmatch(r"(?:([0-9]{1,5}):)?([0-9]{1,5})", text)
    if found and 0 < int(found[2]) < 2**16 and int(found[1] or 0) < 2**16:
        return int(found[1] or found[2]), int(found[2])
    raise click.BadParameter("write PORT or LOCAL:PORT, each up to 65535, such as 8080:6006")


@click.command()
@job_argument
@click.argument("ports", metavar="[LOCAL:]PORT", callback=_ports)
@worker_option
@json_option
def forward(job_id: int, ports: tuple[int, int], worker: int, as_json: bool) -> None:
    """Reach a PORT on which your JOB listens, until it ends. LOCAL 0 takes a free port."""
    from gpuyard.cli import forwarding

    client = Client()
    job = client.job(job_id)
    if job.data["owner"] != client.me()["username"]:
        raise click.ClickException(f"Only the owner of job {job_id} gets in.")
    _wait_until_running(job)
    try:
        listener = socket.create_server(("127.0.0.1", ports[0]))
    except OSError as error:
        text = f"Cannot listen on local port {ports[0]}; choose another, as 0:{ports[1]}. {error}"
        raise click.ClickException(text) from None

    def accept() -> None:
        while True:
            arguments = listener.accept()[0], job_id, worker, ports[1], _tell
            threading.Thread(target=forwarding.relay, args=arguments, daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()
    port = listener.getsockname()[1]
    _tell(f"Forwarding to port {ports[1]} of job {job_id}. Ctrl-C stops that, and not the job.")
    echo(json.dumps({"host": "127.0.0.1", "port": port}) if as_json else f"127.0.0.1:{port}")
    with suppress(KeyboardInterrupt):
        while not job.ended:
            time.sleep(LOOK_EVERY_S)
            with suppress(UnreachableError):
                job.refresh()
        _tell(f"Job {job.id}: {job.state}. {job.reason}")


@click.command()
@click.argument("which", metavar="jupyterlab|tensorboard")
@allocation_options
@json_option
def tool(which: str, as_json: bool, **options: Any) -> None:
    """Start a web tool as an interactive job, and print its address."""
    job = Client().submit(web_tool=which, **allocation(**options))
    _tell("\n".join([*job.warnings, f"Submitted job {job.id}. Open it in your browser:"]))
    echo(json.dumps(job.data, indent=2) if as_json else f"{job.url}open/")


@click.command()
@job_argument
@click.argument("span_s", metavar="[TIME]", type=units.parse_duration, default="4h")
@click.option("-t", "--time-limit", is_flag=True, help="Add TIME to its time limit instead.")
@click.option("--force", is_flag=True, help="For admins: despite limits and reservations.")
@json_option
def extend(
    job_id: int, span_s: int, as_json: bool, time_limit: bool = False, force: bool = False
) -> None:
    """Let a job that was warned for idling idle for TIME, by default 4h; or give it more time."""
    if force and not time_limit:
        raise click.UsageError("--force goes with --time-limit.")
    job = Client().job(job_id)
    if time_limit:
        answer = job.extend_time_limit(span_s, force).data
        limit = units.format_duration(answer["spec"]["time_limit_s"])
        text = f"Job {job_id} now has a time limit of {limit}."
    else:
        answer = job.extend(span_s / 3600)
        text = f"Job {job_id} may idle for {units.format_duration(span_s)}."
    echo(json.dumps(answer, indent=2) if as_json else text)


def _tell(text: str) -> None:
    echo(text, err=True)


def _wait_until_running(job: Job) -> None:
    last_code = "submitted"
    while job.state in ("queued", "starting") and not job.is_sweep:
        if job.state == "queued" and job.data["reason"]["code"] != last_code:
            last_code = job.data["reason"]["code"]
            _tell(f"Waiting. {job.reason}")
        time.sleep(1 if job.state == "queued" and last_code != "submitted" else 0.1)
        with suppress(UnreachableError):
            job.refresh()
    if job.state != "running" and not job.is_sweep:
        raise GpuyardError(f"Job {job.id} is not running. {job.reason}")
