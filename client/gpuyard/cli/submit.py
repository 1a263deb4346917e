"""The commands that submit jobs."""

import sys
import time
from contextlib import suppress
from typing import Any

import click

from gpuyard.cli import display
from gpuyard.cli.common import EXIT_INTERRUPTED, PASS_THROUGH, json_option, show
from gpuyard.cli.jobs import announce, exit_as
from gpuyard.cli.submission import submission, submission_options
from gpuyard.client import Client
from gpuyard.console import echo, write_log
from gpuyard.errors import GpuyardError, UnreachableError
from gpuyard.job import Job


@click.command(context_settings=PASS_THROUGH)
@submission_options
@click.option("--dry-run", is_flag=True, help="Say when it would start, and submit nothing.")
@json_option
def submit(dry_run: bool, as_json: bool, **options: Any) -> None:
    """Submit a command or a script file, and print the job's id."""
    fields = submission(**options)
    if dry_run:
        answer = Client().dry_run(**fields)
        show(as_json, answer, lambda: echo(display.dry_run(answer)))
    else:
        announce(Client().submit(**fields), as_json)


@click.command(context_settings=PASS_THROUGH)
@submission_options
@click.option(
    "--json", "as_json", is_flag=True, help="Print the ended job as JSON, and its output on stderr."
)
def run(as_json: bool, **options: Any) -> None:
    """Submit, show the output, and exit with the job's code. Ctrl-C cancels the job."""
    job = Client().submit(**submission(**options))
    try:
        echo("\n".join([*job.warnings, f"Job {job.id}: {job.url}"]), err=True)
        _tell_while_queued(job)
        write_log(job.logs(follow=True), err=as_json)
    except KeyboardInterrupt:
        echo(f"\nCancelled job {job.cancel().id}.", err=True)
        sys.exit(EXIT_INTERRUPTED)
    with suppress(GpuyardError):  # the exit code must stay the job's
        if hint := job.download_hint():
            echo(hint, err=True)
    exit_as(job, as_json)


@click.command()
@click.argument("name", required=False)
@click.argument("values", metavar="[NAME=VALUE]...", nargs=-1)
@json_option
def template(name: str | None, values: tuple[str, ...], as_json: bool) -> None:
    """Submit from the template with this name or id. Without one, list them."""
    client = Client()
    if name is None:
        found = client.templates()
        return show(as_json, found, lambda: display.templates(found))
    if not all("=" in value for value in values):
        raise click.UsageError("Write each parameter as NAME=VALUE.")
    parameters = dict(value.split("=", 1) for value in values)
    return announce(
        client.submit_template(int(name) if name.isdecimal() else name, parameters), as_json
    )


def _tell_while_queued(job: Job) -> None:
    last_code = "submitted"
    while job.state == "queued" and not job.data["attempts"]:
        if job.data["reason"]["code"] != last_code:
            last_code = job.data["reason"]["code"]
            echo(f"Waiting. {job.reason}", err=True)
        time.sleep(0.1 if last_code == "submitted" else 1)
        with suppress(UnreachableError):
            job.refresh()
