"""Each GPU's latest sample. It stays out of SQL, and expires rather than going stale."""

from collections.abc import Iterable, Mapping
from operator import attrgetter
from typing import Any

from django.core.cache import cache

from agents.protocol.messages import HEARTBEAT_S, Sample
from portal.core.cache import put
from portal.monitoring.telemetry import history

FRESH_S = int(5 * HEARTBEAT_S)
METRICS = ("utilization", "memory_used_mib", "temperature_c", "power_w")
Values = tuple[float | None, ...]  # in the order of METRICS
_values = attrgetter(*METRICS)


class Feed:
    """Stores one node's samples as plain tuples, since a whole cluster's are read every second."""

    def __init__(self, node_id: int) -> None:
        self._key = _key(node_id)
        self._history = history.Recorder(history.node_source(node_id))

    def add(
        self, samples: Mapping[str, Sample], at: float, shares: Mapping[int, Sample] | None = None
    ) -> None:
        """`shares` has the own use of each claim on a shared GPU, for its job's chart."""
        values = {uuid: _values(sample) for uuid, sample in samples.items()}
        processes = {
            uuid: list(map(vars, sample.processes))
            for uuid, sample in samples.items()
            if sample.processes is not None
        }
        put(self._key, (values, processes), FRESH_S)
        own = {share_subject(claim): _values(use) for claim, use in (shares or {}).items()}
        self._history.add(at, METRICS, values | own)


def share_subject(claim: int) -> str:
    return f"claim:{claim}"


def record(node_id: int, samples: Mapping[str, Sample], at: float) -> None:
    Feed(node_id).add(samples, at)


def values(node_ids: Iterable[int]) -> dict[str, Values]:
    """These nodes' latest values, by GPU UUID."""
    return {uuid: each for found, _ in _stored(node_ids) for uuid, each in found.items()}


def latest(node_ids: Iterable[int]) -> dict[str, Sample]:
    """These nodes' latest samples with their processes, by GPU UUID."""
    return {
        uuid: Sample(**dict(zip(METRICS, each, strict=True)), processes=processes.get(uuid))
        for found, processes in _stored(node_ids)
        for uuid, each in found.items()
    }


def _stored(node_ids: Iterable[int]) -> Iterable[Any]:
    return cache.get_many([_key(pk) for pk in node_ids]).values()


def _key(node_id: int) -> str:
    return f"samples:{node_id}"
