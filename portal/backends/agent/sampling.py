"""Pass one node's GPU samples on to the live values, the accounts and the health checks."""

import time
from typing import Any

from django.db.models import QuerySet
from django.utils import timezone

from agents.protocol.messages import Sample, ShareUse
from portal.cluster.models import ClusterOptions, Gpu
from portal.core.prepared import prepared
from portal.jobs.models import GpuClaim
from portal.monitoring.health.gpu_inspector import Inspector
from portal.monitoring.telemetry import live, own_use
from portal.monitoring.telemetry.claim_meter import Meter
from scheduler.gpu_shares import WHOLE_GPU


class Sampling:
    def __init__(self, node_id: int) -> None:
        self._node_id, self.is_stale = node_id, True
        self._gpus: dict[str, Gpu] = {}
        self._claims: dict[str, list[own_use.Held]] = {}  # by GPU
        self._options = ClusterOptions()
        self._feed, self._inspector = live.Feed(node_id), Inspector()
        self.meter = Meter(node_id)

    def take(
        self, samples: dict[str, Sample], shares: dict[str, ShareUse], clock_shift_s: float
    ) -> None:
        if self.is_stale:
            self._gpus = {gpu.uuid: gpu for gpu in _gpus(self._node_id)}
            uuids = {gpu.pk: uuid for uuid, gpu in self._gpus.items()}
            self._claims = {}
            for gpu, worker_ended_at, *held in _claims(list(uuids)):
                if worker_ended_at is None:
                    self._claims.setdefault(uuids[gpu], []).append(own_use.Held(*held))
            self._options, self.is_stale = ClusterOptions.current(), False
        now, own = timezone.now(), {k: v for k, v in samples.items() if k in self._gpus}
        uses = own_use.by_claim(self._claims, own, shares)
        of_shares = {held.claim: use for held, use in uses.items() if held.share < WHOLE_GPU}
        self._feed.add(own, time.time(), of_shares)
        self.meter.add(uses, now, self._options)
        self._inspector.inspect(
            self._gpus.values(), own, self._claims, now, self._options, clock_shift_s
        )


@prepared
def _gpus(node: int) -> QuerySet[Gpu]:
    return Gpu.objects.filter(node=node)


@prepared
def _claims(gpus: list[int]) -> QuerySet[GpuClaim, Any]:
    """A filter on the worker would tempt PostgreSQL to begin with all that are open."""
    claims = GpuClaim.objects.filter(gpu__in=gpus, ended_at=None).order_by()
    return claims.values_list("gpu", "worker__ended_at", "pk", "started_at", "share", "worker__key")
