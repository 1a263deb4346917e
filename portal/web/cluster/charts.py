"""Data for the Plotly charts, and Plotly itself."""

import gzip
import re
import time
from dataclasses import replace
from functools import cache
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from django.core.cache import caches
from django.http import HttpResponse, JsonResponse
from django.shortcuts import get_object_or_404
from django.views.decorators.cache import cache_control
from django.views.decorators.vary import vary_on_headers

from portal.cluster.models import Gpu, Node
from portal.jobs.models import GpuClaim, Job
from portal.monitoring.telemetry import history, live
from portal.web.common import SignedIn

PERIODS_S = {"1h": 3600, "24h": 86400, "7d": 7 * 86400, "30d": 30 * 86400, "1y": 365 * 86400}
CLUSTER_LINES = (
    ("gpus", "held", "Held"),
    ("gpus", "stranded", "Stranded"),
    ("gpus", "gpus", "Installed"),
    ("utilization", "utilization", "Mean of all GPUs"),
    ("jobs", "queued_jobs", "Waiting"),
)
OF_A_SHARE = "utilization", "memory_used_mib"  # power and heat are also its neighbours'
PLOTLY_VERSION = version("plotly")

Line = dict[str, Any]


def cluster(request: SignedIn) -> HttpResponse:
    """The dashboard's chart. It is cached, since every open dashboard polls it."""

    def draw() -> bytes:
        points = _period(request, history.CLUSTER)
        lines = [
            _line(chart, label, points, history.CLUSTER, metric)
            for chart, metric, label in CLUSTER_LINES
        ]
        return JsonResponse({"lines": lines}).content

    key = f"cluster-chart:{PERIODS_S.get(request.GET.get('period', ''), 3600)}"
    drawn = caches["default"].get_or_set(key, draw, history.STEP_S)
    return HttpResponse(drawn, content_type="application/json")


def node(request: SignedIn, name: str) -> HttpResponse:
    found = get_object_or_404(Node, name=name)
    points = _period(request, history.node_source(found.pk))
    gpus = found.gpus.filter(removed=False)
    return JsonResponse(
        {"lines": [line for gpu in gpus for line in _gpu_lines(gpu, "GPU", points)]}
    )


def job(request: SignedIn, pk: int) -> HttpResponse:
    """A job's chart: only its own GPUs, and only while it held them."""
    claims = GpuClaim.objects.filter(worker__attempt__job=get_object_or_404(Job, pk=pk))
    now = time.time()
    by_worker: dict[int, list[history.Point]] = {}
    by_gpu: dict[Gpu, list[history.Point]] = {}
    names = {}
    for claim in claims.select_related("gpu", "worker__node"):
        worker = claim.worker
        if worker.pk not in by_worker:
            start, end = (
                claim.started_at.timestamp(),
                claim.ended_at.timestamp() if claim.ended_at else now,
            )
            by_worker[worker.pk] = history.between(
                history.node_source(worker.node_id), start, end, now
            )
        points = by_worker[worker.pk]
        by_gpu.setdefault(claim.gpu, []).extend(
            _own_part(points, claim) if claim.is_shared else points
        )
        names[claim.gpu] = f"{worker.node} GPU"
    lines = [line for gpu, points in by_gpu.items() for line in _gpu_lines(gpu, names[gpu], points)]
    return JsonResponse({"lines": lines})


def _own_part(points: list[history.Point], claim: GpuClaim) -> list[history.Point]:
    """The points with the share's values in place of its card's."""
    subject, parts = live.share_subject(claim.pk), []
    for point in points:
        own = {metric: point.values.get(subject, {}).get(metric) for metric in OF_A_SHARE}
        parts.append(replace(point, values={claim.gpu.uuid: own}))
    return parts


def _period(request: SignedIn, source: str) -> list[history.Point]:
    now = time.time()
    return history.between(
        source, now - PERIODS_S.get(request.GET.get("period", ""), 3600), now, now
    )


def _gpu_lines(gpu: Gpu, prefix: str, points: list[history.Point]) -> list[Line]:
    label = f"{prefix} {gpu.index}" + (f" ({gpu.uuid[:10]})" if gpu.parent_uuid else "")
    return [_line(metric, label, points, gpu.uuid, metric) for metric in live.METRICS]


def _line(chart: str, label: str, points: list[history.Point], subject: str, metric: str) -> Line:
    times, values = history.series(points, subject, metric)
    return {"chart": chart, "label": label, "times": [round(at) for at in times], "values": values}


@cache_control(private=True, max_age=365 * 86400, immutable=True)
@vary_on_headers("Accept-Encoding")
def plotly(request: SignedIn) -> HttpResponse:
    """Plotly's script, from the Python package. Its URL holds the version, so it can be cached."""
    if "gzip" not in request.headers.get("Accept-Encoding", ""):
        return HttpResponse(gzip.decompress(_plotly_gzipped()), content_type="text/javascript")
    return HttpResponse(
        _plotly_gzipped(), content_type="text/javascript", headers={"Content-Encoding": "gzip"}
    )


@cache
def _plotly_gzipped() -> bytes:
    package = find_spec("plotly")  # importing it would cost memory for nothing
    assert package
    code = Path(str(package.origin)).with_name("package_data").joinpath("plotly.min.js").read_text()
    # It adds a style sheet for maps unless that is there. We draw none, and the policy forbids it.
    code = re.sub(r'!document\.getElementById\("[0-9a-f]{64}"\)', "false", code)
    return gzip.compress(code.encode(), 6)
