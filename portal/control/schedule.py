"""The second half of a tick: snapshot, decide, recheck, apply."""

import logging
from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace
from datetime import datetime, timedelta
from itertools import islice

from django.db import transaction

from portal.accounts.models import Team, User
from portal.control import rendezvous, snapshot
from portal.control.models import SchedulerMemory
from portal.inventory import queries as inventory
from portal.inventory.models import Node
from portal.jobs.models import Attempt, GpuClaim, Job, State, Worker
from portal.jobs.transitions import move
from portal.reservations import queries as reservations
from portal.speeds import recording
from portal.telemetry.usage import decayed_usage
from scheduler import invariants, words
from scheduler.cluster import Cluster, index
from scheduler.cycle import decide
from scheduler.model import Memory, Placement, Plan, Policy, Reason, Snapshot, gpu_count
from scheduler.speeds import Profile

logger = logging.getLogger(__name__)

PARK_FOR = timedelta(minutes=5)
PARKED = Reason(
    "parked",
    "The scheduler failed on this job and tries it again in 5 minutes. The server's log says why.",
)
BATCH = 500
STEP_PORT_SEED = 5000  # away from the next jobs' rendezvous ports


def schedule(now: datetime) -> set[int]:
    """Returns the nodes that have something new to do."""
    movable = Job.objects.filter(state=State.RUNNING, stored_resources__resumable=True)
    if not snapshot.due_jobs(now).exists() and not movable.exists():
        return set()
    policy = snapshot.policy()
    # Deciding happens outside the transaction, so a slow round holds up no submission.
    # Only this tick can take resources meanwhile; caps and cancels are checked again under locks.
    nodes = inventory.current_nodes()
    state, unreadable = snapshot.load(nodes, now, decayed_usage(now, policy))
    plan, throwing = _decide_despite_bad_jobs(state, policy)
    with transaction.atomic():
        touched = _apply(plan, _with_locked_caps(state, plan, now), nodes, now)
        _park([*unreadable, *throwing], now)
        _write_reasons(plan, now)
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
    users = User.objects.filter(username__in={job.user for job in jobs})
    teams = Team.objects.filter(name__in={job.team for job in jobs})
    owners = list(users.select_for_update(no_key=True))
    capped = {
        t.name: replace(state.team(t.name), max_gpus=t.max_gpus, max_by_type=t.max_by_type)
        for t in teams.select_for_update(no_key=True)
    }
    return replace(
        state,
        teams={**state.teams, **capped},
        user_caps={u.username: u.max_gpus for u in owners if u.max_gpus is not None},
        users={
            u.username: replace(state.user(u.username), max_by_type=u.max_by_type) for u in owners
        },
        windows=reservations.windows(now) if jobs else (),
    )


def _apply(plan: Plan, state: Snapshot, nodes: list[Node], now: datetime) -> set[int]:
    by_name = {node.name: node for node in nodes}
    refused = invariants.violations(state, plan)
    for job, problem in refused.items():
        logger.warning("The plan for job %s is not carried out: %s", job, problem)
    touched: set[int] = set()
    for start in plan.starts:
        if start.job in refused:
            continue
        hosts = [by_name[slot.node] for slot in start.slots]
        try:
            with transaction.atomic():
                _start(start, hosts, index(state.nodes), now)
            touched.update(host.pk for host in hosts)
        except Exception:
            logger.exception("Could not start job %s", start.job)
            _park([start.job], now)
    for stop in plan.stops:
        if stop.job not in refused:
            touched.update(preempt(stop.job, stop.text, now))
    return touched


def preempt(pk: int, why: str, now: datetime) -> list[int]:
    """Returns the nodes that must signal it."""
    job = Job.objects.select_for_update(no_key=True).defer("stored_payload").get(pk=pk)
    if job.state not in (State.STARTING, State.RUNNING):
        return []  # cancelled meanwhile
    move(job, State.STOPPING, Reason("preempted", why), now)
    job.attempts.filter(ended_at=None).update(stop_requested_at=now, preempted_because=why)
    workers = Worker.objects.filter(attempt__job=job, ended_at=None)
    return list(workers.values_list("node", flat=True))


def _start(start: Placement, hosts: list[Node], cluster: Cluster, now: datetime) -> None:
    job = Job.objects.defer("stored_payload").get(pk=start.job)
    job.state = State.QUEUED
    where = ", ".join(host.name for host in hosts)
    reason = Reason(
        "starting", f"Placed on {where} with {words.count(gpu_count(start.slots), 'GPU')}."
    )
    if not move(job, State.STARTING, reason, now, not_before=None):
        return  # cancelled meanwhile
    attempt = Attempt.objects.create(
        job=job,
        number=job.attempts.count() + 1,
        master_address=rendezvous.address_of(hosts[0], hosts),
        master_port=rendezvous.lease(hosts[0], seed=start.job),
        placed_at=now,
    )
    recording.placed(attempt, job.workload, start.slots, hosts, cluster)
    for rank, (slot, host) in enumerate(zip(start.slots, hosts, strict=True)):
        serves_srun = rank and job.resources.is_slurm_script
        worker = Worker.objects.create(
            attempt=attempt,
            node=host,
            rank=rank,
            cpus=slot.cpus,
            memory_mib=slot.memory_mib,
            step_port=rendezvous.lease(host, start.job + STEP_PORT_SEED) if serves_srun else None,
        )
        GpuClaim.objects.bulk_create(
            GpuClaim(worker=worker, gpu=gpu, started_at=now)
            for gpu in host.gpus.all()
            if gpu.uuid in slot.gpus
        )


def _park(jobs: Collection[int], now: datetime) -> None:
    _explain(jobs, PARKED, not_before=now + PARK_FOR)


def _write_reasons(plan: Plan, now: datetime) -> None:
    changed = defaultdict(list)
    for job, text in snapshot.due_jobs(now).values_list("pk", "reason_text"):
        if (reason := plan.waiting.get(job)) and reason.text != text:
            changed[reason].append(job)
    for reason, jobs in changed.items():
        _explain(jobs, reason)


def _explain(jobs: Collection[int], reason: Reason, **changes: object) -> None:
    remaining = iter(jobs)
    while batch := list(islice(remaining, BATCH)):
        Job.objects.filter(pk__in=batch, state=State.QUEUED).update(
            reason_code=reason.code, reason_text=reason.text, reason_detail="", **changes
        )
