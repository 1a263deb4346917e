from typing import Any

from django.core.management import BaseCommand, CommandParser

from portal import wakeups
from portal.celery import QUEUES
from portal.server import database, processes


class Command(BaseCommand):
    help = "Run the Celery worker that schedules, keeps the live picture, and estimates starts."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument(
            "--queue", choices=QUEUES, action="append", help="may be repeated; default: all"
        )

    def handle(self, *args: Any, **options: Any) -> None:
        processes.require_redis("worker")
        processes.leave_on_term()
        database.wait_until_migrated()
        wakeups.start_sending()
        processes.worker(options["queue"] or QUEUES)()
