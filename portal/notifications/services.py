"""Create notices: for jobs' events, and for alerts.

An event is marked for announcing in the transaction that makes it, so no crash loses its notice.
"""

from collections.abc import Iterable
from datetime import timedelta
from functools import cache

from django.conf import settings
from django.db import transaction
from django.db.models import QuerySet
from django.utils import timezone

from portal.core.prepared import insert_all
from portal.jobs import logs
from portal.jobs.models import Job, JobEvent, State, Worker
from portal.notifications.models import Delivery, Event, Notice, Preferences
from portal.people.models import User

LOG_LINES = 15


def unread(user: User | int) -> QuerySet[Notice]:
    return Notice.objects.filter(user=user, in_portal=True, read=False)


def mark_read(user: User, notice: int | None = None) -> None:
    """One, or all."""
    (unread(user) if notice is None else unread(user).filter(pk=notice)).update(read=True)


def events_to_announce() -> QuerySet[JobEvent]:
    return JobEvent.objects.exclude(to_announce="")


def tell(notice: Notice) -> None:
    _tell_all([(notice, False)])


@transaction.atomic
def _tell_all(notices: Iterable[tuple[Notice, bool]]) -> None:
    """Store unsaved notices for their users' chosen channels, and for mail where it says True."""
    channels = cache(lambda user: (Preferences.of(user), list(user.webhooks.all())))
    kept, deliveries = [], []
    for notice, also_by_email in notices:
        if not (user := notice.user).is_active:
            continue
        chosen, hooks = channels(user)
        notice.in_portal = notice.event in chosen.in_portal
        due = [Delivery(notice=notice, webhook=h) for h in hooks if notice.event in h.events]
        wants_mail = also_by_email or notice.event in chosen.by_email
        if settings.EMAIL_HOST and user.email and wants_mail:
            due.append(Delivery(notice=notice))
        if notice.in_portal or due:
            kept.append(notice)
            deliveries += due
    insert_all(Notice, kept)
    Delivery.objects.bulk_create(deliveries)


def announce_events() -> None:
    while events := list(events_to_announce().select_related("job__owner", "job__team")[:200]):
        notices = {}
        for event in events:  # this reads logs, so it comes before the transaction
            is_asked_for = event.to_announce in event.job.payload.notify
            # A sweep is announced once, at its end, unless its start is asked for.
            if is_asked_for or not (event.job.is_sweep and event.to_announce == Event.STARTED):
                notices[event.pk] = _notice_for(event), is_asked_for
        with transaction.atomic():
            left = events_to_announce().filter(pk__in=[event.pk for event in events])
            pks = list(left.select_for_update().order_by("pk").values_list("pk", flat=True))
            JobEvent.objects.filter(pk__in=pks).update(to_announce="")
            _tell_all(notices[pk] for pk in pks if pk in notices)


def _notice_for(event: JobEvent) -> Notice:
    job, state = event.job, event.state
    verb = {
        State.RUNNING: "started",
        State.QUEUED: "was preempted",
        State.CANCELLED: "was cancelled",
    }.get(State(state), state)
    facts = {"id": job.pk, "name": job.name, "owner": job.owner.username, "team": job.team.name}
    exit_code = job.exit_code if state == job.state else None
    return Notice(
        user=job.owner,
        job=job,
        event=event.to_announce,
        at=event.at,
        title=f"{'Sweep' if job.is_sweep else 'Job'} {job.pk} ({job.name}) {verb}",
        text=" ".join(filter(None, [event.text, event.detail])),
        log_tail=_log_tail(job) if state == State.FAILED else "",
        path=job.get_absolute_url(),
        job_facts={**facts, "state": state, "exit_code": exit_code},
        read=state == State.CANCELLED and job.cancelled_by_id == job.owner_id,
    )


def _log_tail(job: Job) -> str:
    """The log's last lines, from the worker that failed first or a sweep's first failed task."""
    if job.is_sweep:
        task = job.tasks.filter(state=State.FAILED).order_by("task_index").first()
        return f"{task.name}: {task.reason_text}\n{_log_tail(task)}".rstrip() if task else ""
    workers = Worker.objects.filter(attempt=job.attempts.last()).exclude(ending_at=None)
    if job.resources.is_slurm_script:
        workers = workers.filter(rank=0)
    worker = workers.exclude(exit_code=0).order_by("ending_at").first() or workers.first()
    return logs.last_lines(logs.log_of(worker.key), LOG_LINES) if worker else ""


def alert(users: Iterable[User], title: str, text: str, path: str, job: Job | None = None) -> None:
    for user in set(users):
        tell(Notice(user=user, event=Event.ALERT, title=title, text=text, path=path, job=job))


def alert_admins(title: str, text: str) -> None:
    alert(User.objects.filter(is_admin=True), title, text, "/attention/")


def alert_owner(job: Job, title: str, text: str) -> None:
    """Alert the owner, and note it in the job's timeline. A sweep gets one a day for each cause."""
    now = timezone.now()
    JobEvent.objects.create(job=job, at=now, text=text)
    alike = job.owner.notices.filter(title__endswith=title, at__gt=now - timedelta(days=1))
    if job.parent_id and alike.filter(job__parent=job.parent_id).exists():
        return
    alert([job.owner], f"Job {job.pk} ({job.name}) {title}", text, job.get_absolute_url(), job)
