"""Why a job that could run is not running, in plain words with numbers."""

from dataclasses import replace

from scheduler import words
from scheduler.ledger import Ledger
from scheduler.model import Reason, Request
from scheduler.placement import Shape, place


def why_no_room(
    request: Request, shape: Shape, free: Ledger, working: Ledger, installed: Ledger
) -> Reason:
    if place(request, shape, working) is None:
        return _out_of_service(request, shape, working, installed)
    if slots := place(replace(request, cpus=0, memory_mib=0), shape, free):
        for slot in slots:
            if reason := _short_of_host(request, len(slot.gpus), free, slot.node):
                return reason
    return _short_of_gpus(request, shape, free, working)


def _out_of_service(request: Request, shape: Shape, working: Ledger, installed: Ledger) -> Reason:
    silent = len(installed.serving(request)) - len(working.serving(request))
    away = len(installed.acceptable(request)) - len(working.acceptable(request))
    return Reason(
        "out_of_service",
        f"Needs {words.gpus(request, shape.gpus)} {words.on_nodes(shape.nodes)}, which cannot be "
        f"had with {words.count(away, 'suitable GPU')} out of service "
        f"({words.count(silent, 'silent node')}).",
    )


def _short_of_host(request: Request, gpus: int, free: Ledger, node: str) -> Reason | None:
    room = free.rooms[node]
    cpus, memory_mib = room.least(request, gpus)
    where = f"{node} has enough free GPUs, but only" if gpus else f"{node} has only"
    if cpus > room.cpus:
        have = words.count(max(room.cpus, 0), "free CPU")
        return Reason(
            "short_of_cpus", f"Needs {words.count(cpus, 'CPU')} on a node; {where} {have}."
        )
    if memory_mib > room.memory_mib:
        have = words.memory(max(room.memory_mib, 0))
        return Reason(
            "short_of_memory",
            f"Needs {words.memory(memory_mib)} of memory on a node; {where} {have} of memory free.",
        )
    return None


def _short_of_gpus(request: Request, shape: Shape, free: Ledger, working: Ledger) -> Reason:
    needs = f"Needs {words.gpus(request, shape.gpus)}"
    suitable = len(free.acceptable(request))
    if suitable < shape.gpus:
        others = sum(len(room.gpus) for room in free.rooms.values()) - suitable
        aside = f" ({words.count(others, 'other free GPU')} would not suit it)" if others else ""
        total = len(working.acceptable(request))
        return Reason("gpus_busy", f"{needs}; of {total:,}, {words.are(suitable)} free{aside}.")
    sizes = [n for room in free.serving(request) if (n := sum(map(request.accepts, room.gpus)))]
    alike = "" if shape.mixed or len(request.gpu_types) == 1 else " of one type"
    return Reason(
        "scattered",
        f"{needs}{alike} {words.on_nodes(shape.nodes)}; {words.are(suitable)} free, on "
        f"{words.count(len(sizes), 'node')} with at most {max(sizes, default=0)} on one.",
    )
