"""The default policy's use of the ILP: when it runs, whom it may move, and each job's weight.

It places whole GPUs only. Shares stay where the greedy pass put them, and count as their owners'.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from scheduler.draft import Draft
from scheduler.fairness.fairshare import Member
from scheduler.gpu_shares import WHOLE_GPU
from scheduler.ilp import assignment, neighbourhood
from scheduler.ilp.candidates import IlpJob, Limits
from scheduler.ilp.neighbourhood import POORLY_PLACED_BELOW
from scheduler.model import Job, Run, Slots, gpu_count
from scheduler.placement.options import Option, chooses_type_for_good

# A job weighs slowdown ** FAIRNESS / seconds left ** BREVITY.
FAIRNESS = 1.5
BREVITY = 0.25
LAST_TO_END = 0.7  # extra weight, at most, for a job that would outlast all the other work
LOWER_PRIORITY = 0.05  # times the weight, beside a job of the same owner that comes first
STAYING = 1.07  # a bonus for not moving, on top of a restart's cost: a move must clearly pay
PACKED_WELL = 1.01  # a bonus for the greedy placement, so that it wins a tie
MOST_WAITING = 48
DRIFT = 0.1  # solve again once a waiting job's slowdown has grown by this share
SOONEST_S = 60.0

Options = Callable[[Job], Sequence[Option]]


class Participant(NamedTuple):
    """A job that the ILP considers: running, just placed, or waiting."""

    job: Job
    slots: Slots | None = None
    run: Run | None = None

    @property
    def owner(self) -> Member:
        return self.job.team, self.job.user


def rebalance(draft: Draft, waiting: Iterator[Job], options: Options) -> bool:
    """Run the ILP, and note when it is next due. True if anything changed.

    `waiting` is the queue in fair order.
    """
    memory = draft.memory
    nodes = neighbourhood.choose(draft)
    there = draft.runs_on(node.name for node in draft.cluster.each(nodes))
    runs = [run for run in there if neighbourhood.may_move(draft, run)]
    participants = list(_holders(draft, runs, nodes))
    room = sum(len(free.gpus) for free in draft.free.each(nodes))
    room += sum(gpu_count(participant.slots or ()) for participant in participants)
    participants += _window(waiting, participants, room) if room else []

    changed = False
    if draft.uses("ilp") and _could_gain(draft, participants, room):
        ilp_jobs = list(_ilp_jobs(draft, participants, options, room))
        changed = assignment.improve(draft, ilp_jobs, nodes, _limits(draft, participants))

    again_at = _again_at(draft, runs, is_part=nodes != draft.cluster.online)
    draft.wake(again_at or draft.now)
    draft.memory = replace(
        memory,
        balanced_for=_jobs(draft),
        balanced_at=draft.now,
        balance_at=again_at,
        balancings=memory.balancings + 1,
    )
    return changed


def is_due(draft: Draft) -> bool:
    """It is due soon after jobs came or went, and at once if one might start in a better place."""
    if not draft.placed and not draft.holdings.resumable:
        return False
    memory = draft.memory
    due_at = math.inf if memory.balance_at is None else memory.balance_at
    if _jobs(draft) != memory.balanced_for:
        due_at = min(due_at, memory.balanced_at + _gap_s(draft) if memory.balancings else draft.now)
    started = (number for number in draft.placed if number not in draft.pinned)
    if draft.now >= due_at or any(_could_start_better(draft, number) for number in started):
        return True
    draft.wake(due_at)
    return False


def _jobs(draft: Draft) -> int:
    return hash(frozenset(draft.runs).union(draft.queued))


def _could_gain(draft: Draft, participants: list[Participant], room: int) -> bool:
    """False if no holder may be displaced or sped up, and no waiting job fits in what is left."""
    idle = room - sum(gpu_count(slots) for _, slots, _ in participants if slots)
    return len({each.job.priority for each in participants}) > 1 or any(
        not _is_settled(draft, job, slots, run) if slots else job.request.least <= idle
        for job, slots, run in participants
    )


def _is_settled(draft: Draft, job: Job, slots: Slots, run: Run | None) -> bool:
    if not _keeps_its_place(job):
        return False
    rate = draft.finder.rates_of(run)[0] if run else draft.finder.rate(job.profile.speeds, slots)
    return rate >= draft.finder.best_rate(job.request, job.profile.speeds)


def _gap_s(draft: Draft) -> float:
    return min(SOONEST_S, draft.policy.min_run_s or 1)


def _could_start_better(draft: Draft, number: int) -> bool:
    job = draft.job(number)
    if job.request.is_shared:
        return False
    rate = draft.finder.rate(job.profile.speeds, draft.placed[number])
    if chooses_type_for_good(job) and len(draft.queued) > len(draft.placed):
        return True  # another may gain more by its GPUs
    return rate < POORLY_PLACED_BELOW * draft.finder.best_rate(job.request, job.profile.speeds)


def _holders(draft: Draft, runs: list[Run], nodes: int) -> Iterator[Participant]:
    """The runs that may move and the jobs just placed, if they lie wholly on these nodes."""
    old_enough = [
        Participant(run.job, run.slots, run)
        for run in runs
        if draft.preemptible_at(run) <= draft.now
        and _ends_in_s(draft, run) > 2 * draft.policy.restart_cost_s
    ]
    new = [Participant(draft.job(n), s) for n, s in draft.placed.items() if n not in draft.pinned]
    for participant in (*old_enough, *new):
        slots = participant.slots or ()
        is_whole = gpu_count(slots) and not participant.job.request.is_shared
        if is_whole and not draft.cluster.mask(slot.node for slot in slots) & ~nodes:
            yield participant


def _window(waiting: Iterator[Job], holders: list[Participant], room: int) -> list[Participant]:
    """The first waiting jobs, until their smallest GPU counts add up to twice the room."""
    just_started = _highest_priorities([holder for holder in holders if holder.run is None])
    window, demand = [], 0
    for job in islice(waiting, MOST_WAITING):
        is_outranked = job.priority < just_started.get((job.team, job.user), job.priority)
        if demand < 2 * room and job.request.least <= room and not is_outranked:
            demand += job.request.least
            window.append(Participant(job))
    return window


def _highest_priorities(participants: list[Participant]) -> dict[Member, int]:
    return {e.owner: e.job.priority for e in sorted(participants, key=lambda e: e.job.priority)}


def _ilp_jobs(
    draft: Draft, participants: list[Participant], options: Options, room: int
) -> Iterator[IlpJob]:
    highest, lengths = _highest_priorities(participants), draft.lengths
    slowdowns = {job.id: lengths.slowdown_and_left_s(job, run) for job, _, run in participants}
    all_gpu_s = sum(job.request.most * slowdowns[job.id][1] for job, _, _ in participants)
    for job, slots, run in participants:
        slowdown, left_s = slowdowns[job.id]
        is_choosing = chooses_type_for_good(job)
        if is_choosing and job.profile.total is None:  # a mean would be mostly its unlikely tail
            slowdown, left_s = 1 + lengths.latency_ratio(job), lengths.likely_left_s(job)
        is_first = job.priority == highest[job.team, job.user]
        weight = slowdown**FAIRNESS / max(left_s, 1) ** BREVITY
        weight *= 1 + LAST_TO_END * min(left_s * room / (2 * all_gpu_s or 1), 1) ** 2
        weight *= 1 if is_first else LOWER_PRIORITY
        # Against its typical speed, so that a fast GPU goes to the job that gains most by it.
        yardstick = draft.finder.typical_rate if is_choosing else draft.finder.best_rate
        worth, ways = weight / yardstick(job.request, job.profile.speeds), options(job)
        rate_now = 0.0
        if run:
            rate_now = draft.finder.rates_of(run)[0] * _staying(draft, run)
        elif slots:
            rate_now = _optimistic_rate(draft, job, slots, ways) * PACKED_WELL
        must_run = slots is not None and is_first and _keeps_its_place(job)
        yield IlpJob(job, ways, worth, slots, worth * rate_now, run, must_run)


def _keeps_its_place(job: Job) -> bool:
    """Nobody can tell what a job of unknown length would lose, unless it is a matter of type."""
    return job.profile.total is None and not chooses_type_for_good(job)


def _optimistic_rate(draft: Draft, job: Job, slots: Slots, options: Sequence[Option]) -> float:
    """Its speed on these slots. On a type that it is trying out, the optimistic speed."""
    rates = [draft.finder.rate(job.profile.speeds, slots)]
    way = draft.cluster.types_in(slots)[0], gpu_count(slots), draft.cluster.tier(slots)
    if way[0] not in job.profile.speeds.tried_types:
        rates += [o.rate for o in options if (o.gpu_type, o.gpus, o.tier) == way and o.is_exploring]
    return max(rates)


def _staying(draft: Draft, run: Run) -> float:
    """How much more a run's present place is worth than the same speed after a move.

    It combines Sia's discount, which grows with each restart, and a restart's share of the time
    left.
    """
    cost_s, age_s = draft.policy.restart_cost_s, max(draft.now - run.job.submitted_at, 1)
    discount = max((age_s - run.job.attempts * cost_s) / (age_s + cost_s), 0.1)
    return STAYING / discount / (1 - cost_s / _ends_in_s(draft, run))


def _ends_in_s(draft: Draft, run: Run) -> float:
    return draft.lengths.left(run.job, run) / (draft.finder.rates_of(run)[0] or 1e-9)


def _limits(draft: Draft, participants: list[Participant]) -> Limits:
    """The fewest and most GPUs for each owner, who may only come nearer to their fair share."""
    bid: Counter[Member] = Counter()
    earned: Counter[Member] = Counter()  # a guess at lengths takes no turn from another user
    for participant in participants:
        job, gpus = participant.job, gpu_count(participant.slots or ())
        bid[participant.owner] += gpus
        if gpus and job.profile.total is None and chooses_type_for_good(job):
            earned[participant.owner] += job.request.least
    limits = {}
    for owner, gpus in bid.items():
        held, due = draft.shares.held[owner], draft.shares.due.get(owner, 0)
        above = held // WHOLE_GPU - math.floor(due / WHOLE_GPU)
        below = math.ceil((due - held) / WHOLE_GPU)
        least = max(gpus - max(above, 0), earned[owner]) if len(bid) > 1 else 0
        limits[owner] = max(least, 0), gpus + max(below, 0)
    return limits


def _again_at(draft: Draft, runs: list[Run], is_part: bool) -> float | None:
    """When time alone could change the answer: a run may move, or a wait has grown."""
    now, in_place = draft.now, [run for run in runs if run.job.id not in draft.lifted]
    new = [number for number in draft.placed if draft.job(number).resumable]
    if not draft.uses("moves") or not (runs or new):
        return None
    newest = sorted(draft.queued)[-4 * MOST_WAITING :]
    waiting = [draft.job(n) for n in (*newest, *draft.lifted) if n not in draft.placed]
    slowed = [run for run in in_place if draft.relative_speed(run) < POORLY_PLACED_BELOW]
    times = [draft.preemptible_at(run) for run in (in_place if waiting else slowed)]
    times += [
        now + DRIFT * (now - job.submitted_at + draft.lengths.slowdown_and_left_s(job)[1])
        for job in waiting
    ]
    if (is_part and slowed) or any(waiting or _could_start_better(draft, number) for number in new):
        times.append(now + max(draft.policy.min_run_s, 1))
    soonest = min((at for at in times if at > now), default=None)
    return None if soonest is None else max(soonest, now + _gap_s(draft))
