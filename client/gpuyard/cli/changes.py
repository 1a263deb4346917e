"""The commands that change a job's fields: `edit`, and `rerun`. They take the flags of `submit`."""

from collections.abc import Callable
from typing import Any

import click

from gpuyard import flags, snapshot
from gpuyard.cli import display, submission
from gpuyard.cli.common import PASS_THROUGH, job_argument, json_option, show
from gpuyard.cli.jobs import announce, summary
from gpuyard.client import Client
from gpuyard.console import echo
from gpuyard.fields import FLAGS

_FIELDS = {flag.names.split()[-1].removeprefix("--"): name for name, flag in FLAGS.items()}


class JobAmongFlags(click.Command):
    """Flags may follow JOB too. Those after the next word belong to the job's own command."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        before, words = self._split(ctx, args)
        after, command = self._split(ctx, words[1:])
        return super().parse_args(ctx, [*before, *after, *words[:1], *command])

    def _split(self, ctx: click.Context, args: list[str]) -> tuple[list[str], list[str]]:
        """Into the leading flags, and the words from the first that is none."""
        found, _, _ = self.make_parser(ctx).parse_args(list(args))
        first, others = found.get("job_id"), found.get("words")
        count = isinstance(first, str) + (len(others) if isinstance(others, tuple) else 0)
        leading, words = args[: len(args) - count], args[len(args) - count :]
        return leading[:-1] if leading[-1:] == ["--"] else leading, words


def _changing(command: Callable[..., None]) -> click.Command:
    unset = click.option(
        "--unset",
        multiple=True,
        metavar="FLAG",
        help="Take a flag back, as in `--unset time`, or a variable, as in `--unset env.NAME`.",
    )
    words = click.argument(
        "words", nargs=-1, type=click.UNPROCESSED, metavar="[COMMAND|SCRIPT [ARGS]...]"
    )
    dry_run = click.option("--dry-run", is_flag=True, help="Say when it would start, and stop.")
    own = unset(dry_run(json_option(command)))
    whole = job_argument(words(submission.with_flags(own, FLAGS)))
    return click.command(cls=JobAmongFlags, context_settings=PASS_THROUGH)(whole)


@_changing
def edit(job_id: int, dry_run: bool, as_json: bool, **options: Any) -> None:
    """Change a waiting job, which keeps its id. Of a running one, raise --time."""
    if not (fields := _changes(**options)):
        raise click.UsageError("Say what to change, as in: gpuyard edit 42 --gpus 2")
    if dry_run:
        _show_outlook(Client().job(job_id).dry_run_edit(**fields), as_json)
        return
    job = Client().job(job_id).edit(**fields)
    echo("".join(f"{warning}\n" for warning in job.warnings), err=True, nl=False)
    show(as_json, job.data, lambda: echo(f"{job.data['change']} {summary(job)}".strip()))


@_changing
def rerun(job_id: int, dry_run: bool, as_json: bool, **options: Any) -> None:
    """Submit one of your jobs again, with any changes, and print the new id."""
    fields, job = _changes(**options), Client().job(job_id)
    if dry_run:
        _show_outlook(job.dry_run_rerun(**fields), as_json)
    else:
        announce(job.rerun(**fields), as_json)


def _show_outlook(answer: dict[str, Any], as_json: bool) -> None:
    place = "" if answer.get("keeps_place", True) else "\nIt would lose its place in the queue."
    show(as_json, answer, lambda: echo(display.dry_run(answer) + place))


def _changes(words: tuple[str, ...], unset: tuple[str, ...], **options: Any) -> dict[str, Any]:
    """Only what was typed. The job keeps its name, folder and environment."""
    fields = submission.what_to_run(words) if words else {}
    fields.pop("name", None)
    include, shell = options.pop("snapshot_include"), submission.changed_shell(options)
    if include and not options["snapshot"]:
        raise click.UsageError("--snapshot-include goes with --snapshot.")
    options["array"] = {name: value for name, value in (options["array"] or {}).items() if value}
    if (limit := options.pop("max_parallel")) is not None:
        options["array"]["max_parallel"] = limit
    options["workdir"] = options["workdir"] and flags.folder(options["workdir"])
    fields |= submission.given(options) | shell
    for name in unset:
        _unset(fields, name.removeprefix("--"))
    code = {"snapshot": snapshot.Folder(".", include)} if options["snapshot"] else {}
    return submission.checked(fields) | code


def _unset(fields: dict[str, Any], flag: str) -> None:
    if flag.startswith("env."):
        fields["env"] = {**(fields.get("env") or {}), flag.removeprefix("env."): None}
    elif flag == "max-parallel":
        fields["array"] = {**(fields.get("array") or {}), "max_parallel": None}
    elif flag not in _FIELDS:
        raise click.BadParameter(f"there is no flag --{flag}", param_hint="--unset")
    elif (name := _FIELDS[flag]) in fields:
        raise click.BadParameter(f"--{flag} is also given", param_hint="--unset")
    elif name != "snapshot" and FLAGS[name].read is bool:
        fields[name] = False
    else:  # an empty list also overrules a script's #SBATCH line
        is_list = FLAGS[name].combine and name not in ("env", "grid")
        fields[name] = [] if is_list else None
