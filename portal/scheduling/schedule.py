"""The tick's last step: read a snapshot, decide, recheck the plan, and store it."""

import logging
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace
from datetime import datetime, timedelta
from typing import Any

from django.db import transaction
from django.db.models import Count, Model, Q, QuerySet

from agents.protocol.slurm_syntax import hostranges
from portal.backends import base as backends
from portal.backends.base import Queued, Start
from portal.cluster import queries as inventory
from portal.cluster.models import Node
from portal.core import outages
from portal.core.prepared import insert_all, prepared
from portal.jobs import former_members
from portal.jobs.models import PLACED, Attempt, Job, State, Worker
from portal.jobs.secrets import waiting as waiting_for_secrets
from portal.jobs.transitions import locked_jobs, move
from portal.monitoring.speeds import recording
from portal.monitoring.telemetry.usage import decayed_usage
from portal.people.models import Team, User
from portal.scheduling import active, lock, pool_queues, reasons, snapshot
from portal.scheduling.bookings import queries as bookings
from portal.scheduling.evict import preempt
from portal.scheduling.models import SchedulerMemory
from scheduler import invariants, pools
from scheduler.cycle import decide
from scheduler.gpu_shares import WHOLE_GPU
from scheduler.model import Memory, Placement, Plan, Policy, Reason, Snapshot
from scheduler.placement.cluster import index
from scheduler.speeds import Profile

logger = logging.getLogger(__name__)

PARK_FOR = timedelta(minutes=5)
PARKED = Reason(
    "parked",
    "The scheduler failed on this job and tries it again in 5 minutes. The server's log says why.",
)
STARTS_AT_ONCE = 200
_waiting_reasons = reasons.WaitingReasons()


def schedule(now: datetime, queued: Mapping[int, Queued]) -> set[int]:
    """`queued` wait in pools. Returns the nodes that have something new to do."""
    if not (queued or _any_to_schedule(now)):
        return set()
    policy = snapshot.policy()
    # Deciding happens outside the transaction, so a slow round holds up no submission.
    # Only this tick can take resources meanwhile; caps and cancels are checked again under locks.
    nodes = inventory.current_nodes()
    state, unreadable = snapshot.load(nodes, now, decayed_usage(now, policy))
    plan, throwing = _decide_despite_bad_jobs(state, policy)
    withdrawn: list[int] = []
    if any(node.pool for node in state.nodes) and not throwing:
        plan = pools.with_queued_starts(state, plan, policy, queued)
        withdrawn = pools.to_withdraw(state, plan, queued, pool_queues.WITHDRAW_AFTER_S)
        state = pools.without_outside(state)
    with transaction.atomic():
        touched = _apply(plan, state, nodes, now) if plan.starts or plan.stops else set()
        touched |= pool_queues.withdraw(withdrawn)
        _waiting_reasons.store(plan)
        _park([*unreadable, *throwing], now)
        if plan.memory != state.memory or plan.solver_runs:
            SchedulerMemory.write(plan.memory, plan.solver_runs, plan.solver_fallbacks)
    return touched


def _decide_despite_bad_jobs(state: Snapshot, policy: Policy) -> tuple[Plan, list[int]]:
    try:
        return decide(state, policy), []
    except Exception:
        logger.exception("The scheduler failed; looking for the jobs that cause it")
    # Without its memory, and with nothing to move, only queued jobs are left to blame.
    fixed = (
        replace(run.job, resumable=False, interruptible=False, profile=Profile())
        for run in state.running
    )
    running = tuple(replace(run, job=job) for run, job in zip(state.running, fixed, strict=True))
    state = replace(state, running=running, memory=Memory())
    throwing = _throwing(state, policy)
    queue = tuple(job for job in state.queue if job.id not in throwing)
    return decide(replace(state, queue=queue), policy), throwing


def _throwing(state: Snapshot, policy: Policy) -> list[int]:
    """By halving the queue."""
    try:
        decide(state, policy)
    except Exception:
        if len(state.queue) <= 1:
            return [job.id for job in state.queue]
        halves = state.queue[::2], state.queue[1::2]
        return [job for half in halves for job in _throwing(replace(state, queue=half), policy)]
    return []


def _with_locked_caps(state: Snapshot, plan: Plan, now: datetime) -> Snapshot:
    """An admin who lowers a cap now either comes before these starts, or waits for them."""
    starting = {start.job for start in plan.starts}
    jobs = [job for job in state.queue if job.id in starting]
    owners = _locked_users(list({job.user for job in jobs}))
    capped = {
        t.name: replace(state.team(t.name), max_gpus=t.max_gpus, max_by_type=t.max_by_type)
        for t in _locked_teams(list({job.team for job in jobs}))
    }
    return replace(
        state,
        teams={**state.teams, **capped},
        user_caps={u.username: u.max_gpus for u in owners if u.max_gpus is not None},
        users={
            u.username: replace(state.user(u.username), max_by_type=u.max_by_type) for u in owners
        },
        windows=bookings.windows(now) if jobs else (),
    )


def _with_current_sharing(state: Snapshot, plan: Plan) -> Snapshot:
    """An admin may have changed it during the round. No lock is needed: a change stops no job."""
    names = {slot.node for start in plan.starts for slot in start.slots if slot.share < WHOLE_GPU}
    stored = dict(_sharing_of(list(names))) if names else {}
    changed = {
        node.name: replace(node, sharing=stored[node.name])
        for node in (state.nodes if stored else ())
        if stored.get(node.name, node.sharing) != node.sharing
    }
    if not changed:
        return state
    return replace(state, nodes=tuple(changed.get(node.name, node) for node in state.nodes))


def _apply(plan: Plan, state: Snapshot, nodes: list[Node], now: datetime) -> set[int]:
    by_name = {node.name: node for node in nodes}
    current = _with_current_sharing(_with_locked_caps(state, plan, now), plan)
    refused = invariants.violations(current, plan)
    if left_over := former_members.among([start.job for start in plan.starts]):
        refused |= dict.fromkeys(left_over, "its owner has just been deactivated or left its team")
    for job, problem in refused.items():
        logger.warning("The plan for job %s is not carried out: %s", job, problem)
    allowed = [start for start in plan.starts if start.job not in refused]
    for at in range(0, len(allowed), STARTS_AT_ONCE):
        _start(allowed[at : at + STARTS_AT_ONCE], by_name, state, now)
    touched = {by_name[slot.node].pk for start in allowed for slot in start.slots}
    gainers = [stop.for_job for stop in plan.stops if stop.for_job != stop.job]
    changed = _changed_since(state, locked_jobs(gainers)) if gainers else set()
    for stop in plan.stops:
        if stop.job not in refused and stop.for_job not in changed:
            touched.update(preempt(stop.job, stop.text, now))
    return touched


def _changed_since(state: Snapshot, locked: Collection[Job]) -> set[int]:
    """Those of its queue that were cancelled, held or edited while the plan was made."""
    planned = {job.id: job.revision for job in state.queue}
    return {
        job.pk
        for job in locked
        if job.pk in planned
        and (
            job.state not in (State.QUEUED, State.STARTING)
            or job.hold
            or job.revision != planned[job.pk]
        )
    }


def _start(batch: list[Placement], nodes: dict[str, Node], state: Snapshot, now: datetime) -> None:
    try:
        with transaction.atomic():
            _store_starts(batch, nodes, state, now)
    except Exception as error:
        lock.raise_if_lost()
        if outages.is_the_databases_own(error):  # so no job is parked for it
            raise
        if len(batch) == 1:
            logger.exception("Could not start job %s", batch[0].job)
            return _park([batch[0].job], now)
        for start in batch:
            _start([start], nodes, state, now)
    return None


def _store_starts(
    placements: list[Placement], nodes: dict[str, Node], state: Snapshot, now: datetime
) -> None:
    """As attempts, workers, and the rows that their back ends add, all in a few statements."""
    pks = [placement.job for placement in placements]
    jobs, earlier = {job.pk: job for job in locked_jobs(pks)}, dict(_attempts_so_far(pks))
    by_backend: dict[str, list[Start]] = defaultdict(list)
    changed = _changed_since(state, jobs.values())
    for placement in placements:
        is_as_planned = (job := jobs[placement.job]).state == State.QUEUED and job.pk not in changed
        if is_as_planned and not waiting_for_secrets.hold_if_missing(job):
            start = _new_attempt(job, earlier.get(job.pk, 0) + 1, placement, nodes, now)
            by_backend[start.workers[0].node.backend].append(start)
    rows: dict[type[Model], list[Model]] = defaultdict(list)  # a table follows those it refers to
    for starts in by_backend.values():
        backend = backends.of(starts[0].workers[0].node)
        for start, started in zip(starts, backend.start(starts, state), strict=True):
            attempt, hosts = start.attempt, [worker.node for worker in start.workers]
            speed = recording.new_attempt_speed(
                attempt, attempt.job.workload, start.placement.slots, hosts, index(state.nodes)
            )
            move(attempt.job, State.STARTING, started.reason, now, not_before=None)
            for row in (attempt, speed, *start.workers, *started.rows):
                rows[type(row)].append(row)
    for table, new in rows.items():
        insert_all(table, new)


def _new_attempt(
    job: Job, number: int, placement: Placement, nodes: dict[str, Node], now: datetime
) -> Start:
    attempt = Attempt(job=job, number=number, placed_at=now)
    if job.resources.is_slurm_script:  # Slurm ranks a job's nodes by their names
        slots = sorted(placement.slots, key=lambda slot: hostranges.order(slot.node))
        placement = replace(placement, slots=tuple(slots))
    workers = [
        Worker(attempt=attempt, node=nodes[s.node], rank=rank, cpus=s.cpus, memory_mib=s.memory_mib)
        for rank, s in enumerate(placement.slots)
    ]
    # No two open attempts may share these, so a back end that sets none gets unique ones.
    attempt.master_address, attempt.master_port = f"{workers[0].node.backend}:{job.pk}", 0
    return Start(attempt, workers, placement)


def _park(jobs: Collection[int], now: datetime) -> None:
    reasons.explain(jobs, PARKED, not_before=now + PARK_FOR)


@prepared
def _any_to_schedule(now: datetime) -> QuerySet[Job, int]:
    """Without the ordering, PostgreSQL would scan the finished jobs for a first match."""
    movable = Q(state=State.RUNNING, stored_resources__resumable=True)
    return (
        Job.objects.filter(active.is_due(now) | movable)
        .filter(state__in=(State.QUEUED, *PLACED))
        .order_by("state")
        .values_list("pk", flat=True)[:1]
    )


@prepared
def _attempts_so_far(jobs: list[int]) -> QuerySet[Attempt, tuple[int, int]]:
    return Attempt.objects.filter(job__in=jobs).order_by().values_list("job").annotate(Count("pk"))


@prepared
def _sharing_of(names: list[str]) -> QuerySet[Node, Any]:
    return Node.objects.filter(name__in=names).values_list("name", "sharing")


@prepared
def _locked_users(names: list[str]) -> QuerySet[User]:
    return User.objects.filter(username__in=names).select_for_update(no_key=True)


@prepared
def _locked_teams(names: list[str]) -> QuerySet[Team]:
    return Team.objects.filter(name__in=names).select_for_update(no_key=True)
