"""Browsers that stay open, as static/js does it; a user who clicks about; and new jobs."""

import asyncio
import json
import random
import re
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial

import httpx
from websockets.asyncio.client import connect
from websockets.exceptions import WebSocketException

from benchmarks.scale import world
from benchmarks.scale.progress import say

OPEN_PAGES = ("/", "/", "/", "/jobs/mine/", "/queue/", "/jobs/{running}/", "/nodes/{node}/")
CLICKED_PAGES = (
    *("/", "/fragmentation/", "/queue/", "/jobs/", "/jobs/mine/", "/jobs/?state=running"),
    *("/jobs/{running}/", "/jobs/{queued}/", "/jobs/{old}/", "/jobs/new/", "/nodes/"),
    *("/nodes/{node}/", "/charts/nodes/{node}/", "/usage/", "/attention/", "/people/"),
    *("/usage/?by=user", "/calendar/", "/scheduler/", "/what-if/", "/audit/", "/interactive/"),
    *("/jobs/templates/", "/charts/jobs/{running}/", "/notifications/"),
    *("/people/users/{user}/", "/people/teams/team0/members/", "/account/", "/options/"),
)
CLICKED_ROUTES = (
    *("jobs/", "jobs/?state=queued", "jobs/?owner={user}", "jobs/{old}/", "jobs/{queued}/why/"),
    *("jobs/{running}/log/", "nodes/", "cluster/", "accounting/", "teams/", "../../metrics"),
    *("users/", "me/quotas/", "attention/", "scheduler/", "accounting.csv"),
    *("jobs/{running}/", "jobs/{running}/metrics/", "nodes/{node}/"),
)
CLICK_EVERY_S, CHART_EVERY_S, BANNERS_EVERY_S, REDRAW_EVERY_S = 0.5, 5, 10, 10
SPREAD_S, SOONER_FOR_OWN = 1.5, 3


@dataclass
class Timings:
    answers_s: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    ages_s: list[float] = field(default_factory=list)  # of an overview, when the next replaces it
    failures: int = 0


class People:
    def __init__(self, url: str, keys: world.Keys) -> None:
        self._url, self._keys, self.timings = url, keys, Timings()
        self._chance, self._names = random.Random(2), dict[str, object]()
        self._pause_s = 0.0
        self._http = httpx.AsyncClient(base_url=url, timeout=300, trust_env=False)

    async def run(self) -> None:
        await self._look_around()
        browsers = self._keys.people[1 : 1 + len(self._keys.nodes) // world.NODES_A_BROWSER]
        tabs = (self._keep_playing(partial(self._browse, each)) for each in browsers)
        await asyncio.gather(*map(self._keep_playing, (self._click, self._submit)), *tabs)

    async def _keep_playing(self, role: Callable[[], Awaitable[None]]) -> None:
        """A failure is counted, and does not end the run."""
        while True:
            try:
                await role()
            except* (httpx.HTTPError, WebSocketException, OSError) as failed:
                self.timings.failures += len(failed.exceptions)
                say(f"Failed: {failed.exceptions}")

    async def _ask(
        self, what: str, person: world.Person, path: str, body: object = None
    ) -> httpx.Response:
        headers = {"Cookie": f"gpuyard_session={person.session}"}
        if path.startswith("/api/"):
            headers = {"Authorization": f"Bearer {person.token}"}
        if what == "Redraws":
            headers["X-Requested-With"] = "redraw"
        began, address = time.monotonic(), path.format_map(self._names)
        answer = await self._http.request(
            "POST" if body else "GET", address, headers=headers, json=body
        )
        self.timings.answers_s[what].append(time.monotonic() - began)
        return answer.raise_for_status()

    async def _look_around(self) -> None:
        nodes, admin = len(self._keys.nodes), self._keys.people[0]
        for state in ("running", "queued"):
            path = f"/api/v1/jobs/?state={state}&page_size=20"
            while not (found := (await self._ask("", admin, path)).json()["results"]):
                await asyncio.sleep(1)
            self._names[state] = self._chance.choice(found)["id"]
        self._names["old"] = nodes * self._chance.randrange(10, world.FINISHED_A_NODE)
        self._names["node"] = world.node_name(self._chance.randrange(nodes))
        self._names["user"] = self._chance.choice(self._keys.people).name

    async def _click(self) -> None:
        while True:
            for path in (*CLICKED_PAGES, *(f"/api/v1/{route}" for route in CLICKED_ROUTES)):
                await asyncio.sleep(self._chance.uniform(0, 2 * CLICK_EVERY_S))
                await self._ask(path.replace("/api/v1/../..", ""), self._keys.people[0], path)
            await self._look_around()

    async def _submit(self) -> None:
        """As many as leave the queue."""
        wanted = len(self._keys.nodes) * world.QUEUED_A_NODE
        while True:
            await asyncio.sleep(5)
            cluster = await self._ask("", self._keys.people[0], "/api/v1/cluster/")
            for _ in range(min(wanted - cluster.json()["queued_jobs"], 25)):
                person, job = self._chance.choice(self._keys.people), world.submission(self._chance)
                await self._ask("POST /api/v1/jobs/", person, "/api/v1/jobs/", job)
                await asyncio.sleep(self._chance.uniform(0, 0.2))

    async def _browse(self, person: world.Person) -> None:
        await asyncio.sleep(self._chance.uniform(0, 20))
        path = self._chance.choice(OPEN_PAGES).format_map(self._names)
        page = (await self._ask("Redraws", person, path)).text
        polls = [self._poll(person, address, BANNERS_EVERY_S) for address in _all("url", page)[:1]]
        polls += [self._poll(person, address, CHART_EVERY_S) for address in _all("charts", page)]
        async with asyncio.TaskGroup() as tab:
            for part in (self._follow(person, path, page), *polls):
                tab.create_task(part)

    async def _poll(self, person: world.Person, path: str, every_s: float) -> None:
        while True:
            await self._ask("Charts and polls", person, path)
            await asyncio.sleep(every_s * (self._pause_s // every_s + 1))

    async def _redraw(self, person: world.Person, path: str) -> httpx.Response:
        await asyncio.sleep(self._chance.uniform(0, min(self._pause_s, SPREAD_S)))
        return await self._ask("Redraws", person, path)

    async def _follow(self, person: world.Person, path: str, page: str) -> None:
        address, cookie = self._url.replace("http", "ws"), f"gpuyard_session={person.session}"
        async with connect(
            f"{address}/ws/cluster/", additional_headers={"Cookie": cookie}, proxy=None
        ) as socket:
            await socket.send(
                json.dumps({"nodes": _all("node", page), "tiles": 'id="map"' in page})
            )
            shown, version, drawn_at = None, None, time.time()
            shown_moved = own_moved = False
            jobs = set(map(int, _all("job", page)))
            redraw: asyncio.Future[httpx.Response] | None = None
            async for message in socket:
                overview, now = json.loads(message), time.time()
                self.timings.ages_s += [now - shown] if shown else []
                shown, age_s, self._pause_s = overview["at"], now - drawn_at, overview["pause_s"]
                is_due = age_s >= self._pause_s and (
                    overview["version"] != version or age_s > REDRAW_EVERY_S
                )
                shown_moved |= not jobs.isdisjoint(overview["moved"]["jobs"])
                own_moved |= person.name in overview["moved"]["owners"]
                is_mine = shown_moved or (own_moved and age_s >= self._pause_s / SOONER_FOR_OWN)
                if (is_due or is_mine) and (redraw is None or (redraw.done() and redraw.result())):
                    redraw = asyncio.ensure_future(self._redraw(person, path))
                    version, drawn_at = overview["version"], now
                    shown_moved = own_moved = False


def _all(attribute: str, page: str) -> list[str]:
    return re.findall(f'data-{attribute}="([^"]+)"', page)
