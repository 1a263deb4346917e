"""One agent's session: store what it observed, and tell it what should run."""

import time
from datetime import UTC, datetime
from operator import attrgetter

from django.db import transaction
from django.db.models import F, Q, QuerySet
from django.utils import timezone

from agents.protocol.curve_file import curves_key
from agents.protocol.messages import Assignment, Desired, Progress, Report, WorkerReport
from portal.backends import base, leases
from portal.backends.agent import assignments
from portal.backends.agent.log_intake import QUIET_BYTES, Intake
from portal.backends.agent.sampling import Sampling
from portal.backends.base import SupersededError
from portal.backends.peer_clock import PeerClock
from portal.cluster import services as inventory
from portal.cluster.models import Node
from portal.core.prepared import prepared, update
from portal.core.wakeups import wake_scheduler
from portal.jobs.environment import causes
from portal.jobs.logs import log_of, outputs_of
from portal.jobs.models import Worker, WorkerFiles
from portal.monitoring.health import faults
from portal.monitoring.speeds import recording
from portal.monitoring.telemetry import cpu

REREAD_AFTER_S = 5.0  # in case a hint was lost
PROGRESS_EVERY_S = 60.0
_UNSTARTED = WorkerReport(key="0" * 32)
_facts = attrgetter(
    *WorkerReport.model_fields.keys() - {"key", "log_end", "outputs_end", "curves_end"}
)


class Session(base.Session):
    node_id: int

    def __init__(self, node: Node) -> None:
        self.node_id, self.peer = node.pk, str(node.pk)
        with transaction.atomic():
            Node.objects.filter(pk=node.pk).update(epoch=F("epoch") + 1, connected_at=None)
            epoch = Node.objects.values_list("epoch", flat=True).get(pk=node.pk)
        self._identity = node.pk, node.token_digest or "", epoch
        self._sequence, self._clock = 0, PeerClock()
        self._open: dict[str, Assignment] = {}  # the node's workers that have not ended
        self._stored: dict[str, WorkerReport] = {}
        self._reported: tuple[WorkerReport, ...] = ()
        self._ranks: dict[str, tuple[int, int]] = {}  # with their attempts
        self._progress: dict[str, tuple[Progress, float, float]] = {}  # and first and last stored
        self._intake = Intake()
        self._sampling = Sampling(node.pk)
        self.reread_after_s, self.log_pause_s = REREAD_AFTER_S, 0.0
        self._read_at = float("-inf")
        self._leases = leases.Renewals()
        self._uptime_s: float | None = None
        self._drain_reason, self._doctor_asked_at = node.drain_reason, node.doctor_asked_at

    def receive(self, report: Report) -> Desired:
        if report.sequence <= self._sequence:
            return self._desired()
        self._sequence, self._reported = report.sequence, report.workers
        self._uptime_s = report.uptime_s
        self._clock.hear(report.sent_at)
        if time.monotonic() - self._read_at > self.reread_after_s:
            self._reread()
        self._intake.store(report)
        self._store_progress(report)
        cpu.record({key: used_s for key, used_s in report.cpu_s.items() if key in self._open})
        news = [seen for worker in report.workers if (seen := self._news_of(worker))]
        if any(seen.ended_at for seen in news):
            self._sampling.meter.store()
        if news or report.inventory:
            self._store(report, news)
            self._reread()
        if report.samples is not None:
            self._sampling.take(report.samples, report.shares, self._clock.shift_s)
        return self._desired()

    def is_routine(self, report: Report) -> bool:
        """Whether the report may wait for a batch: it is small, and has no news of a worker."""
        if (
            report.inventory
            or report.outputs
            or sum(len(c.data) for c in report.logs) > QUIET_BYTES
        ):
            return False
        return not any(self._differs(w) for w in report.workers if w.key in self._open)

    def refresh(self) -> Desired | None:
        """None until the agent has reported, since it may not know its GPUs yet."""
        self._reread()
        return self._desired() if self._sequence else None

    def close(self) -> None:
        _own(*self._identity).update(connected_at=None)
        self._sampling.meter.store()

    def _store_progress(self, report: Report) -> None:
        """Less often as a worker ages and agents get many, but always before its end."""
        now, ended = time.monotonic(), {worker.key for worker in report.workers if worker.ended_at}
        for key, progress in report.progress.items():
            if key not in self._open:
                continue
            last, first_at, last_at = self._progress.get(key, (None, now, now))
            pause_s = max((now - first_at) / 10, self.reread_after_s - REREAD_AFTER_S)
            is_due = last is None or now - last_at >= min(pause_s, PROGRESS_EVERY_S)
            if progress != last and (is_due or key in ended):
                recording.progressed(*self._ranks[key], progress, timezone.now())
                self._progress[key] = progress, first_at, now

    def _news_of(self, worker: WorkerReport) -> WorkerReport | None:
        """What is not stored yet. An exit counts only once log and outputs are safely here."""
        if worker.key not in self._open:
            return None
        if worker.ended_at is not None and not self._has_all_of(worker):
            worker = worker.model_copy(update={"ended_at": None})
        elif worker.ended_at and (
            cause := causes.after_exit(worker.key, worker.cause, worker.exit_code)
        ):
            worker = worker.model_copy(update={"detail": cause})
        return worker if self._differs(worker) else None

    def _differs(self, worker: WorkerReport) -> bool:
        return _facts(worker) != _facts(self._stored.get(worker.key, _UNSTARTED))

    def _has_all_of(self, worker: WorkerReport) -> bool:
        ends = {log_of(worker.key): worker.log_end, outputs_of(worker.key): worker.outputs_end}
        if worker.curves_end:
            ends[log_of(curves_key(worker.key))] = worker.curves_end
        if is_whole := all(log.end() >= at for log, at in ends.items()):
            for log in ends:
                log.sync()
        return is_whole

    def _store(self, report: Report, news: list[WorkerReport]) -> None:
        shift_s = self._clock.shift_s

        def when(seconds: float | None) -> datetime | None:
            return None if seconds is None else datetime.fromtimestamp(seconds + shift_s, UTC)

        with transaction.atomic():
            node = next(iter(_locked(*self._identity)), None)
            if node is None:
                raise SupersededError
            if report.inventory:
                missing = inventory.record_inventory(node, report.boot_id, report.inventory)
                # One that is lost still has a sample, whose XID is told instead.
                faults.tell_of_missing([g for g in missing if g.uuid not in (report.samples or ())])
            for seen in news:
                is_stored = update(
                    Worker,
                    {"key": seen.key, "node": node.pk, "ended_at": None},
                    started_at=when(seen.started_at),
                    ending_at=when(seen.ending_at or seen.ended_at),
                    ended_at=when(seen.ended_at),
                    cause=seen.cause or "",
                    exit_code=seen.exit_code,
                    detail=seen.detail,
                    time_limit_s=seen.time_limit_s,
                    share_kept_by=seen.share_kept_by,
                    over_share_mib=seen.over_share_mib,
                )
                if is_stored and seen.ended_at and (seen.outputs_end or seen.files_remarks):
                    _note_files(seen)
            wake_scheduler()
        self._stored.update({seen.key: seen for seen in news})

    def _reread(self) -> None:
        if not (rows := _facts_of_node(*self._identity)):
            raise SupersededError
        ((noted, self._drain_reason, self._doctor_asked_at),) = rows
        workers = _unended(self.node_id)
        self._leases.cover(workers)
        self._open = {w.key: assignments.assignment(w, self._open.get(w.key)) for w in workers}
        self._intake.expect({worker.key: worker.attempt.job.owner_id for worker in workers})
        self._stored = {key: seen for key, seen in self._stored.items() if key in self._open}
        self._ranks = {worker.key: (worker.attempt_id, worker.rank) for worker in workers}
        self._progress = {key: seen for key, seen in self._progress.items() if key in self._open}
        self._read_at, self._sampling.is_stale = time.monotonic(), True
        unknown = sum(
            not worker.ended_at and worker.key not in self._open for worker in self._reported
        )
        if unknown != noted:
            _own(*self._identity).update(unknown_workers=unknown)

    def _desired(self) -> Desired:
        return Desired(
            acknowledged=self._sequence,
            workers=tuple(self._leases.added_to(self._open.values(), self._uptime_s)),
            forget=tuple(w.key for w in self._reported if w.ended_at and w.key not in self._open),
            is_drained=bool(self._drain_reason),
            doctor_asked_at=self._doctor_asked_at.timestamp() if self._doctor_asked_at else None,
            log_pause_s=self.log_pause_s,
            log_offsets=self._intake.log_offsets(self._reported),
            output_offsets=self._intake.output_offsets(self._reported),
        )


def _note_files(seen: WorkerReport) -> None:
    WorkerFiles.objects.create(
        worker=Worker.objects.get(key=seen.key),
        size_bytes=seen.outputs_end,
        remarks=seen.files_remarks,
        left_in=seen.files_left_in,
    )


def _own(pk: int, token_digest: str, epoch: int) -> QuerySet[Node]:
    return Node.objects.filter(pk=pk, token_digest=token_digest, epoch=epoch)


@prepared
def _locked(pk: int, token_digest: str, epoch: int) -> QuerySet[Node]:
    return _own(pk, token_digest, epoch).select_for_update(no_key=True)


@prepared
def _facts_of_node(
    pk: int, token_digest: str, epoch: int
) -> QuerySet[Node, tuple[int, str, datetime | None]]:
    own = _own(pk, token_digest, epoch)
    return own.values_list("unknown_workers", "drain_reason", "doctor_asked_at")


@prepared
def _unended(node: int) -> QuerySet[Worker]:
    workers = Worker.objects.filter(node=node, ended_at=None).select_related("attempt__job")
    return workers.defer("attempt__job__stored_payload")


def nodes_with_work_due() -> set[int]:
    """Those that have yet to start or stop something."""
    awaited = Q(started_at=None) | ~Q(attempt__stop_requested_at=None) | ~Q(released_at=None)
    workers = Worker.objects.filter(awaited, ended_at=None).order_by()
    return set(workers.values_list("node", flat=True))


def note_heartbeats(node_ids: set[int]) -> None:
    Node.objects.filter(pk__in=node_ids).update(last_seen_at=timezone.now())
