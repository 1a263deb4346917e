"""How long one `decide` takes on a large cluster with a long queue."""

import csv
import random
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from statistics import median

from scheduler.cycle import decide
from scheduler.model import Gpu, Job, Node, Plan, Policy, Request, Run, Snapshot, Team
from scheduler.speeds import Measurement, Profile, Speeds, Tier

QUEUED = 10_000
EVENTS = 30
SIZES = {1: 70, 2: 10, 4: 10, 8: 8, 16: 2}
SHARES = (100, 250, 320, 470, 650, 810)
CPUS_AND_GIB = ((3, 6), (4, 24), (8, 32), (11, 46))  # for each GPU


def inventory(data: Path, times: int) -> tuple[Node, ...]:
    """Alibaba's nodes, in racks of 20."""
    with (data / "openb" / "openb_node_list_gpu_node.csv").open() as file:
        rows = list(csv.DictReader(file)) * times
    return tuple(
        Node(
            f"n{n}",
            tuple(Gpu(f"n{n}/{i}", row["model"].lower(), 16384) for i in range(int(row["gpu"]))),
            int(row["cpu_milli"]) // 1000,
            int(row["memory_mib"]),
            f"r{n // 20}",
        )
        for n, row in enumerate(rows)
    )


def jobs(nodes: tuple[Node, ...], times: int) -> Iterator[Job]:
    """Of 30 teams of 10 users and 40 measured workloads. Half resume; a fifth name a type."""
    dice, gpus_of = random.Random(1), Counter(gpu.type for node in nodes for gpu in node.gpus)
    types = sorted(gpus_of)
    workloads = [
        Speeds(
            Measurement(kind, gpus, rate * gpus**0.9 * spread**tier, tier)
            for kind, rate in [(kind, dice.uniform(0.3, 3)) for kind in types]
            for gpus in SIZES
            for tier in Tier
        )
        for spread in [dice.uniform(0.5, 1) for _ in range(40)]
    ]
    requests: dict[Request, Request] = {}
    for number in range(1, 10**9):
        (gpus,), user = dice.choices(list(SIZES), list(SIZES.values())), dice.randrange(300 * times)
        named = frozenset(dice.choices(types, [gpus_of[t] for t in types], k=dice.random() < 0.2))
        request = Request((gpus,), distributed=gpus > 1 and dice.random() < 0.5, gpu_types=named)
        yield Job(
            *(number, f"t{user // 10}", f"u{user}", requests.setdefault(request, request)),
            submitted_at=-dice.uniform(0, 3600),
            resumable=dice.random() < 0.5,
            profile=Profile(dice.choice(workloads), gpus * dice.uniform(600, 86400)),
        )


def with_shares(stream: Iterator[Job]) -> Iterator[Job]:
    """The jobs of one GPU name their CPUs and memory, and half of them ask for a share."""
    dice, requests = random.Random(3), dict[Request, Request]()
    for job in stream:
        request = job.request
        if request.least == 1:
            (cpus, gib), share = dice.choice(CPUS_AND_GIB), dice.choice((0, dice.choice(SHARES)))
            request = replace(request, cpus=cpus, memory_mib=gib * 1024, share=share)
        request = replace(job, request=request).request
        yield replace(job, request=requests.setdefault(request, request))


def _timed(snapshot: Snapshot) -> tuple[Plan, float]:
    began = time.process_time()
    plan = decide(snapshot, Policy())
    return plan, time.process_time() - began


def _obey(snapshot: Snapshot, plan: Plan) -> Snapshot:
    queue, running = (
        {job.id: job for job in snapshot.queue},
        {r.job.id: r for r in snapshot.running},
    )
    for start in plan.starts:
        running[start.job] = Run(queue.pop(start.job), start.slots, snapshot.now, snapshot.now)
    for stop in plan.stops:
        queue[stop.job] = running.pop(stop.job).job
    return replace(
        snapshot, queue=tuple(queue.values()), running=tuple(running.values()), memory=plan.memory
    )


def _settle(snapshot: Snapshot) -> Snapshot:
    while (plan := decide(snapshot, Policy(), with_reasons=False)).starts or plan.stops:
        snapshot = _obey(snapshot, plan)
    return replace(snapshot, memory=plan.memory)


def measure(data: Path, times: int, shares: bool = False) -> dict[str, float]:
    """CPU seconds, with every reason. The first round finds all GPUs free and nothing indexed."""
    nodes = inventory(data, times)
    stream = with_shares(jobs(nodes, times)) if shares else jobs(nodes, times)
    teams = {f"t{n}": Team(1 + n % 3, 50, 600 if n % 5 == 0 else None) for n in range(30 * times)}
    snapshot = Snapshot(nodes, tuple(next(stream) for _ in range(QUEUED * times)), teams=teams)
    plan, first_s = _timed(snapshot)
    snapshot = _obey(snapshot, plan)
    refill = tuple(next(stream) for _ in plan.starts)
    snapshot = _settle(replace(snapshot, queue=snapshot.queue + refill, now=600))
    dice, came_s, went_s = random.Random(2), list[float](), list[float]()
    for event in range(2 * EVENTS):
        if event % 2:
            gone = dice.choice(snapshot.running)
            snapshot = replace(
                snapshot, running=tuple(r for r in snapshot.running if r is not gone)
            )
        else:
            snapshot = replace(snapshot, queue=(*snapshot.queue, next(stream)))
        snapshot = replace(snapshot, now=snapshot.now + 5)
        plan, seconds = _timed(snapshot)
        (went_s if event % 2 else came_s).append(seconds)
        snapshot = _obey(snapshot, plan)
        if plan.stops:
            snapshot = _settle(snapshot)
    return {
        "empty cluster": first_s,
        "one came, median": median(came_s),
        "one went, median": median(went_s),
        "came or went, worst": max(came_s + went_s),
    }
