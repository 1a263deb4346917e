"""What jobs use of simulated GPUs: what each says in its file, or else a made-up amount."""

from __future__ import annotations

import random
import re
from collections.abc import Mapping
from pathlib import Path

from agents.node.devices import simulated
from agents.node.gpu_use import Use
from agents.protocol.messages import Device, Sample, ShareUse
from agents.protocol.os_helpers import read_untrusted
from agents.supervisor.journal import Order

FILE_VARIABLE, FILE_NAME = "GPUYARD_SIMULATED_GPU_FILE", "simulated-gpu"
_MIB_AND_PERCENT = re.compile(rb"\s*(\d{1,9})(?:\s+(100|\d\d?))?\s*")


def on_card(
    device: Device, sample: Sample, orders: Mapping[str, Order]
) -> tuple[Sample, dict[str, Use]]:
    """The card's sample with these workers on it, and what each of them uses."""
    size = device.memory_mib or 0
    mib_and_percent = {}
    for key, order in orders.items():
        memory_mib, percent = _said(order)
        allowed_mib = order.gpu_memory_mib or size
        if memory_mib is None:
            memory_mib = round(allowed_mib * random.Random(key).uniform(0.3, 0.9))
        if percent is None:  # the card's made-up load is 0 while it rehearses idling
            percent = (sample.utilization or 0) * allowed_mib / max(size, 1)
        mib_and_percent[key] = min(memory_mib, size), percent
    memory_mib, percent = map(sum, zip(*mib_and_percent.values()))
    crowding = max(percent / 100, 1)
    uses = {
        key: Use(ShareUse(utilization=round(its / crowding, 1), memory_used_mib=mib), mib)
        for key, (mib, its) in mib_and_percent.items()
    }
    figures = simulated.at_load(percent / crowding / 100, min(memory_mib, size))
    return sample.model_copy(update=figures), uses


def _said(order: Order) -> tuple[int | None, float | None]:
    found = _MIB_AND_PERCENT.fullmatch(read_untrusted(Path(order.scratch, FILE_NAME), 64))
    if not found:
        return None, None
    return int(found[1]), int(found[2]) if found[2] else None
