"""The chaos run and the floods, short."""

import tempfile
from pathlib import Path

import pytest

from benchmarks.chaos import run as chaos
from benchmarks.floods import run as floods

pytestmark = [pytest.mark.needs("root", "services"), pytest.mark.timeout(900)]


@pytest.fixture
def folder():
    """Unlike tmp_path, open to the accounts of jobs and of PostgreSQL."""
    with tempfile.TemporaryDirectory(prefix="gpuyard-") as name:
        Path(name).chmod(0o755)
        yield Path(name)
        for log in sorted(Path(name).glob("*.log")):
            print(f"--- {log.name}\n{log.read_text(errors='replace')[-3000:]}")


def test_nothing_is_lost_in_a_round_of_every_fault(folder):
    result = chaos.run(folder, jobs=100, seed=1)
    assert {kind: found for kind, found in result.violations.items() if found} == {}
    assert len(result.faults) == 16
    figures = result.figures
    assert sum(figures["jobs"].values()) == 100
    assert all((figures["ticks cut"], figures["attempts"]["timed_out"], figures["holds"]))
    assert all((figures["edits, and those too late"][0], figures["starts on a card in use"]))


def test_another_users_jobs_run_through_each_flood_under_a_memory_cap(folder):
    result = floods.run(folder, cap_mib=1024, seconds=2)
    assert (result.crashes, result.ran_out_of_memory) == ([], False)
    for kind in floods.KINDS:
        answers = result.trials[kind].answers
        assert answers[429], kind
        assert not any(status >= 500 for status in answers), (kind, answers)
