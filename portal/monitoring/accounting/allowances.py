"""What a user, and each of their teams, has left of their quotas and budget."""

from collections import Counter
from dataclasses import dataclass

from django.db.models import Q, Sum
from django.utils import timezone

from portal.jobs import limits
from portal.jobs.models import PLACED, GpuClaim
from portal.monitoring.accounting import budgets
from portal.monitoring.accounting.budgets import Budget
from portal.people.models import Team, User
from scheduler.gpu_shares import as_gpus


@dataclass(frozen=True)
class Allowance:
    kind: str  # team or user
    holder: Team | User
    guaranteed_gpus: int
    shares_by_type: Counter[str]  # what it holds, in thousandths of a GPU
    queued_jobs: int
    budget: Budget | None

    @property
    def held_gpus(self) -> float:
        return as_gpus(self.shares_by_type.total())

    @property
    def held_by_type(self) -> dict[str, float]:
        return {kind: as_gpus(share) for kind, share in self.shares_by_type.items()}

    @property
    def caps_by_type(self) -> list[tuple[str, float, int]]:
        """Each type with what is held of it, and its cap."""
        caps = sorted(self.holder.max_by_type.items())
        return [(kind, as_gpus(self.shares_by_type[kind]), cap) for kind, cap in caps]


def of(user: User) -> list[Allowance]:
    by_holder = {budget.holder: budget for budget in budgets.current(timezone.now())}

    def allowance(kind: str, holder: Team | User, guarantee: int) -> Allowance:
        queued = limits.queued(holder).count()
        return Allowance(kind, holder, guarantee, _held(holder), queued, by_holder.get(holder))

    teams = (allowance("team", team, team.for_scheduler().guarantee) for team in user.own_teams)
    return [allowance("user", user, user.guaranteed_gpus), *teams]


def _held(holder: Team | User) -> Counter[str]:
    """A filter for open claims would tempt PostgreSQL to begin with the whole cluster's."""
    claims = GpuClaim.objects.filter(worker__attempt__job__in=holder.jobs.filter(state__in=PLACED))
    held = Sum("share", filter=Q(ended_at=None), default=0)
    return +Counter(dict(claims.order_by().values_list("gpu__type").annotate(held=held)))
