"""One bridge's session: store what it saw in Slurm, and tell it what has changed here."""

import logging
import time
from datetime import UTC, datetime
from typing import Any

from django.db import transaction
from django.db.models import Case, F, QuerySet, Value, When
from django.db.models.functions import Coalesce
from django.utils import timezone

from agents.protocol.curve_file import curves_key, worker_key
from agents.protocol.slurm import BridgeDesired, BridgeReport, JobReport, SlurmAssignment
from agents.protocol.worker import EXITS, GPU_MEMORY_MESSAGES
from portal.backends.agent.log_intake import store_chunk
from portal.backends.agent.session import REREAD_AFTER_S
from portal.backends.base import Session, SupersededError
from portal.backends.peer_clock import PeerClock
from portal.backends.slurm import assignments, bridges
from portal.backends.slurm.models import Bridge, Handover
from portal.backends.slurm.progress import ProgressReader
from portal.cluster.models import Node
from portal.core.wakeups import wake_scheduler
from portal.jobs.environment import causes
from portal.jobs.logs import last_lines, log_of
from portal.jobs.models import Worker

logger = logging.getLogger(__name__)

NOTE_HEARD_EVERY_S = 5.0
TOLD_AT_ONCE = 100


class BridgeSession(Session):
    report_type = BridgeReport

    def __init__(self, bridge: Bridge) -> None:
        with transaction.atomic():
            Bridge.objects.filter(pk=bridge.pk).update(epoch=F("epoch") + 1, connected_at=None)
            self._bridge = Bridge.objects.filter(pk=bridge.pk, token_digest=bridge.token_digest)
            self._bridge = self._bridge.filter(epoch=Bridge.objects.get(pk=bridge.pk).epoch)
            bridge.nodes.update(connected_at=None)
        self._id, self._sequence, self._problem = bridge.pk, 0, bridge.problem
        self.peer, self._clock = bridge.peer, PeerClock()
        self._attempts: dict[str, int] = {}  # those not ended, by their first workers' keys
        self._keys: set[str] = set()  # of all of their workers
        self._facts: dict[str, object] = {}  # what each one's assignment depends on
        self._told: dict[str, object] = {}
        self._progress = ProgressReader()
        self._leaving: list[int] = []  # nodes that Slurm has dropped, with jobs still on them
        self._read_at = self._heard_at = float("-inf")

    @property
    def has_more(self) -> bool:
        return bool(self._sequence) and self._told != self._facts

    def receive(self, report: BridgeReport) -> BridgeDesired:
        self._sequence = report.sequence
        self._clock.hear(report.sent_at)
        if time.monotonic() - self._read_at > REREAD_AFTER_S:
            self._reread()
        logs = [chunk for chunk in report.logs if worker_key(chunk.key) in self._keys]
        for chunk in logs:
            try:
                store_chunk(chunk)
            except OSError as error:  # the bytes wait in the job's folder
                logger.error("Could not store a log: %s", error)
        is_heartbeat = time.monotonic() - self._heard_at > NOTE_HEARD_EVERY_S
        if any(job.key not in self._attempts for job in report.jobs):
            self._reread()
        news = [self._completed(job) for job in report.jobs if job.key in self._attempts]
        self._note_progress(report, {job.key for job in news if job.ended_at})
        if report.site or report.nodes or news or is_heartbeat or report.problem != self._problem:
            self._store(report, news, is_heartbeat)
        waiting = {job.key for job in news if not job.ended_at}
        ended = tuple(job.key for job in report.jobs if job.ended_at and job.key not in waiting)
        for key in ended:
            for table in (self._attempts, self._facts, self._told):
                table.pop(key, None)
        return self._desired({chunk.key for chunk in logs}, forget=ended)

    def refresh(self) -> BridgeDesired | None:
        if not self._sequence:
            return None
        if not self.has_more:
            self._reread()
        return self._desired(set()) if self.has_more else None

    def close(self) -> None:
        with transaction.atomic():
            if bridge := self._bridge.select_for_update(no_key=True).first():
                self._bridge.update(connected_at=None)
                bridge.nodes.update(connected_at=None)

    def _store(self, report: BridgeReport, news: list[JobReport], is_heartbeat: bool) -> None:
        now = timezone.now()
        with transaction.atomic():
            bridge = self._bridge.select_for_update(no_key=True).first()
            if bridge is None:
                raise SupersededError
            if report.site:
                self._leaving = bridges.record_site(bridge, report.site)
            if self._leaving:
                self._leaving = _retire_if_empty(self._leaving)
            if report.nodes:
                bridges.record_nodes(bridge, report.nodes)
            for job in news:
                _store_job(self._attempts[job.key], job, self._clock.shift_s)
            connected_at = bridge.connected_at or (None if report.has_more_nodes else now)
            self._bridge.update(connected_at=connected_at, last_seen_at=now, problem=report.problem)
            if is_heartbeat and not report.problem:  # what the bridge cannot see falls silent
                bridge.nodes.exclude(connected_at=None).update(last_seen_at=now)
            if news or report.problem != self._problem:
                wake_scheduler()
        self._problem = report.problem
        self._heard_at = time.monotonic() if is_heartbeat else self._heard_at

    def _note_progress(self, report: BridgeReport, ended: set[str]) -> None:
        for key in self._attempts.keys() & {
            *ended,
            *report.progress,
            *(c.key for c in report.logs),
        }:
            self._progress.note(key, self._attempts[key], report.progress.get(key), key in ended)

    def _completed(self, job: JobReport) -> JobReport:
        """An end is stored only once its logs are safely here."""
        if not job.ended_at:
            return job
        keys = list(
            Worker.objects.filter(attempt=self._attempts[job.key]).values_list("key", flat=True)
        )
        sent = [*keys, curves_key(job.key)]
        if any(log_of(key).end() < end for key, end in zip(sent, job.log_ends, strict=False)):
            return job.model_copy(update={"ended_at": None})
        for key in sent:
            log_of(key).sync()
        if job.cause in EXITS and job.exit_code and job.rank < len(keys):
            tail = last_lines(log_of(keys[job.rank]), 1000).encode()
            if any(message in tail for message in GPU_MEMORY_MESSAGES):
                return job.model_copy(update={"cause": "gpu_memory"})
            if cause := causes.after_exit(keys[job.rank], job.cause, job.exit_code):
                return job.model_copy(update={"detail": cause})
        return job

    def _reread(self) -> None:
        if not self._bridge.exists():
            raise SupersededError
        rows = list(_open_workers(self._id))
        self._keys = {key for key, *_ in rows}
        self._attempts = {key: attempt for key, rank, attempt, *_ in rows if not rank}
        self._facts = {key: facts for key, rank, _, *facts in rows if not rank}
        self._told = {key: facts for key, facts in self._told.items() if key in self._facts}
        self._progress.keep_only(self._attempts)
        self._read_at = time.monotonic()

    def _desired(self, logs: set[str], forget: tuple[str, ...] = ()) -> BridgeDesired:
        untold = [key for key, facts in self._facts.items() if self._told.get(key) != facts]
        attempts = [self._attempts[key] for key in untold[:TOLD_AT_ONCE]]
        handovers = Handover.objects.filter(attempt__in=attempts).order_by("attempt")
        changed: list[SlurmAssignment] = []
        if attempts:
            changed += map(
                assignments.assignment, handovers.select_related("attempt__job", "bridge")
            )
            logs.update(Worker.objects.filter(attempt__in=attempts).values_list("key", flat=True))
        self._told |= {key: self._facts[key] for key in untold[:TOLD_AT_ONCE]}
        return BridgeDesired(
            acknowledged=self._sequence,
            workers=tuple(changed),
            forget=forget,
            log_offsets={key: log_of(key).end() for key in logs},
        )


def _retire_if_empty(nodes: list[int]) -> list[int]:
    """Returns the others."""
    busy = set(
        Worker.objects.filter(node__in=nodes, released_at=None).values_list("node", flat=True)
    )
    bridges.retire_nodes(Node.objects.filter(pk__in=set(nodes) - busy))
    return list(busy)


def _open_workers(bridge: int) -> QuerySet[Worker, Any]:
    workers = Worker.objects.filter(ended_at=None, attempt__handover__bridge=bridge)
    return workers.values_list(
        *("key", "rank", "attempt", "released_at", "attempt__stop_requested_at"),
        *("attempt__job__cancel_requested_at", "attempt__handover__is_withdrawn"),
    )


def _store_job(attempt: int, job: JobReport, shift_s: float) -> None:
    def when(seconds: float | None) -> datetime | None:
        return None if seconds is None else datetime.fromtimestamp(seconds + shift_s, UTC)

    is_pending = bool(job.waits_for) and not job.is_placed
    Handover.objects.filter(attempt=attempt).update(
        slurm_id=job.slurm_id,
        waits_for=job.waits_for,
        has_nodes=job.is_placed,
        pending_since=Coalesce("pending_since", Value(timezone.now())) if is_pending else None,
        shares=[share.model_dump() for share in job.shares],
    )
    workers = Worker.objects.filter(attempt=attempt, ended_at=None)
    if job.started_at:
        workers.update(started_at=when(job.started_at))
    if job.ended_at:
        has_failed = job.cause not in EXITS or job.exit_code
        workers.update(
            ending_at=when(job.ended_at),
            ended_at=when(job.ended_at),
            cause=Case(
                When(rank=job.rank, then=Value(job.cause)),
                default=Value("stopped" if has_failed else "exit"),
            ),
            exit_code=job.exit_code,
            detail=job.detail,
        )
