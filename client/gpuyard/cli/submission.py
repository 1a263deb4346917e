"""The flags of `gpuyard submit` and `gpuyard run`, and the submission that they make."""

import json
import os
import re
import shlex
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import click

from gpuyard import environment, flags, snapshot
from gpuyard.fields import FLAGS
from gpuyard.flags import Flag

SHELL_SUFFIXES = (".sh", ".bash", ".sbatch", ".slurm", ".job")
MAX_SCRIPT_BYTES = 1 << 20
SBATCH = re.compile(r"(?:^|[\r\n])[ \t]*#SBATCH\b")

# `gpuyard shell` and `gpuyard tool` choose the command themselves, and take only these.
ALLOCATION = (
    *("gpus", "shared_gpu_memory_gib", "gpu_types", "min_gpu_memory_gib"),
    *("nodes", "cpus", "memory_mib", "time_limit_s"),
    *("name", "team", "workdir", "env", "setup", "only_nodes", "excluded_nodes", "image"),
)
# Flags that are no field of their own, by the field that they go with.
_COMPANIONS = {
    "array": {"max_parallel": Flag("--max-parallel", "Of a sweep's tasks.", int, "N")},
    "snapshot": {
        "snapshot_include": Flag(
            "--snapshot-include",
            "Send it too, though it is ignored or looks like a credential; may be a glob.",
            metavar="PATH",
            combine=tuple,
        )
    },
    "env": {
        "export_env": Flag(
            "--export-env", "Pass on all of your variables, not only tools and caches.", bool
        ),
        "clean_env": Flag("--clean-env", "Pass on none of them.", bool),
    },
}

Command = Callable[..., None]


def submission_options(command: Command) -> Command:
    words = click.argument(
        "words", nargs=-1, required=True, type=click.UNPROCESSED, metavar="COMMAND|SCRIPT [ARGS]..."
    )
    return words(with_flags(command, FLAGS))


def allocation_options(command: Command) -> Command:
    return with_flags(command, ALLOCATION)


def with_flags(command: Command, fields: Iterable[str]) -> Command:
    chosen: dict[str, Flag] = {}
    for field in fields:
        chosen |= {field: FLAGS[field], **_COMPANIONS.get(field, {})}
    for name, flag in reversed(chosen.items()):
        command = _option(name, flag)(command)
    return command


def _option(name: str, flag: Flag) -> Callable[[Command], Command]:
    names = flag.names.split()
    if flag.read is bool:
        return click.option(*names, name, is_flag=True, help=flag.help)

    def combined(_context: click.Context, _option: click.Parameter, value: Any) -> Any:
        try:
            return flag.combine(value) if flag.combine and value else value
        except ValueError as error:
            raise click.BadParameter(str(error), param_hint=names[-1]) from None

    return click.option(
        *names,
        name,
        type=click.Choice(flag.choices) if flag.choices else flag.read,
        multiple=bool(flag.combine),
        callback=combined,
        metavar=flag.metavar,
        help=flag.help,
    )


def allocation(**options: Any) -> dict[str, Any]:
    """The fields of a job whose command we choose."""
    shell = _shell(options)
    return checked(given(options) | {"workdir": flags.folder(options["workdir"] or ".")} | shell)


def submission(words: tuple[str, ...], **options: Any) -> dict[str, Any]:
    fields = what_to_run(words) | _shell(options)
    include = options.pop("snapshot_include")
    if include and not options["snapshot"]:
        raise click.UsageError("--snapshot-include goes with --snapshot.")
    options["array"] = {name: value for name, value in (options["array"] or {}).items() if value}
    if (limit := options.pop("max_parallel")) is not None:
        options["array"]["max_parallel"] = limit
    is_slurm = options["sbatch"] is not None or SBATCH.search(fields.get("script", ""))
    if is_slurm:  # its own lines come before the file's name and the current folder
        fields["origin"] |= {"dir": str(Path.cwd()), "file": fields.pop("name", "sbatch")}
    workdir = options["workdir"] or (None if is_slurm or options["snapshot"] else ".")
    fields |= given(options | {"workdir": workdir and flags.folder(workdir)})
    code = {"snapshot": snapshot.Folder(".", include)} if options["snapshot"] else {}
    return checked(fields) | code


def given(options: dict[str, Any]) -> dict[str, Any]:
    """Zero is a value. So are empty flags of sbatch, and an empty line to run first."""
    empty: tuple[object, ...] = (("sbatch", []), ("setup", ""))
    return {
        name: value
        for name, value in options.items()
        if value or (value == 0 and value is not False) or (name, value) in empty
    }


def _shell(options: dict[str, Any]) -> dict[str, Any]:
    """The field `origin`. This takes the flags that it reads out of `options`."""
    export_env, clean_env = options.pop("export_env"), options.pop("clean_env")
    if export_env and clean_env:
        raise click.UsageError("--export-env cannot go with --clean-env.")
    code = Path.cwd() if options.get("snapshot") else None
    return {"origin": environment.origin(export_env, code) | ({"env": {}} if clean_env else {})}


def changed_shell(options: dict[str, Any]) -> dict[str, Any]:
    """For `edit` and `rerun`, where a job keeps its own unless a flag says otherwise."""
    is_asked = options["export_env"] or options["clean_env"]
    found = _shell(options)
    return found if is_asked else {}


def origin(file: str, with_env: bool) -> dict[str, Any]:
    """For a Slurm script with this name."""
    return environment.origin(with_env) | {"dir": str(Path.cwd()), "file": file}


def checked(fields: dict[str, Any]) -> dict[str, Any]:
    try:
        json.dumps(fields, ensure_ascii=False).encode()
    except UnicodeError:
        raise click.UsageError("An argument is not valid UTF-8.") from None
    return fields


def what_to_run(words: tuple[str, ...]) -> dict[str, Any]:
    """A script file is sent as it is now. Anything else is a command, looked up on the node."""
    path = Path(words[0])
    is_shell = path.suffix.lower() in SHELL_SUFFIXES and len(words[0].split()) == 1
    if os.path.isfile(path):  # noqa: PTH113  (Path.is_file raises on a name that is too long)
        script = read_script(path)
        if SBATCH.search(script) or (
            path.suffix != ".py" and (script.startswith("#!") or is_shell)
        ):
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


def read_script(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_SCRIPT_BYTES + 4)
        return data.decode(json.detect_encoding(data))  # UTF-8 or UTF-16, with or without a mark
    except OSError as error:
        raise click.UsageError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        if data.startswith(b"\x7fELF"):
            return ""
        line = data.count(b"\n", 0, error.start) + 1
        raise click.UsageError(
            f"{path}, line {line}: this is not UTF-8. Save the file as UTF-8."
        ) from None
