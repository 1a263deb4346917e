"""`gpuyard`, the researchers' command."""

import os
import sys
from collections import UserDict
from importlib import import_module
from typing import Any

import click

from gpuyard import version
from gpuyard.console import echo
from gpuyard.errors import GpuyardError
from gpuyard.printable import printable

# The commands, by the module that has them under these names.
MODULES = {
    "account": ("login", "quotas", "nodes", "usage"),
    "defaults": ("defaults",),
    "submit": ("submit", "run", "template"),
    "jobs": ("jobs", "status", "why", "logs", "wait", "download"),
    "files": ("files", "cat", "fetch"),
    "secrets": ("secret",),
    "node": ("node",),
    "changes": ("edit", "rerun"),
    "bulk": ("cancel", "hold", "release", "retry"),
    "curves": ("metrics", "results"),
    "slurm": ("slurm",),
    "interactive": ("shell", "forward", "tool", "extend"),
    "planner": ("profile", "plan", "train"),
    "completion": ("completion",),
}

# Or httpx would load a command line of its own, with a syntax highlighter.
sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]
if "_GPUYARD_COMPLETE" in os.environ:  # click asks for the shell's class before any command
    import_module("gpuyard.cli.completion")


class _ImportedOnUse(UserDict[str, Any]):
    def __getitem__(self, name: str) -> click.Command:
        module = import_module(f"gpuyard.cli.{self.data[name]}")
        command: click.Command = getattr(module, name)
        return command


class Commands(click.Group):
    """Shows every error as a message, in which no user's text can drive the terminal."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except click.exceptions.UsageError as error:
            if (text := printable(error.format_message())) == error.format_message():
                raise  # as it is, since click prints a group's help through one
            raise click.UsageError(text, error.ctx) from None
        except (GpuyardError, click.ClickException) as error:
            raise click.ClickException(printable(str(error))) from None


def _print_version(context: click.Context, _option: click.Parameter, asked: bool) -> None:
    if asked and not context.resilient_parsing:
        echo(f"gpuyard {version.installed()}")
        context.exit()


@click.group(
    cls=Commands,
    commands=_ImportedOnUse({name: module for module, names in MODULES.items() for name in names}),
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.option(
    "-V",
    "--version",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_print_version,
    help="Print the version and exit.",
)
def main() -> None:
    """Submit and follow jobs on a gpuyard cluster.

    Sign in with `gpuyard login URL`, or set GPUYARD_URL and GPUYARD_TOKEN.
    """
