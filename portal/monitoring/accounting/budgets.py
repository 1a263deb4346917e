"""Monthly budgets: count them, warn at 80%, and tell the scheduler who has spent all."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime

from django.db import transaction
from django.db.models import Q

from portal.core.prepared import prepared
from portal.core.wakeups import wake_scheduler
from portal.monitoring.accounting import report
from portal.monitoring.accounting.models import Spending
from portal.notifications import services as notices
from portal.people.models import Team, User

WARN_AT = 80
RULE = "Running jobs go on, but no GPU job starts until next month, unless an admin raises it."

Holder = Team | User


@dataclass(frozen=True)
class Budget:
    holder: Holder
    amount: float
    spent: float

    @property
    def left(self) -> float:
        return max(self.amount - self.spent, 0)

    @property
    def percent(self) -> float:
        return 100 * self.spent / self.amount if self.amount else 100

    @property
    def level(self) -> int:
        return 100 if not self.left else WARN_AT if self.percent >= WARN_AT else 0

    def __str__(self) -> str:
        who = f"{_kind(self.holder).title()} {self.holder}"
        return f"{who} has spent {self.spent:,.1f} of this month's budget of {self.amount:,.10g}"


def current(now: datetime, among: Iterable[Holder] | None = None) -> list[Budget]:
    """Today's budgets, with what was spent when it was last counted."""
    holders = (
        _with_a_budget() if among is None else [h for h in among if h.monthly_budget is not None]
    )
    rows = Spending.objects.filter(month=report.today(now).replace(day=1)) if holders else ()
    spent = {(row.team_id, row.user_id): row.spent for row in rows}
    return [
        Budget(
            h,
            h.monthly_budget or 0,
            spent.get((h.pk, None) if _kind(h) == "team" else (None, h.pk), 0),
        )
        for h in holders
    ]


def count(now: datetime) -> None:
    """Count this month's spending anew, and notify those who have passed 80% or 100%."""
    if not (holders := _with_a_budget()):
        return
    today = report.today(now)
    days = report.first_days(today.replace(day=1), today, "all")
    priced_ns: dict[tuple[str, str], float] = defaultdict(float)
    for line in report.lines(_are_limited, days, ("team", "user"), now):
        for whose in line.names.items():
            priced_ns[whose] += line.priced_ns
    for holder in holders:
        spent = priced_ns[_kind(holder), str(holder)] / report.HOUR_NS
        budget = Budget(holder, holder.monthly_budget or 0, spent)
        with transaction.atomic():
            rows = Spending.objects.select_for_update(no_key=True)
            row, _ = rows.get_or_create(defaults={}, month=days[0], **{_kind(holder): holder})
            if budget.level > row.told_percent:
                _notify(budget)
            if budget.level != row.told_percent:
                wake_scheduler()
            row.spent, row.told_percent = budget.spent, budget.level
            row.save()


def _are_limited(job: str) -> Q:
    return ~Q(**{f"{job}team__monthly_budget": None, f"{job}owner__monthly_budget": None})


def _notify(budget: Budget) -> None:
    holder = budget.holder
    people = holder.members.all() if isinstance(holder, Team) else [holder]
    title = f"{budget.level}% of the budget of {_kind(holder)} {holder} is spent"
    text = f"{budget}. {RULE if budget.level == 100 else f'At 100%, {RULE[0].lower()}{RULE[1:]}'}"
    notices.alert([*people, *User.objects.filter(is_admin=True)], title, text, "/usage/")


def _with_a_budget() -> list[Holder]:
    return [*_teams(), *_users()]


_teams = prepared(lambda: Team.objects.exclude(monthly_budget=None))
_users = prepared(lambda: User.objects.exclude(monthly_budget=None))


def _kind(holder: Holder) -> str:
    return "team" if isinstance(holder, Team) else "user"
