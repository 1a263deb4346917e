import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from django.conf import settings
from django.core.management import BaseCommand, CommandError, CommandParser
from django.db import connection

from agents.protocol.local import LocalCluster
from agents.protocol.os_helpers import allow_many_files, own_account, try_lock
from agents.protocol.slurm import CONFIRM_S
from portal.backends.slurm import local as local_bridge
from portal.core import links
from portal.people import services as accounts
from portal.people import tokens
from portal.people.models import User
from portal.server import database, demo, local_agent, processes
from portal.server.task_loop import TaskLoop
from portal.web import health
from scheduler import wording


class Command(BaseCommand):
    help = "Migrate, then run the web server, worker, beat and a local agent."
    requires_system_checks = ()

    def add_arguments(self, parser: CommandParser) -> None:
        processes.add_address_arguments(parser)
        nodes = parser.add_mutually_exclusive_group()
        nodes.add_argument(
            "--cluster", type=Path, metavar="FILE", help="simulate the nodes in this file"
        )
        nodes.add_argument(
            "--demo", action="store_true", help="simulate a busy cluster with teams and jobs"
        )
        nodes.add_argument(
            "--no-local-agent", action="store_true", help="only nodes that join run jobs"
        )
        parser.add_argument(
            "--trust-members",
            action="store_true",
            help="let the local agent run everyone's jobs, not only admins'. They run as this "
            "account, and can read the database, the secret key and everyone's logs",
        )
        parser.add_argument(
            "--bring-back",
            action="append",
            default=[],
            metavar="NODE",
            help="serve a local node again that an admin has retired",
        )
        parser.add_argument(
            "--slurm", action="store_true", help="serve the Slurm cluster that sbatch reaches"
        )
        parser.add_argument(
            "--start-at-once",
            action="store_true",
            help="with --slurm: do not wait the 5.5 s until Slurm has saved a job's start",
        )

    def handle(self, *args: Any, **options: Any) -> None:
        file = demo.CLUSTER if options["demo"] else options["cluster"]
        if options["slurm"]:
            local_agent.check_slurm()
        has_no_nodes = options["no_local_agent"] or (options["slurm"] and not file)
        specs = [] if has_no_nodes else local_agent.choose_nodes(file)
        (settings.DATA_DIR / "agents").mkdir(exist_ok=True)
        if try_lock(settings.DATA_DIR / "agents") is None:
            raise CommandError(f"Another `up` is using {settings.DATA_DIR}.")
        allow_many_files()
        listener = processes.listen(options["host"], options["port"])
        url = processes.url_of(listener)
        links.remember(url)
        database.migrate()
        demo_users = demo.set_up() if options["demo"] else []
        confirm_s = 0 if options["start_at_once"] else CONFIRM_S
        self._trusts_members = options["trust_members"]
        local_agent.bring_back(options["bring_back"])
        cluster = local_agent.enrol(specs, url, options["slurm"], confirm_s, self._trusts_members)
        admin = _admin_without_a_way_in()

        health.starting.set()
        processes.in_background(TaskLoop().run_forever, "worker")
        if settings.REDIS_URL:
            processes.in_background(processes.wakeup_listener(), "wakeups")
        if cluster.nodes or cluster.bridge:
            processes.in_background(lambda: local_agent.keep_running(cluster), "agent")
        processes.in_background(lambda: self._when_ready(cluster, admin, demo_users), "ready")
        # This connection stays open: SQLite would checkpoint each time the last one closed.
        connection.ensure_connection()
        with suppress(KeyboardInterrupt):
            processes.serve_web(listener)
        self._say("Stopped. Running jobs go on, and are picked up at the next start.")
        os._exit(0)  # exit handlers would wait for the threads above

    def _when_ready(
        self, cluster: LocalCluster, admin: User | None, demo_users: list[User]
    ) -> None:
        while not local_agent.all_connected(cluster):
            time.sleep(0.05)
        about_slurm = local_bridge.summary() if cluster.bridge else ""
        retired = local_agent.retired_by_admins()
        connection.close()
        self._say(f"gpuyard is running at {links.absolute('/')}\nData: {settings.DATA_DIR}")
        if about_slurm:
            self._say(about_slurm)
        if simulated := sum(node.simulation.gpus for node in cluster.nodes if node.simulation):
            self._say(
                f"Serving {wording.count(simulated, 'simulated GPU')}. Jobs are real processes."
            )
        for name in retired:
            self._say(f"Node {name} stays retired. To serve it again, add --bring-back {name}.")
        if cluster.nodes or cluster.bridge:
            self._say(_whose_jobs(self._trusts_members))
        if admin:
            link = links.absolute(tokens.sign_in_path(admin))
            self._say(f"\nSign in as {admin} (this link works once):\n  {link}\n")
        health.starting.clear()
        if demo_users:
            demo.feed(demo_users)

    def _say(self, text: str) -> None:
        self.stdout.write(text)
        self.stdout.flush()


def _whose_jobs(trusts_members: bool) -> str:
    account = own_account().pw_name
    if trusts_members:
        return (
            f"Every job on the local agent runs as {account}, with all of that account's rights."
            "\nAdd only people whom you trust."
        )
    return (
        f"The local agent runs only admins' jobs, since they run as {account} and can read the "
        "data folder.\nFor other members, add a node on the Nodes page, or restart with "
        "--trust-members."
    )


def _admin_without_a_way_in() -> User | None:
    """There is no default password, so a link is printed until some admin has set one."""
    admins = list(User.objects.filter(is_admin=True, is_active=True).order_by("id"))
    if not admins:
        name = "gpuyard-admin" if User.objects.filter(username="admin").exists() else "admin"
        return accounts.save_user(User(username=name, is_admin=True))
    return None if any(admin.has_usable_password() for admin in admins) else admins[0]
