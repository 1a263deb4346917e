"""Periodic work that spans several apps. portal/celery.py says how often each part runs."""

import logging
import time
from datetime import datetime

from django.core.cache import cache
from django.utils import timezone

from portal.cluster.models import Node
from portal.core import locks
from portal.core.background import BackgroundTask
from portal.monitoring.accounting import budgets, day_sums, pruning
from portal.monitoring.health import failing_nodes, idle_jobs
from portal.monitoring.telemetry import history
from portal.reports import booking_overruns, shared_overview
from portal.scheduling import extensions

logger = logging.getLogger(__name__)

PRUNE_EVERY_S = 3600
BUDGET_REST_FACTOR = 30


def publish_overview() -> None:
    # Without the lock, an older overview could follow a newer one.
    if shared_overview.is_due() and (lock := locks.try_to_take("publish")):
        with lock:
            shared_overview.publish()


def roll_up() -> None:
    nodes = Node.objects.filter(retired_at=None).values_list("pk", flat=True)
    history.roll_up([history.CLUSTER, *map(history.node_source, nodes)], time.time())
    day_sums.catch_up(timezone.now())


def run_checks() -> None:
    """Look for what becomes due as time passes, without any report."""
    for check in (
        idle_jobs.check,
        extensions.warn,
        booking_overruns.warn,
        failing_nodes.check,
        _count_budgets,
    ):
        try:
            check(timezone.now())
        except Exception:
            logger.exception("A check failed; the others go on")


def _count_budgets(now: datetime) -> None:
    """It reads the month's claims, so on a large cluster it rests in between."""
    if not cache.get("budgets-resting"):
        began = time.monotonic()
        budgets.count(now)
        cache.set("budgets-resting", True, int(BUDGET_REST_FACTOR * (time.monotonic() - began)))


def prune() -> None:
    pruning.prune(timezone.now())


_rolling_up = BackgroundTask("roll-up", roll_up)
_checking = BackgroundTask("watch", run_checks)
_pruning = BackgroundTask(pruning.LOCK, prune, lambda: cache.add("pruned", True, PRUNE_EVERY_S))


def start_checks() -> None:
    _checking.start()
    _pruning.start()


def start_rolling_up() -> None:
    _rolling_up.start()
