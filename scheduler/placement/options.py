"""List a job's options: each way in which it could run on the cluster, with its speed."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from functools import lru_cache, partial
from operator import attrgetter
from statistics import fmean
from typing import NamedTuple
from weakref import WeakKeyDictionary

from scheduler.model import Job, Request, Run, Slots
from scheduler.placement.cluster import EVERYWHERE, Cluster
from scheduler.placement.fit import Fit, Shape, find, may_spread, scatter, shape_for, types_for
from scheduler.placement.ledger import Ledger
from scheduler.placement.mix import Mix
from scheduler.placement.offers import first_for_share
from scheduler.speeds import Speeds, Tier, price

# Speeds closer than this count as equal, so that noise does not undo packing.
STEP = 1.1
REMEMBERED = 50_000


class Way(NamedTuple):
    """A shape on a GPU type, at a distance between the GPUs."""

    shape: Shape
    gpu_type: str
    tier: Tier


class Option(NamedTuple):
    """A way to run one job, and how fast it would be."""

    rate: float
    gpus: int
    shape: Shape
    gpu_type: str
    tier: Tier
    within: int  # the nodes that are at least this fast
    penalty: float  # times slower than on the tightest tier that the cluster has for it
    is_tightest: bool
    is_exploring: bool = False  # its rate is optimistic, so that an untried type gets tried
    packs_first: bool = False  # a share, whose guessed speed counts for less than packing
    gives_way: bool = False  # it was chosen over a faster type, which later jobs need more


class OptionFinder:
    """Works out and caches jobs' shapes, options and speeds on one cluster.

    With `by_speed` off, all GPUs look alike. With `by_tier` off, all distances do.
    """

    def __init__(self, cluster: Cluster, by_speed: bool, by_tier: bool) -> None:
        self.cluster, self.by_speed, self.by_tier = cluster, by_speed, by_tier
        self.installed = Ledger.installed(cluster)
        self.shape_for = lru_cache(1024)(partial(shape_for, installed=self.installed))
        self.working = Ledger.without(cluster)
        self.misfits: dict[Request, str] = {}  # a cache of why a request has no shape
        self._shapes: dict[Request, list[Shape]] = {}
        self._ways: dict[Request, list[Way]] = {}
        # Each run gives its workload new speeds, and what was worked out goes with the old ones.
        self._options = WeakKeyDictionary[Speeds, dict[Request, list[Option]]]()
        self._typical = WeakKeyDictionary[Speeds, dict[Request, float]]()
        self._run_rates: dict[int, tuple[Run, tuple[float, float]]] = {}
        self._suitable_gpus: dict[object, int] = {}
        self._steps: dict[str, dict[int, int]] = defaultdict(lambda: defaultdict(int))
        for node in cluster.nodes:
            for kind in {gpu.type for gpu in node.gpus}:
                self._steps[kind][_step(node.speed)] |= cluster.bit[node.name]

    def shapes(self, request: Request) -> list[Shape]:
        """A shape for each of the request's GPU counts that can run, the largest first."""
        if (shapes := self._shapes.get(request)) is None:
            counts = sorted(set(request.gpu_counts), reverse=True)
            shapes = [s for gpus in counts if (s := shape_for(request, gpus, self.installed))]
            self._shapes[request] = shapes
        return shapes

    def ways(self, request: Request) -> list[Way]:
        """The ways in which the request fits the empty cluster, on GPUs that are in service."""
        if (ways := self._ways.get(request)) is None:
            ways = self._ways[request] = [
                Way(shape, kind, tier)
                for tightest in self.shapes(request)
                for shape in _looser(request, tightest)
                for kind in types_for(request, shape, self.cluster)
                for tier in self._tiers(shape)
                if find(request, shape, self.working, kind, one_rack=tier is Tier.RACK)
            ]
        return ways

    def options(self, request: Request, speeds: Speeds) -> list[Option]:
        known = self._options.get(speeds) or self._options.setdefault(speeds, {})
        if (options := known.get(request)) is None:
            if len(self._shapes) > REMEMBERED:
                for memo in (self._shapes, self._ways, self._options, self._typical, self.misfits):
                    memo.clear()
            options = sorted(self._list(request, speeds), key=rank)
            if request.is_shared and not speeds.measured_types:
                options = [option._replace(packs_first=True) for option in options]
            known[request] = options
        return options

    def best_rate(self, request: Request, speeds: Speeds) -> float:
        options = self.options(request, speeds)
        return options[0].rate if options else 1.0

    def typical_rate(self, request: Request, speeds: Speeds) -> float:
        """The job's best speed on each type, averaged by the types' shares of the cluster."""
        known = self._typical.get(speeds) or self._typical.setdefault(speeds, {})
        if (rate := known.get(request)) is None:
            best = {option.gpu_type: option.rate for option in self.options(request, speeds)[::-1]}
            sizes = [self.cluster.working[kind] or 1 for kind in best]
            rate = known[request] = fmean(best.values(), sizes) if best else 1.0
        return rate

    def rate(self, speeds: Speeds, slots: Slots) -> float:
        if self.by_speed and self.by_tier:
            return self.cluster.rate(speeds, slots)
        types = self.cluster.types_in(slots)
        return self._rate(speeds, min(types, default=""), len(types), self.cluster.tier(slots))

    def rates_of(self, run: Run) -> tuple[float, float]:
        """The run's speed where it is, and the best that it could have."""
        known = self._run_rates.get(run.job.id)
        if known is None or known[0] is not run:
            speeds = run.job.profile.speeds
            rates = self.rate(speeds, run.slots), self.best_rate(run.job.request, speeds)
            known = self._run_rates[run.job.id] = run, rates
        return known[1]

    def forget_ended(self, running: Collection[int]) -> None:
        """`running` has the ids of the jobs that still run."""
        if len(self._run_rates) > 1.1 * len(running):
            known = self._run_rates.copy()  # another thread may add to it
            self._run_rates = {job: known[job] for job in running if job in known}

    def fit(
        self, request: Request, option: Option, ledger: Ledger, within: int, mix: Mix | None = None
    ) -> Fit | None:
        within &= option.within
        if not self.by_tier and option.shape.nodes is None:
            return scatter(request, option.gpus, ledger, option.gpu_type, within)
        one_rack = option.tier is Tier.RACK
        return find(request, option.shape, ledger, option.gpu_type, within, one_rack, mix)

    def has_room(self, request: Request, ledger: Ledger, within: int = EVERYWHERE) -> bool:
        """Whether the request fits in any way, however slow."""
        if request.is_shared:
            return first_for_share(request, ledger, within) is not None
        ways = dict.fromkeys((way.shape, way.gpu_type) for way in self.ways(request))
        return any(find(request, shape, ledger, kind, within) for shape, kind in ways)

    def fitting(
        self, requests: Iterable[Request], ledger: Ledger, within: int = EVERYWHERE
    ) -> set[Request]:
        """Those that have room. Small shares go first, since each may rule out the larger ones."""
        in_order = sorted(requests, key=attrgetter("share"))
        return {request for request in in_order if self.has_room(request, ledger, within)}

    def suitable_gpus(self, request: Request) -> int:
        """How many GPUs in service suit the request, busy or not."""
        if request.suitability not in self._suitable_gpus:
            self._suitable_gpus[request.suitability] = len(self.working.acceptable(request))
        return self._suitable_gpus[request.suitability]

    def _tiers(self, shape: Shape) -> tuple[Tier, ...]:
        if shape.nodes == 1:
            return (Tier.MACHINE,)
        return (Tier.RACK, Tier.NETWORK) if len(self.cluster.racks) > 1 else (Tier.RACK,)

    def _rate(self, speeds: Speeds, gpu_type: str, gpus: int, tier: Tier) -> float:
        tier = tier if self.by_tier else Tier.MACHINE
        rate = speeds.rate(gpu_type, gpus, tier)
        if self.by_speed or not rate or not gpus or not self.cluster.gpus:
            return rate
        sizes = self.cluster.working
        mean = fmean([speeds.rate(kind, gpus, tier) for kind in sizes], list(sizes.values()))
        # Newer types break ties, as any admin would arrange.
        return (mean or rate) * (1 + 1e-6 * price(gpu_type))

    def _list(self, request: Request, speeds: Speeds) -> Iterator[Option]:
        tightest: dict[tuple[str, int], tuple[Tier, float]] = {}
        for shape, kind, tier in self.ways(request):  # the tightest come first
            rate = self._rate(speeds, kind, shape.gpus, tier)
            if tier is Tier.NETWORK:
                rate = min(rate, self._rate(speeds, kind, shape.gpus, Tier.RACK))
            if not rate or (not self.by_tier and shape.nodes and may_spread(request, shape)):
                continue
            if not self.by_tier and shape.nodes is None and tier is not self._tiers(shape)[-1]:
                continue
            best_tier, best = tightest.setdefault((kind, shape.gpus), (tier, rate))
            if shape.nodes == 2 and best_tier is Tier.MACHINE:
                if rate < best * STEP:
                    continue  # it is split in two on purpose only if that is faster
            else:
                rate = min(rate, best)
            for factor, within in self._levels(speeds, kind, shape):
                yield Option(
                    *(rate * factor, shape.gpus, shape, kind, tier, within),
                    *(best / rate, tier <= best_tier or rate > best),
                )

    def _levels(self, speeds: Speeds, gpu_type: str, shape: Shape) -> Iterator[tuple[float, int]]:
        """Each speed factor among this type's nodes, with the nodes that are at least so fast."""
        if not self.by_speed or not gpu_type:
            yield 1.0, EVERYWHERE
            return
        steps = dict(self._steps[gpu_type])
        for name in speeds.measured_nodes(gpu_type, shape.gpus) if shape.nodes == 1 else ():
            if bit := self.cluster.bit.get(name, 0) & sum(steps.values()):
                here = speeds.rate_on(name, 1.0, gpu_type, shape.gpus)
                step = _step(here / speeds.rate(gpu_type, shape.gpus))
                steps = {other: mask & ~bit for other, mask in steps.items()}
                steps[step] = steps.get(step, 0) | bit
        within = 0
        for step in sorted((step for step in steps if steps[step]), reverse=True):
            within |= steps[step]
            if within.bit_count() >= (shape.nodes or math.ceil(shape.gpus / self.cluster.widest)):
                yield STEP**step, within


def chooses_type_for_good(job: Job) -> bool:
    """Whether it stays where it starts, and is known to be faster on some types than on others."""
    return not job.resumable and len(job.profile.speeds.measured_types) > 1


def rank(option: Option) -> tuple[float, int, Tier, bool]:
    """The sort key of options. Those of equal rank differ only in how well they pack."""
    rate = 0.0 if option.packs_first else option.rate
    return -rate, option.gpus, option.tier, option.shape.nodes is None


def _step(speed: float) -> int:
    return round(math.log(max(speed, 1e-3), STEP))


def _looser(request: Request, shape: Shape) -> list[Shape]:
    """The shape, and the more scattered ones that a distributed job may also take."""
    if not may_spread(request, shape):
        return [shape]
    halves = [Shape(shape.gpus, 2, mixed=shape.mixed)] if shape.nodes == 1 else []
    return [shape, *halves, shape.spread()]


@lru_cache(maxsize=4)
def option_finder(cluster: Cluster, by_speed: bool = True, by_tier: bool = True) -> OptionFinder:
    return OptionFinder(cluster, by_speed, by_tier)
