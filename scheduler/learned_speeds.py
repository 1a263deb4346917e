"""Work out the speeds for the scheduler from what attempts have shown. It makes no query."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import median, median_high
from typing import NamedTuple
from weakref import WeakValueDictionary

from scheduler import wording
from scheduler.predicted_speeds import Predicted
from scheduler.speeds import UNMEASURED, Measurement, Speeds, Tier

RUNS_KEPT = 40  # of one workload, so that its figures follow changes to its code
TELLS_SPEED_S = 10.0  # a shorter run time is mostly noise: it tells only the length
# A progress bar is ignored if it leaves this much of a run, and half of it, unexplained.
UNEXPLAINED_S = 60.0
SLOW_BELOW = 0.85
RUN_TIMES_NEEDED = 3  # to rate a server, since run times also differ with the input


class Run(NamedTuple):
    workload: str
    gpu_type: str
    gpus: int
    tier: int
    node: str | None
    source: str
    done: float | None
    total: float | None
    rate: float | None
    whole_run_s: float | None

    @property
    def shows_progress(self) -> bool:
        if not self.rate:
            return False
        unexplained_s = (self.whole_run_s or 0) - (self.done or 0) / self.rate
        return self.source == "report" or unexplained_s < max(
            UNEXPLAINED_S, (self.whole_run_s or 0) / 2
        )


@dataclass(frozen=True)
class Workload:
    source: str = ""  # "report", "output", "run_time", or "" if its speeds are only guessed
    speeds: Speeds = UNMEASURED
    total: float | None = None  # the usual amount of work

    @property
    def counts_steps(self) -> bool:
        return self.source in ("report", "output")


@dataclass(frozen=True)
class ServerSpeed:
    factor: float  # against its twins: the servers with the same GPU type
    workloads: int  # how many the factor is based on

    @property
    def is_slow(self) -> bool:
        return self.factor < SLOW_BELOW

    def __str__(self) -> str:
        rests_on = wording.count(self.workloads, "workload")
        return f"{self.factor:.0%} of the usual speed for its GPU type, judged by {rests_on}"


def workload(
    runs: Sequence[Run],
    servers: Mapping[str, ServerSpeed],
    predictions: tuple[Measurement, ...] = (),
) -> Workload:
    """A workload's speeds and length, from its runs (newest first) and its plan's predictions."""
    source, rated = _rated(runs)
    if not rated:
        guessed = _speeds((), frozenset(), predictions) if predictions else UNMEASURED
        lengths = [
            run.whole_run_s * guessed.rate(run.gpu_type, run.gpus, Tier(run.tier))
            for run in runs
            if run.whole_run_s
        ]
        unit = "report" if predictions else ""  # a planned job reports its steps
        return Workload(unit, guessed, median(lengths) if lengths else None)
    rates = defaultdict(list)
    for run, rate in rated:
        rates[run.gpu_type, run.gpus, Tier(run.tier), run.node or ""].append(rate)
    measurements = tuple(
        # Rounded, so that an unchanged workload keeps its object, and what is worked out for it.
        Measurement(kind, gpus, float(f"{median(found):.3g}"), tier, node, factor(servers, node))
        for (kind, gpus, tier, node), found in sorted(rates.items())
    )
    speeds = _speeds(measurements, frozenset(run.gpu_type for run in runs), predictions)
    totals = [
        total for run, rate in rated if (total := run.whole_run_s and run.whole_run_s * rate)
    ] or [run.total for run, _ in rated if run.total]
    return Workload(source, speeds, median(totals[:5]) if totals else None)


def factor(servers: Mapping[str, ServerSpeed], node: str) -> float:
    return servers[node].factor if node in servers else 1.0


# Only those that a job still has: each run that ends makes its workload's earlier speeds useless.
_in_use = WeakValueDictionary[object, Speeds]()


def _speeds(
    measurements: tuple[Measurement, ...],
    tried: frozenset[str],
    predictions: tuple[Measurement, ...],
) -> Speeds:
    if (speeds := _in_use.get(key := (measurements, tried, predictions))) is None:
        speeds = _in_use[key] = (
            Predicted(predictions, measurements, tried)
            if predictions
            else Speeds(measurements, tried)
        )
    return speeds


def _rated(runs: Sequence[Run]) -> tuple[str, list[tuple[Run, float]]]:
    """The runs that tell a speed, in one unit: steps if any run shows them, else whole jobs."""
    if stepping := [run for run in runs if run.shows_progress]:
        source = stepping[0].source
        return source, [(run, run.rate) for run in stepping if run.source == source and run.rate]
    timed = [(run, run.whole_run_s) for run in runs if run.whole_run_s]
    return "run_time", [(run, 1 / seconds) for run, seconds in timed if seconds >= TELLS_SPEED_S]


def servers(runs: Iterable[Run]) -> dict[str, ServerSpeed]:
    """Each server's speed against the median of its twins, on the same work and GPU count."""
    by_workload = defaultdict(list)
    for run in runs:
        by_workload[run.workload].append(run)
    ratios: dict[str, list[tuple[float, str]]] = defaultdict(list)
    for own in by_workload.values():
        source, rated = _rated(own)
        alike: dict[tuple[str, int], dict[str, list[float]]] = defaultdict(
            lambda: defaultdict(list)
        )
        for run, rate in rated:
            if run.node and run.gpu_type:
                alike[run.gpu_type, run.gpus][run.node].append(rate)
        for by_node in (group for group in alike.values() if len(group) > 1):
            usual = median_high(map(median, by_node.values()))
            for node, rates in by_node.items():
                ratios[node].append((median(rates) / usual, source))
    return {
        node: ServerSpeed(max(round(median(ratio for ratio, _ in found), 2), 0.01), len(found))
        for node, found in ratios.items()
        if len(found) >= RUN_TIMES_NEEDED or any(source != "run_time" for _, source in found)
    }
