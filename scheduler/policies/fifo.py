"""Strictly in order of arrival, each job on its fastest type with room, decided anew each time."""

from scheduler.policies import baselines
from scheduler.trial import Trial


def schedule(trial: Trial) -> None:
    deal = baselines.Redeal(trial)
    jobs = baselines.by_arrival(deal.jobs)
    first = None  # that cannot start
    for job in jobs:
        options = baselines.fixed(trial, job)
        # A job that only an admin can help would otherwise block the queue for good.
        is_held = not options or (job.id in trial.queued and options[0].gpus > trial.caps.room(job))
        if not is_held and not deal.offer(job, options):
            first = job
            break
    for job in deal.apply(strict=True):
        if not trial.start(job, baselines.fixed(trial, job)):
            first = job
            break
    if first:
        behind = [job for job in jobs[jobs.index(first) + 1 :] if job.id in trial.queued]
        baselines.hold_back(trial, behind, f"First come, first served: job {first.id} comes first.")
