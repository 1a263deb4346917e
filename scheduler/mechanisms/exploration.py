"""Exploration: try a GPU type that a workload has never run on, if that costs little."""

from scheduler.draft import Draft
from scheduler.model import Job
from scheduler.placement.options import STEP, Option, rank

AFFORDABLE_S = 600.0  # what a try may be expected to cost the job


def exploring_options(draft: Draft, job: Job) -> list[Option]:
    """The job's options, with each untried type that is cheap to try ranked first."""
    options, speeds = draft.options(job), job.profile.speeds
    if not options or not speeds.measured_types or not draft.uses("exploration"):
        return options
    if speeds.tried_types.issuperset(draft.cluster.types) or job.request.is_shared:
        return options  # a run on a shared GPU teaches nothing about speed
    best, left_s = options[0], draft.lengths.likely_left_s(job)
    tries = {
        option.gpu_type: option._replace(rate=best.rate * STEP, is_exploring=True)
        for option in options[::-1]
        if option.gpu_type not in speeds.tried_types
        and option.gpus == best.gpus
        and left_s * (best.rate / option.rate - 1) <= AFFORDABLE_S
    }
    return sorted([*tries.values(), *options], key=rank)
