"""Each GPU's latest sample. It stays out of SQL, and expires rather than going stale."""

from collections.abc import Iterable, Mapping

from django.core.cache import cache

from agents.protocol import HEARTBEAT_S, Sample
from portal.telemetry import history

FRESH_S = int(5 * HEARTBEAT_S)
METRICS = ("utilization", "memory_used_mib", "temperature_c", "power_w")


def record(node_id: int, samples: Mapping[str, Sample], at: float) -> None:
    cache.set(f"live:{node_id}", dict(samples), FRESH_S)
    values = {uuid: sample.model_dump(include=set(METRICS)) for uuid, sample in samples.items()}
    history.record(history.node_source(node_id), at, values)


def latest(node_ids: Iterable[int]) -> dict[str, Sample]:
    """By GPU UUID."""
    found = cache.get_many([f"live:{node_id}" for node_id in node_ids])
    return {uuid: sample for samples in found.values() for uuid, sample in samples.items()}
