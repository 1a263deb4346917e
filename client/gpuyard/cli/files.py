"""Looking into a job's folder: `files`, `cat` and `fetch`."""

import sys
from collections.abc import Callable
from datetime import datetime
from typing import Any

import click
from rich import filesize

from gpuyard.cli.common import job_argument, json_option, show
from gpuyard.client import Client
from gpuyard.console import echo, table, write_log, write_log_as_text
from gpuyard.job_folder import JobFolder
from gpuyard.printable import one_line


def folder_options(command: Callable[..., None]) -> Callable[..., None]:
    worker = click.option(
        "--worker", type=click.IntRange(min=0), default=0, help="The node's rank.  [0]"
    )
    attempt = click.option("--attempt", type=click.IntRange(min=1), help="From 1.  [the latest]")
    return worker(attempt(command))


@click.command()
@job_argument
@click.argument("path", default="")
@folder_options
@json_option
def files(job_id: int, path: str, as_json: bool, **whose: Any) -> None:
    """List a job's folder, or PATH in it, while it runs or afterwards."""
    found = list(JobFolder(Client(), job_id, **whose).list(path))
    headers, empty = ("SIZE", "CHANGED", "PATH"), "Nothing is there."
    show(as_json, found, lambda: table(headers, map(_row, found)) if found else echo(empty))


def _row(entry: dict[str, Any]) -> tuple[str, str, str]:
    size, at, link = entry["size_bytes"], entry["modified_at"], entry["link"]
    changed = at and datetime.fromisoformat(at.replace("Z", "+00:00")).astimezone()
    return (
        "" if size is None else filesize.decimal(size),
        f"{changed:%Y-%m-%d %H:%M}" if changed else "",
        entry["path"] + "/" * (entry["kind"] == "folder") + (link and f" -> {link}"),
    )


@click.command()
@job_argument
@click.argument("path")
@click.option("--tail", type=click.IntRange(min=1), metavar="BYTES", help="Only its end.")
@folder_options
def cat(job_id: int, path: str, tail: int | None, **whose: Any) -> None:
    """Print a file in a job's folder. On a terminal, it is shown as plain text."""
    pieces = JobFolder(Client(), job_id, **whose).stream(path, -(tail or 0))
    (write_log_as_text if sys.stdout.isatty() else write_log)(pieces)


@click.command()
@job_argument
@click.argument("paths", metavar="PATH...", nargs=-1, required=True)
@click.option("--to", type=click.Path(file_okay=False), help="Where to save them.  [job-ID]")
@folder_options
@json_option
def fetch(job_id: int, paths: tuple[str, ...], to: str | None, as_json: bool, **whose: Any) -> None:
    """Save files or whole folders from a job's folder, while it runs or afterwards."""
    folder = JobFolder(Client(), job_id, **whose)
    saved = [str(file) for path in paths for file in folder.download(path, to or f"job-{job_id}")]
    show(as_json, saved, lambda: echo("\n".join(map(one_line, saved)) or "No file is there."))
