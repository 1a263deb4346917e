"""Pages, REST, the live view and memory under load, on a cluster of each size in turn.

    python -m benchmarks.scale [--nodes 100 1000] [--minutes 10]

It starts a PostgreSQL and a Redis of its own. The agents and browsers share the machine.
"""

import argparse

from agents.protocol.os_helpers import allow_many_files
from benchmarks.deployment import deployment
from benchmarks.scale.progress import say
from benchmarks.scale.run import measure, prepare
from benchmarks.scale.world import LEAST_NODES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, nargs="+", default=[100, 1000])
    parser.add_argument("--minutes", type=float, default=10, help="for each size")
    asked, columns = parser.parse_args(), dict[str, dict[str, str]]()
    if min(asked.nodes) < LEAST_NODES:
        parser.error(f"--nodes is at least {LEAST_NODES}, for a rack of each GPU type")
    allow_many_files()
    try:
        for nodes in asked.nodes:
            column = columns[f"{nodes:,} nodes"] = {}
            with deployment() as site:
                say(f"Seeding {nodes:,} nodes.")
                for figures in measure(site, prepare(site, nodes), 60 * asked.minutes):
                    column |= figures
                    say("\n".join(f"{what}: {figure}" for what, figure in figures.items()))
    finally:  # a step that fails does not take the earlier ones' figures with it
        _print_table(columns)


def _print_table(columns: dict[str, dict[str, str]]) -> None:
    print(f"| Median / 95th percentile | {' | '.join(columns)} |\n|---|{'---|' * len(columns)}")
    for what in dict.fromkeys(what for column in columns.values() for what in column):
        print(f"| {what} | {' | '.join(each.get(what, '') for each in columns.values())} |")


if __name__ == "__main__":
    main()
