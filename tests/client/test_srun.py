"""What srun does before it enters a job."""

import click
import pytest

from gpuyard.cli.slurm import srun


class JobThatBecomes:
    id, state, reason = 7, "starting", "Exited with code 1."

    def __init__(self, *states):
        self._states = iter(states)

    def refresh(self):
        self.state = next(self._states)


def test_jobid_waits_for_a_job_that_is_starting(monkeypatch):
    jobs = iter([JobThatBecomes("starting", "running"), JobThatBecomes("failed")])
    monkeypatch.setenv("GPUYARD_URL", "http://127.0.0.1:1")
    monkeypatch.setenv("GPUYARD_TOKEN", "unused")
    monkeypatch.setattr(srun.Client, "job", lambda *_: next(jobs))
    assert srun._running_job("7") == 7
    with pytest.raises(click.ClickException, match="Job 7 is not running"):
        srun._running_job("7")
