from contextlib import suppress
from typing import Any

from django.core.management import BaseCommand, CommandParser
from django.db import connection

from agents.protocol.os_helpers import allow_many_files
from portal.core import links, wakeups
from portal.server import database, processes


class Command(BaseCommand):
    help = (
        "Migrate, then serve pages, REST and sockets. It needs a `worker` and a `beat` beside it."
    )

    def add_arguments(self, parser: CommandParser) -> None:
        processes.add_address_arguments(parser)

    def handle(self, *args: Any, **options: Any) -> None:
        processes.require_redis("web")
        allow_many_files()
        database.migrate()
        connection.close()
        listener = processes.listen(options["host"], options["port"])
        links.remember(processes.url_of(listener))
        self.stdout.write(f"gpuyard is running at {links.absolute('/')}")
        self.stdout.flush()
        wakeups.start_sending()
        with suppress(KeyboardInterrupt):
            processes.serve_web(listener)
