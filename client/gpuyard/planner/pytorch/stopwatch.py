"""Time a model one unit at a time, so that it need not fit on the device."""

import time
from statistics import median
from typing import Any

import torch

from gpuyard.planner.pytorch.factory import each, tensors
from gpuyard.planner.pytorch.trace import Trace

WARM_UPS, RUNS = 2, 5


def times_ms(trace: Trace, values: dict[Any, Any], device: Any) -> list[tuple[float, float]]:
    """Forward and backward for each unit. `values` are the operations' results on meta."""
    trace.move_to(device)
    known: dict[str, tuple[float, float]] = {}
    found = []
    for unit in trace.units:
        own = [node for node in unit.operations if node not in trace.free]
        sources = dict.fromkeys(s for node in own for s in node.all_input_nodes if s not in own)
        given = [node for node in sources if node.op != "get_attr"]
        wanted = [node for node in own if any(user not in own for user in node.users)]
        inputs = [values[node] for node in given]
        signature = str([*(n.target for n in own), inputs, [values[node] for node in wanted]])
        if signature not in known:  # a transformer's layers are all alike
            known[signature] = _time(trace.piece([unit], given, wanted)[0], inputs, device)
        found.append(known[signature])
    return found


def _time(module: Any, shapes: list[Any], device: Any) -> tuple[float, float]:
    def made_up(like: Any) -> Any:
        if like.is_floating_point():
            return torch.rand_like(like, device=device).requires_grad_(like.requires_grad)
        return torch.full_like(like, like.dtype == torch.bool, device=device)

    def now_ms() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() * 1000

    leaves, runs = each(made_up, shapes), []
    for _ in range(WARM_UPS + RUNS):
        inputs = each(torch.clone, leaves)  # it may write to them
        began = now_ms()
        outputs = [output for output in tensors(module(*inputs)) if output.requires_grad]
        forward_ms = now_ms() - began
        gradients = [torch.ones_like(output) for output in outputs]
        began = now_ms()
        if outputs:
            torch.autograd.backward(outputs, gradients)
        runs.append((forward_ms, now_ms() - began))
    forward, backward = zip(*runs[WARM_UPS:], strict=True)
    return median(forward), median(backward)
