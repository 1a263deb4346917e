"""Jobs whose owner is deactivated, or has left their team. Those that run go on; none starts."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

from django.db.models import (
    BooleanField,
    Count,
    Exists,
    ExpressionWrapper,
    OuterRef,
    Q,
    QuerySet,
    Sum,
)

from portal.core.prepared import prepared
from portal.core.wakeups import wake_scheduler
from portal.jobs import dependencies, services
from portal.jobs.models import PLACED, GpuClaim, Hold, Job, State
from portal.jobs.sweeps import IN_LINE, SUBMITTED
from portal.people.models import Membership, User
from scheduler import wording
from scheduler.gpu_shares import as_gpus
from scheduler.model import Reason

DEACTIVATED, LEFT_TEAM = "owner_deactivated", "owner_left_team"


def _is_left_over() -> Q:
    """An admin may submit to any team, member or not."""
    is_member = Exists(Membership.objects.filter(user=OuterRef("owner"), team=OuterRef("team")))
    return Q(owner__is_active=False) | Q(~is_member, owner__is_admin=False)


def jobs() -> QuerySet[Job]:
    return Job.objects.filter(_is_left_over(), state__in=(State.QUEUED, *PLACED))


@prepared
def among(pks: list[int]) -> QuerySet[Job, int]:
    return jobs().filter(pk__in=pks).order_by().values_list("pk", flat=True)


def hold_and_release(now: datetime) -> None:
    """In the tick, after jobs were requeued and let out, and before any is placed."""
    for owner, team, hold, code, is_left_over, is_active, team_name in _candidates():
        queued = Job.objects.filter(owner=owner, team=team, state=State.QUEUED, is_sweep=False)
        why = _reason(is_active, team_name)
        if not is_left_over:
            release(queued.filter(hold=Hold.OWNER), now)
        elif (hold, code) != (Hold.OWNER, why.code):
            _set(queued.filter(hold__in=(Hold.NONE, Hold.SWEEP, Hold.OWNER)), Hold.OWNER, why)


@prepared
def _candidates() -> QuerySet[Job, Any]:
    queued = Job.objects.filter(state=State.QUEUED, is_sweep=False).order_by()
    rows = queued.filter(Q(hold=Hold.OWNER) | (Q(hold=Hold.NONE) & _is_left_over()))
    facts = ExpressionWrapper(_is_left_over(), BooleanField()), "owner__is_active", "team__name"
    return rows.values_list("owner", "team", "hold", "reason_code", *facts).distinct()


def _reason(is_active: bool, team: str) -> Reason:
    if is_active:
        text = f"Its owner is no longer in team {team}. It waits until they are added again."
        return Reason(LEFT_TEAM, text)
    return Reason(DEACTIVATED, "Its owner is deactivated. It waits until an admin undoes that.")


def release(held: QuerySet[Job], now: datetime) -> None:
    if _set(held.exclude(parent=None), Hold.SWEEP, IN_LINE):
        wake_scheduler()  # their sweeps let them out
    for at in set(held.filter(not_before__gt=now).values_list("not_before", flat=True)):
        _set(held.filter(not_before=at), Hold.NONE, dependencies.begins_at(at or now))
    _set(held, Hold.NONE, SUBMITTED)


def _set(chosen: QuerySet[Job], hold: Hold, why: Reason) -> int:
    return chosen.update(hold=hold, reason_code=why.code, reason_text=why.text, reason_detail="")


@dataclass(frozen=True)
class Leftovers:
    """What one former member still holds. A sweep counts by its tasks."""

    username: str
    is_active: bool
    teams: list[str]
    running: int
    queued: int
    held_gpus: float

    @property
    def title(self) -> str:
        what = f"has left {', '.join(self.teams)}" if self.is_active else "is deactivated"
        return f"{self.username} {what}, and still has {wording.count(self.jobs, 'job')}"

    @property
    def jobs(self) -> int:
        return self.running + self.queued

    @property
    def text(self) -> str:
        return (
            f"Running: {self.running:,}, on {wording.count(self.held_gpus, 'GPU')}. "
            f"Queued, and held back: {self.queued:,}."
        )


def leftovers(user: User | None = None) -> list[Leftovers]:
    """Everyone's, unless a user is named."""
    left = jobs().filter(is_sweep=False, cancel_requested_at=None).order_by()
    left = left.filter(owner=user) if user else left
    counts = Count("pk", filter=Q(state__in=PLACED)), Count("pk", filter=Q(state=State.QUEUED))
    rows = left.values_list("owner__username", "owner__is_active", "team__name")
    if not (counted := sorted(rows.annotate(a=counts[0], b=counts[1]))):
        return []
    claims = GpuClaim.objects.filter(ended_at=None, worker__attempt__job__in=left).order_by()
    shares = claims.values_list("worker__attempt__job__owner__username").annotate(Sum("share"))
    gpus = {name: as_gpus(share) for name, share in shares}
    found: dict[str, Leftovers] = {}
    for name, is_active, team, running, queued in counted:
        was = found.get(name) or Leftovers(name, is_active, [], 0, 0, gpus.get(name, 0))
        sums = was.running + running, was.queued + queued, was.held_gpus
        found[name] = Leftovers(name, is_active, [*was.teams, team], *sums)
    return list(found.values())


def cancel_all(user: User, by: User) -> int:
    """Not those in teams that they still belong to. Returns how many, a sweep counting as one."""
    chosen = list(jobs().filter(owner=user, parent=None, cancel_requested_at=None).only("pk"))
    for job in chosen:
        services.cancel(job, by)
    return len(chosen)
