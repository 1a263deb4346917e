"""Dally (Sharma et al., IEEE BigData 2025): delay scheduling, and moves by network sensitivity."""

from scheduler.draft import Draft
from scheduler.mechanisms.delay import Delays
from scheduler.model import Run
from scheduler.policies import baselines

FIXES_GPU_COUNT = True
WITHOUT = frozenset({"speeds"})


def schedule(draft: Draft) -> None:
    if any(draft.free.free_gpus.values()):
        spread = (run for run in baselines.movable(draft) if len(run.slots) > 1)
        for run in sorted(spread, key=draft.relative_speed):  # who has lost most goes first
            _tighten(draft, run)
    delays = Delays(draft, by_gain=False)
    for job in baselines.by_arrival(baselines.waiting(draft)):
        if job.request.least and not draft.free.has_free_gpu():
            continue
        options = sorted(draft.options(job), key=lambda option: option.tier)
        accepted = delays.acceptable(job, options)
        if not draft.start(job, accepted) and (found := draft.choose(job, options)):
            delays.decline(job, found[0])
    delays.remember()


def _tighten(draft: Draft, run: Run) -> None:
    tier = draft.cluster.tier(run.slots)
    tighter = [option for option in draft.options(run.job) if option.tier < tier]
    if tighter and draft.preemptible_at(run) > draft.now:
        draft.wake(draft.preemptible_at(run))
    elif tighter:
        draft.lift(run, "for")
        if not draft.start(run.job, tighter):
            draft.put_back(run)
