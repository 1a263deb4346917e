"""Jobs that wait for other jobs. One can name only jobs that exist, so no cycle can be made."""

from collections import defaultdict
from datetime import datetime, timedelta
from typing import Any

from django.db.models import Q, QuerySet
from rest_framework.serializers import ValidationError

from portal.compiled import compiled
from portal.jobs.models import ENDED, Dependency, Hold, Job, State
from portal.jobs.sweeps import IN_LINE, SUBMITTED
from portal.jobs.transitions import NEVER_MET, move, move_tasks
from scheduler.model import Reason

BY_TASK = "task_succeeded"
MAX_BY_TASK = 4
DECIDED_AT_ONCE = 500
VERBS = {"started": "start", "ended": "end", "succeeded": "succeed", "failed": "fail"}
AFTER_NAMESAKES = Reason("dependency", "Waits for its owner's earlier jobs of the same name.")


def check(job: Job) -> None:
    asked = job.resources
    wanted = {link["job"] for link in asked.after}
    known = (
        set(Job.objects.filter(pk__in=wanted).values_list("pk", flat=True)) if wanted else wanted
    )
    for number in sorted(wanted - known)[:1]:
        text = f"There is no job {number}." if number else "There is no such task."
        raise ValidationError({"after": [f"{text} A job can wait only for earlier ones."]})
    by_task = sum(link["when"] == BY_TASK for link in asked.after)
    if by_task > MAX_BY_TASK or (by_task and asked.after_mode == "any"):
        text = f"{BY_TASK} may be given up to {MAX_BY_TASK} times, and not among alternatives."
        raise ValidationError({"after": [text]})


def first_hold(job: Job) -> tuple[Hold, Reason]:
    """For a job that is about to be stored."""
    asked = job.resources
    links = [link for link in asked.after if not (job.is_sweep and link["when"] == BY_TASK)]
    if links:
        named = [(link["job"], link["when"].replace(BY_TASK, "succeeded")) for link in links]
        return Hold.DEPENDENCY, _waits_for(named, asked.after_mode)
    return _next_hold(job, job.not_before)


def _next_hold(job: Job, not_before: datetime | None) -> tuple[Hold, Reason]:
    if job.parent_id:
        return Hold.TURN, IN_LINE
    if job.resources.singleton and job.hold != Hold.SINGLETON:
        return Hold.SINGLETON, AFTER_NAMESAKES
    if not_before:
        return Hold.NONE, Reason("begin_time", f"Not before {not_before:%Y-%m-%d %H:%M:%S %Z}.")
    return Hold.NONE, SUBMITTED


def _waits_for(links: list[tuple[int, str]], mode: str) -> Reason:
    parts = [f"job {on} to {VERBS[when]}" for on, when in links[:3]]
    parts += [f"{len(links) - 3} more"] if links[3:] else []
    return Reason("dependency", f"Waits for {(' or ' if mode == 'any' else ' and ').join(parts)}.")


def create(job: Job) -> None:
    """After the job and its tasks are stored."""
    rows = []
    for link in job.resources.after:
        on, when, delay_s = link["job"], link["when"], link.get("delay_s", 0)
        if when != BY_TASK or not job.is_sweep:
            when = when.replace(BY_TASK, "succeeded")
            rows.append(Dependency(job=job, on_id=on, when=when, delay_s=delay_s))
            continue
        twins = dict(Job.objects.filter(parent=on).values_list("task_index", "pk"))
        rows += [
            Dependency(job_id=pk, on_id=twins.get(index, on), when="succeeded", delay_s=delay_s)
            for index, pk in job.tasks.values_list("task_index", "pk")
        ]
        text = f"Waits for the task of the same index in job {on} to succeed."
        job.tasks.update(hold=Hold.DEPENDENCY, reason_code="dependency", reason_text=text)
    if rows:
        Dependency.objects.bulk_create(rows, 1000)


def release(now: datetime) -> bool:
    """In the tick. Returns whether anything changed, which may decide more."""
    found = _decided()
    by_result = defaultdict(list)
    for pk, _, when, state in found:
        is_success = state == State.SUCCEEDED
        by_result[{"succeeded": is_success, "failed": not is_success}.get(when, True)].append(pk)
    for met, pks in by_result.items():
        Dependency.objects.filter(pk__in=pks).update(met=met)
    if found:
        held = Job.objects.filter(hold=Hold.DEPENDENCY, pk__in={job for _, job, _, _ in found})
        for job in held.defer("stored_payload").select_for_update(no_key=True).order_by("pk"):
            _judge(job, now)
    _release_singletons()
    return bool(found)


@compiled
def _decided() -> QuerySet[Dependency, Any]:
    decided = Q(on__state__in=ENDED) | Q(when="started", on__started_at__isnull=False)
    rows = Dependency.objects.filter(decided, met=None).order_by()
    return rows.values_list("pk", "job", "when", "on__state")[:DECIDED_AT_ONCE]


def _judge(job: Job, now: datetime) -> None:
    columns = "on", "when", "met", "delay_s", "on__state", "on__started_at", "on__ended_at"
    links = list(job.dependencies.values_list(*columns, named=True))
    met, broken, undecided = (
        [link for link in links if link.met is x] for x in (True, False, None)
    )
    mode = job.resources.after_mode
    if bool(met) if mode == "any" else len(met) == len(links):
        times = [
            ((link.when == "started" and link.on__started_at) or link.on__ended_at or now)
            + timedelta(seconds=link.delay_s)
            for link in met
        ]
        at = max((min if mode == "any" else max)(times), job.not_before or now)
        _pass(job, at if at > now else None)
    elif broken and (mode == "all" or not undecided):
        link = broken[0]
        how = "was cancelled" if link.on__state == State.CANCELLED else link.on__state
        reason = Reason(NEVER_MET, f"It needed job {link.on} to {VERBS[link.when]}, which {how}.")
        move_tasks(job.tasks.all(), State.QUEUED, State.CANCELLED, reason, now)
        move(job, State.CANCELLED, reason, now)
    else:
        reason = _waits_for([(link.on, link.when) for link in undecided], mode)
        Job.objects.filter(pk=job.pk).update(reason_text=reason.text)


def _pass(job: Job, not_before: datetime | None) -> None:
    hold, reason = _next_hold(job, not_before)
    Job.objects.filter(pk=job.pk, state=State.QUEUED).update(
        hold=hold, not_before=not_before, reason_code=reason.code, reason_text=reason.text
    )
    if job.is_sweep and not_before:
        job.tasks.update(not_before=not_before)


@compiled
def _singletons() -> QuerySet[Job, tuple[int, str]]:
    held = Job.objects.filter(hold=Hold.SINGLETON, state=State.QUEUED).order_by()
    return held.values_list("owner", "given_name").distinct()


def _release_singletons() -> None:
    for owner, name in _singletons():
        namesakes = Job.objects.filter(owner=owner, given_name=name, parent=None)
        oldest = namesakes.filter(state__in=set(State) - set(ENDED)).order_by("pk").first()
        if oldest and oldest.hold == Hold.SINGLETON:
            _pass(oldest, oldest.not_before)
