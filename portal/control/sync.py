"""One agent's session: store what it observed, and tell it what should run."""

import logging
import time
from datetime import UTC, datetime

from django.conf import settings
from django.db import transaction
from django.db.models import F
from django.utils import timezone

from agents.logs import UNCAPPED
from agents.protocol import Assignment, Desired, Progress, Report, Sample, WorkerReport
from portal.control import launches, leases
from portal.health import faults
from portal.health.inspector import Inspector
from portal.inventory import services as inventory
from portal.inventory.models import ClusterOptions, Gpu, Node
from portal.jobs.models import GpuClaim, Worker
from portal.speeds import recording
from portal.telemetry import cpu, live
from portal.telemetry.logs import log_of, outputs_of
from portal.telemetry.meter import Meter
from portal.wakeups import wake_scheduler

logger = logging.getLogger(__name__)

REREAD_AFTER_S = 5.0  # in case a hint was lost
CLOCK_TOLERANCE_S = 2.0
PROGRESS_EVERY_S = 60.0


class SupersededError(Exception):
    """The node has a newer session, or was retired."""


class Session:
    """Blocking, and for one caller at a time."""

    def __init__(self, node: Node) -> None:
        self.node_id = node.pk
        with transaction.atomic():
            Node.objects.filter(pk=node.pk).update(epoch=F("epoch") + 1, connected_at=None)
            self._node = Node.objects.filter(pk=node.pk, token_digest=node.token_digest)
            self._node = self._node.filter(epoch=Node.objects.get(pk=node.pk).epoch)
        self._sequence = 0
        self._open: dict[str, Assignment] = {}  # the node's workers that have not ended
        self._stored: dict[str, WorkerReport] = {}
        self._reported: tuple[WorkerReport, ...] = ()
        self._ranks: dict[str, tuple[int, int]] = {}  # with their attempts
        self._progress: dict[str, tuple[Progress, float, float]] = {}  # stored; first and last when
        self._gpus: dict[str, Gpu] = {}
        self._claims: dict[str, tuple[int, datetime]] = {}  # with their starts, by GPU
        self._options = ClusterOptions()
        self._meter, self._inspector = Meter(node.pk), Inspector()
        self._read_at = float("-inf")
        self._leases = leases.Renewals()
        self._uptime_s: float | None = None

    def receive(self, report: Report) -> Desired:
        if report.sequence <= self._sequence:
            return self._desired()
        self._sequence, self._reported = report.sequence, report.workers
        self._uptime_s = report.uptime_s
        if time.monotonic() - self._read_at > REREAD_AFTER_S:
            self._reread()
        self._store_logs(report)
        self._store_progress(report)
        cpu.record({key: used_s for key, used_s in report.cpu_s.items() if key in self._open})
        news = [seen for worker in report.workers if (seen := self._news_of(worker))]
        if any(seen.ended_at for seen in news):
            self._meter.store()
        if news or report.inventory:
            self._store(report, news)
            self._reread()
        if report.samples is not None:
            self._take_samples({k: v for k, v in report.samples.items() if k in self._gpus})
        return self._desired()

    def refresh(self) -> Desired | None:
        """None until the agent has reported, since it may not know its GPUs yet."""
        self._reread()
        return self._desired() if self._sequence else None

    def close(self) -> None:
        self._node.update(connected_at=None)
        self._meter.store()

    def _take_samples(self, samples: dict[str, Sample]) -> None:
        now = timezone.now()
        live.record(self.node_id, samples, time.time())
        self._meter.add(samples, self._claims, now, self._options)
        self._inspector.inspect(self._gpus.values(), samples, self._claims, now, self._options)

    def _store_logs(self, report: Report) -> None:
        chunks = [(chunk, log_of, settings.LOG_CAP_BYTES) for chunk in report.logs]
        for chunk, store, cap in chunks + [
            (chunk, outputs_of, UNCAPPED) for chunk in report.outputs
        ]:
            if chunk.key in self._open:
                try:
                    store(chunk.key).append(chunk.offset, chunk.data, cap)
                except OSError as error:  # the bytes wait on the node
                    logger.error("Could not store a log: %s", error)

    def _store_progress(self, report: Report) -> None:
        """Often while a worker is young, then seldom, and before its end is stored."""
        now, ended = time.monotonic(), {worker.key for worker in report.workers if worker.ended_at}
        for key, progress in report.progress.items():
            if key not in self._open:
                continue
            last, first_at, last_at = self._progress.get(key, (None, now, now))
            is_due = now - last_at >= min((now - first_at) / 10, PROGRESS_EVERY_S)
            if progress != last and (is_due or key in ended):
                recording.progressed(*self._ranks[key], progress, timezone.now())
                self._progress[key] = progress, first_at, now

    def _news_of(self, worker: WorkerReport) -> WorkerReport | None:
        """What is not stored yet. An exit counts only once log and outputs are safely here."""
        if worker.key not in self._open:
            return None
        ends = {log_of(worker.key): worker.log_end, outputs_of(worker.key): worker.outputs_end}
        complete = worker.ended_at is not None and all(log.end() >= at for log, at in ends.items())
        seen = worker.model_copy(
            update={"log_end": 0, "outputs_end": 0, **({} if complete else {"ended_at": None})}
        )
        for log in ends if complete else ():
            log.sync()
        return None if seen == self._stored.get(worker.key, WorkerReport(key=worker.key)) else seen

    def _store(self, report: Report, news: list[WorkerReport]) -> None:
        skew_s = time.time() - report.sent_at
        shift_s = skew_s if abs(skew_s) > CLOCK_TOLERANCE_S else 0

        def when(seconds: float | None) -> datetime | None:
            return None if seconds is None else datetime.fromtimestamp(seconds + shift_s, UTC)

        with transaction.atomic():
            node = self._node.select_for_update(no_key=True).first()
            if node is None:
                raise SupersededError
            if report.inventory:
                faults.tell_of_missing(
                    inventory.record_inventory(node, report.boot_id, report.inventory)
                )
            for seen in news:
                Worker.objects.filter(key=seen.key, node=node, ended_at=None).update(
                    started_at=when(seen.started_at),
                    ending_at=when(seen.ending_at or seen.ended_at),
                    ended_at=when(seen.ended_at),
                    cause=seen.cause or "",
                    exit_code=seen.exit_code,
                    detail=seen.detail,
                    time_limit_s=seen.time_limit_s,
                )
            wake_scheduler()
        self._stored.update({seen.key: seen for seen in news})

    def _reread(self) -> None:
        node = self._node.first()
        if node is None:
            raise SupersededError
        workers = Worker.objects.filter(node=node, ended_at=None).select_related("attempt__job")
        workers = workers.defer("attempt__job__stored_payload")
        self._leases.cover(workers)
        self._open = {worker.key: launches.assignment(worker) for worker in workers}
        self._stored = {key: seen for key, seen in self._stored.items() if key in self._open}
        self._ranks = {worker.key: (worker.attempt_id, worker.rank) for worker in workers}
        self._progress = {key: seen for key, seen in self._progress.items() if key in self._open}
        self._gpus = {gpu.uuid: gpu for gpu in node.gpus.all()}
        claims = GpuClaim.objects.filter(worker__in=list(workers), ended_at=None)
        rows = claims.values_list("gpu__uuid", "pk", "started_at")
        self._claims = {uuid: (pk, started_at) for uuid, pk, started_at in rows}
        self._options = ClusterOptions.current()
        self._read_at = time.monotonic()
        unknown = sum(
            not worker.ended_at and worker.key not in self._open for worker in self._reported
        )
        if unknown != node.unknown_workers:
            self._node.update(unknown_workers=unknown)

    def _desired(self) -> Desired:
        return Desired(
            acknowledged=self._sequence,
            workers=tuple(self._leases.added_to(self._open.values(), self._uptime_s)),
            forget=tuple(w.key for w in self._reported if w.ended_at and w.key not in self._open),
            log_offsets={key: log_of(key).end() for key in self._open},
            output_offsets={
                w.key: outputs_of(w.key).end()
                for w in self._reported
                if w.outputs_end and w.key in self._open
            },
        )


def note_heartbeats(node_ids: set[int]) -> None:
    Node.objects.filter(pk__in=node_ids).update(last_seen_at=timezone.now())
