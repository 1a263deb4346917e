"""The map of GPUs. That of a large cluster is shown a part at a time, or searched."""

from collections.abc import Sequence
from dataclasses import dataclass

from django.http import HttpRequest

from portal.reports.overview import NodeView, Overview
from portal.web.sockets.overview_feed import MOST_NODES

DENSE_FROM_GPUS = 160
NODES_A_PART = 64
HOLDERS_SHOWN = 12
COUNTED = ("held", "shared", "free", "reserved", "drained", "occupied", "down")


@dataclass(frozen=True)
class Part:
    nodes: Sequence[NodeView]

    @property
    def label(self) -> str:
        first, last = self.nodes[0], self.nodes[-1]
        ends = (first.rack, last.rack) if first.rack else (first.name, last.name)
        return " to ".join(dict.fromkeys(ends))

    @property
    def free_gpus(self) -> int:
        return sum(node.free_gpus for node in self.nodes)


def context(request: HttpRequest, overview: Overview) -> dict[str, object]:
    nodes: Sequence[NodeView] = overview.nodes
    found: dict[str, object] = {"overview": overview, "totals": overview.totals, "shown": nodes}
    found["dense"] = len(overview.gpus) >= DENSE_FROM_GPUS
    found["counts"] = {name: sum(getattr(t, name) for t in overview.types) for name in COUNTED}
    found |= _holders(overview, request.user.get_username())
    if len(nodes) <= MOST_NODES:
        return found
    parts = [Part(nodes[at : at + NODES_A_PART]) for at in range(0, len(nodes), NODES_A_PART)]
    if wanted := request.GET.get("find", "").strip().lower():
        nodes = [node for node in nodes if wanted in _words(node)]
        return found | {"parts": parts, "shown": nodes[:MOST_NODES], "matches": len(nodes)}
    numbers = {str(number): number for number in range(1, len(parts) + 1)}
    number = numbers.get(request.GET.get("part", ""), 1)
    return found | {"parts": parts, "shown": parts[number - 1].nodes, "part": number}


def _holders(overview: Overview, reader: str) -> dict[str, object]:
    """The reader, and then those who hold the most."""
    held = overview.held_by.owner
    ranked = sorted(held.items(), key=lambda pair: (pair[0] != reader, -pair[1], pair[0]))
    return {"holders": ranked[:HOLDERS_SHOWN], "other_holders": len(ranked[HOLDERS_SHOWN:])}


def _words(node: NodeView) -> str:
    words = {node.name, node.rack}
    for gpu in node.gpus:
        words |= {gpu.type, gpu.state, "stranded" * bool(gpu.stranded), "shared" * gpu.is_shared}
        for holder in gpu.holders:
            words |= {f"#{holder.job} {holder.name}", holder.owner, holder.team}
        for direct in gpu.outside_jobs:
            words |= {f"{direct.id} {direct.name}", direct.account}
    return "\n".join(words).lower()
