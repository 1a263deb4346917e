"""Run a queued plan's search in a process of its own, and store its progress and result."""

import json
import logging
import os
import select
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from datetime import timedelta
from typing import IO, Any

from django.db.models import Q, QuerySet
from django.utils import timezone

from gpuyard.planner import hardware, job_messages
from gpuyard.planner.errors import PlanError
from gpuyard.planner.graphs import graph as graphs
from gpuyard.planner.options import Options
from gpuyard.planner.plan import shape_of
from portal.core.prepared import prepared
from portal.jobs import logs
from portal.jobs import queries as job_queries
from portal.jobs.models import ENDED, Job, State
from portal.plans import cluster, corrections
from portal.plans.models import UNFINISHED, Plan, PlanState

logger = logging.getLogger(__name__)

SILENT_AFTER = timedelta(seconds=20)
MAX_TRIES = 2
OVERTIME_S = 180  # past the time limit: for the comparisons, and for a busy machine
TAIL_BYTES = 4 << 20
WRITE_EVERY_S = 0.5
ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}


def claim() -> Plan | None:
    """Take the oldest due plan of a user who has no search under way. A silent one is due again."""
    if not _any_unfinished():  # it is asked every second
        return None
    now = timezone.now()
    alive = Q(state=PlanState.SEARCHING, heard_at__gt=now - SILENT_AFTER)
    waits = Q(state=PlanState.PROFILING, profile_job__isnull=False) & ~Q(
        profile_job__state__in=ENDED
    )
    due = Plan.objects.filter(state__in=UNFINISHED).exclude(alive).exclude(waits)
    due = due.exclude(owner__in=Plan.objects.filter(alive).values("owner"))
    for pk, tries in due.order_by("pk").values_list("pk", "tries")[:1]:
        changes = {"state": PlanState.SEARCHING, "tries": tries + 1, "heard_at": now, "progress": 0}
        if Plan.objects.filter(pk=pk, tries=tries, state__in=UNFINISHED).update(**changes):
            return Plan.objects.filter(pk=pk).first()
    return None


@prepared
def _any_unfinished() -> QuerySet[Plan, int]:
    return Plan.objects.filter(state__in=UNFINISHED).order_by().values_list("pk", flat=True)[:1]


def carry_out(plan: Plan) -> None:
    try:
        if plan.tries > MAX_TRIES:
            raise PlanError("The search was interrupted twice. Plan it again.")
        if plan.graph is None:
            plan.graph = _profiled(plan.profile_job)
            _write(plan, graph=plan.graph)
        _search(plan)
    except PlanError as error:
        _write(plan, state=PlanState.FAILED, error=str(error))


def _write(plan: Plan, **changes: Any) -> bool:
    """Store changes. False once the plan is deleted, or another worker has taken it over."""
    own = Plan.objects.filter(pk=plan.pk, tries=plan.tries, state=PlanState.SEARCHING)
    return bool(own.update(heard_at=timezone.now(), **changes))


def _profiled(job: Job | None) -> dict[str, Any]:
    worker = job and job_queries.find_worker(job, None, 0)
    lines = _tail(worker.key).splitlines() if worker else []
    if job and job.state == State.SUCCEEDED:
        for line in reversed(lines):
            if line.startswith(job_messages.GRAPH_MARK):
                return graphs.from_json(
                    job_messages.unpack(line.removeprefix(job_messages.GRAPH_MARK))
                ).to_json()
    last = [line.replace("\0", "")[:1000] for line in lines if line.strip()][-1:]
    raise PlanError(" ".join(["Profiling gave no graph.", job.reason_text if job else "", *last]))


def _tail(worker_key: str) -> str:
    log, tail = logs.log_of(worker_key), b""
    offset = max(log.end() - TAIL_BYTES, 0)
    while (found := log.read(offset, TAIL_BYTES))[1]:
        offset, tail = found[0] + len(found[1]), tail + found[1]
    return tail.decode(errors="replace")


def _search(plan: Plan) -> None:
    if not (gpus := hardware.corrected(cluster.gpus(), corrections.of(plan))):
        raise PlanError("The cluster has no GPUs to plan for.")
    request = {"graph": plan.graph, "options": plan.options, "cluster": [vars(gpu) for gpu in gpus]}
    limit_s = Options.of(plan.options).longest_search_s + OVERTIME_S
    with tempfile.TemporaryFile("w+") as given:
        json.dump(request, given)
        given.seek(0)
        # -P: nothing is imported from the current folder.
        command = [sys.executable, "-P", "-m", "gpuyard.planner.worker"]
        with subprocess.Popen(
            command, stdin=given, stdout=subprocess.PIPE, env=os.environ | ONE_THREAD
        ) as process:
            try:
                assert process.stdout
                _follow(plan, _news(process.stdout, time.monotonic() + limit_s))
            finally:
                process.kill()


def _follow(plan: Plan, all_news: Iterator[dict[str, Any]]) -> None:
    for news in all_news:
        if "error" in news:
            raise PlanError(news["error"])
        if result := news.get("result"):
            summary = f"{shape_of(result)}, on {result['hardware']}"[:200]
            done = {"progress": 1, "best_ms": result["predicted_ms"], "summary": summary}
            _write(plan, state=PlanState.READY, result=result, **done)
            return
        if not _write(plan, **news):
            return
    logger.error("The search for plan %s ended without a result", plan.pk)
    raise PlanError("The search ended without a result. The portal's log has the cause.")


def _news(output: IO[bytes], deadline: float) -> Iterator[dict[str, Any]]:
    """The search's latest message, at every interval. It is empty if there was none."""
    unread = b""
    while time.monotonic() < deadline:
        pause_until, lines = time.monotonic() + WRITE_EVERY_S, list[bytes]()
        piece = b"-"
        while piece and select.select([output], [], [], max(pause_until - time.monotonic(), 0))[0]:
            piece = os.read(output.fileno(), 1 << 20)
            *whole, unread = (unread + piece).split(b"\n")
            lines += whole
        yield json.loads(lines[-1]) if lines else {}
        if not piece:
            return
    raise PlanError("The search ran far past its time limit. Try fewer GPUs or a smaller graph.")
