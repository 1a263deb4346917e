import subprocess
import sys

import pytest

import gpuyard
from gpuyard import cli

# It runs the command against a portal that has no jobs, and prints the modules that were loaded.
COMMAND = """
import sys
from gpuyard.cli import main

if sys.argv[1] != "--version":
    import httpx
    job = {"id": 1, "tasks": None, "warnings": []}
    answer = job | {"username": "me", "results": [], "next": None}
    httpx.HTTPTransport.handle_request = lambda *_: httpx.Response(200, json=answer)
main(standalone_mode=False)
"""
SHARED = {"common", "completion", "display"}
NEVER = {"gpuyard.planner", "gpuyard.training", "numpy", "pygments", "torch", "websockets"}


def loaded_by(code, *words):
    env = {"GPUYARD_URL": "http://127.0.0.1:9", "GPUYARD_TOKEN": "token"}
    code += "\nimport sys; print(*filter(sys.modules.get, sys.modules))"
    said = subprocess.check_output([sys.executable, "-c", code, *words], env=env, text=True)
    return set(said.splitlines()[-1].split())


@pytest.mark.parametrize(
    ("words", "own", "unused"),
    [
        (["--version"], set(), {"httpx", "rich", "gpuyard.client"}),
        (["jobs"], SHARED | {"jobs"}, {"gpuyard.snapshot", "tarfile", "subprocess"}),
        (["submit", "true"], SHARED | {"jobs", "submit", "submission"}, {"rich.console"}),
    ],
)
def test_a_command_loads_no_other_commands_and_no_library_that_it_does_not_use(words, own, unused):
    loaded = loaded_by(COMMAND, *words)
    assert {name.split(".")[2] for name in loaded if name.startswith("gpuyard.cli.")} == own
    assert not loaded & (NEVER | unused)


def test_a_job_that_reports_loads_no_http_client():
    assert not loaded_by("from gpuyard import report") & {"httpx", "click", "rich", "ssl"}


def test_every_listed_command_and_public_name_is_found():
    assert all(command.name == name for name, command in cli.main.commands.items())
    assert all(getattr(gpuyard, name).__name__.endswith(name) for name in gpuyard.__all__)
    assert set(gpuyard.__all__) <= set(dir(gpuyard))
