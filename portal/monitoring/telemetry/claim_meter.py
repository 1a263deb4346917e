"""Sum a node's GPU samples by claim, for accounting, efficiency, and finding idle jobs."""

from collections.abc import Iterable, Mapping
from datetime import date, datetime
from typing import NamedTuple

from django.core.cache import cache
from django.db import connection

from agents.protocol.messages import HEARTBEAT_S, Sample
from portal.cluster.models import ClusterOptions
from portal.core.cache import put
from portal.monitoring.telemetry.models import Reading
from portal.monitoring.telemetry.own_use import Held

STORE_EVERY_S = 60.0
LONGEST_GAP_S = 5 * HEARTBEAT_S  # a sample covers at most this long; the rest is unknown
PARTS = 10  # the idle window slides in so many steps
KNOWN_SHARE = 0.8  # of the window must be sampled before a job can count as idle
# Django's own upsert can only overwrite.
_ADD = f"""
    INSERT INTO {Reading._meta.db_table} AS was
        (claim_id, day, sampled_s, used_s, energy_j, peak_memory_mib)
    VALUES {{}} ON CONFLICT (claim_id, day) DO UPDATE SET
        sampled_s = was.sampled_s + excluded.sampled_s,
        used_s = was.used_s + excluded.used_s,
        energy_j = COALESCE(was.energy_j + excluded.energy_j, was.energy_j, excluded.energy_j),
        peak_memory_mib = CASE WHEN excluded.peak_memory_mib > was.peak_memory_mib
            THEN excluded.peak_memory_mib
            ELSE COALESCE(was.peak_memory_mib, excluded.peak_memory_mib) END
"""


class _Sums(NamedTuple):
    sampled_s: float = 0.0
    used_s: float = 0.0
    energy_j: float | None = None
    peak_memory_mib: float | None = None


class WindowPart(NamedTuple):
    """A slice of the idle window."""

    start: float
    sampled_s: float
    used_s: float


class Meter:
    def __init__(self, node_id: int) -> None:
        self._key = _key(node_id)
        self._parts: dict[int, list[WindowPart]] = cache.get(self._key) or {}
        self._unstored: dict[int, _Sums] = {}
        self._day: date | None = None
        self._shared_at = 0.0
        self._sampled_at: datetime | None = None
        self._stored_at: datetime | None = None

    def add(self, uses: Mapping[Held, Sample], now: datetime, options: ClusterOptions) -> None:
        """Add one round of samples."""
        since, self._sampled_at = self._sampled_at or now, now
        day, window_s = now.astimezone(options.zone).date(), options.idle_after_s
        self._stored_at = self._stored_at or now
        if day != self._day or (now - self._stored_at).total_seconds() >= STORE_EVERY_S:
            self.store()
        self._day, parts, at = day, {}, now.timestamp()
        for (claim, started_at, _, _), sample in uses.items():
            span_s = min(max((now - max(since, started_at)).total_seconds(), 0), LONGEST_GAP_S)
            step = _step(sample, span_s)
            self._unstored[claim] = _sum(self._unstored.get(claim) or _Sums(), step)
            if window_s:
                parts[claim] = _slide(self._parts.get(claim, []), step, at, window_s)
        is_due = parts and abs(at - self._shared_at) >= (window_s or 0) / PARTS**2
        if is_due or parts.keys() != self._parts.keys():
            put(self._key, parts, window_s or 1)
            self._shared_at = at
        self._parts = parts

    def store(self) -> None:
        self._stored_at = self._sampled_at
        rows = [(claim, str(self._day), *sums) for claim, sums in self._unstored.items()]
        if rows:
            with connection.cursor() as cursor:
                places = ", ".join(["(%s, %s, %s, %s, %s, %s)"] * len(rows))
                cursor.execute(_ADD.format(places), [value for row in rows for value in row])
        self._unstored = {}


def utilizations(node_ids: Iterable[int], now: float, window_s: int) -> dict[int, float]:
    """Each claim's mean utilization over the window, in percent, where enough is known."""
    found = {}
    for parts_by_claim in cache.get_many([_key(pk) for pk in node_ids]).values():
        for claim, parts in parts_by_claim.items():
            inside = _inside(parts, now, window_s)
            sampled_s = sum(part.sampled_s for part in inside)
            if sampled_s >= KNOWN_SHARE * window_s and parts[0].start <= now - window_s:
                found[claim] = 100 * sum(part.used_s for part in inside) / sampled_s
    return found


def _step(sample: Sample, span_s: float) -> _Sums:
    load, power_w = sample.utilization, sample.power_w
    return _Sums(
        sampled_s=0 if load is None else span_s,
        used_s=span_s * min(max(load or 0, 0), 100) / 100,
        energy_j=None if power_w is None else span_s * power_w,
        peak_memory_mib=sample.memory_used_mib,
    )


def _sum(total: _Sums, step: _Sums) -> _Sums:
    energy_j, peak_mib = total.energy_j, total.peak_memory_mib
    return _Sums(
        total.sampled_s + step.sampled_s,
        total.used_s + step.used_s,
        energy_j if step.energy_j is None else (energy_j or 0) + step.energy_j,
        peak_mib if step.peak_memory_mib is None else max(peak_mib or 0, step.peak_memory_mib),
    )


def _slide(parts: list[WindowPart], step: _Sums, now: float, window_s: int) -> list[WindowPart]:
    """Add a step and drop old parts. One from before the window stays, to show the claim's age."""
    if not parts or now - parts[-1].start >= window_s / PARTS:
        parts = [*parts[-len(_inside(parts, now, window_s)) - 1 :], WindowPart(now, 0, 0)]
    start, sampled_s, used_s = parts[-1]
    return [*parts[:-1], WindowPart(start, sampled_s + step.sampled_s, used_s + step.used_s)]


def _inside(parts: list[WindowPart], now: float, window_s: int) -> list[WindowPart]:
    return [part for part in parts if part.start > now - window_s * (1 + 1 / PARTS)]


def _key(node_id: int) -> str:
    return f"load:{node_id}"
