"""One size: seed a site, put it under load, and measure."""

import asyncio
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime
from statistics import linear_regression, median, quantiles
from typing import Any

import django
import httpx
import psutil
import psycopg

from benchmarks.deployment import Deployment
from benchmarks.scale import agents, world
from benchmarks.scale.people import People, Timings
from benchmarks.scale.progress import say
from tests.support.waiting import free_port

FRESH = multiprocessing.get_context("spawn")
APART = (
    "Redraws",
    "Charts and polls",
    "POST /api/v1/jobs/",
)  # so many that they would hide the rest
WARM_UP_S, MEMORY_POINTS, MEMORY_POINTS_SHOWN = 60, 120, 6
FULL, PATIENCE_S = 0.95, 300


def seeded(env: dict[str, str], nodes: int, **options: Any) -> world.Keys:
    os.environ.update(env, DJANGO_SETTINGS_MODULE="portal.settings")
    django.setup()
    from benchmarks.scale import seed

    return seed.fill(nodes, **options)


def prepare(site: Deployment, nodes: int, **options: Any) -> world.Keys:
    site.manage("migrate")
    with ProcessPoolExecutor(1, FRESH) as pool:
        return pool.submit(seeded, site.env, nodes, **options).result()


def measure(site: Deployment, keys: world.Keys, seconds: float) -> Iterator[dict[str, str]]:
    """Each step's figures, as soon as it is done."""
    say("Starting the portal and the agents.")
    site.start()
    site.start_web("agents", port := free_port())  # as in docker-compose.yml
    nodes = FRESH.Process(target=agents.serve, args=(f"http://127.0.0.1:{port}", keys.nodes))
    nodes.start()
    try:
        filled = _time_until(lambda: _is_full(site, keys.people[0]), time.monotonic())
        yield {"From the start to 95% of the GPUs at work": filled}
        yield asyncio.run(_watch(site, People(site.url, keys), seconds))
        yield {"From SIGKILL of their web until all agents are back": _restart(site, port)}
    finally:
        nodes.terminate()


def _time_until(is_done: Callable[[], bool], began: float) -> str:
    while not is_done():
        if time.monotonic() - began > PATIENCE_S:
            return f"over {PATIENCE_S} s"
        time.sleep(1)
    return f"{time.monotonic() - began:.0f} s"


def _get(site: Deployment, person: world.Person, route: str) -> Any:
    headers = {"Authorization": f"Bearer {person.token}"}
    return httpx.get(f"{site.url}/api/v1/{route}", headers=headers, timeout=300).json()


def _restart(site: Deployment, port: int) -> str:
    site.processes["agents"].kill()
    site.processes["agents"].wait()
    began = time.monotonic()
    site.start_web("agents", port)
    since = datetime.now(UTC).isoformat()
    with psycopg.connect(site.env["DATABASE_URL"], autocommit=True) as database:
        away = "SELECT 1 FROM inventory_node WHERE connected_at IS NULL OR last_seen_at < %s"
        return _time_until(lambda: not database.execute(away, [since]).rowcount, began)


def _is_full(site: Deployment, person: world.Person) -> bool:
    cluster = _get(site, person, "cluster/")
    running = _get(site, person, "jobs/?state=running&page_size=1")["count"]
    held, total = (sum(kind[n] for kind in cluster["gpu_types"]) for n in ("held", "total"))
    return bool(held >= FULL * total and running >= FULL * cluster["running_jobs"])


async def _watch(site: Deployment, people: People, seconds: float) -> dict[str, str]:
    load = asyncio.create_task(people.run())
    await asyncio.wait([load], timeout=WARM_UP_S)
    people.timings, groups = Timings(), _groups(site)
    before, began, memory, minutes = _sums(groups, _cpu_s), time.monotonic(), [], []
    for point in range(1, MEMORY_POINTS + 1):
        left_s = began + seconds * point / MEMORY_POINTS - time.monotonic()
        if (await asyncio.wait([load], timeout=max(left_s, 0)))[0]:
            load.result()
        minutes.append((time.monotonic() - began) / 60)
        memory.append(await asyncio.to_thread(_sums, groups, _pss_mb))
        if int(minutes[-1]) > int(minutes[-2] if point > 1 else 0):
            sizes = ", ".join(f"{name} {mb:.1f}" for name, mb in memory[-1].items())
            say(f"Minute {minutes[-1]:.0f}, in MB: {sizes}")
    figures = _summary(people.timings)
    for name, cpu_s in _sums(groups, _cpu_s).items():
        figures[f"CPU of one core: {name}"] = f"{(cpu_s - before[name]) / seconds:.0%}"
    for name, parts in ({"all of gpuyard": [*site.processes]} | {g: [g] for g in groups}).items():
        sizes_mb = [sum(point[part] for part in parts) for point in memory]
        figures[f"Memory: {name}"] = _growth(minutes, sizes_mb)
    load.cancel()
    return figures


def _growth(minutes: list[float], sizes_mb: list[float]) -> str:
    """Sizes at even steps, and the slope of the line fitted to the second half."""
    half, step = len(minutes) // 2, len(minutes) // MEMORY_POINTS_SHOWN
    slope = linear_regression(minutes[half:], sizes_mb[half:]).slope
    shown = ", ".join(f"{mb:.0f}" for mb in sizes_mb[step - 1 :: step])
    return f"{shown} MB; {slope:+.2f} MB a minute over the second half"


def _summary(timings: Timings) -> dict[str, str]:
    def in_words(seconds: list[float]) -> str:
        return f"{1000 * median(seconds):,.0f} / {1000 * _p95(seconds):,.0f} ms"

    routes = {what: took for what, took in sorted(timings.answers_s.items()) if what}
    clicks = {what: took for what, took in routes.items() if what not in APART}
    groups = {"All pages": False, "All of REST": True}
    alike = {
        name: [s for what, took in clicks.items() if ("/api/" in what) == is_api for s in took]
        for name, is_api in groups.items()
    }
    age = f"{in_words(timings.ages_s)}; at most {max(timings.ages_s):.1f} s"
    slowest = max(routes, key=lambda what: _p95(routes[what]))
    return {what: in_words(took) for what, took in (routes | alike).items()} | {
        "The slowest": f"{slowest}: {in_words(routes[slowest])}",
        "Live view's age": age,
        "Failed requests and sockets": str(timings.failures),
    }


def _p95(seconds: list[float]) -> float:
    return quantiles(seconds * 2, n=20, method="inclusive")[-1]


def _groups(site: Deployment) -> dict[str, psutil.Process]:
    own = {child.name(): child for child in psutil.Process().children()}
    return {**site.processes, **{name: own[name] for name in ("postgres", "redis-server")}}


def _sums(
    groups: dict[str, psutil.Process], of: Callable[[psutil.Process], float]
) -> dict[str, float]:
    found = dict.fromkeys(groups, 0.0)
    for name, parent in groups.items():
        for process in (parent, *parent.children()):
            with suppress(psutil.NoSuchProcess):
                found[name] += of(process)
    return found


def _cpu_s(process: psutil.Process) -> float:
    return float(sum(process.cpu_times()[:4]))


def _pss_mb(process: psutil.Process) -> float:
    return process.memory_full_info().pss / 1e6
