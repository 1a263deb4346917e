"""The commands that list and follow jobs."""

import codecs
import json
import sys
from itertools import islice
from typing import Any, NoReturn

import click

from gpuyard import units
from gpuyard.cli import display
from gpuyard.cli.common import job_argument, json_option, show
from gpuyard.client import Client
from gpuyard.console import echo, write_log, write_log_as_text
from gpuyard.job import ENDED, Job
from gpuyard.printable import one_line

STATES = ("queued", "starting", "running", "stopping", *ENDED)
EXIT_TIMED_OUT = 124  # as timeout(1)


@click.command()
@click.option("-a", "--all", "everyone", is_flag=True, help="Everyone's, not only yours.")
@click.option("--state", multiple=True, type=click.Choice(STATES), help="May be repeated.")
@click.option(
    "-s", "--search", metavar="WORDS", help="Such as #21, a day, or part of a name or a command."
)
@click.option("--owner", help="Only this user's.")
@click.option("--team", help="Only this team's.")
@click.option("--sweep", type=int, metavar="JOB", help="This sweep's tasks.")
@click.option(
    "-n", "--limit", type=click.IntRange(min=1), default=50, help="At most so many.  [50]"
)
@json_option
def jobs(
    everyone: bool,
    state: tuple[str, ...],
    search: str | None,
    owner: str | None,
    team: str | None,
    sweep: int | None,
    limit: int,
    as_json: bool,
) -> None:
    """List your jobs, newest first."""
    client = Client()
    if not (everyone or owner or team or sweep):
        owner = client.me()["username"]
    level = {"parent": str(sweep)} if sweep else {"fold_sweeps" if search else "top_level": "true"}
    listed = client.jobs(state=state, search=search, owner=owner, team=team, **level)
    found = list(islice(listed, limit))
    show(as_json, [job.data for job in found], lambda: display.jobs(found))


@click.command()
@job_argument
@json_option
def status(job_id: int, as_json: bool) -> None:
    """Show one job."""
    job = Client().job(job_id)
    show(as_json, job.data, lambda: display.status(job))


@click.command()
@job_argument
@json_option
def why(job_id: int, as_json: bool) -> None:
    """Say why a job waits, until when, and what would help; or how it ended."""
    answer = Client().job(job_id).why()
    show(as_json, answer, lambda: echo(display.why(answer)))


@click.command()
@job_argument
@click.option("-f", "--follow", is_flag=True, help="Go on until the job ends.")
@click.option("--attempt", type=int, help="From 1.  [the latest]")
@click.option("--worker", type=int, default=0, help="The node's rank.  [0]")
@click.option("--json", "as_json", is_flag=True, help='Print lines of {"text": ...}.')
def logs(job_id: int, as_json: bool, **which: Any) -> None:
    """Print a job's output. On a terminal, someone else's is shown as plain text."""
    client = Client()
    job = client.job(job_id)
    pieces = job.logs(**which)
    if as_json:
        for text in codecs.iterdecode(pieces, "utf-8", errors="replace"):
            echo(json.dumps({"text": text}))
    elif sys.stdout.isatty() and job.data["owner"] != client.me()["username"]:
        write_log_as_text(pieces)
    else:
        write_log(pieces)
    if not (which["worker"] or which["attempt"]) and (hint := display.other_log_hint(job)):
        echo(hint, err=True)


@click.command()
@job_argument
@click.option("--timeout", type=units.parse_duration, metavar="TIME", help="Then exit with 124.")
@json_option
def wait(job_id: int, timeout: int | None, as_json: bool) -> None:
    """Wait until a job ends, and exit with its code."""
    try:
        exit_as(Client().job(job_id).wait(timeout), as_json)
    except TimeoutError as error:
        echo(error, err=True)
        sys.exit(EXIT_TIMED_OUT)


@click.command()
@job_argument
@click.argument("folder", required=False, type=click.Path(file_okay=False))
@click.option("--attempt", type=click.IntRange(min=1), help="From 1.  [the latest that left files]")
@json_option
def download(job_id: int, folder: str | None, attempt: int | None, as_json: bool) -> None:
    """Save a job's outputs in FOLDER, by default job-ID."""
    job = Client().job(job_id)
    paths = [str(path) for path in job.download(folder or f"job-{job_id}", attempt=attempt)]
    for note in job.output_notes(attempt):
        echo(note, err=True)
    if not paths:
        raise click.ClickException(f"No file has come back. {summary(job)}")
    show(as_json, paths, lambda: echo("\n".join(map(one_line, paths))))


def summary(job: Job) -> str:
    return f"Job {job.id}: {job.state}. {job.reason}"


def announce(job: Job, as_json: bool) -> None:
    what = f"a sweep of {sum(job.data['tasks'].values()):,} tasks as job" if job.is_sweep else "job"
    echo("\n".join([*job.warnings, f"Submitted {what} {job.id}: {job.url}"]), err=True)
    show(as_json, job.data, lambda: echo(job.id))


def exit_as(job: Job, as_json: bool) -> NoReturn:
    """Only a job that succeeded gives 0, even if another exited so when told to stop."""
    if as_json:
        echo(json.dumps(job.data, indent=2))
    if job.state == "succeeded":
        sys.exit(0)
    echo("\n".join(filter(None, [summary(job), display.other_log_hint(job)])), err=True)
    sys.exit(job.exit_code or 1)
