"""Replay a trace from its first arrival to its last end."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from scheduler.explanations import admission
from scheduler.gpu_shares import WHOLE_GPU, as_gpus
from scheduler.model import Job, Node, Policy, Request, Snapshot
from scheduler.placement.cluster import Cluster, index
from scheduler.placement.options import option_finder
from scheduler.sim.knowledge import AsThePortal, Oracle
from scheduler.sim.model import JobResult, Moment, Result, Rules, SimAttempt, Trace, TraceJob
from scheduler.sim.world import SimJob, World
from scheduler.speeds import Speeds, Tier


def simulate(
    nodes: Sequence[Node],
    trace: Trace,
    policy: Policy,
    rules: Rules,
    progress: Callable[[int, int], None] = lambda finished, total: None,
    watch: Callable[[World], None] = lambda world: None,
) -> Result:
    """`progress` hears of each job that finishes, and `watch` sees the world after each round."""
    empty = Snapshot(tuple(nodes), teams=trace.teams, user_caps=trace.user_caps, users=trace.users)
    world = World(
        replace(empty, history=trace.history.copy()), policy, rules.restart_cost_s, rules.stop_s
    )
    jobs = {job.id: job for job in _runnable(trace, empty, rules)}
    arrivals = sorted(jobs.values(), key=lambda job: (job.arrival_s, job.id), reverse=True)
    knowledge = (Oracle if rules.oracle else AsThePortal)(world, jobs)
    results, timeline, solver = [], [], Counter[str]()
    while arrivals or world.jobs:
        due_at = min(world.next_event_at(), arrivals[-1].arrival_s if arrivals else math.inf)
        if (at := min(due_at, knowledge.next_at())) == math.inf:
            break  # nothing will ever start the jobs that are left
        if finished := world.advance(at):
            results += [
                _result(jobs[sim_job.job.id], sim_job, world.cluster) for sim_job in finished
            ]
            progress(len(results), len(jobs))
        if not knowledge.learn(finished) and at < due_at:
            continue
        while arrivals and arrivals[-1].arrival_s <= at:
            world.submit(knowledge.arrived(arrivals.pop()))
        knowledge.planned(plan := world.schedule())
        watch(world)
        solver["runs"] += plan.solver_runs
        solver["fallbacks"] += plan.solver_fallbacks
        if not plan.stops or rules.stop_s:
            timeline.append(_moment(world))
    return Result(
        policy=policy.name,
        gpus=world.cluster.gpus,
        jobs=tuple(sorted(results, key=lambda result: result.job.id)),
        skipped=trace.skipped + len(trace.jobs) - len(results),
        timeline=tuple(timeline),
        solver_runs=solver["runs"],
        solver_fallbacks=solver["fallbacks"],
    )


def _runnable(trace: Trace, empty: Snapshot, rules: Rules) -> Iterator[TraceJob]:
    ways, packed = option_finder(index(empty.nodes)), {}
    requests: dict[Request, Request] = {}  # equal requests share an object, which compares faster
    for listed in trace.jobs:
        request = listed.request if rules.oracle else _as_its_owner_asks(listed, ways.cluster)
        job = replace(listed, request=requests.setdefault(request, request))
        if rules.ignore_placement:
            if job.speeds not in packed:
                packed[job.speeds] = _packed_everywhere(job.speeds)
            job = replace(job, speeds=packed[job.speeds])
        if options := ways.options(job.request, job.speeds):
            least = min(option.gpus for option in options)
            if not admission.over_cap(Job(job.id, job.team, job.user, job.request), least, empty):
                yield job


def _as_its_owner_asks(job: TraceJob, cluster: Cluster) -> Request:
    """Without the types that it cannot run on. No policy could learn that from a job that hangs."""
    request = job.request
    asked = request.gpu_types or cluster.types
    able = [kind for kind in asked if all(job.speeds.rate(kind, n) for n in request.gpu_counts)]
    return replace(request, gpu_types=frozenset(able)) if 0 < len(able) < len(asked) else request


def _packed_everywhere(speeds: Speeds) -> Speeds:
    packed = [found for found in speeds.measurements if found.tier is Tier.MACHINE]
    return Speeds(replace(found, tier=tier) for found in packed for tier in Tier)


def _moment(world: World) -> Moment:
    held, waiting = (
        {team: as_gpus(amount) for team, amount in by_team.items()}
        for by_team in (world.held_by_team, world.waiting_by_team)
    )
    free_gpus = as_gpus(world.cluster.gpus * WHOLE_GPU - sum(world.held_by_team.values()))
    return Moment(world.now, held, waiting, len(world.queue), free_gpus)


def _result(job: TraceJob, sim_job: SimJob, cluster: Cluster) -> JobResult:
    attempts, communication_s = [], 0.0
    for run, end_s in sim_job.past:
        placement = tuple((slot.node, len(slot.gpus)) for slot in run.slots)
        attempts.append(SimAttempt(run.started_at, end_s, placement, run.slots[0].share))
        if len(run.slots) > 1:
            kind, tier = cluster.types_in(run.slots)[0], cluster.tier(run.slots)
            packed, spread = (job.speeds.rate(kind, run.gpus, at) for at in (Tier.MACHINE, tier))
            communication_s += (end_s - run.started_at) * max(1 - spread / (packed or spread), 0)
    ways = option_finder(cluster)
    return JobResult(
        job=job,
        attempts=tuple(attempts),
        alone_s=job.work / ways.best_rate(job.request, job.speeds),
        expected_s=job.work / ways.typical_rate(job.request, job.speeds),
        communication_s=communication_s,
    )
