"""Find a node that fails job after job. Somebody's bug must not take a good node out."""

from datetime import datetime, timedelta
from itertools import takewhile
from statistics import fmean

from django.db.models import Q

from portal.cluster.models import Node
from portal.jobs.models import Attempt, Job, Outcome, Worker
from portal.monitoring.health import faults

IN_A_ROW = 5
QUICK = timedelta(minutes=5)
MANY_OWNERS = 3  # with fewer, only the same work elsewhere is a fair comparison
LEAST_GOOD_ELSEWHERE = 3
MOST_BAD_ELSEWHERE = 0.1
USUAL_OVER, USUAL_AMONG = timedelta(days=1), 1000  # the attempts that show how many usually fail
MOST_CHANCE = 1e-7  # of such a streak on a sound node
_BAD = (Outcome.FAILED, Outcome.LAUNCH_FAILED)
_OWN_FAULT = ("gpu_memory", "host_memory")
# How launch errors begin that a wrong image, folder, interpreter or snapshot brings about.
_MAYBE_OWN_FAULT = (
    *("Its container did not start", "The working folder", "Cannot use the working folder"),
    *("Cannot run", "Cannot write the output file", "Cannot fetch the job's snapshot"),
    *("Cannot fetch the files of its earlier attempt", "Cannot take over the files"),
)
LOOKED_AT = 100


def check(now: datetime) -> None:
    lately = Attempt.objects.filter(is_pruned=False, ended_at__gt=now - QUICK, outcome__in=_BAD)
    nodes = Node.objects.filter(pk__in=lately.values("workers__node"), fault="", retired_at=None)
    for node in nodes.filter(pool=""):  # a pool's scheduler watches over its own nodes
        streak = _streak(node)
        if _is_no_chance(node, streak, now) and _works_elsewhere(node, streak[:IN_A_ROW], now):
            jobs = ", ".join(str(attempt.job_id) for attempt in reversed(streak))
            faults.take_out(node, f"Jobs {jobs} failed on it in a row, while others ran elsewhere.")


def _streak(node: Node) -> list[Attempt]:
    ended = Worker.objects.filter(node=node, attempt__outcome__in=(*_BAD, Outcome.SUCCEEDED))
    ended = ended.exclude(cause__in=(*_OWN_FAULT, "stopped"))
    # Many people's first try ends on a tool that they have not installed.
    tools = ended.filter(attempt__job__stored_resources__interactive=True)
    ended = ended.exclude(pk__in=tools.values("pk"))
    if node.resumed_at:
        ended = ended.filter(attempt__placed_at__gt=node.resumed_at)
    latest = ended.select_related("attempt__job").order_by("-pk")[:LOOKED_AT]
    telling = (worker.attempt for worker in latest if not _may_be_its_owners_fault(worker))
    return list(takewhile(_failed_quickly, telling))


def _is_no_chance(node: Node, streak: list[Attempt], now: datetime) -> bool:
    """Where one job in five fails, a sound node sees five in a row once in 3,000 jobs."""
    if len(streak) < IN_A_ROW:
        return False
    lately = Attempt.objects.filter(is_pruned=False, ended_at__gt=now - USUAL_OVER)
    elsewhere = lately.filter(outcome__in=(*_BAD, Outcome.SUCCEEDED)).exclude(workers__node=node)
    failed = [*map(_failed_quickly, elsewhere.order_by("-ended_at")[:USUAL_AMONG])]
    return fmean(failed or [0]) ** len(streak) < MOST_CHANCE


def _may_be_its_owners_fault(worker: Worker) -> bool:
    """A full disk can fail a pull too. That shows once the same job has started on another node."""
    if worker.cause != "launch_error" or not worker.detail.startswith(_MAYBE_OWN_FAULT):
        return False
    job = worker.attempt.job
    alike = job.owner.jobs.filter(workload=job.workload).order_by("-pk")[:LOOKED_AT]
    launched = Worker.objects.filter(attempt__job__in=list(alike.values_list("pk", flat=True)))
    launched = launched.filter(cause="exit").exclude(node=worker.node_id)
    others = Job.objects.filter(pk__in=launched.values("attempt__job")).select_related("parent")
    return not any(_set_up(other) == _set_up(job) for other in others)


def _set_up(job: Job) -> tuple[object, ...]:
    asked = job.payload
    return asked.command, asked.script, asked.image, asked.workdir, asked.snapshot, asked.sbatch


def _works_elsewhere(node: Node, streak: list[Attempt], now: datetime) -> bool:
    began = streak[-1].placed_at
    others = Attempt.objects.filter(Q(ended_at=None) | Q(ended_at__gt=began), is_pruned=False)
    if len({attempt.job.owner_id for attempt in streak}) < MANY_OWNERS:
        workloads = {attempt.job.workload for attempt in streak}
        others = others.filter(job__workload__in=workloads, placed_at__gt=began - QUICK)
    latest = list(others.exclude(workers__node=node).order_by("-pk")[:200])
    good = sum(
        attempt.outcome == Outcome.SUCCEEDED
        or (attempt.ended_at or now) - attempt.placed_at > QUICK
        for attempt in latest
    )
    bad = sum(map(_failed_quickly, latest))
    return good >= LEAST_GOOD_ELSEWHERE and bad <= MOST_BAD_ELSEWHERE * (good + bad)


def _failed_quickly(attempt: Attempt) -> bool:
    ended_at = attempt.ended_at or attempt.placed_at
    return attempt.outcome in _BAD and ended_at - attempt.placed_at <= QUICK
