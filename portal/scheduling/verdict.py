"""How an attempt ends, judged from its workers. The first thing that went wrong is the cause."""

import signal
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from gpuyard.units import format_duration
from portal.jobs.environment import causes
from portal.jobs.models import Attempt, Job, Outcome, Worker
from portal.jobs.transitions import cancelled
from portal.monitoring.speeds.models import AttemptSpeed
from portal.scheduling import gpu_memory
from scheduler import wording
from scheduler.model import Reason


@dataclass(frozen=True)
class Verdict:
    at: datetime
    outcome: Outcome
    reason: Reason
    exit_code: int | None = None
    detail: str = ""  # may name the owner's files


def judge(job: Job, attempt: Attempt, workers: Sequence[Worker]) -> Verdict | None:
    """None while nothing has gone wrong and some worker is still at work."""
    found = [failure for worker in workers if (failure := _failure(job, worker))]
    after_warning = _after_warning(job, attempt, workers, has_failed=bool(found))
    found += after_warning or ()
    for worker in workers:
        if worker.cause == "requeue" and worker.ending_at:  # it may answer a time limit so
            reason = Reason("requeued", worker.detail or "It asked to be requeued.")
            found = [Verdict(worker.ending_at, Outcome.REQUEUED, reason, worker.exit_code)]
    # A Slurm script is over when its first node is done; the others only served its srun.
    deciding = workers[:1] if job.resources.is_slurm_script else workers
    clean = ("exit", "warned") if after_warning == [] else ("exit",)
    endings = [at for w in deciding if w.cause in clean and not w.exit_code and (at := w.ending_at)]
    if len(endings) == len(deciding):
        found.append(
            Verdict(max(endings), Outcome.SUCCEEDED, Reason("succeeded", "Exited with code 0."), 0)
        )
    code = next((worker.exit_code for worker in workers if worker.exit_code is not None), None)
    if job.cancel_requested_at:
        found.append(Verdict(job.cancel_requested_at, Outcome.CANCELLED, cancelled(job), code))
    # Work that was finished before the signal reached it is not done again.
    has_succeeded = any(verdict.outcome == Outcome.SUCCEEDED for verdict in found)
    for worker in () if has_succeeded else workers:
        if worker.lease_ended_at and not worker.ending_at:
            # From its last word on, since its peers may have failed for want of it.
            at = worker.leased_at or attempt.placed_at
            found.append(Verdict(at, Outcome.LOST, _loss(job, worker)))
    if attempt.preempted_because and attempt.stop_requested_at and not has_succeeded:
        reason = Reason("preempted", attempt.preempted_because)
        found.append(Verdict(attempt.stop_requested_at, Outcome.PREEMPTED, reason, code))
    return min(found, key=lambda verdict: verdict.at, default=None)


def _failure(job: Job, worker: Worker) -> Verdict | None:
    node, code = worker.node, worker.exit_code
    at = worker.ending_at or worker.ended_at
    if at is None:
        if node.retired_at:
            return Verdict(
                node.retired_at,
                Outcome.LOST,
                Reason("lost_node", f"Lost: an admin retired {node}."),
            )
        return None
    outcome, detail = Outcome.FAILED, ""
    match worker.cause:
        case "exit" if code:
            reason, detail = _exit_with(code, worker), worker.detail
        case "signal":
            reason = Reason("signal", f"Killed by {_signal_name(code or 0)} on {node}.")
        case "host_memory":
            limit = wording.memory(worker.memory_mib)
            text = f"Ran out of host memory on {node}, at its limit of {limit}. Ask for more."
            reason = Reason("host_memory", text)
        case "gpu_memory":
            reason = Reason("gpu_memory", gpu_memory.explain(job, worker))
        case "time_limit" | "cancelled":
            outcome, reason = _cut_short(job, worker)
        case "launch_error":
            outcome, detail = Outcome.LAUNCH_FAILED, causes.after_launch_error(job, worker)
            where = f"in {node.scheduler_name}" if node.pool else f"on {node}"
            reason = Reason("launch_error", f"Could not start {where}.")
        case "lost" | "lease":
            outcome, reason = Outcome.LOST, _loss(job, worker)
        case _:
            return None
    return Verdict(at, outcome, reason, code, detail)


def _exit_with(code: int, worker: Worker) -> Reason:
    by_signal = f", which usually means {_signal_name(code)}" if 128 < code < 160 else ""
    return Reason("exit_code", f"Exited with code {code} on {worker.node}{by_signal}.")


def _after_warning(
    job: Job, attempt: Attempt, workers: Sequence[Worker], has_failed: bool
) -> list[Verdict] | None:
    """What went wrong with those that exited after the warning for the time limit.

    Trainers exit with 0 when signalled, so only their progress tells whether they had finished.
    None until all have ended: the last progress comes with the end, and peers may still be saving.
    """
    warned = [(at, w) for w in workers if w.cause == "warned" and (at := w.ending_at)]
    if not warned or not (has_failed or all(w.ended_at or w.released_at for w in workers)):
        return None
    progress = AttemptSpeed.objects.filter(attempt=attempt).first()
    if progress and progress.is_complete:
        return [
            Verdict(at, Outcome.FAILED, _exit_with(code, worker), code)
            for at, worker in warned
            if (code := worker.exit_code)
        ]
    at, first = min(warned, key=lambda pair: pair[0])
    limit = format_duration(first.time_limit_s or job.resources.time_limit_s or 0)
    text = f"Stopped at the warning for its time limit of {limit}."
    return [
        Verdict(
            at, Outcome.TIMED_OUT, Reason("time_limit", text), first.exit_code, _how_far(progress)
        )
    ]


def _how_far(progress: AttemptSpeed | None) -> str:
    if progress and progress.source == "report" and progress.done is not None and progress.total:
        return f"It had reached step {progress.done:,.0f} of {progress.total:,.0f}."
    return "Its output does not show that it had finished. gpuyard.report(step, total) can say so."


def _cut_short(job: Job, worker: Worker) -> tuple[Outcome, Reason]:
    """By a time limit or from outside. If a pool's scheduler did it, the detail says so."""
    if worker.cause == "cancelled":
        return Outcome.CANCELLED, Reason("cancelled", worker.detail)
    limit = format_duration(worker.time_limit_s or job.resources.time_limit_s or 0)
    text = worker.detail or f"Reached its time limit of {limit}."
    return Outcome.TIMED_OUT, Reason("time_limit", text)


def _loss(job: Job, worker: Worker) -> Reason:
    if worker.cause == "lost":
        return Reason("lost_node", f"Lost on {worker.node}. {worker.detail}")
    lease = format_duration(job.resources.lease_s or 0)
    return Reason("lease_over", f"Lost: {worker.node} was cut off beyond its lease of {lease}.")


def _signal_name(exit_code: int) -> str:
    number = exit_code - 128
    names = {int(known): f" ({known.name})" for known in signal.Signals}
    return f"signal {number}{names.get(number, '')}"
