"""A step of the tick: what the back ends observed becomes transitions, and frees GPUs."""

import logging
from dataclasses import replace
from datetime import datetime, timedelta

from django.conf import settings
from django.db import transaction
from django.db.models import Q, QuerySet
from django.utils import timezone

from agents.protocol import messages
from portal.backends import base as backends
from portal.backends import leases
from portal.cluster.models import SILENT_AFTER, NodeState
from portal.core.prepared import change, prepared, update
from portal.jobs import earlier_files
from portal.jobs.models import Attempt, GpuClaim, Job, JobEvent, Outcome, State, Worker
from portal.jobs.queries import workers_of
from portal.jobs.transitions import cancelled, locked_jobs, move
from portal.monitoring.speeds import recording
from portal.scheduling import history, lock, quarantine, reruns
from portal.scheduling.verdict import Verdict, judge
from scheduler import wording
from scheduler.model import Reason

logger = logging.getLogger(__name__)

GANG_START_WITHIN = timedelta(minutes=2)
OUTPUTS_WITHIN_S = 1800
NODE_SILENT = "node_silent"


@transaction.atomic
def settle(now: datetime, watching_since: datetime) -> set[int]:
    """Returns the nodes that have something new to do."""
    nodes: set[int] = set()
    for attempt in _unsettled(now - SILENT_AFTER):
        try:
            with transaction.atomic():
                nodes |= _Settlement(attempt, now, watching_since).run()
        except Exception:
            lock.raise_if_lost()
            logger.exception("Could not settle job %s; the others go on", attempt.job_id)
    quarantine.lift_for_those_gone()
    return nodes


@prepared
def _unsettled(heard_since: datetime) -> QuerySet[Attempt]:
    is_launching = Q(attempt__job__reason_code="starting", started_at=None)
    is_silent = Q(node__connected_at=None) | Q(node__last_seen_at__lt=heard_since)
    is_waited_for = is_silent & Q(
        attempt__job__state=State.RUNNING,
        attempt__job__reason_code=NODE_SILENT,
        leased_at=None,  # a job with a lease has renewed it before it runs
        node__retired_at=None,
        node__pool="",
    )
    is_well = ~is_silent & (Q(attempt__job__reason_code="running") | is_launching)
    workers = Worker.objects.filter(released_at=None).exclude(is_well | is_waited_for, cause="")
    return Attempt.objects.filter(pk__in=workers.values("attempt"), ended_at=None)


class _Settlement:
    def __init__(self, attempt: Attempt, now: datetime, watching_since: datetime) -> None:
        self.attempt, self.now, self.watching_since = attempt, now, watching_since
        (self.job,) = locked_jobs([attempt.job_id])
        self.workers = workers_of(attempt.pk)

    def run(self) -> set[int]:
        backends.of(self.workers[0].node).follow(self.attempt, self.job, self.workers, self.now)
        self._note_start()
        for worker in self.workers:
            leases.end_if_over(worker, self.job.resources.lease_s, self.now, self.watching_since)
        verdict = judge(self.job, self.attempt, self.workers) or self._gang_never_formed()
        for worker in self._holding():
            if worker.ended_at:
                self._release(worker, worker.ended_at)
            elif worker.node.retired_at or worker.lease_ended_at or self._overdue(worker):
                self._abandon(worker)
        left = {worker.node_id for worker in self.workers if not worker.ended_at}
        if verdict and not self._holding():
            self._close(verdict)
            return left
        is_done = (
            verdict and verdict.outcome == Outcome.SUCCEEDED and all(w.cause for w in self.workers)
        )
        must_stop = not (is_done or self.attempt.stop_requested_at or self._may_save(verdict))
        if verdict and must_stop:
            self._stop(verdict)
        self._note_silence(verdict)
        is_hurried = self.attempt.preempted_because and not self.attempt.warning_s(self.job)
        return left if (verdict and must_stop) or is_hurried else set()

    def _may_save(self, verdict: Verdict | None) -> bool:
        """Each node keeps the time limit itself, and one may save for longer than another."""
        asked = self.job.resources
        return bool(
            verdict
            and verdict.outcome == Outcome.TIMED_OUT
            and asked.resumable
            and not (asked.is_slurm_script or self.job.cancel_requested_at)
            and (self.now - verdict.at).total_seconds() < settings.MAX_WARNING_S
        )

    def _holding(self) -> list[Worker]:
        return [worker for worker in self.workers if not worker.released_at]

    def _note_start(self) -> None:
        starts = [worker.started_at for worker in self.workers if worker.started_at]
        if starts and not self.attempt.started_at:
            change(self.attempt, started_at=min(starts))
            if not self.job.started_at:
                change(self.job, started_at=min(starts))
        if self.job.state == State.STARTING and len(starts) == len(self.workers):
            move(self.job, State.RUNNING, self._running(), max(starts))

    def _running(self) -> Reason:
        return Reason(
            "running", f"Running on {', '.join(worker.node.name for worker in self.workers)}."
        )

    def _gang_never_formed(self) -> Verdict | None:
        """The members that did start must not hold their GPUs for one that may never."""
        late = ", ".join(worker.node.name for worker in self.workers if not worker.started_at)
        waited = self.now - max(self.attempt.placed_at, self.watching_since)
        if self.attempt.stop_requested_at or (
            late and self.attempt.started_at and waited > GANG_START_WITHIN
        ):
            text = f"Lost: {late or 'a node'} did not start its part in time."
            return Verdict(self.now, Outcome.LOST, Reason("lost_node", text))
        return None

    def _stop(self, verdict: Verdict) -> None:
        change(self.attempt, stop_requested_at=self.now)
        if self.job.state != State.STOPPING:
            move(self.job, State.STOPPING, verdict.reason, self.now, verdict.detail)

    def _overdue(self, worker: Worker) -> bool:
        """It should be dead by now. A silent node is waited for, unless the job is cancelled."""
        since = worker.ending_at or self.attempt.stop_requested_at
        if since is None or not (
            worker.node.state == NodeState.ONLINE or self.job.cancel_requested_at
        ):
            return False
        since = max(since, self.watching_since, worker.node.connected_at or since)
        may_save = self.job.resources.resumable and not self.job.cancel_requested_at
        allowed_s = settings.MAX_WARNING_S if may_save else self.attempt.warning_s(self.job)
        allowed_s += settings.STOP_GRACE_S + settings.KILL_DEADLINE_S
        allowed_s += OUTPUTS_WITHIN_S if messages.FILES in self.job.resources.features else 0
        return (self.now - since).total_seconds() > allowed_s

    def _release(self, worker: Worker, at: datetime) -> None:
        now = timezone.now()  # a tick that was held up also sees ends from after it began
        change(worker, released_at=min(max(at, self.attempt.placed_at), now))
        held = {"worker": worker.pk, "ended_at": None}
        update(GpuClaim, held, ended_at=worker.released_at, closed_at=now)

    def _abandon(self, worker: Worker) -> None:
        """Stop charging, but hand its GPUs to nobody until its agent says that it is gone."""
        self._release(worker, self.now)
        gpus = quarantine.impose(worker)
        if not (worker.node.retired_at or worker.lease_ended_at):
            text = (
                f"Its processes on {worker.node} were not confirmed gone in time. "
                f"{wording.count(gpus, 'GPU')} quarantined; the time is no longer charged."
            )
            JobEvent.objects.create(job=self.job, at=self.now, text=text)

    def _close(self, verdict: Verdict) -> None:
        job, attempt = self.job, self.attempt
        at = max(worker.released_at or self.now for worker in self.workers)
        change(attempt, ended_at=at, outcome=verdict.outcome, exit_code=verdict.exit_code)
        recording.ended(
            attempt, job.workload, resumed=job.resources.resumable and attempt.number > 1
        )
        earlier_files.stay_near(job)
        verdict = reruns.explained(job, verdict)
        if again := reruns.of(job, attempt, self.workers, verdict, self.now):
            if not job.cancel_requested_at:
                reason, not_before = again
                move(job, State.QUEUED, reason, at, verdict.detail, not_before=not_before)
                return
            verdict = replace(verdict, outcome=Outcome.CANCELLED, reason=cancelled(job))
        elif verdict.outcome in (Outcome.PREEMPTED, Outcome.REQUEUED):
            text = f"{verdict.reason.text} It is not run again, as it may still be alive."
            verdict = replace(verdict, reason=Reason(verdict.reason.code, text))
        ends = {Outcome.SUCCEEDED: State.SUCCEEDED, Outcome.CANCELLED: State.CANCELLED}
        state = ends.get(verdict.outcome, State.FAILED)
        if (
            state == State.CANCELLED and job.state != State.STOPPING
        ):  # by someone in its pool's scheduler
            move(job, State.STOPPING, verdict.reason, at)
        move(job, state, verdict.reason, at, verdict.detail, exit_code=verdict.exit_code)
        history.record(job)

    def _note_silence(self, verdict: Verdict | None) -> None:
        silent = ", ".join(w.node.name for w in self._holding() if w.node.state == NodeState.SILENT)
        if silent:
            text = f"No word from {silent}. The job may still run there, so it is not moved"
            text += " before its lease is over." if self.job.resources.lease_s else "."
            reason = Reason(NODE_SILENT, text)
        elif self.job.reason_code != NODE_SILENT:
            return
        elif self.job.state == State.STARTING:
            reason = Reason("starting", "Starting.")
        else:
            reason = (
                verdict.reason if verdict and self.job.state == State.STOPPING else self._running()
            )
        if reason.text != self.job.reason_text:
            Job.objects.filter(pk=self.job.pk).update(
                reason_code=reason.code, reason_text=reason.text
            )
