"""One agent's session: store what it observed, and tell it what should run."""

import logging
import time
from datetime import UTC, datetime

from django.conf import settings
from django.db import transaction
from django.db.models import F
from django.utils import timezone

from agents.protocol import Assignment, Desired, Launch, Progress, Report, WorkerReport
from portal.inventory import services as inventory
from portal.inventory.models import Gpu, Node
from portal.jobs.models import GpuClaim, JobEvent, Worker
from portal.speeds import recording
from portal.telemetry import live
from portal.telemetry.logs import log_of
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
        self._gpus: set[str] = set()
        self._read_at = float("-inf")

    def receive(self, report: Report) -> Desired:
        if report.sequence <= self._sequence:
            return self._desired()
        self._sequence, self._reported = report.sequence, report.workers
        if time.monotonic() - self._read_at > REREAD_AFTER_S:
            self._reread()
        self._store_logs(report)
        self._store_progress(report)
        news = [seen for worker in report.workers if (seen := self._news_of(worker))]
        if news or report.inventory:
            self._store(report, news)
            self._reread()
        if report.samples is not None:
            samples = {
                uuid: sample for uuid, sample in report.samples.items() if uuid in self._gpus
            }
            live.record(self.node_id, samples, time.time())
        return self._desired()

    def refresh(self) -> Desired | None:
        """None until the agent has reported, since it may not know its GPUs yet."""
        self._reread()
        return self._desired() if self._sequence else None

    def close(self) -> None:
        self._node.update(connected_at=None)

    def _store_logs(self, report: Report) -> None:
        for chunk in report.logs:
            if chunk.key in self._open:
                try:
                    log_of(chunk.key).append(chunk.offset, chunk.data, settings.LOG_CAP_BYTES)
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
        """What is not stored yet. An exit counts only once the whole log is safely here."""
        if worker.key not in self._open:
            return None
        log = log_of(worker.key)
        complete = worker.ended_at is not None and log.end() >= worker.log_end
        seen = worker.model_copy(
            update={"log_end": 0} if complete else {"log_end": 0, "ended_at": None}
        )
        if complete:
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
                _tell_owners(inventory.record_inventory(node, report.boot_id, report.inventory))
            for seen in news:
                Worker.objects.filter(key=seen.key, node=node, ended_at=None).update(
                    started_at=when(seen.started_at),
                    ending_at=when(seen.ending_at or seen.ended_at),
                    ended_at=when(seen.ended_at),
                    cause=seen.cause or "",
                    exit_code=seen.exit_code,
                    detail=seen.detail,
                )
            wake_scheduler()
        self._stored.update({seen.key: seen for seen in news})

    def _reread(self) -> None:
        node = self._node.first()
        if node is None:
            raise SupersededError
        workers = Worker.objects.filter(node=node, ended_at=None).select_related("attempt")
        self._open = {worker.key: _assignment(worker) for worker in workers}
        self._stored = {key: seen for key, seen in self._stored.items() if key in self._open}
        self._ranks = {worker.key: (worker.attempt_id, worker.rank) for worker in workers}
        self._progress = {key: seen for key, seen in self._progress.items() if key in self._open}
        self._gpus = set(node.gpus.values_list("uuid", flat=True))
        self._read_at = time.monotonic()
        unknown = sum(
            not worker.ended_at and worker.key not in self._open for worker in self._reported
        )
        if unknown != node.unknown_workers:
            self._node.update(unknown_workers=unknown)

    def _desired(self) -> Desired:
        return Desired(
            acknowledged=self._sequence,
            workers=tuple(self._open.values()),
            forget=tuple(w.key for w in self._reported if w.ended_at and w.key not in self._open),
            log_offsets={key: log_of(key).end() for key in self._open},
        )


def note_heartbeats(node_ids: set[int]) -> None:
    Node.objects.filter(pk__in=node_ids).update(last_seen_at=timezone.now())


def _tell_owners(missing: list[Gpu]) -> None:
    for claim in GpuClaim.objects.filter(gpu__in=missing, ended_at=None):
        text = f"GPU {claim.gpu.index} of {claim.gpu.node} stopped answering. The job runs on."
        JobEvent.objects.create(job_id=claim.worker.attempt.job_id, at=timezone.now(), text=text)


def _assignment(worker: Worker) -> Assignment:
    attempt = worker.attempt
    is_warned = attempt.preempted_because and not worker.released_at
    return Assignment(
        key=worker.key,
        launch=None if worker.started_at else _launch(worker),
        stop=bool(attempt.stop_requested_at or worker.released_at),
        warn_for_s=attempt.warning_s(attempt.job) if is_warned else 0.0,
    )


def _launch(worker: Worker) -> Launch:
    attempt, job = worker.attempt, worker.attempt.job
    payload = job.payload
    return Launch(
        job_id=job.pk,
        attempt=attempt.number,
        command=payload.command or "",
        script=payload.script or "",
        args=tuple(payload.args),
        env=payload.env,
        workdir=payload.workdir or "",
        account=job.owner.unix_account,
        gpus=tuple(worker.claims.values_list("gpu__uuid", flat=True)),
        cpus=worker.cpus,
        memory_mib=worker.memory_mib,
        time_limit_s=job.resources.time_limit_s,
        grace_s=settings.STOP_GRACE_S,
        log_cap_bytes=settings.LOG_CAP_BYTES,
        rank=worker.rank,
        nodes=tuple(attempt.workers.values_list("node__name", flat=True)),
        master_address=attempt.master_address,
        master_port=attempt.master_port,
        signal=job.resources.signal or "",
        signal_lead_s=job.resources.signal_lead_s,
        signal_target=job.resources.signal_target,
    )
