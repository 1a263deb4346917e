from datetime import datetime, timedelta
from typing import Any

from django.db.models import QuerySet
from django.http import HttpRequest
from django.utils import timezone
from django.utils.functional import SimpleLazyObject

from portal.accounts.models import User
from portal.compiled import compiled
from portal.control.models import Pulse, SchedulerOptions
from portal.inventory.models import Node
from portal.notices import services as notices

STALLED_AFTER = timedelta(seconds=30)


def banners(request: HttpRequest) -> dict[str, Any]:
    """What every page must say about this cluster."""

    def facts() -> dict[str, Any]:
        nodes = _kinds_of_node()
        return {
            "simulated": any(simulated for simulated, _, _ in nodes),
            "all_simulated": all(simulated for simulated, _, _ in nodes),
            "shared_account": next((account for _, local, account in nodes if local), ""),
        }

    def unread() -> int:
        return notices.unread(request.user)[:100].count() if isinstance(request.user, User) else 0

    return {
        "banners": SimpleLazyObject(facts),
        "unread": unread,
        "stalled": _stalled,
        "scheduling": SchedulerOptions.current,
    }


def _stalled() -> dict[str, datetime | None]:
    """Empty while the scheduler ticks."""
    last = next(iter(_last_tick()), None)
    return {} if last and timezone.now() - last < STALLED_AFTER else {"since": last}


_last_tick = compiled(lambda: Pulse.objects.values_list("ticked_at", flat=True))


@compiled
def _kinds_of_node() -> QuerySet[Node, tuple[bool, bool, str]]:
    nodes = Node.objects.filter(retired_at=None).order_by()
    return nodes.values_list("simulated", "local", "agent_account").distinct()
