"""Compare the scheduler's policies and mechanisms, and print Markdown tables.

    python -m benchmarks.scheduling DATA [PART]...

docs/performance.md names the public files that DATA must hold.
"""

import argparse
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean, median
from typing import Any

from benchmarks.scheduling import scale, scenarios, tenants, venus
from benchmarks.scheduling.scenarios import Scenario
from scheduler.model import POLICIES, Policy
from scheduler.sim.engine import simulate
from scheduler.sim.metrics import summarise
from scheduler.sim.model import Result, Rules

Rows = Iterator[Iterable[object]]

# Average JCT, makespan and worst slowdown in Gavel's own simulator (c4fa400), with free restarts.
GAVELS_OWN = {
    "max_min_fairness": (14_267, 62_386, 4.83),
    "minimize_makespan": (35_659, 68_522, 8.72),
    "tenants/ed69ec": (188_417, 6_688_958, 245),
}
SEEDS = range(1, 6)


def replay(scenario: Scenario, name: str = "default", **policy: Any) -> Result:
    rules = scenario.rules
    chosen = Policy(name, restart_cost_s=rules.restart_cost_s, **policy)
    result = simulate(scenario.nodes, scenario.trace, chosen, rules)
    if lost := len(scenario.trace.jobs) - len(result.jobs):  # which would flatter its averages
        raise SystemExit(f"{name} left {lost} of the jobs of {scenario.name} unfinished.")
    return result


def cell(result: Result) -> str:
    found = summarise(result)
    digits = 1 if found.max_slowdown < 100 else 0
    return f"{found.avg_jct_s:,.0f} / {found.max_slowdown:,.{digits}f}"


def against_gavel(data: Path) -> Rows:
    """With the oracle, and placement ignored. `default` pays 30 s a restart, the others nothing."""
    yield "Trace", "Policy", "Avg JCT s", "Worst slowdown", "Makespan over Gavel's", "CPU s"
    for name, (jct_s, makespan_s, slowdown) in GAVELS_OWN.items():
        yield name, "Gavel's own", f"{jct_s:,}", slowdown, 1, ""
        for policy, cost_s in (("default", 30), ("gavel", 0), ("fifo", 0)):
            began = time.process_time()
            scenario = replace(scenarios.gavel(data, name), rules=Rules(cost_s, True, oracle=True))
            found = summarise(replay(scenario, policy))
            yield (
                *("", policy, f"{found.avg_jct_s:,.0f}", f"{found.max_slowdown:,.2f}"),
                *(f"{found.makespan_s / makespan_s:.3f}", f"{time.process_time() - began:.1f}"),
            )


def _each_policy(cases: Iterable[Scenario]) -> Rows:
    yield "Trace", *POLICIES
    for scenario in cases:
        yield scenario.name, *(cell(replay(scenario, policy)) for policy in POLICIES)


def policies(data: Path) -> Rows:
    """With the oracle. Placement counted, 30 s a restart for all. Avg JCT s / worst slowdown."""
    return _each_policy(scenarios.gavel(data, name).with_oracle() for name in GAVELS_OWN)


def learned(data: Path) -> Rows:
    """As above, but speeds and lengths are learned, as in the portal."""
    return _each_policy(scenarios.gavel(data, name) for name in GAVELS_OWN)


def none_resumable(data: Path) -> Rows:
    """Speeds and lengths are learned, and no job may be stopped."""
    return _each_policy(scenarios.gavel(data, name).firm() for name in GAVELS_OWN)


def like_hops(data: Path) -> Rows:
    """512 GPUs, 500 jobs of several counts."""
    yield "Seed", "gavel", "hops", "default", "default's JCT below gavel's"
    for seed in SEEDS[:3]:
        results = [replay(scenarios.like_hops(data, seed), p) for p in ("gavel", "hops", "default")]
        gain = 1 - summarise(results[-1]).avg_jct_s / summarise(results[0]).avg_jct_s
        yield seed, *map(cell, results), f"{gain:.1%}"


def racks(_: Path) -> Rows:
    """Means of five seeds. Avg JCT / seconds a job lost to communication."""
    modes = {"default": "auto", "always wait": "always", "never wait": "never", "blind": "blind"}
    yield "Case", *modes
    for load in (0.85, 1.1):
        resumable = [scenarios.racked(load, seed) for seed in SEEDS]
        for cases in (resumable, [scenario.firm() for scenario in resumable]):
            cells = []
            for mode in modes.values():
                results = [replay(scenario, delay=mode) for scenario in cases]
                jct_s = fmean(summarise(result).avg_jct_s for result in results)
                lost_s = fmean(job.communication_s for result in results for job in result.jobs)
                cells.append(f"{jct_s:,.0f} / {lost_s:,.0f}")
            yield cases[0].name, *cells


def teams(data: Path) -> Rows:
    """Philly's tenants."""
    yield "Figure", "Value"
    scenario = scenarios.philly_backlogged(data)
    shares = tenants.shares_over_weights(replay(scenario), scenario.trace.teams).values()
    yield "Share over weight, lowest and highest", f"{min(shares):.3f}, {max(shares):.3f}"
    scenario, began = scenarios.philly(data), time.process_time()
    result = replay(scenario)
    yield "Jobs finished, of", f"{len(result.jobs):,}, {len(scenario.trace.jobs):,}"
    yield "CPU s", f"{time.process_time() - began:,.0f}"
    owed_s = tenants.times_owed_s(result, scenario.trace.teams)
    yield "Waits within a guarantee: number, longest s", f"{len(owed_s):,}, {max(owed_s):,.0f}"
    for label, large in (
        (f"Jobs of {tenants.LARGE_GPUS} GPUs or more", True),
        ("The others", False),
    ):
        waits_h, worst = tenants.first_waits_h(result, large), tenants.worst_slowdown(result, large)
        yield (
            f"{label}: number, median and longest wait h, worst slowdown",
            f"{len(waits_h):,}, {median(waits_h):.2f}, {max(waits_h):.0f}, {worst:.0f}",
        )


def speed(data: Path) -> Rows:
    """One `decide`, in milliseconds of CPU."""
    yield "Round", "6,212 GPUs, 10,000 queued", "With shares", "Ten times that", "Ratio"
    small, large = scale.measure(data, 1), scale.measure(data, 10)
    shared = scale.measure(data, 1, shares=True)
    for name, seconds in small.items():
        yield (
            name,
            f"{seconds * 1e3:,.0f}",
            f"{shared[name] * 1e3:,.0f}",
            f"{large[name] * 1e3:,.0f}",
            f"{large[name] / seconds:.1f}",
        )


def mechanisms(data: Path) -> Rows:
    """Each switched off in turn, on a case that it is meant for."""
    owned, month = venus.load(data)

    def on_venus(resumable: bool, without: frozenset[str]) -> Result:
        trace = month.with_resumable(resumable)
        return venus.replay(owned, trace, "apart", Policy(without=without), Rules())

    told = scenarios.gavel(data, "max_min_fairness").with_oracle()
    racked, quiet = scenarios.racked(1.1, 1).firm(), scenarios.quiet(data)
    cases: list[tuple[str, Callable[..., Result], str]] = [
        ("Venus", partial(on_venus, False), "patience likely_guests overtaking reservation"),
        ("Venus, resumable", partial(on_venus, True), "pauses"),
        (told.name, partial(replay, told), "speeds ilp moves"),
        (racked.name, partial(replay, racked), "latency_ratio delay reservation backfill fill"),
        (quiet.name, partial(replay, quiet), "exploration"),
    ]
    yield "Case", "Without", "Avg JCT s", "Worst slowdown", "Longest wait h"
    for name, run, helping in cases:
        for mechanism in ("", *helping.split()):
            found = summarise(run(without=frozenset(mechanism.split())))
            yield (
                *("" if mechanism else name, mechanism or "nothing", f"{found.avg_jct_s:,.0f}"),
                *(f"{found.max_slowdown:,.1f}", f"{found.max_wait_s / 3600:.1f}"),
            )


def reclaim(data: Path) -> Rows:
    """Philly's third week on 256 GPUs."""
    week = scenarios.philly(data, range(2, 3), servers=32)
    yield "Without", "Avg JCT s", "Longest wait within a guarantee s"
    for mechanism in ("nothing", "reclaim"):
        result = replay(week, without=frozenset([mechanism]))
        owed_s = max(tenants.times_owed_s(result, week.trace.teams), default=0)
        yield mechanism, f"{summarise(result).avg_jct_s:,.0f}", f"{owed_s:,.0f}"


PARTS: dict[str, Callable[[Path], Rows]] = {
    part.__name__: part
    for part in (
        *(against_gavel, policies, learned, none_resumable, like_hops),
        *(racks, teams, speed, mechanisms, reclaim),
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}")
    options = parser.parse_args()
    if unknown := set(options.parts).difference(PARTS):
        parser.error(f"there is no part {min(unknown)}")
    for name in options.parts or PARTS:
        print(f"\n{name}: {PARTS[name].__doc__}\n")
        for number, row in enumerate(PARTS[name](options.data)):
            cells = list(map(str, row))
            print("|", " | ".join(cells), "|", flush=True)
            if number == 0:
                print("|---" * len(cells) + "|")


if __name__ == "__main__":
    main()
