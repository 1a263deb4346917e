"""What becomes of one node's samples: live values, accounts, and a look for trouble."""

import time
from datetime import datetime

from django.db.models import QuerySet
from django.utils import timezone

from agents.protocol import Sample
from portal.compiled import compiled
from portal.health.inspector import Inspector
from portal.inventory.models import ClusterOptions, Gpu
from portal.jobs.models import GpuClaim
from portal.telemetry import live
from portal.telemetry.meter import Meter


class Sampling:
    def __init__(self, node_id: int) -> None:
        self._node_id, self.is_stale = node_id, True
        self._gpus: dict[str, Gpu] = {}
        self._claims: dict[str, tuple[int, datetime]] = {}  # with their starts, by GPU
        self._options = ClusterOptions()
        self._feed, self._inspector = live.Feed(node_id), Inspector()
        self.meter = Meter(node_id)

    def take(self, samples: dict[str, Sample]) -> None:
        if self.is_stale:
            self._gpus = {gpu.uuid: gpu for gpu in _gpus(self._node_id)}
            self._claims = {uuid: (pk, since) for uuid, pk, since in _claims(self._node_id)}
            self._options, self.is_stale = ClusterOptions.current(), False
        now, own = timezone.now(), {k: v for k, v in samples.items() if k in self._gpus}
        self._feed.add(own, time.time())
        self.meter.add(own, self._claims, now, self._options)
        self._inspector.inspect(self._gpus.values(), own, self._claims, now, self._options)


@compiled
def _gpus(node: int) -> QuerySet[Gpu]:
    return Gpu.objects.filter(node=node)


@compiled
def _claims(node: int) -> QuerySet[GpuClaim, tuple[str, int, datetime]]:
    claims = GpuClaim.objects.filter(worker__node=node, worker__ended_at=None, ended_at=None)
    return claims.values_list("gpu__uuid", "pk", "started_at")
