"""/metrics for Prometheus. Read from the database at each scrape, so every process agrees."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from datetime import datetime, timedelta
from statistics import fmean
from typing import Any

from django.db.models import Count, F, Min, Q
from django.http import HttpResponse
from django.utils import timezone
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from rest_framework.authentication import SessionAuthentication
from rest_framework.request import Request
from rest_framework.views import APIView

from portal.api.authentication import MetricsAuthentication
from portal.cluster.models import NodeState
from portal.jobs.models import PLACED, Attempt, Hold, Job, State
from portal.people.models import Team
from portal.reports import overview, shared_overview
from portal.scheduling.models import SchedulerMemory, TickStatus
from scheduler.gpu_shares import as_gpus

RECENT = timedelta(hours=1)
QUANTILES = (0.5, 0.9, 0.99)


class MetricsView(APIView):
    """It tells nothing that a member cannot see on the pages."""

    authentication_classes = (MetricsAuthentication, SessionAuthentication)
    schema = None

    def get(self, request: Request) -> HttpResponse:
        return HttpResponse(generate_latest(Cluster()), CONTENT_TYPE_PLAIN_0_0_4)


class Cluster(Collector):
    def collect(self) -> Iterator[Metric]:
        now, teams, cluster = timezone.now(), list(Team.objects.all()), shared_overview.current()
        yield from _queue(teams, now)
        yield from _waits(now)
        yield from _gpus(teams, cluster)
        yield from _fragmentation(cluster)
        yield from _scheduler(now)


def _queue(teams: list[Team], now: datetime) -> Iterator[Metric]:
    jobs = Job.objects.filter(is_sweep=False, state__in=(State.QUEUED, *PLACED)).order_by()
    is_waiting = Q(state=State.QUEUED, hold=Hold.NONE, started_at=None)
    rows = jobs.values_list("team", "state").annotate(
        number=Count("*"), since=Min("submitted_at", filter=is_waiting)
    )
    counts = {(team, state): count for team, state, count, _ in rows}
    yield _gauge(
        "jobs",
        "Jobs that have not ended. A sweep's tasks count one each.",
        ("team", "state"),
        {(t.name, s): counts.get((t.pk, s), 0) for t in teams for s in (State.QUEUED, *PLACED)},
    )
    oldest = {team: since for team, _, _, since in rows if since}
    yield _gauge(
        "oldest_wait_seconds",
        "Age of the oldest job that has never started and waits for no other job.",
        ("team",),
        {(team.name,): (now - oldest.get(team.pk, now)).total_seconds() for team in teams},
    )


def _waits(now: datetime) -> Iterator[Metric]:
    lately = Q(ended_at=None) | Q(ended_at__gt=now - RECENT, is_pruned=False)  # these have indexes
    jobs = Job.objects.filter(pk__in=Attempt.objects.filter(lately).values("job"))
    started = jobs.filter(started_at__gt=now - RECENT).order_by()
    waits = sorted(started.values_list(F("started_at") - F("submitted_at"), flat=True))
    chosen = {q: waits[math.ceil(q * len(waits)) - 1] for q in QUANTILES if waits}
    yield _gauge(
        "recent_wait_seconds",
        "From submission to first start, over the jobs that started in the last hour.",
        ("percentile",),
        {(f"{q * 100:g}",): max(wait.total_seconds(), 0) for q, wait in chosen.items()},
    )


def _gpus(teams: list[Team], cluster: overview.Overview) -> Iterator[Metric]:
    states = Counter({(kind.type, s): 0 for kind in cluster.types for s in ("free", "held")})
    states.update((gpu.type, gpu.state) for gpu in cluster.gpus)
    yield _gauge("gpus", "GPUs by type and state.", ("type", "state"), states)
    shared = {(kind.type,): kind.shared for kind in cluster.types}
    yield _gauge("shared_gpus", "Of the held GPUs, those held in shares.", ("type",), shared)
    left = {(kind.type,): as_gpus(kind.free_in_shared) for kind in cluster.types}
    yield _gauge("free_in_shared_gpus", "What new jobs could get of those.", ("type",), left)
    loads = defaultdict(list)
    for gpu in cluster.gpus:
        if gpu.state == "held" and (load := cluster.utilization(gpu)) is not None:
            loads[gpu.type,].append(load / 100)
    means = {kind: fmean(values) for kind, values in loads.items()}
    yield _gauge("held_gpu_utilization_ratio", "Mean over the held GPUs.", ("type",), means)
    by_team = {(team.name,): as_gpus(cluster.held_by.team[team.name]) for team in teams}
    yield _gauge("team_held_gpus", "GPUs that the team's jobs hold.", ("team",), by_team)
    by_team = {(team.name,): team.for_scheduler().guarantee for team in teams}
    yield _gauge("team_guaranteed_gpus", "The team's guarantee.", ("team",), by_team)
    nodes = Counter({(state.value,): 0 for state in (NodeState.ONLINE, NodeState.SILENT)})
    nodes.update((node.state,) for node in cluster.nodes)
    yield _gauge("nodes", "Nodes that are not retired.", ("state",), nodes)


def _fragmentation(cluster: overview.Overview) -> Iterator[Metric]:
    stranded = {(cause,): count for cause, count in cluster.stranded.items()}
    yield _gauge("stranded_gpus", "Free GPUs that no waiting job can use.", ("cause",), stranded)
    slivers = {(cause,): as_gpus(share) for cause, share in cluster.in_slivers.items()}
    text = "The free parts of shared GPUs that no waiting job can use, added up."
    yield _gauge("sliver_gpus", text, ("cause",), slivers)
    largest = {(kind.type, "one_node"): kind.largest_on_one_node for kind in cluster.types}
    largest |= {(kind.type, "spread"): kind.largest_spread for kind in cluster.types}
    yield _gauge(
        "largest_job_gpus", "The largest job that could start now.", ("type", "shape"), largest
    )


def _scheduler(now: datetime) -> Iterator[Metric]:
    status = TickStatus.objects.first()
    age = max((now - status.ticked_at).total_seconds(), 0) if status else math.inf
    yield _gauge("tick_age_seconds", "Since the scheduler last noted a tick.", (), {(): age})
    memory = SchedulerMemory.objects.defer("stored").first() or SchedulerMemory()
    yield CounterMetricFamily("gpuyard_solver_runs", "Runs of the solver.", memory.solver_runs)
    yield CounterMetricFamily(
        "gpuyard_solver_fallbacks", "Those that failed or timed out.", memory.solver_fallbacks
    )


def _gauge(name: str, text: str, labels: tuple[str, ...], values: Mapping[Any, float]) -> Metric:
    family = GaugeMetricFamily(f"gpuyard_{name}", text, labels=labels)
    for key, value in values.items():
        family.add_metric([str(part) for part in key], value)
    return family
