"""Build the overview from the database and the GPUs' latest samples."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple
from zlib import crc32

from django.db.models import Count, Max, QuerySet
from django.utils import timezone

from portal.backends import base as backends
from portal.cluster import agent_versions
from portal.cluster import queries as inventory
from portal.cluster.models import Node
from portal.jobs.models import PLACED, Hold, Job, JobEvent, State
from portal.monitoring.speeds.queries import server_speeds
from portal.monitoring.telemetry import live
from portal.reports.gpu_views import gpu_view, holders_by_gpu, reserved_gpus
from portal.reports.overview import Holders, NodeView, Overview, TypeView, free_in_shared
from portal.scheduling import snapshot
from portal.scheduling.models import SchedulerOptions
from scheduler.explanations import fragmentation
from scheduler.learned_speeds import ServerSpeed
from scheduler.model import Snapshot
from scheduler.placement.ledger import Ledger


class _CachedView(NamedTuple):
    node: Node
    facts: object
    view: NodeView


_views: dict[int, _CachedView] = {}  # most nodes look as they did a second ago


def build() -> Overview:
    now, nodes = timezone.now(), inventory.current_nodes()
    # Read first: if a job moves while we read the rest, the next version differs.
    last_event = JobEvent.objects.aggregate(last=Max("id"))["last"] or 0
    state, _ = snapshot.load(nodes, now, usage={}, with_speeds=False)
    is_paused, rooms = bool(SchedulerOptions.current().paused_at), Ledger.free(state).rooms
    found = fragmentation.measure(state, snapshot.policy(), is_paused, _passed_over(state))
    holders, speeds, reserved = holders_by_gpu(), server_speeds(), reserved_gpus(state.windows)
    stranded, views = {**found.stranded, **found.slivers}, []
    for node in nodes:
        room = rooms.get(node.name)
        free = (room.cpus, room.memory_mib) if room else (0, 0)
        gpus = [
            (holders.get(gpu.pk, ()), reserved.get(gpu.uuid, ""), stranded.get(gpu.uuid))
            for gpu in node.cards
        ]
        facts, was = (node.state, free, speeds.get(node.name), gpus), _views.get(node.pk)
        if was is None or was.node is not node or was.facts != facts:
            was = _views[node.pk] = _CachedView(node, facts, _node_view(node, *facts[1:]))
        views.append(was.view)
    views.sort(key=lambda view: (_natural(view.rack), _natural(view.name)))
    counts = dict(_counts())
    in_pool_queues = len(backends.queued(now)) if any(node.pool for node in nodes) else 0
    return Overview(
        at=now,
        nodes=tuple(views),
        types=_types(views, found),
        queued_jobs=counts.pop(State.QUEUED, 0) + in_pool_queues,
        running_jobs=max(sum(counts.values()) - in_pool_queues, 0),
        last_event=last_event,
        values=live.values(node.pk for node in nodes),
    )


def _node_view(
    node: Node,
    free: tuple[int, int],
    speed: ServerSpeed | None,
    gpus: list[tuple[Holders, str, fragmentation.Stranded | None]],
) -> NodeView:
    view = NodeView(
        name=node.name,
        rack=node.rack,
        state=node.shown_state,
        simulated=node.simulated,
        cpus=node.cpus,
        free_cpus=free[0],
        memory_mib=node.memory_mib,
        free_memory_mib=free[1],
        problem=node.problem,
        unknown_workers=node.unknown_workers,
        out_because=node.out_because,
        speed=speed,
        examined_at=node.examined_at,
        agent_version=node.agent_version,
        agent_is_behind=agent_versions.is_behind(node),
        sharing=node.shown_sharing.value,
        gpus=tuple(
            gpu_view(node, gpu, holders, None, reserved_for, stranded)
            for gpu, (holders, reserved_for, stranded) in zip(node.cards, gpus, strict=True)
        ),
    )
    return replace(view, version=crc32(repr(view).encode()))


def _passed_over(state: Snapshot) -> set[int]:
    """The jobs that the next round will not start, even if they fit."""
    codes = dict(_held_by_policy()) if state.queue else {}
    # What is kept for a team that takes its guarantee back is stored nowhere, and looks free.
    return {job.id for job in state.queue} if "reclaiming" in codes.values() else set(codes)


def _held_by_policy() -> QuerySet[Job, tuple[int, str]]:
    codes = "policy_order", "awaiting_placement", "reclaiming"
    jobs = Job.objects.filter(state=State.QUEUED, hold=Hold.NONE, reason_code__in=codes)
    return jobs.order_by().values_list("pk", "reason_code")


def _counts() -> QuerySet[Job, tuple[str, int]]:
    jobs = Job.objects.filter(state__in=(State.QUEUED, *PLACED), is_sweep=False)
    return jobs.order_by().values_list("state").annotate(Count("pk"))


def _types(nodes: Iterable[NodeView], found: fragmentation.Fragmentation) -> tuple[TypeView, ...]:
    by_type = defaultdict(list)
    for node in nodes:
        for gpu in node.gpus:
            by_type[gpu.type].append(gpu)
    openings = {opening.gpu_type: opening for opening in found.openings}
    views = []
    for name, gpus in sorted(by_type.items()):
        opening = openings.get(name) or fragmentation.Opening(name, 0, "", 0)
        views.append(
            TypeView(
                type=name,
                memory_mib=min((gpu.memory_mib for gpu in gpus if gpu.memory_mib), default=None),
                total=len(gpus),
                free=sum(gpu.state == "free" for gpu in gpus),
                held=sum(gpu.state == "held" for gpu in gpus),
                shared=sum(gpu.is_shared and gpu.state == "held" for gpu in gpus),
                free_in_shared=free_in_shared(gpus),
                reserved=sum(gpu.state == "reserved" for gpu in gpus),
                drained=sum(gpu.state == "drained" for gpu in gpus),
                occupied=sum(gpu.state == "occupied" for gpu in gpus),
                largest_on_one_node=opening.on_one_node,
                largest_node=opening.node if opening.on_one_node else None,
                largest_spread=opening.spread,
            )
        )
    return tuple(views)


@lru_cache(maxsize=20_000)
def _natural(name: str) -> str:
    """So that node-2 comes before node-10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), name)
