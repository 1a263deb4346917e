"""The flags of `gpuyard submit` and `gpuyard run`, and the submission that they make."""

import codecs
import json
import os
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from gpuyard import units

SHELL_SUFFIXES = (".sh", ".bash", ".sbatch", ".slurm", ".job")
MAX_SCRIPT_BYTES = 1 << 20

OPTIONS = (
    click.argument(
        "words", nargs=-1, required=True, type=click.UNPROCESSED, metavar="COMMAND|SCRIPT [ARGS]..."
    ),
    click.option(
        "-g", "--gpus", type=units.parse_counts, metavar="N[,N...]", help="GPUs in all.  [1]"
    ),
    click.option(
        "--gpu-type",
        "gpu_types",
        multiple=True,
        metavar="TYPE",
        help="Acceptable type; may be repeated.",
    ),
    click.option(
        "--gpu-memory",
        type=units.parse_memory,
        metavar="SIZE",
        help="On each GPU at least, as 40G.",
    ),
    click.option("-N", "--nodes", type=int, help="Node count.  [the fewest that fit]"),
    click.option(
        "--distributed", is_flag=True, help="It may be spread over more nodes than it needs."
    ),
    click.option("-c", "--cpus", type=int, help="For each node."),
    click.option(
        "--memory",
        "memory_mib",
        type=units.parse_memory,
        metavar="SIZE",
        help="For each node, as 32G.",
    ),
    click.option(
        "-t",
        "--time",
        "time_limit_s",
        type=units.parse_duration,
        metavar="TIME",
        help="Limit, as 12h.",
    ),
    click.option("--retries", type=int, help="Further attempts after a failure."),
    click.option("--resumable", is_flag=True, help="It checkpoints: it may be stopped and moved."),
    click.option("--interruptible", is_flag=True, help="It may borrow GPUs, and be run again."),
    click.option("--signal", metavar="NAME", help="Sent before a time limit or a preemption."),
    click.option(
        "--signal-lead",
        "signal_lead_s",
        type=units.parse_duration,
        metavar="TIME",
        help="How long before.  [60s]",
    ),
    click.option(
        "--signal-target",
        type=click.Choice(["handlers", "main", "all"]),
        help="Which processes get it.  [handlers]",
    ),
    click.option("--priority", type=int, help="Among your own jobs; higher goes first.  [0]"),
    click.option("--workload", metavar="TAG", help="Runs with one tag share their learned speeds."),
    click.option("-J", "--name", help="Everyone sees it."),
    click.option("--team", help="[your first]"),
    click.option("--workdir", metavar="PATH", help="On the node.  [the current folder]"),
    click.option(
        "-e",
        "--env",
        multiple=True,
        metavar="NAME[=VALUE]",
        help="Without a value, yours is passed on.",
    ),
    click.option(
        "--share-with-team", is_flag=True, help="Teammates may see the command and output."
    ),
)


def submission_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(OPTIONS):
        command = option(command)
    return command


def submission(words: tuple[str, ...], **options: Any) -> dict[str, Any]:
    gpu_memory_mib, workdir = options.pop("gpu_memory"), options.pop("workdir") or "."
    options["gpu_types"] = [
        name for names in options["gpu_types"] for name in names.split(",")
    ] or None
    options["env"] = dict(map(_variable, options["env"])) or None
    options["min_gpu_memory_gib"] = gpu_memory_mib and gpu_memory_mib / 1024
    options["workdir"] = workdir if workdir.startswith(("/", "~")) else str(Path(workdir).resolve())
    fields = _what_to_run(words) | {
        k: v for k, v in options.items() if v is not None and v is not False
    }
    try:
        json.dumps(fields, ensure_ascii=False).encode()
    except UnicodeError:
        raise click.UsageError("An argument is not valid UTF-8.") from None
    return fields


def _what_to_run(words: tuple[str, ...]) -> dict[str, Any]:
    """A script file is sent as it is now. Anything else is a command, looked up on the node."""
    path = Path(words[0])
    is_shell = path.suffix.lower() in SHELL_SUFFIXES and len(words[0].split()) == 1
    if os.path.isfile(path):  # noqa: PTH113  (Path.is_file raises on a name that is too long)
        script = _read(path)
        if path.suffix != ".py" and (script.startswith("#!") or is_shell):
            return {"script": script, "args": list(words[1:]), "name": path.name}
        if not os.access(path, os.X_OK):
            raise click.UsageError(
                f"{path} is not a shell script. Name what runs it, as in: python {path}"
            )
    elif is_shell and not path.is_absolute():
        raise click.UsageError(
            f"There is no script {path} here. For one on the node, write: bash {path}"
        )
    return {"command": words[0] if len(words) == 1 else shlex.join(words)}


def _read(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_SCRIPT_BYTES + 4)
        utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return data.decode("utf-16" if utf16 else "utf-8-sig")
    except OSError as error:
        raise click.UsageError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        if data.startswith(b"\x7fELF"):
            return ""
        line = data.count(b"\n", 0, error.start) + 1
        raise click.UsageError(
            f"{path}, line {line}: this is not UTF-8. Save the file as UTF-8."
        ) from None


def _variable(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals and name not in os.environ:
        raise click.BadParameter(f"{name} is not set here; write {name}=VALUE", param_hint="--env")
    return name, value if equals else os.environ[name]
