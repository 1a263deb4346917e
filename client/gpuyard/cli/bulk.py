"""The commands that act on any number of jobs: `cancel`, `hold`, `release` and `retry`."""

import sys
from collections.abc import Callable
from typing import Any, NoReturn

import click

from gpuyard.cli.common import json_option, show
from gpuyard.cli.completion import own_jobs
from gpuyard.cli.jobs import STATES, summary
from gpuyard.client import Client
from gpuyard.console import echo
from gpuyard.errors import ApiError
from gpuyard.job import Job

SHOWN_ONE_BY_ONE = 20
_OPTIONS = (
    click.argument(
        "job_ids", metavar="[JOB]...", nargs=-1, type=click.IntRange(min=1), shell_complete=own_jobs
    ),
    click.option("--all", is_flag=True, default=None, help="All of your jobs."),
    click.option("--state", multiple=True, type=click.Choice(STATES), help="May be repeated."),
    click.option("--name", help="Your jobs of this name."),
    click.option("--search", help="Your jobs that the list's search finds."),
    click.option("--team", help="Your jobs in this team."),
    click.option("--sweep", "parent", type=int, metavar="JOB", help="This sweep's tasks."),
    click.option("--owner", help="For admins: this user's jobs, instead of yours."),
    click.option("--dry-run", is_flag=True, default=None, help="Count, and change nothing."),
    json_option,
)


def _command(name: str, one: Callable[[Job], Job], help: str) -> click.Command:
    def run(job_ids: tuple[int, ...], as_json: bool, **filters: Any) -> None:
        filters = {name: value for name, value in filters.items() if value not in (None, ())}
        if not (job_ids or filters.keys() - {"dry_run"}):
            raise click.UsageError("Name jobs, or give a filter such as --state, or --all.")
        if job_ids and filters.get("all"):
            raise click.UsageError("Name jobs or give --all, and not both.")
        if not filters and (as_json or len(job_ids) <= SHOWN_ONE_BY_ONE):
            _each(one, job_ids, as_json)
        outcome = getattr(Client(), name)(job_ids or None, **filters)
        show(as_json, outcome, lambda: echo(outcome["text"]))
        is_refused = not all(each["is_as_wanted"] for each in outcome["skipped_by_reason"])
        sys.exit(bool(job_ids) and is_refused)

    for option in reversed(_OPTIONS):
        run = option(run)
    return click.command(name, help=help)(run)


def _each(act: Callable[[Job], Job], job_ids: tuple[int, ...], as_json: bool) -> NoReturn:
    """Jobs that are named are shown one by one. It fails if any of them was refused."""
    client, done = Client(), []
    for job_id in job_ids:
        try:
            done.append(act(client.job(job_id)))
        except ApiError as error:
            echo(f"Job {job_id}: {error}", err=True)
    data: Any = [job.data for job in done]
    if act is Job.retry_failed and len(job_ids) == len(done) == 1:
        (data,) = data
    show(as_json, data, lambda: echo("".join(f"{summary(job)}\n" for job in done), nl=False))
    sys.exit(len(done) < len(job_ids))


cancel = _command("cancel", Job.cancel, "Cancel these jobs, or those of yours that match.")
hold = _command("hold", Job.hold, "Keep waiting jobs from starting, until they are released.")
release = _command("release", Job.release, "Let held jobs start.")
retry = _command("retry", Job.retry_failed, "Queue failed jobs, or a sweep's failed tasks, again.")
