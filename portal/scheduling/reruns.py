"""Whether a job whose attempt has ended is queued again."""

from dataclasses import replace
from datetime import datetime, timedelta

from django.db.models import Q

from portal.cluster.models import Gpu
from portal.jobs.models import Attempt, Job, Outcome, Worker
from portal.monitoring.speeds.models import AttemptSpeed
from portal.scheduling.verdict import Verdict
from scheduler import wording
from scheduler.model import Reason

LONGEST_RETRY_PAUSE_S = 60
REQUEUE_PAUSE = timedelta(seconds=2)  # a script that requeues itself at once must not spin
STUCK_AFTER = 3  # attempts in a row that met the time limit at the very same step
RETRIED = (Outcome.FAILED, Outcome.LAUNCH_FAILED, Outcome.LOST)


def of(
    job: Job, attempt: Attempt, workers: list[Worker], verdict: Verdict, now: datetime
) -> tuple[Reason, datetime | None] | None:
    """Why and from when the job is queued again, if it is. A preemption spends no retry."""
    # A process that may still be alive must not get a twin.
    if not all(w.ended_at or w.lease_ended_at or w.node.retired_at for w in workers):
        return None
    if verdict.outcome == Outcome.PREEMPTED:
        return Reason("preempted", f"{verdict.reason.text} It is queued again."), None
    if verdict.outcome == Outcome.REQUEUED or _is_the_nodes_fault(job, attempt, verdict):
        text = f"{verdict.reason.text} It is queued again."
        return Reason("requeued", text), now + REQUEUE_PAUSE
    if verdict.outcome == Outcome.TIMED_OUT and job.resources.continuations:
        reason = _continuation(job, verdict)
        return (reason, None) if reason else None
    # One that outgrew its share would do so again, at its new neighbours' risk.
    if verdict.outcome not in RETRIED or any(worker.over_share_mib for worker in workers):
        return None
    counted = set(RETRIED) - ({Outcome.LOST} if job.resources.lease_s else set())
    # Not since its submission: a tick reads the clock first, so it can place a job before that.
    since = {"placed_at__gte": job.reopened_at} if job.reopened_at else {}
    spent = job.attempts.filter(outcome__in=counted, **since).count()
    retries = job.resources.retries
    if spent > retries:
        return None
    pause = timedelta(seconds=min(2 ** (spent - 1), LONGEST_RETRY_PAUSE_S))
    text = f"{verdict.reason.text} Retry {spent} of {retries} follows."
    return Reason("retrying", text), now + pause


def explained(job: Job, verdict: Verdict) -> Verdict:
    """At a resumable job's time limit: whether it gains ground, and why it may not go on."""
    if verdict.outcome != Outcome.TIMED_OUT or not job.resources.resumable:
        return verdict
    met = job.at_the_limit(job.attempts.all())
    steps, allowed, why = _steps_reached(met), job.resources.continuations, ""
    if not allowed:
        why = " With continuations, it would have gone on."
    elif len(met) > allowed:
        why = f" It has used its {wording.count(allowed, 'continuation')}."
    elif _is_stuck(steps):
        why = f" It is not continued: {STUCK_AFTER} attempts in a row ended at the same step."
    detail = verdict.detail
    if len(steps) > 1 and steps[-1] <= steps[-2]:
        detail = (
            f"It reached step {steps[-1]:,.0f}, and step {steps[-2]:,.0f} the time before. "
            "See that it resumes from a checkpoint, in a folder that every node can read."
        )
    reason = Reason(verdict.reason.code, verdict.reason.text + why)
    return replace(verdict, reason=reason, detail=detail)


def _continuation(job: Job, verdict: Verdict) -> Reason | None:
    met, allowed = job.at_the_limit(job.attempts.all()), job.resources.continuations
    if len(met) > allowed or _is_stuck(_steps_reached(met)):
        return None
    text = f"{verdict.reason.text} Continuation {len(met)} of {allowed} follows."
    return Reason("continuing", text)


def _steps_reached(attempts: list[Attempt]) -> list[float]:
    """By the latest few, as they reported it. A bar in the output may count just one attempt."""
    latest = attempts[-STUCK_AFTER:]
    rows = AttemptSpeed.objects.filter(attempt__in=latest, source="report").order_by("pk")
    steps = [row.done for row in rows if row.done is not None and not row.is_complete]
    is_one_run = len({row.total for row in rows}) == 1  # else a later stage has begun
    return steps if len(steps) == len(latest) and is_one_run else []


def _is_stuck(steps: list[float]) -> bool:
    return len(steps) == STUCK_AFTER and len(set(steps)) == 1


def _is_the_nodes_fault(job: Job, attempt: Attempt, verdict: Verdict) -> bool:
    """True only if the job also allows a rerun."""
    if verdict.outcome == Outcome.FAILED and job.resources.interruptible:
        gpus = Gpu.objects.filter(claims__worker__attempt=attempt)
        # One that has just been lost is not ready yet; so is every GPU of a drained node.
        is_lost = ~Q(not_ready="") & Q(node__drain_reason="")
        return gpus.filter(~Q(fault="", missing_since=None) | is_lost).exists()
    batch = job.payload.batch if verdict.outcome == Outcome.LOST else None
    is_leased = verdict.outcome == Outcome.LOST and job.resources.lease_s
    return bool(is_leased or (batch and batch.requeue))
