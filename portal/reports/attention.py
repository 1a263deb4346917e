"""What needs an admin, the most urgent first, each with the actions that resolve it."""

import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime

from django.conf import settings
from django.db.models import Count, Min
from django.utils import timezone

from portal.backends import base as backends
from portal.cluster import queries as inventory
from portal.cluster.models import Gpu, Node, NodeState
from portal.jobs import former_members
from portal.jobs.models import Job, State
from portal.jobs.secrets import encryption
from portal.monitoring.accounting import budgets
from portal.monitoring.health import doctor, idle_jobs
from portal.monitoring.health.gpu_inspector import describe_outsiders
from portal.monitoring.speeds.queries import server_speeds
from portal.people import guarantees
from portal.people.models import User
from portal.reports import booking_effects
from portal.reports.booking_effects import Effects
from portal.scheduling import restored_jobs
from portal.scheduling.models import SchedulerOptions
from scheduler import wording

LEVELS = ("error", "warning", "note")
LOW_DISK_BYTES = 256 << 20
BOOKED = ("maintenance", "reserved_for_others")
STUCK = {
    "parked": "because the scheduler failed on them; the server's log says why",
    "no_longer_fits": "although the cluster no longer has what they ask for",
    "admins_only": "because the local agent runs only admins' jobs. Add a node, or restart with "
    "`gpuyard-server up --trust-members`",
    "out_of_service": "for GPUs that are out of service",
}


@dataclass(frozen=True)
class Item:
    kind: str
    level: str
    title: str
    text: str
    actions: tuple[str, ...] = ()
    since: datetime | None = None
    node: str | None = None
    gpu: str | None = None  # its UUID
    job: int | None = None
    team: str | None = None
    user: str | None = None


def items() -> list[Item]:
    now, nodes = timezone.now(), inventory.current_nodes()
    found = [
        *_scheduler(),
        *_backends(),
        *_locked_secrets(),
        *_failed_checks(),
        *(item for node in nodes for item in _of_node(node)),
        *(item for node in nodes for gpu in node.cards for item in _of_gpu(gpu)),
        *(*_idle_jobs(), *_bookings(now), *_stuck_jobs(), *_leftovers(), *_budgets(now)),
        *(*_guarantees(), *_slow_nodes(nodes), *_full_disk()),
    ]
    return sorted(found, key=lambda item: LEVELS.index(item.level))


def _scheduler() -> Iterator[Item]:
    options = SchedulerOptions.current()
    if since := options.paused_at:
        title = "Scheduling is paused"
        yield Item("paused", "error", title, options.pause_reason, ("resume_scheduling",), since)
    if held := restored_jobs.held().count():
        title = f"{wording.count(held, 'job')} may have run since the backup"
        text = "Each waits until it is released or cancelled. Owners can do either."
        yield Item("restored_jobs", "warning", title, text, ("release_all",))


def _backends() -> Iterator[Item]:
    for backend in backends.every():
        for problem in backend.problems():
            yield Item(**vars(problem))


def _locked_secrets() -> Iterator[Item]:
    if locked := encryption.count_locked():
        title = f"The key for {wording.count(locked, 'secret')} is missing"
        yield Item("locked_secrets", "error", title, encryption.how_to_unlock())


def _failed_checks() -> Iterator[Item]:
    for node, texts in doctor.failures():
        title, text = f"{node} failed the doctor's checks", " ".join(texts[:3])
        yield Item("doctor", "warning", title, text, since=node.examined_at, node=node.name)


def _of_node(node: Node) -> Iterator[Item]:
    def item(kind: str, level: str, what: str, text: str, *actions: str) -> Item:
        since = {"silent_node": node.last_seen_at}.get(kind, node.out_since if actions else None)
        return Item(kind, level, f"{node} {what}", text, actions, since, node.name)

    if node.state == NodeState.SILENT and not node.pool:  # its back end reports a silent pool
        text = "It gets no new jobs, and its jobs are not started elsewhere. Bring its agent back."
        yield item(
            "silent_node", "note" if node.drain_reason else "error", "is silent", text, "retire"
        )
    if node.fault:
        yield item("faulty_node", "error", "is out of service", node.fault, "clear_fault")
    if node.drain_reason:
        yield item("drained_node", "note", "is drained", node.drain_reason, "resume")
    if node.disk_full:
        text = "Its agent's disk is full. It gets no new jobs, and chatty ones pause. Make room."
        yield item("full_disk", "error", "is out of disk space", text)
    if node.problem:
        yield item("node_problem", "warning", "reports a problem", node.problem)
    if node.unknown_workers:
        text = (
            f"It runs {wording.count(node.unknown_workers, 'job')} that the portal does not know. "
            "Nothing is killed, and the node gets no new job meanwhile."
        )
        yield item("unknown_jobs", "warning", "runs unknown jobs", text)


def _of_gpu(gpu: Gpu) -> Iterator[Item]:
    def item(kind: str, level: str, what: str, text: str, action: str) -> Item:
        times = {"missing_gpu": gpu.missing_since, "outside_process": gpu.outsiders_since}
        since = times.get(kind, gpu.out_since if gpu.is_out else None)
        return Item(kind, level, f"{gpu} {what}", text, (action,), since, gpu.node.name, gpu.uuid)

    if gpu.missing_since:
        text = gpu.fault or "It returns by itself once it answers. A reboot often helps."
        yield item("missing_gpu", "error", "does not answer", text, "forget")
    elif gpu.quarantined_for:
        text = "A job's process could not be ended. It returns by itself once that is gone."
        yield item("quarantined_gpu", "error", "is quarantined", text, "clear_fault")
    elif gpu.fault:
        yield item("faulty_gpu", "error", "is faulty", gpu.fault, "clear_fault")
    if gpu.drain_reason:
        yield item("drained_gpu", "note", "is drained", gpu.drain_reason, "resume")
    if gpu.outsiders:
        text = f"It runs {describe_outsiders(gpu)}. No job gets it until that ends."
        yield item("outside_process", "warning", "is used outside the portal", text, "allow")


def _idle_jobs() -> Iterator[Item]:
    for idle in (each for each in idle_jobs.every() if each.held_gpus):
        job, gpus = idle.job, wording.count(idle.held_gpus, "GPU")
        what = "its share of a GPU" if job.resources.is_shared else f"{idle.idle_gpus} of {gpus}"
        title = f"Job {job.pk} ({job.name}) leaves {what} idle"
        text = (
            f"It may idle for now: {job.owner} or an admin has extended it."
            if idle.extended_until
            else f"{job.owner} has been warned."
        )
        level, actions = (
            ("note", ("reclaim",)) if idle.extended_until else ("warning", ("extend", "reclaim"))
        )
        yield Item("idle_job", level, title, text, actions, idle.warned_at, job=job.pk)


def _bookings(now: datetime) -> Iterator[Item]:
    coming = booking_effects.coming(now)
    overrunning = {job.id for effects in coming for job in effects.overrunning}
    jobs = Job.objects.select_related("owner").defer("stored_payload").in_bulk(overrunning)
    for effects in coming:
        yield from _overruns(effects, jobs, now)
        row, label = effects.row, effects.window.label
        if effects.warnings:
            title = f"Team {row.team} may not get all of its reservation"
            text = f"{' '.join(effects.warnings)} It is {label}."
            yield Item("reservation_short", "warning", title, text)
    yield from _held_up(coming, now)


def _overruns(effects: Effects, jobs: dict[int, Job], now: datetime) -> Iterator[Item]:
    row = effects.row
    level, verb = ("warning", "runs in") if row.starts_at <= now else ("note", "may run into")
    what = "a reservation" if row.team else "maintenance"
    for job in (jobs[each.id] for each in effects.overrunning):
        title = f"Job {job.pk} ({job.name}) {verb} {what}"
        text = (
            f"{job.owner}'s job is not interruptible, and holds what is set aside for "
            f"{effects.window.label}: {row.reason}"
        )
        yield Item("overrun", level, title, text, ("cancel",), job=job.pk)


def _held_up(coming: list[Effects], now: datetime) -> Iterator[Item]:
    """Before a booking begins, GPUs idle for it, which an admin may not have meant."""
    if not coming:
        return
    waiting = Job.objects.filter(state=State.QUEUED, hold="", reason_code__in=BOOKED)
    waiting = waiting.filter(is_sweep=False)
    texts = dict(waiting.order_by().values_list("reason_text").annotate(Count("pk")))
    for label, row in {effects.window.label: effects.row for effects in coming}.items():
        if number := sum(jobs for text, jobs in texts.items() if label in text):
            title = f"{wording.count(number, 'job')} cannot start because of {label}"
            if row.starts_at <= now:
                yield Item("held_up", "note", title, "It has begun.")
            else:
                text = "It has not begun, but no job that might run into it starts there any more."
                yield Item("held_up", "warning", title, text)


def _stuck_jobs() -> Iterator[Item]:
    waiting = Job.objects.filter(state=State.QUEUED, hold="", is_sweep=False, reason_code__in=STUCK)
    groups = waiting.order_by().values_list("reason_code").annotate(Count("pk"), Min("pk"))
    for code, number, first in groups:
        title = f"{wording.count(number, 'job')} cannot start"
        yield Item("stuck_jobs", "warning", title, f"They wait {STUCK[code]}.", job=first)


def _leftovers() -> Iterator[Item]:
    for left in former_members.leftovers():
        actions = ("cancel_leftovers",)
        yield Item("leftover_jobs", "warning", left.title, left.text, actions, user=left.username)


def _budgets(now: datetime) -> Iterator[Item]:
    for budget in budgets.current(now):
        if budget.level:
            name, is_user = str(budget.holder), isinstance(budget.holder, User)
            level, text = (
                ("note", f"{budget.left:,.1f} is left.")
                if budget.left
                else ("warning", budgets.RULE)
            )
            team, user = (None, name) if is_user else (name, None)
            yield Item("budget", level, str(budget), text, ("edit",), team=team, user=user)


def _guarantees() -> Iterator[Item]:
    for text in guarantees.warnings():
        yield Item("guarantees", "warning", "Guarantees exceed the cluster", text, ("edit",))


def _slow_nodes(nodes: list[Node]) -> Iterator[Item]:
    speeds = server_speeds()
    for node in nodes:
        if (speed := speeds.get(node.name)) and speed.is_slow and not node.is_out:
            text = f"It runs at {speed}."
            yield Item("slow_node", "note", f"{node} is slow", text, ("drain",), node=node.name)


def _full_disk() -> Iterator[Item]:
    if (free := shutil.disk_usage(settings.DATA_DIR).free) < LOW_DISK_BYTES:
        text = (
            f"{free >> 20} MiB are left in its data folder. Once it is full, logs wait on the "
            "nodes, and ended jobs keep their GPUs. Make room, or keep logs for fewer days."
        )
        yield Item("full_disk", "error", "The portal's disk is nearly full", text)
