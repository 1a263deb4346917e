from typing import Any

from django.core.management import BaseCommand

from portal import locks
from portal.server import processes


class Command(BaseCommand):
    help = "Run Celery beat, the clock that triggers the worker. A second one stands by."

    def handle(self, *args: Any, **options: Any) -> None:
        processes.require_redis("beat")
        processes.leave_on_term()
        with locks.take("beat"):
            processes.clock()()
