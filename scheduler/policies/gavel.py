"""Gavel (Narayanan et al., OSDI 2020): max-min fair shares of time on each type, met in rounds."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

from scheduler.draft import Draft
from scheduler.gpu_shares import WHOLE_GPU
from scheduler.ilp import solver
from scheduler.model import Job, TimeShares
from scheduler.policies import baselines

FIXES_GPU_COUNT = True

ROUND_S = 360.0
SOLVE_EVERY_S = 1920.0  # at most, and only if jobs came or went
MOST_JOBS = 2000  # the oldest, in one LP

Table = Mapping[int, Mapping[str, float]]  # by job and GPU type


def schedule(draft: Draft) -> None:
    state = draft.memory.time_shares
    if state and draft.now < state.round_at + ROUND_S - 1e-6:
        draft.wake(state.round_at + ROUND_S)
        text = f"GPUs are dealt out every {ROUND_S / 60:.0f} minutes; it waits for the next round."
        baselines.hold_back(draft, draft.queued.values(), text)
        return
    allocation = baselines.Reallocation(draft)
    jobs = baselines.by_arrival(job for job in allocation.jobs if draft.options(job))[:MOST_JOBS]
    if not jobs:
        draft.memory = replace(draft.memory, time_shares=None)
        return
    present = hash(frozenset(job.id for job in jobs))
    if state is None or (
        present != state.solved_for and draft.now - state.solved_at >= SOLVE_EVERY_S
    ):
        state = TimeShares(
            draft.now, draft.now, present, _time_shares(draft, jobs, allocation.left), {}
        )
    _allocate(draft, allocation, jobs, state)
    draft.wake(draft.now + ROUND_S)


def _allocate(
    draft: Draft, allocation: baselines.Reallocation, jobs: Sequence[Job], state: TimeShares
) -> None:
    """On each type, serve jobs by their share due over their rounds had, counted from 0.5."""
    had = {job.id: dict(state.rounds_had.get(job.id, {})) for job in jobs}
    speed = dict.fromkeys(draft.cluster.types, 0.0)
    options = {job.id: draft.options(job) for job in jobs}
    for ways in options.values():
        for kind, rate in {option.gpu_type: option.rate for option in ways[::-1]}.items():
            speed[kind] = speed.get(kind, 0) + rate / ways[0].rate
    for kind in sorted(speed, key=lambda kind: -speed[kind]):

        def priority(job: Job, kind: str = kind) -> float:
            return state.due.get(job.id, {}).get(kind, 0) / (had[job.id].get(kind, 0) + 0.5)

        for job in sorted(jobs, key=priority, reverse=True):
            if allocation.offer(
                job, [option for option in options[job.id] if option.gpu_type == kind]
            ):
                had[job.id][kind] = had[job.id].get(kind, 0) + 1
    for job in list(allocation.apply()):
        draft.start(job, options[job.id])
    draft.memory = replace(
        draft.memory, time_shares=replace(state, round_at=draft.now, rounds_had=had)
    )


def _time_shares(draft: Draft, jobs: Sequence[Job], gpus: Mapping[str, int]) -> Table:
    """Each job's share of time on each type.

    The first LP maximises the least gain (GPUs x speed, over the speed under an equal split). The
    second hands out what is left.
    """
    keys, columns = [], []
    bounds: dict[Hashable, tuple[float, float]] = {kind: (0, max(n, 0)) for kind, n in gpus.items()}
    for job in jobs:
        best = {o.gpu_type: o for o in draft.options(job)[::-1] if gpus.get(o.gpu_type)}
        equal = sum(option.rate * gpus[kind] for kind, option in best.items()) / (
            sum(gpus.values()) or 1
        )
        for kind, option in best.items():
            holds = draft.amount(job, option) / WHOLE_GPU
            gain = holds * option.rate / equal
            keys.append((job.id, kind))
            columns.append(solver.Column(gain, {job.id: 1, kind: holds, ("gain", job.id): gain}))
            bounds[job.id], bounds["gain", job.id] = (0, 1), (0, math.inf)
    if not columns:
        return {}
    gains = [row for row in bounds if isinstance(row, tuple)]
    top = max(column.value for column in columns)
    least = solver.Column(1.0, dict.fromkeys(gains, -top))
    draft.solver_runs += 1
    try:
        limit_s = draft.policy.solver_limit_s
        level = (
            top
            * solver.relax([*(c._replace(value=0) for c in columns), least], bounds, limit_s)[-1]
        )
        shares = solver.relax(
            columns, {**bounds, **dict.fromkeys(gains, (0.999 * level, math.inf))}, limit_s
        )
    except solver.SolverError:
        draft.solver_fallbacks += 1
        shares = [gpus[kind] / sum(gpus.values()) for _, kind in keys]
    due: dict[int, dict[str, float]] = {}
    for (number, kind), share in zip(keys, shares, strict=True):
        due.setdefault(number, {})[kind] = share
    return due
