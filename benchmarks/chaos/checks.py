"""The guarantees, judged by the jobs' ledger and not by the portal's own records. Pure."""

from collections import Counter
from collections.abc import Iterator, Sequence

from benchmarks.chaos import change_checks, gpu_checks, workload
from benchmarks.chaos.evidence import Ending, Evidence, grouped
from benchmarks.chaos.ledger import Run
from benchmarks.chaos.workload import JobSpec


def violations(evidence: Evidence) -> dict[str, list[str]]:
    return {
        "acknowledged jobs lost": list(_lost_jobs(evidence)),
        "continuations that spent a retry": [
            f"job {job} is {ending}: {evidence.specs[ending.name]}"
            for job, ending in evidence.endings.items()
            if _was_denied_a_retry(evidence.specs[ending.name], ending)
        ],
        "attempts started twice": list(_started_twice(evidence)),
        **gpu_checks.violations(evidence),
        **change_checks.violations(evidence),
        "logs with bytes lost": [found for r in evidence.runs if (found := _bad_log(evidence, r))],
        "processes left over": list(evidence.left_over),
    }


def _lost_jobs(evidence: Evidence) -> Iterator[str]:
    runs = grouped(evidence.runs, lambda run: [run.job])
    for name, job in evidence.acknowledged.items():
        ending, spec = evidence.endings.get(job), evidence.specs[name]
        if ending is None or ending.name != name:
            yield f"job {job} is gone"
        elif not (_is_as_specified(spec, ending, runs[job]) or _was_denied_a_retry(spec, ending)):
            yield f"job {job} is {ending}, after {len(runs[job])} runs: {spec}"


def _is_as_specified(spec: JobSpec, ending: Ending, runs: Sequence[Run]) -> bool:
    """No fault of the run may cost a job an attempt."""
    if ending.state == "cancelled":
        return spec.cancel_after_s is not None
    outcomes = ending.outcomes
    for number, outcome in enumerate(outcomes, 1):
        is_last = number == len(outcomes)
        if outcome not in _may_end(spec, ending, number) or (
            _is_over(spec, outcomes[:number]) != is_last
        ):
            return False
    last = [run for run in runs if run.attempt == len(outcomes)]
    if not last:
        return False
    if outcomes[-1] == "succeeded":
        nodes = spec.shapes[last[0].edition].nodes
        return ending.state == "succeeded" and sum(run.is_done for run in last) == nodes
    has_its_code = outcomes[-1] == "timed_out" or ending.exit_code == workload.FAILURE_CODE
    return ending.state == "failed" and has_its_code


def _may_end(spec: JobSpec, ending: Ending, attempt: int) -> set[str]:
    """On a starved machine any attempt can meet its time limit, but only by lasting that long."""
    found = {"preempted"} if spec.interruptible else set()
    if spec.continuations and ending.lasted_s[attempt - 1] >= workload.TIME_LIMIT_S:
        found.add("timed_out")
    if attempt > spec.overruns:
        found.add("failed" if attempt <= spec.overruns + spec.failures else "succeeded")
    return found


def _is_over(spec: JobSpec, outcomes: Sequence[str | None]) -> bool:
    had = Counter(outcomes)
    is_spent = had["failed"] > spec.retries or had["timed_out"] > spec.continuations
    return is_spent or had["succeeded"] > 0


def _was_denied_a_retry(spec: JobSpec, ending: Ending) -> bool:
    """It has failed for good with a retry left, after a continuation."""
    has_failed = ending.state == "failed" and list(ending.outcomes[-1:]) == ["failed"]
    return has_failed and "timed_out" in ending.outcomes and not _is_over(spec, ending.outcomes)


def _started_twice(evidence: Evidence) -> Iterator[str]:
    for job, ending in evidence.endings.items():
        if evidence.acknowledged.get(ending.name) != job:
            yield f"job {job} is a second job for the key {ending.name}"
    for run in evidence.runs:
        shown = evidence.endings.get(run.job)
        if run.starts > 1:
            yield f"{run} started {run.starts} times"
        elif shown is None or run.attempt > len(shown.outcomes):
            yield f"{run} ran, and the portal does not show it"
    for runs in grouped(evidence.runs, lambda run: [run.job]).values():
        for run in runs:
            if any(other.attempt < run.attempt and other.last > run.first for other in runs):
                yield f"{run} began while an earlier attempt was alive"


def _bad_log(evidence: Evidence, run: Run) -> str:
    """It holds all that was written, or past the cap half a cap from each end."""
    spec, log, half = evidence.specs[run.name], evidence.log_of(run), workload.LOG_CAP_BYTES // 2
    written = workload.output(run.job, run.attempt, run.rank, run.lines)
    # One that was stopped may have written part of another step.
    lines = min(run.lines + spec.lines_a_step, spec.steps * spec.lines_a_step)
    at_most = workload.output(run.job, run.attempt, run.rank, lines)
    if log.startswith(written) and at_most.startswith(log):
        return ""
    if len(at_most) > 2 * half and len(log) >= 2 * half and log[:half] == at_most[:half]:
        tail_at = at_most.find(log[-half:])
        if tail_at >= 0 and tail_at + half >= max(len(written), 2 * half):
            return ""
    return f"{run} wrote {len(written):,} bytes; its log has {len(log):,}, or other ones"
