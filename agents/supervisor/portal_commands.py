"""Give a job sbatch, squeue and their kin, and the token with which they ask the portal."""

import json
import os
import shlex
from contextlib import suppress
from pathlib import Path

from agents.slurm_commands import portal
from agents.supervisor import slurm_script
from agents.supervisor.journal import LaunchError, Order

_SOURCE = Path(portal.__file__).read_bytes()  # at import, since an upgrade replaces the file


def install(order: Order) -> None:
    """As the job's owner, who alone can enter the scratch folder."""
    if order.portal:
        with suppress(LaunchError):  # with no Python that its owner may run, it goes without
            _write(order, slurm_script.command("", order)[0])


def _write(order: Order, python: str) -> None:
    scratch = Path(order.scratch)
    with open(os.open(scratch / portal.FILE_NAME, os.O_WRONLY | os.O_CREAT, 0o600), "w") as file:
        json.dump(order.portal, file)
    (scratch / "portal.py").write_bytes(_SOURCE)
    first, *others = (scratch / "bin" / name for name in portal.COMMANDS)
    first.parent.mkdir(exist_ok=True)
    # With bash, since sh would drop the functions that sbatch must pass on.
    run = shlex.join([python, "-I", "-S", f"{scratch}/portal.py"])
    first.write_text(f'#!/bin/bash\nexec {run} "${{0##*/}}" "$@"\n')
    first.chmod(0o700)
    for path in others:
        if not path.exists():  # a Slurm script has an scontrol of its own
            os.link(first, path)  # a symbolic link would take an inode of its own
