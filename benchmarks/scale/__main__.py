"""Pages, REST, the live view and memory under load, at one size and at a tenth of it.

    python -m benchmarks.scale [--nodes 1000] [--minutes 10]

It starts a PostgreSQL and a Redis of its own. The agents and browsers share the machine.
"""

import argparse
import sys

from agents.protocol.os_helpers import allow_many_files
from benchmarks.deployment import deployment
from benchmarks.scale.run import measure, prepare
from benchmarks.scale.world import LEAST_NODES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=1000)
    parser.add_argument("--minutes", type=float, default=10)
    asked, columns = parser.parse_args(), {}
    if asked.nodes < (least := 10 * LEAST_NODES):
        parser.error(f"--nodes is at least {least}, so that a tenth has a rack of each GPU type")
    allow_many_files()
    for nodes in (asked.nodes // 10, asked.nodes):
        with deployment() as site:
            columns[f"{nodes:,} nodes"] = measure(site, prepare(site, nodes), 60 * asked.minutes)
        print(f"Done at {nodes:,} nodes: {columns[f'{nodes:,} nodes']}", file=sys.stderr)
    print(f"| Median / 95th percentile | {' | '.join(columns)} |\n|---|---|---|")
    for what in columns[f"{asked.nodes:,} nodes"]:
        print(f"| {what} | {' | '.join(each.get(what, '') for each in columns.values())} |")


if __name__ == "__main__":
    main()
