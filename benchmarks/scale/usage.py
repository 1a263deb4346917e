"""The Usage page with ten times the history, against the same page without.

    python -m benchmarks.scale.usage [--nodes 100]

Each of three portals is a web process on a PostgreSQL and a Redis of its own, with every GPU held.
They are asked in turn, so that other work on the machine slows all alike.
"""

import argparse
import time
from collections import defaultdict
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta
from statistics import median

import httpx

from benchmarks.deployment import Deployment, deployment
from benchmarks.scale.run import prepare
from benchmarks.scale.world import LEAST_NODES

ROUNDS = 60
SUM_AGAIN = (
    "from django.utils import timezone; from portal.monitoring.accounting import day_sums;"
    "day_sums.catch_up(timezone.now()); print('done')"
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=100, help="of the smallest")
    if (nodes := parser.parse_args().nodes) < LEAST_NODES:
        parser.error(f"--nodes is at least {LEAST_NODES}, a rack of each GPU type")
    sizes = {
        f"{nodes:,} nodes, one year": (nodes, 1),
        "Ten times the nodes, jobs and users": (10 * nodes, 1),
        "Ten times the years": (nodes, 10),
    }
    with ExitStack() as stack:
        sites = {name: stack.enter_context(deployment()) for name in sizes}
        browsers = {name: stack.enter_context(_admin(sites[name], *sizes[name])) for name in sizes}
        for site in sites.values():
            site.manage("shell", "-c", SUM_AGAIN)  # as the worker does every minute
        compare(browsers)


def _admin(site: Deployment, nodes: int, years: int) -> httpx.Client:
    keys = prepare(site, nodes, years=years, all_busy=True)
    site.start_web("web", site.port)
    cookies = {"gpuyard_session": keys.people[0].session}
    return httpx.Client(base_url=site.url, cookies=cookies, timeout=300, trust_env=False)


def compare(browsers: dict[str, httpx.Client]) -> None:
    """Prints each median, and its ratio to the first browser's."""
    year_ago = datetime.now(UTC).date() - timedelta(365)
    views = {
        "As it opens: this month, by team": "",
        "The last 30 days, by team": "?during=last-30-days",
        "The last 30 days, by user": "?during=last-30-days&by=user",
        "A year, by team and month": f"?since={year_ago}&period=month",
    }
    print(f"| Usage | {' | '.join(browsers)} |\n|---|---|---|---|")
    for view, query in views.items():
        took_s = defaultdict(list)
        for _ in range(ROUNDS):
            for name, browser in browsers.items():
                began = time.perf_counter()
                browser.get(f"/usage/{query}").raise_for_status()
                took_s[name].append(time.perf_counter() - began)
        first, *others = map(median, took_s.values())
        cells = (f"{1000 * each:.0f} ms, {each / first:.1f} times" for each in others)
        print(f"| {view} | {1000 * first:.0f} ms | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
