"""The dashboard and the fragmentation view."""

from collections import defaultdict
from dataclasses import dataclass

from django.http import HttpResponse
from django.shortcuts import render

from portal.jobs import queries
from portal.jobs.models import ENDED, PLACED, Job, State
from portal.reports import overview
from portal.reports.shared_overview import current as current_overview
from portal.web.cluster import gpu_map
from portal.web.common import SignedIn
from scheduler import wording
from scheduler.gpu_shares import as_gpus

SHOWN_JOBS, SHOWN_ROWS = 3, 6
OF_SHARING = ("too_small", "other_team", "not_shared")  # causes shown only when they apply
EXPLANATIONS = {
    "paused": "A waiting job would fit, but scheduling is paused.",
    "policy_order": "A waiting job would fit, but the policy makes it wait.",
    "booked_soon": "The jobs that could use them might run into maintenance or a reservation.",
    "short_of_cpus": "The GPUs would do, but their node has too few CPUs left.",
    "short_of_memory": "The GPUs would do, but their node has too little memory left.",
    "scattered": "They suit a waiting job, but too few are free together.",
    "too_small": "What is left of these shared GPUs is less than any waiting job needs.",
    "other_team": "Another team's job is on them, and their node shares only within a team.",
    "not_shared": "The waiting jobs ask for shares, and these GPUs' node is never shared.",
    "over_quota": "The jobs that could use them are held back by a cap or others' guarantees.",
    "admins_only": "They are in the portal's own machine, which runs only admins' jobs.",
    "wrong_type": "No waiting job accepts their type, memory size or node.",
    "reserved": "They are kept for a job that waits for the rest of its GPUs.",
}


@dataclass(frozen=True)
class Problem:
    node: str
    text: str


def dashboard(request: SignedIn) -> HttpResponse:
    cluster = current_overview()
    jobs = Job.objects.select_related("owner", "team").defer("stored_payload")
    mine = jobs.filter(owner=request.user, parent=None)
    active = list(mine.filter(state__in=(State.QUEUED, *PLACED))[:SHOWN_JOBS])
    context = {
        **gpu_map.context(request, cluster),
        "problems": problems(cluster, for_admin=request.user.is_admin),
        "mine": [*active, *mine.filter(state__in=ENDED)[: SHOWN_JOBS - len(active)]],
        "queue": queries.waiting().select_related("owner").defer("stored_payload")[:SHOWN_JOBS],
    }
    return render(request, "cluster/dashboard.html", context)


def fragmentation(request: SignedIn) -> HttpResponse:
    cluster = current_overview()
    # By cause, then by node and nearest job.
    groups: dict[str, dict[tuple[str, int], list[overview.GpuView]]] = defaultdict(
        lambda: defaultdict(list)
    )
    for node in cluster.nodes:
        for gpu in node.gpus:
            if gpu.stranded:
                groups[gpu.stranded.cause][node.name, gpu.stranded.job].append(gpu)
    for cause, group in groups.items():  # the largest first, so that slivers hide no whole GPUs
        groups[cause] = dict(
            sorted(group.items(), key=lambda row: -sum(gpu.free_share for gpu in row[1]))
        )
    jobs = Job.objects.defer("stored_payload").in_bulk(
        {job for group in groups.values() for _, job in list(group)[:SHOWN_ROWS]}
    )
    causes = [
        {
            "code": cause,
            "count": count,
            "in_slivers": cluster.in_slivers[cause],
            "explanation": EXPLANATIONS[cause],
            "rows": [
                (node, _amount(gpus), jobs.get(job)) for (node, job), gpus in groups[cause].items()
            ],
        }
        for cause, count in cluster.stranded.items()
        if groups[cause] or cause not in OF_SHARING
    ]
    context = {"causes": causes, "in_slivers": sum(cluster.in_slivers.values())}
    return render(
        request, "cluster/fragmentation.html", gpu_map.context(request, cluster) | context
    )


def _amount(gpus: list[overview.GpuView]) -> str:
    whole = [gpu for gpu in gpus if not gpu.holders]
    parts = [f"{len(whole)} \N{MULTIPLICATION SIGN} {whole[0].type}"] if whole else []
    parts += [f"{as_gpus(gpu.free_share)} of GPU {gpu.index}" for gpu in gpus if gpu.holders]
    return ", ".join(parts)


def problems(cluster: overview.Overview, for_admin: bool) -> list[Problem]:
    found = []
    for node in cluster.nodes:
        texts = [f"GPU {gpu.index} is {gpu.state}." for gpu in node.faulty_gpus]
        if node.state == "silent":
            texts.insert(0, "Its agent is silent, so it gets no new jobs.")
        if (occupied := node.occupied_gpus) and not node.unknown_workers:
            texts.append(
                f"A process that no job started occupies {wording.count(occupied, 'GPU')}."
            )
        if node.out_because:
            texts.append(f"It takes no new jobs: {node.out_because}")
        if node.unknown_workers:
            texts.append(
                f"It runs {wording.count(node.unknown_workers, 'job')} unknown to the portal."
            )
        if for_admin and node.speed and node.speed.is_slow:
            texts.append(f"It runs at {node.speed}.")
        if node.problem:
            texts.append(node.problem)
        if texts:
            found.append(Problem(node.name, " ".join(texts)))
    return found
