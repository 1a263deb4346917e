from typing import Any

from django.core.management import BaseCommand, CommandParser

from portal.celery import QUEUES
from portal.server import database, processes


class Command(BaseCommand):
    help = "Run the Celery worker that schedules, and that keeps the live picture and its history."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("--queue", choices=QUEUES, help="serve only this one; default: both")

    def handle(self, *args: Any, **options: Any) -> None:
        processes.require_redis("worker")
        processes.leave_on_term()
        database.wait_until_migrated()
        processes.worker([options["queue"]] if options["queue"] else QUEUES)()
