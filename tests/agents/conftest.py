import secrets

import psutil
import pytest

from agents.node.devices.simulated import SimulatedBackend
from agents.node.downloads import Downloads
from agents.node.gpu_use import Owners
from agents.node.orders import Rules
from agents.node.workers import Workers
from agents.protocol.messages import Assignment, Desired, Launch
from agents.supervisor.journal import current_boot_id
from tests.support.waiting import wait_for


def launch(**changes):
    fields = {"job_id": 7, "attempt": 1, "command": "true", "script": "", "args": (), "env": {}}
    fields |= {"workdir": "/", "account": "", "gpus": (), "cpus": 1, "memory_mib": 1024}
    fields |= {"time_limit_s": None, "grace_s": 0.3, "log_cap_bytes": 1 << 20, "rank": 0}
    fields |= {"nodes": ("n",), "master_address": "127.0.0.1", "master_port": 20000}
    return Launch(**fields | changes)


class Node:
    """The agent's side of real supervisors, with the test in the portal's place."""

    def __init__(self, folder):
        self.folder = folder
        self.rules = Rules("n", as_own_account=True)
        self.reading = SimulatedBackend("n", "a100", 2, 1024).read({})
        self.restart()

    def restart(self, boot_id=None):
        downloads = Downloads(self.folder.parent / "snapshots", "", "", lambda: None)
        self.workers = Workers(self.folder, self.rules, boot_id or current_boot_id(), downloads)

    def want(self, *assignments, forget=()):
        desired = Desired(acknowledged=0, workers=assignments, forget=forget)
        self.workers.converge(desired, self.reading)

    def start(self, command="", lease_until=0.0, **changes):
        key, wish = secrets.token_hex(16), launch(command=command, **changes)
        self.want(Assignment(key=key, launch=wish, lease_until=lease_until))
        return key

    def stop(self, key):
        self.want(Assignment(key=key, stop=True))

    def supervisor(self, key):
        """The oldest of its name: a lease's guard is forked from it."""

        def named():
            everything = psutil.process_iter(["cmdline"])
            return [p for p in everything if (p.info["cmdline"] or [])[-1:] == [folder]]

        folder = str(self.folder / key)
        return min(wait_for(named), key=lambda process: (process.create_time(), process.pid)).pid

    def owners(self):
        return Owners(self.folder, self.workers.live_orders())

    def report(self, key):
        return next(report for report in self.workers.reports() if report.key == key)

    def ended(self, key):
        wait_for(lambda: self.report(key).ended_at)
        return self.report(key)

    def output(self, key):
        return b"".join(path.read_bytes() for path in sorted((self.folder / key / "log").glob("*")))

    def run(self, command="", **changes):
        key = self.start(command, **changes)
        return self.ended(key), self.output(key).decode()


@pytest.fixture
def node(tmp_path):
    made = Node(tmp_path / "workers")
    yield made
    keys = tuple(report.key for report in made.workers.reports())
    for key in keys:
        made.stop(key)
        made.ended(key)
    made.want(forget=keys)
