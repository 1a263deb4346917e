"""The banners that every page shows: simulated GPUs, shared accounts, a stalled scheduler."""

from datetime import datetime, timedelta
from typing import Any, NamedTuple

from django.db.models import QuerySet
from django.http import HttpRequest
from django.utils import timezone
from django.utils.functional import SimpleLazyObject

from portal.cluster.models import Node
from portal.core.prepared import prepared
from portal.notifications import services as notices
from portal.notifications.models import Notice
from portal.people.models import User
from portal.scheduling.models import SchedulerOptions, TickStatus

STALLED_AFTER = timedelta(seconds=30)


class _Kind(NamedTuple):
    simulated: bool
    local: bool
    trusted: bool
    is_root: bool
    account: str


def banners(request: HttpRequest) -> dict[str, Any]:
    """A context processor. Each value is worked out only if the page uses it."""

    def facts() -> dict[str, Any]:
        nodes = list(map(_Kind._make, _kinds_of_node()))
        sharing = sorted(
            (not node.local, node.account)
            for node in nodes
            if node.trusted and (node.local or not node.is_root)
        )
        return {
            "simulated": any(node.simulated for node in nodes),
            "all_simulated": all(node.simulated for node in nodes),
            "shared_account": next((account for _, account in sharing), ""),
            "shared_locally": any(node.local and node.trusted for node in nodes),
            "admins_only": any(node.local and not node.trusted for node in nodes),
        }

    def unread() -> int:
        return len(_first_unread(request.user.pk)) if isinstance(request.user, User) else 0

    return {
        "banners": SimpleLazyObject(facts),
        "unread": unread,
        "stalled": _stalled,
        "scheduling": SchedulerOptions.current,
    }


def _stalled() -> dict[str, datetime | None]:
    """When the scheduler last ticked, if that was too long ago. Else empty."""
    last = next(iter(_ticked_at()), None)
    return {} if last and timezone.now() - last < STALLED_AFTER else {"since": last}


@prepared
def _ticked_at() -> QuerySet[TickStatus, datetime]:
    return TickStatus.objects.values_list("ticked_at", flat=True)


@prepared
def _first_unread(user: int) -> QuerySet[Notice, int]:
    return notices.unread(user).order_by().values_list("pk", flat=True)[:100]


@prepared
def _kinds_of_node() -> QuerySet[Node, Any]:
    nodes = Node.objects.filter(retired_at=None).order_by()
    rows = nodes.values_list("simulated", "local", "trusted", "agent_is_root", "agent_account")
    return rows.distinct()
