"""A portal in this process. The test plays the agents, over the real protocol messages."""

import time
from datetime import UTC, datetime, timedelta

from asgiref.sync import async_to_sync
from django.utils import timezone
from rest_framework.test import APIClient

from agents.node.devices.simulated import SimulatedBackend
from agents.protocol.messages import (
    FEATURES,
    Inventory,
    LogChunk,
    Progress,
    Report,
    Sample,
    ShareUse,
    WorkerReport,
)
from portal.backends.agent import session
from portal.cluster import services as inventory
from portal.cluster.models import Node
from portal.jobs import services as jobs
from portal.jobs.models import Worker
from portal.people import services as accounts
from portal.people import tokens
from portal.people.models import Team, User
from portal.scheduling.tick import tick

REAL_TIME_COUNTS_FOR = timedelta(seconds=5)


class Agent:
    def __init__(self, lab, name, gpus, kind, trusted, **facts):
        self.lab = lab
        self.name, self.token = name, inventory.enrol(name, "", trusted=trusted)
        self.devices = SimulatedBackend(name, kind, gpus, 80 << 10).read({}).devices
        self.facts = {"address": "127.0.0.1", "hostname": name, "account": "lab", "is_root": False}
        self.facts |= {
            "cpus": 64,
            "memory_mib": 512 << 10,
            "simulated": True,
            "enforced": (),
            "features": FEATURES,
            **facts,
        }
        self.workers, self.heard = {}, True
        self.connect()

    @property
    def node(self):
        return Node.objects.get(name=self.name)

    def connect(self):
        self.session, self.sequence, self.heard = session.Session(self.node), 0, True
        return self.report(inventory=Inventory(devices=self.devices, **self.facts))

    def report(self, **parts):
        self.sequence += 1
        parts = {"uptime_s": self.uptime_s(), **parts}
        parts = {"sent_at": time.time(), "workers": tuple(self.workers.values()), **parts}
        report = Report(boot_id="boot", sequence=self.sequence, **parts)
        return self.session.receive(Report.model_validate_json(report.model_dump_json()))

    def uptime_s(self):
        return 1000 + self.lab.age().total_seconds()

    def key(self, job):
        return Worker.objects.filter(attempt__job=job, node__name=self.name).last().key

    def wish(self, job):
        return next((w for w in self.session.refresh().workers if w.key == self.key(job)), None)

    def observe(self, job, logs=(), **changes):
        key = self.key(job)
        self.session.refresh()
        self.workers[key] = self.workers.get(key, WorkerReport(key=key)).model_copy(update=changes)
        desired = self.report(
            logs=tuple(LogChunk(key=key, offset=at, data=data) for at, data in logs)
        )
        tick()
        job.refresh_from_db()
        return desired

    def start(self, job, **more):
        return self.observe(job, started_at=timezone.now().timestamp(), **more)

    def progress(self, job, done, total, rate, source="output"):
        self.session.refresh()
        seen = Progress(source=source, done=done, total=total, rate=rate)
        self.report(progress={self.key(job): seen})

    def sample(self, seconds=0, shares=(), **by_index):
        """Let time pass while it reports, as gpu0={...}, what differs from a GPU at work.

        `shares` has, by job, the utilization and the memory of its own processes.
        """
        shares = {
            self.key(job): ShareUse(utilization=percent, memory_used_mib=mib)
            for job, (percent, mib) in dict(shares).items()
        }
        usual = {"utilization": 80, "memory_used_mib": 1000, "power_w": 100, "processes": ()}
        samples = {
            d.uuid: Sample(**usual | by_index.get(f"gpu{d.index}", {})) for d in self.devices
        }
        self.session.refresh()
        self.report(samples=samples, shares=shares)
        for _ in range(seconds // 10):
            self.lab.ahead += timedelta(seconds=10)
            self.report(samples=samples, shares=shares)
        session.note_heartbeats({self.session.node_id})

    def end(self, job, exit_code=0, cause="exit", **more):
        now = timezone.now().timestamp()
        return self.observe(
            job, **{"ending_at": now, "ended_at": now, **more}, exit_code=exit_code, cause=cause
        )


class Lab:
    def __init__(self, monkeypatch):
        self.agents, self.ahead, self._began = [], timedelta(), timezone.now()
        monkeypatch.setattr(timezone, "now", lambda: self._began + self.age())
        self.owner, self.teammate = self.user("owner", "vision"), self.user("teammate", "vision")
        self.outsider, self.admin = (
            self.user("outsider", "speech"),
            self.user("admin", "ops", is_admin=True),
        )

    def age(self):
        """Real time soon all but stops counting, or a slow test's nodes would fall silent."""
        real = datetime.now(UTC) - self._began
        return self.ahead + min(real, REAL_TIME_COUNTS_FOR) + real / 1000

    def user(self, name, team, **fields):
        return accounts.save_user(
            User(username=name, **fields), [Team.objects.get_or_create(name=team)[0]]
        )

    def agent(self, name="n1", gpus=4, kind="a100", trusted=True, **facts):
        self.agents.append(Agent(self, name, gpus, kind, trusted, **facts))
        return self.agents[-1]

    def submit(self, user=None, **fields):
        job = jobs.submit(
            User.objects.get(pk=(user or self.owner).pk), {"command": "true", **fields}
        )
        self.tick(job)
        return job

    def tick(self, *refresh):
        tick()
        for job in refresh:
            job.refresh_from_db()

    def wait(self, seconds, *refresh, step_s=20):
        """Let time pass, with ticks, and with heartbeats from the agents that are still heard."""
        while seconds > 0:
            self.ahead += timedelta(seconds=min(seconds, step_s))
            seconds -= step_s
            session.note_heartbeats({agent.session.node_id for agent in self.agents if agent.heard})
            self.tick(*refresh)

    def api(self, user=None):
        return APIClient(
            headers={"Authorization": f"Bearer {tokens.issue(user or self.owner, 'test')[1]}"}
        )

    def browser(self, user=None):
        client = APIClient()
        client.default_format = "multipart"
        client.force_login(user or self.owner)
        return client


def body(response):
    async def collect():
        return b"".join([part async for part in response.streaming_content])

    return async_to_sync(collect)() if response.is_async else b"".join(response.streaming_content)
