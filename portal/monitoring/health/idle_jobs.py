"""Idle jobs: warn the owner, who may extend, and cancel the job if admins have chosen that."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta

from django.db import transaction
from django.db.models import QuerySet
from django.utils import timezone
from rest_framework import serializers

from gpuyard.units import format_duration
from portal.cluster.models import ClusterOptions
from portal.core.audit.services import record
from portal.core.validation import StrictSerializer
from portal.jobs import activity
from portal.jobs import services as jobs
from portal.jobs.models import GpuClaim, Job, JobEvent, State, Worker
from portal.monitoring.health.models import Idling
from portal.monitoring.telemetry import claim_meter, cpu
from portal.notifications import services as notices
from portal.people.models import User
from scheduler import wording
from scheduler.gpu_shares import WHOLE_GPU

IDLE_BELOW_CORES = 0.05


@dataclass(frozen=True)
class Idle:
    job: Job
    idle_gpus: int
    held_gpus: int
    warned_at: datetime | None
    extended_until: datetime | None  # if that is still to come
    reclaim_at: datetime | None


class ExtensionSerializer(StrictSerializer):
    hours = serializers.FloatField(min_value=0.001, max_value=24, default=4)


def check(now: datetime) -> None:
    options = ClusterOptions.current()
    Idling.objects.exclude(attempt__ended_at=None).delete()
    if not options.idle_after_s:
        Idling.objects.all().delete()
        return
    claims = GpuClaim.objects.filter(ended_at=None, worker__attempt__job__state=State.RUNNING)
    rows = list(claims.values_list("pk", "worker__node", "worker__attempt", "share"))
    means = claim_meter.utilizations(
        {node for _, node, _, _ in rows}, now.timestamp(), options.idle_after_s
    )
    loads = defaultdict(list)
    for claim, _, attempt, share in rows:  # in percent of what it holds
        loads[attempt].append(means[claim] * WHOLE_GPU / share if claim in means else None)
    noted = set(Idling.objects.values_list("pk", flat=True))
    interactive = claims.filter(worker__attempt__job__stored_resources__interactive=True)
    in_use = {
        attempt
        for attempt, job in interactive.values_list("worker__attempt", "worker__attempt__job")
        if activity.is_in_use(job, since=now.timestamp() - options.idle_after_s)
    }
    for attempt, its in loads.items():
        known = [load for load in its if load is not None]  # nothing acts on missing samples
        idle = sum(load < options.idle_below_percent for load in known if attempt not in in_use)
        if idle or (known and attempt in noted):
            _warn_or_cancel(attempt, idle, len(its), now, options)
    if options.reclaim_interactive_after_s is not None:
        for attempt, is_unused in _without_gpus(now, options.idle_after_s):
            if is_unused or attempt in noted:
                _warn_or_cancel(attempt, 0, 0, now, options, is_unused)
    else:
        Idling.objects.filter(held_gpus=0).delete()


def _without_gpus(now: datetime, window_s: int) -> Iterator[tuple[int, bool]]:
    """Each interactive attempt without GPUs and whether it is unused, where that is known."""
    running = {"attempt__job__state": State.RUNNING, "released_at": None, "claims": None}
    workers = Worker.objects.filter(attempt__job__stored_resources__interactive=True, **running)
    loads = defaultdict(list)
    for key, attempt, job in workers.values_list("key", "attempt", "attempt__job"):
        loads[attempt, job].append(cpu.busy_cores(key, now, window_s))
    for (attempt, job), its in loads.items():
        if activity.is_in_use(job, since=now.timestamp() - window_s):
            yield attempt, False
        elif None not in its:
            yield attempt, sum(filter(None, its)) < IDLE_BELOW_CORES


@transaction.atomic
def _warn_or_cancel(
    attempt: int,
    idle: int,
    held: int,
    now: datetime,
    options: ClusterOptions,
    is_unused: bool = False,
) -> None:
    counts = {"idle_gpus": idle, "held_gpus": held}
    row, _ = Idling.objects.select_for_update(no_key=True).get_or_create(
        attempt_id=attempt, defaults=counts
    )
    wait_s = _reclaim_after_s(row.attempt.job, options)
    if idle == held > row.idle_gpus and wait_s is not None:
        row.warned_at = None  # warn again: the first warning did not mention cancelling
    row.idle_gpus, row.held_gpus, row.is_unused = idle, held, is_unused
    state = _shown(row, now, options)
    if not (idle or is_unused) and not state.extended_until:
        row.delete()
        return
    if not row.warned_at and not state.extended_until:
        row.warned_at = now
        title = "leaves GPUs idle" if held else "is idle"
        notices.alert_owner(state.job, title, _warning(state, wait_s, options))
    elif state.reclaim_at and state.reclaim_at <= now:
        jobs.cancel(state.job, by=None, for_idling=True)
        text = f"{'Its GPUs' if held else 'It'} stayed idle after the warning."
        notices.alert_owner(state.job, "was cancelled", text)
    row.save()


def _reclaim_after_s(job: Job, options: ClusterOptions) -> int | None:
    if job.resources.interactive and options.reclaim_interactive_after_s is not None:
        return options.reclaim_interactive_after_s
    return options.reclaim_after_s


def _warning(state: Idle, wait_s: int | None, options: ClusterOptions) -> str:
    idle, held, is_shared = state.idle_gpus, state.held_gpus, state.job.resources.is_shared
    window, below = format_duration(options.idle_after_s or 0), f"{options.idle_below_percent:g}%"
    if is_shared:
        text = f"For {window} it used under {below} of its share of a GPU."
    elif held:
        gpus = wording.count(held, "GPU")
        text = f"{idle} of its {gpus} stayed below {below} utilization for {window}."
    else:
        text = f"For {window} it got no input, and used under {IDLE_BELOW_CORES:.0%} of a CPU."
    if idle < held or wait_s is None:
        return f"{text} Others could use {'that' if is_shared else 'them'}."
    wait = format_duration(wait_s)
    return f"{text} It is cancelled in {wait}, unless it gets to work or you extend it on its page."


def _open() -> QuerySet[Idling]:
    rows = Idling.objects.filter(attempt__ended_at=None, attempt__job__state=State.RUNNING)
    return rows.exclude(idle_gpus=0, is_unused=False).select_related("attempt__job__owner")


def every() -> list[Idle]:
    now, options = timezone.now(), ClusterOptions.current()
    return [_shown(row, now, options) for row in _open().order_by("pk")]


def of(job: Job) -> Idle | None:
    row = _open().filter(attempt__job=job).first() if job.state == State.RUNNING else None
    return _shown(row, timezone.now(), ClusterOptions.current()) if row else None


def _shown(row: Idling, now: datetime, options: ClusterOptions) -> Idle:
    """The row as pages show it. A job that uses any of its GPUs is never cancelled for idling."""
    until = row.extended_until if row.extended_until and row.extended_until > now else None
    reclaim_at, wait_s = None, _reclaim_after_s(row.attempt.job, options)
    if row.warned_at and wait_s is not None and row.idle_gpus == row.held_gpus:
        reclaim_at = row.warned_at + timedelta(seconds=wait_s)
    return Idle(row.attempt.job, row.idle_gpus, row.held_gpus, row.warned_at, until, reclaim_at)


@transaction.atomic
def extend(job: Job, by: User, data: object) -> None:
    """Let the job idle for a while. Afterwards it is warned anew. Raises ValidationError."""
    extension = ExtensionSerializer(data=data)
    extension.is_valid(raise_exception=True)
    now, span = timezone.now(), timedelta(hours=extension.validated_data["hours"])
    if not _open().filter(attempt__job=job).update(extended_until=now + span, warned_at=None):
        raise serializers.ValidationError({"detail": "This job is not idle now."})
    text = f"{by} lets it idle for {format_duration(span.total_seconds())}."
    JobEvent.objects.create(job=job, at=now, text=text)
    record("job", str(job.pk), {"may_idle_until": None}, {"may_idle_until": now + span})


@transaction.atomic
def reclaim(job: Job, by: User) -> None:
    if of(job) is None:
        raise serializers.ValidationError({"detail": "This job is not idle now."})
    jobs.cancel(job, by, for_idling=True)
    notices.alert_owner(job, "was cancelled", f"{by} took its idle GPUs back.")
