"""Add one node's samples up by claim: for accounting, efficiency, and telling who is idle."""

from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import NamedTuple

from django.core.cache import cache
from django.db import transaction

from agents.protocol import HEARTBEAT_S, Sample
from portal.inventory.models import ClusterOptions
from portal.telemetry.models import Reading

STORE_EVERY_S = 60.0
LONGEST_GAP_S = 5 * HEARTBEAT_S  # a sample speaks for no longer; the rest is unknown
PARTS = 10  # in which the idle window slides
KNOWN_SHARE = 0.8  # of the window, without which nothing is judged


class Part(NamedTuple):
    start: float
    sampled_s: float
    used_s: float


class Meter:
    def __init__(self, node_id: int) -> None:
        self._key = _key(node_id)
        self._parts: dict[int, list[Part]] = cache.get(self._key) or {}
        self._unstored: dict[int, Reading] = {}
        self._sampled_at: datetime | None = None
        self._stored_at: datetime | None = None

    def add(
        self,
        samples: Mapping[str, Sample],
        claims: Mapping[str, tuple[int, datetime]],
        now: datetime,
        options: ClusterOptions,
    ) -> None:
        """`claims` has each held GPU's claim and its start."""
        since, self._sampled_at = self._sampled_at or now, now
        day, window_s = now.astimezone(options.zone).date(), options.idle_after_s
        is_new_day = any(reading.day != day for reading in self._unstored.values())
        self._stored_at = self._stored_at or now
        if is_new_day or (now - self._stored_at).total_seconds() >= STORE_EVERY_S:
            self.store()
        parts = {}
        for uuid, (claim, started_at) in claims.items():
            sample = samples.get(uuid, Sample())
            span_s = min(max((now - max(since, started_at)).total_seconds(), 0), LONGEST_GAP_S)
            step = _reading(sample, span_s)
            _merge(self._unstored.setdefault(claim, Reading(claim_id=claim, day=day)), step)
            if window_s:
                parts[claim] = _slide(self._parts.get(claim, []), step, now.timestamp(), window_s)
        if parts or self._parts:
            cache.set(self._key, parts, window_s or 1)
        self._parts = parts

    def store(self) -> None:
        new, self._stored_at = self._unstored, self._sampled_at
        if not new:
            return
        with transaction.atomic():
            for old in Reading.objects.filter(claim__in=new, day=next(iter(new.values())).day):
                _merge(old, new[old.claim_id])
                old.pk, new = None, new | {old.claim_id: old}
            Reading.objects.bulk_create(
                new.values(),
                update_conflicts=True,
                unique_fields=["claim", "day"],
                update_fields=["sampled_s", "used_s", "energy_j", "peak_memory_mib"],
            )
        self._unstored = {}


def utilizations(node_ids: Iterable[int], now: float, window_s: int) -> dict[int, float]:
    """By claim, its mean in percent over the window, if enough of that is known."""
    found = {}
    for parts_by_claim in cache.get_many(map(_key, node_ids)).values():
        for claim, parts in parts_by_claim.items():
            inside = _inside(parts, now, window_s)
            sampled_s = sum(part.sampled_s for part in inside)
            if sampled_s >= KNOWN_SHARE * window_s and parts[0].start <= now - window_s:
                found[claim] = 100 * sum(part.used_s for part in inside) / sampled_s
    return found


def _reading(sample: Sample, span_s: float) -> Reading:
    load, power_w = sample.utilization, sample.power_w
    return Reading(
        sampled_s=0 if load is None else span_s,
        used_s=span_s * min(max(load or 0, 0), 100) / 100,
        energy_j=None if power_w is None else span_s * power_w,
        peak_memory_mib=sample.memory_used_mib,
    )


def _merge(total: Reading, step: Reading) -> None:
    total.sampled_s += step.sampled_s
    total.used_s += step.used_s
    if step.energy_j is not None:
        total.energy_j = (total.energy_j or 0) + step.energy_j
    if step.peak_memory_mib is not None:
        total.peak_memory_mib = max(total.peak_memory_mib or 0, step.peak_memory_mib)


def _slide(parts: list[Part], step: Reading, now: float, window_s: int) -> list[Part]:
    """One part from before the window stays, to show that the claim is that old."""
    if not parts or now - parts[-1].start >= window_s / PARTS:
        parts = [*parts[-len(_inside(parts, now, window_s)) - 1 :], Part(now, 0, 0)]
    start, sampled_s, used_s = parts[-1]
    return [*parts[:-1], Part(start, sampled_s + step.sampled_s, used_s + step.used_s)]


def _inside(parts: list[Part], now: float, window_s: int) -> list[Part]:
    return [part for part in parts if part.start > now - window_s * (1 + 1 / PARTS)]


def _key(node_id: int) -> str:
    return f"load:{node_id}"
