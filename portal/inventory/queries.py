import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from django.db.models import JSONField, Model, Prefetch, QuerySet, TextField
from django.db.models.functions import Cast
from rest_framework.serializers import ValidationError

from portal.compiled import compiled
from portal.inventory.models import Gpu, Node, NodeState
from scheduler import model

LARGE_FROM_NODES = 100
NODES_READ_A_SECOND = 500


@dataclass
class _Known:
    """Making 6,000 GPUs into objects takes ten times as long as seeing that none has changed."""

    nodes: dict[int, tuple[Any, Node]] = field(default_factory=dict)  # each with its rows
    read_at: float = 0.0


_known = _Known()


def with_gpus() -> QuerySet[Node]:
    return Node.objects.prefetch_related(Prefetch("gpus", Gpu.objects.filter(removed=False)))


def current_nodes() -> list[Node]:
    """As they are now. The objects are shared between callers, so nothing may change them."""
    gpus, known = defaultdict(list), _known.nodes
    for row in _gpu_rows():
        gpus[row[0]].append(row)
    rows = {row[0]: (row[1], (row[2:], gpus[row[0]])) for row in _node_rows()}
    changed = [pk for pk, (_, facts) in rows.items() if pk not in known or known[pk][0] != facts]
    fresh = with_gpus().in_bulk(changed)
    nodes = {pk: (facts, fresh.get(pk) or known[pk][1]) for pk, (_, facts) in rows.items()}
    for pk, (last_seen_at, _) in rows.items():
        nodes[pk][1].last_seen_at = last_seen_at
    _known.nodes, _known.read_at = nodes, time.monotonic()
    return [node for _, node in nodes.values()]


def recent_nodes() -> list[Node]:
    """The same; but those of a large cluster may be two seconds old for each thousand."""
    known, age_s = _known.nodes, time.monotonic() - _known.read_at
    if len(known) >= LARGE_FROM_NODES and age_s < len(known) / NODES_READ_A_SECOND:
        return [node for _, node in known.values()]
    return current_nodes()


@compiled
def _node_rows() -> QuerySet[Node, Any]:
    return Node.objects.filter(retired_at=None).values_list(*_raw(Node, "id", "last_seen_at"))


@compiled
def _gpu_rows() -> QuerySet[Gpu, Any]:
    return Gpu.objects.filter(removed=False).order_by("pk").values_list(*_raw(Gpu, "node"))


def _raw(table: type[Model], *first: str) -> list[Any]:
    """All of its columns, with JSON left unparsed."""
    others = (f for f in table._meta.fields if f.name not in first)
    return [
        *first,
        *(Cast(f.name, TextField()) if type(f) is JSONField else f.name for f in others),
    ]


def gpu_types() -> dict[str, int | None]:
    """Each type that can be asked for, with the memory of its smallest card."""
    gpus = Gpu.objects.filter(removed=False, node__retired_at=None)
    return dict(gpus.values_list("type", "memory_mib").distinct().order_by("type", "-memory_mib"))


def known_types(names: Iterable[str], also: Iterable[str] = ()) -> list[str]:
    """In lower case. Raises ValidationError for one that this cluster has not."""
    known, wanted = sorted({*gpu_types(), *also}), [name.lower() for name in names]
    for name in wanted:
        if name not in known:
            have = ", ".join(known) or "no GPUs"
            raise ValidationError(f"There is no GPU type {name[:80]!r}. This cluster has {have}.")
    return wanted


def for_scheduler(nodes: list[Node]) -> tuple[model.Node, ...]:
    """Those that have said what they have."""
    return tuple(
        node.as_scheduled[node.state == NodeState.ONLINE] for node in nodes if node.last_seen_at
    )
