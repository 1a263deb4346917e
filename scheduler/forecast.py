"""Estimate when a waiting job will start, and find small changes that would start it sooner."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from scheduler import start_ranges, wording
from scheduler.cycle import decide
from scheduler.explanations import admission
from scheduler.job_lengths import workload_of
from scheduler.model import Job, Plan, Policy, Reason, Snapshot
from scheduler.placement.cluster import index
from scheduler.placement.ledger import Ledger
from scheduler.placement.options import option_finder
from scheduler.sim.forward import Future, knows_lengths, run_forward, run_futures
from scheduler.start_ranges import Waits

NO_ESTIMATE = {
    "unknown_lengths": "It waits for jobs with no time limit, no progress and no earlier runs, "
    "so nothing says when they will end.",
    "too_far": "Too many jobs come before it to look that far ahead.",
    "needs_admin": "No job's end will start it: the cluster, a quota or a budget must change.",
    "held_back": "It waits for other jobs, or for a time, before the scheduler considers it.",
    "pending": "It is being worked out.",
}
TIME_LIMITS_S = {"1d": 86400, "12h": 43200, "4h": 14400, "1h": 3600, "15m": 900}
LIMIT_MARGIN = 1.1  # over what a job is known to need
RUNS_COMPARED = 10  # a shorter limit must have sufficed for so many of its workload's latest runs
MAX_SUGGESTIONS = 4
# A change is worth naming if it saves both this long and this share of the wait.
LEAST_GAIN_S, LEAST_GAIN = 30, 0.1


@dataclass(frozen=True, slots=True)
class StartEstimate:
    at: float | None
    guessed: bool = False  # it assumes that jobs use up their time limits
    why_none: str = ""  # a key of NO_ESTIMATE
    waits: Waits | None = None  # as simulated, before any margins; None if it starts now or never


@dataclass(frozen=True, slots=True)
class Variant:
    """A job with one change made."""

    text: str
    change: Mapping[str, object]  # as fields of a submission
    job: Job

    def edited(self) -> Job:
        """As a new revision, so that what was reserved for the old one is fitted to it."""
        return replace(self.job, revision=self.job.revision + 1)


@dataclass(frozen=True, slots=True)
class Suggestion:
    text: str
    change: Mapping[str, object]
    at: float
    waits: Waits | None = None


def start_estimates(
    snapshot: Snapshot,
    policy: Policy,
    plan: Plan,
    jobs: Collection[Job],
    may_go_on: Callable[[], bool],
) -> dict[int, StartEstimate]:
    """Estimate the starts of these queued jobs. `plan` is what `decide` makes of the snapshot."""
    found = {start.job: StartEstimate(snapshot.now) for start in plan.starts}
    for job in jobs:
        if job.id not in found and _needs_admin(snapshot, job, plan.waiting.get(job.id)):
            found[job.id] = StartEstimate(None, why_none="needs_admin")
    if left := {job.id for job in jobs}.difference(found):
        found |= _simulated(snapshot, policy, left, may_go_on)
    return {job.id: found[job.id] for job in jobs}


def _simulated(
    snapshot: Snapshot, policy: Policy, jobs: Collection[int], may_go_on: Callable[[], bool]
) -> dict[int, StartEstimate]:
    futures, is_known = run_futures(snapshot, policy, jobs, may_go_on), knows_lengths(snapshot)
    return {job: _estimate(job, snapshot.now, futures, is_known) for job in jobs}


def _estimate(job: int, now: float, futures: list[Future], is_known: bool) -> StartEstimate:
    """The middle future's start. With lengths unknown, the drawn ones only give the range."""
    starts = {f.starts[job].at - now: f.starts[job] for f in futures[::-1] if job in f.starts}
    central = futures[0]
    if not starts or not (is_known or job in central.starts):
        why = "unknown_lengths" if central.is_busy else "needs_admin"
        return StartEstimate(None, why_none="too_far" if central.was_cut else why)
    waits_s = [future.starts[job].at - now for future in futures if job in future.starts]
    waits = start_ranges.simulated(waits_s, len(futures))
    # Time runs out first for the futures with the longest queues, and it starts after their ends.
    unstarted_s = [f.reached - now for f in futures if f.was_cut and job not in f.starts]
    waits = waits._replace(longest=max([waits.longest, *unstarted_s]))
    if not is_known:
        waits = waits._replace(usual=central.starts[job].at - now)
    return StartEstimate(starts[waits.usual].at, starts[waits.usual].guessed, waits=waits)


def _needs_admin(snapshot: Snapshot, job: Job, reason: Reason | None) -> bool:
    caps = snapshot.team(job.team).max_gpus, snapshot.user_caps.get(job.user)
    if any(cap is not None and cap < min(job.request.gpu_counts) for cap in caps):
        return True
    return reason is not None and reason.code in (
        "out_of_service",
        "no_longer_fits",
        "admins_only",
        "budget_spent",
    )


def suggestions(
    snapshot: Snapshot,
    policy: Policy,
    job: Job,
    otherwise_at: float | None,
    may_go_on: Callable[[], bool],
    carry_out: Callable[[Variant], Job | None] = Variant.edited,
) -> list[Suggestion]:
    """For each kind of change, the smallest that starts the job now, or else sooner.

    `carry_out` gives the job as the change would really leave it, or None if it would be refused.
    """

    def at_once(variant: Job) -> StartEstimate | None:
        return StartEstimate(snapshot.now) if starts_at_once(snapshot, policy, variant) else None

    sooner = _Sooner(snapshot, policy, job.id, otherwise_at, may_go_on).estimate
    real: dict[str, Job | None] = {}
    by_kind = dict(enumerate(_variants(job, snapshot)))
    found: list[Suggestion] = []
    for check in (at_once, sooner):  # the cheap one first, in case time runs out
        for kind, variants in list(by_kind.items()):
            for variant in variants:
                if len(found) == MAX_SUGGESTIONS or not may_go_on():
                    break
                if variant.text not in real:
                    is_possible = _admitted(variant.job, snapshot)
                    real[variant.text] = carry_out(variant) if is_possible else None
                changed = real[variant.text]
                if changed and (new := check(changed)) and new.at is not None:
                    found.append(Suggestion(variant.text, variant.change, new.at, new.waits))
                    del by_kind[kind]
                    break
    return sorted(found, key=lambda suggestion: suggestion.at)


@dataclass
class _Sooner:
    snapshot: Snapshot
    policy: Policy
    job: int
    otherwise_at: float | None
    may_go_on: Callable[[], bool]

    def estimate(self, variant: Job) -> StartEstimate | None:
        """As it would be after the change, if that gains. One future is cheaper, so it sifts."""
        now, changed = self.snapshot.now, with_job(self.snapshot, variant)
        if not _is_gain(now, self._central_at(changed), self._unchanged_at):
            return None
        new = _simulated(changed, self.policy, {self.job}, self.may_go_on)[self.job]
        return new if _is_gain(now, new.at, self.otherwise_at) else None

    @cached_property
    def _unchanged_at(self) -> float | None:
        return None if self.otherwise_at is None else self._central_at(self.snapshot)

    def _central_at(self, snapshot: Snapshot) -> float | None:
        start = run_forward(snapshot, self.policy, {self.job}, self.may_go_on).starts.get(self.job)
        return start.at if start else None


def with_job(snapshot: Snapshot, job: Job) -> Snapshot:
    """The snapshot once this job has been queued, or edited."""
    queue = tuple(job if other.id == job.id else other for other in snapshot.queue)
    return replace(snapshot, queue=queue if any(other is job for other in queue) else (*queue, job))


def starts_at_once(snapshot: Snapshot, policy: Policy, job: Job) -> bool:
    plan = decide(with_job(snapshot, job), policy, with_reasons=False)
    return any(start.job == job.id for start in plan.starts)


def _is_gain(now: float, at: float | None, otherwise_at: float | None) -> bool:
    if at is None or otherwise_at is None:
        return at is not None
    return otherwise_at - at >= max(LEAST_GAIN_S, LEAST_GAIN * (otherwise_at - now))


def _admitted(job: Job, snapshot: Snapshot) -> bool:
    return any(admission.refusal(job, gpus, snapshot) is None for gpus in job.request.gpu_counts)


def _variants(job: Job, snapshot: Snapshot) -> list[list[Variant]]:
    """The changes to try: a list for each kind, from the smallest change to the largest."""
    kinds = (
        *(_fewer_gpus, _other_types, _smaller_gpus, _distributed, _interruptible),
        *(_fewer_cpus, _less_memory, _time_limits),
    )
    return [list(kind(job, snapshot)) for kind in kinds]


def _asking(job: Job, **changes: Any) -> Job:
    return replace(job, request=replace(job.request, **changes))


def _fewer_gpus(job: Job, snapshot: Snapshot) -> Iterator[Variant]:
    request, least = job.request, min(job.request.gpu_counts)
    if request.whole_nodes:
        return
    free = [sum(map(request.accepts, room.gpus)) for room in Ledger.free(snapshot).serving(request)]
    counts = {max(free, default=0), *(1 << power for power in range(least.bit_length()))}
    for gpus in sorted((n for n in counts if 0 < n < least), reverse=True):
        text = f"With {wording.count(gpus, 'GPU')}"
        yield Variant(text, {"gpus": gpus}, _asking(job, gpu_counts=(gpus,)))


def _other_types(job: Job, snapshot: Snapshot) -> Iterator[Variant]:
    """Each other GPU type, the fastest for this job first."""
    if not job.request.gpu_types:
        return
    gpus = max(job.request.gpu_counts)
    rates = {
        gpu.type: job.profile.speeds.rate(gpu.type, gpus)
        for node in snapshot.nodes
        for gpu in node.gpus
        if gpu.type not in job.request.gpu_types and not (gpu.is_mig and gpus > 1)
    }
    for name in sorted(filter(rates.get, rates), key=lambda name: (-rates[name], name)):
        yield Variant(
            f"On {name}", {"gpu_types": [name]}, _asking(job, gpu_types=frozenset([name]))
        )


def _smaller_gpus(job: Job, snapshot: Snapshot) -> Iterator[Variant]:
    if not job.request.min_gpu_memory_mib:
        return
    any_size = replace(job.request, min_gpu_memory_mib=0)
    gpus = option_finder(index(snapshot.nodes)).installed.acceptable(any_size)
    sizes = {(gpu.memory_mib or 0) // 1024 for gpu in gpus if not job.request.accepts(gpu)}
    for gib in sorted(sizes - {0}, reverse=True):
        smaller = _asking(job, min_gpu_memory_mib=gib * 1024)
        yield Variant(f"With {gib} GiB of GPU memory", {"min_gpu_memory_gib": gib}, smaller)


def _distributed(job: Job, _: Snapshot) -> Iterator[Variant]:
    request = job.request
    if not request.distributed and request.nodes is None and max(request.gpu_counts) > 1:
        yield Variant("Marked distributed", {"distributed": True}, _asking(job, distributed=True))


def _interruptible(job: Job, _: Snapshot) -> Iterator[Variant]:
    if not job.interruptible:
        marked = replace(job, interruptible=True)
        text = "Marked interruptible (it could then be stopped, and start over)"
        yield Variant(text, {"interruptible": True}, marked)


def _fewer_cpus(job: Job, _: Snapshot) -> Iterator[Variant]:
    for cpus in _smaller(max(job.request.cpus or 0, 0), least=1):
        yield Variant(f"With {wording.count(cpus, 'CPU')}", {"cpus": cpus}, _asking(job, cpus=cpus))


def _less_memory(job: Job, _: Snapshot) -> Iterator[Variant]:
    for mib in (gib * 1024 for gib in _smaller((job.request.memory_mib or 0) // 1024, least=1)):
        text = f"With {wording.memory(mib)} of memory"
        yield Variant(text, {"memory_mib": mib}, _asking(job, memory_mib=mib))


def _smaller(number: int | None, least: int) -> list[int]:
    steps = {(number or 0) * eighths // 8 for eighths in (6, 4, 2, 1)}
    return sorted((step for step in steps if step >= least), reverse=True)


def _time_limits(job: Job, snapshot: Snapshot) -> Iterator[Variant]:
    """Shorter time limits, but none that is known to cut the job short."""
    needs_s = _known_to_need_s(job, snapshot) * LIMIT_MARGIN
    for text, limit_s in TIME_LIMITS_S.items():
        if needs_s <= limit_s < (job.time_limit_s or float("inf")):
            yield Variant(
                f"With a time limit of {text} (it would be cut short if it needs longer)",
                {"time_limit_s": limit_s},
                replace(job, time_limit_s=limit_s, limit_is_default=False),
            )


def _known_to_need_s(job: Job, snapshot: Snapshot) -> float:
    """The job's run time on the slowest GPUs that it may get. 0 if nothing is known."""
    profile, request = job.profile, job.request
    # A job that starts over needs at least as long as it has run without finishing.
    needs_s = job.ran_s / job.attempts if job.attempts and not job.resumable else 0.0
    if profile.total is None:
        runs = snapshot.history.runs_of(job.user) if job.workload else []
        same = [run.seconds for run in runs if run.workload == workload_of(job)]
        return max([needs_s, *same[:RUNS_COMPARED]])
    options = option_finder(index(snapshot.nodes)).options(request, profile.speeds)
    slowest = min((option.rate for option in options), default=1.0)
    left = profile.total - profile.done if profile.done < profile.total else profile.total
    return max(needs_s, left / slowest)
