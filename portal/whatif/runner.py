"""Run the replay that has waited longest."""

import logging
import time
from statistics import fmean
from typing import Any

from django.db.models import QuerySet
from django.utils import timezone

from portal.whatif import history
from portal.whatif.models import Replay, State
from scheduler.sim import metrics
from scheduler.sim.engine import simulate
from scheduler.sim.model import Result, Rules

logger = logging.getLogger(__name__)

NOTE_EVERY_S = 1.0


class StoppedError(Exception):
    pass


def run_next() -> None:
    replay = Replay.objects.filter(state=State.QUEUED).last()
    if replay is None:
        return
    waiting = Replay.objects.filter(pk=replay.pk, state=State.QUEUED)
    if not waiting.update(state=State.RUNNING, heard_at=timezone.now()):
        return  # another process took it
    row = Replay.objects.filter(pk=replay.pk, state=State.RUNNING)
    try:
        row.update(result=_compare(replay.change, row), state=State.SUCCEEDED, progress=1)
    except StoppedError as error:
        row.update(state=State.FAILED, problem=str(error))
    except Exception:
        logger.exception("Replay %s failed", replay.pk)
        row.update(state=State.FAILED, problem="The simulator failed. The server's log says why.")


def _compare(change: dict[str, Any], row: QuerySet[Replay]) -> dict[str, Any]:
    past = history.records(timezone.now())
    if not past:
        raise StoppedError("No job has held a GPU in the last 30 days, so there is none to replay.")
    settings = [history.setting(past, each) for each in (history.NO_CHANGE, change)]
    before, after = (_replay(each, half, row) for half, each in enumerate(settings))
    teams = sorted({record.team for record in past})
    waits = [_waits_s(result) for result in (before, after)]
    rows = []
    for team in (None, *teams):
        jobs = {n for n, record in enumerate(past) if team in (None, record.team)}
        # Jobs that only one side can run would tilt its mean.
        both = jobs.intersection(*waits)
        sides = (_side([w[n] for n in both], len(jobs.difference(w))) for w in waits)
        rows.append({"team": team, "jobs": len(jobs), "before": next(sides), "after": next(sides)})
    return {"all": rows[0], "teams": rows[1:]}


def _replay(setting: history.Setting, half: int, row: QuerySet[Replay]) -> Result:
    noted_at = 0.0

    def note(finished: int, total: int) -> None:
        nonlocal noted_at
        if time.monotonic() - noted_at >= NOTE_EVERY_S:
            noted_at = time.monotonic()
            if not row.update(progress=(half + finished / total) / 2, heard_at=timezone.now()):
                raise StoppedError  # it was cancelled

    rules = Rules(setting.policy.restart_cost_s, speeds_known=False, shows_progress=False)
    return simulate(setting.nodes, setting.trace, setting.policy, rules, note)


def _waits_s(result: Result) -> dict[int, float]:
    return {each.job.id: metrics.wait_s(each) for each in result.jobs}


def _side(waits_s: list[float], never: int) -> dict[str, float | None]:
    return {
        "avg_wait_s": fmean(waits_s) if waits_s else None,
        "p95_wait_s": metrics.percentile(sorted(waits_s), 95) if waits_s else None,
        "never_run": never,
    }
