from typing import Any

from django.core.management import BaseCommand

from portal.server import processes


class Command(BaseCommand):
    help = "Run Celery beat, the clock that triggers the worker."

    def handle(self, *args: Any, **options: Any) -> None:
        processes.require_redis("beat")
        processes.leave_on_term()
        processes.clock()()
