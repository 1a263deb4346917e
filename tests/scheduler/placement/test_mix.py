"""What the scheduler learns from the jobs that have arrived, seen through whole rounds."""

import random
from dataclasses import replace

import pytest

from scheduler.model import Request, Run, Slot
from scheduler.placement.cluster import Cluster
from scheduler.placement.fit import Shape, find
from scheduler.placement.ledger import Ledger
from scheduler.placement.mix import Mix
from tests.scheduler.builders import held, job, layout, node, plan, speeds
from tests.scheduler.placement.test_shared_gpus import on


def elsewhere(*wishes):
    """A full node, and the runs on it that made these requests."""
    runs = [Run(wish, (Slot("z", (f"z/{i}",), 1, 1024),)) for i, wish in enumerate(wishes)]
    return node("z", len(wishes), cpus=len(wishes)), runs


def gpu_for(wish, nodes, running):
    return plan(nodes, [wish], running).starts[0].slots[0].gpus[0]


def test_a_share_leaves_the_gap_that_the_usual_share_fits():
    nodes, running = [node("a", 2)], [on("a/0", 500), on("a/1", 300)]
    for usual, best in ((500, "a/1"), (700, "a/0")):
        full, seen = elsewhere(*(job(share=usual) for _ in range(8)))
        assert gpu_for(job(share=200), [*nodes, full], running + seen) == best


def test_a_share_joins_a_shared_gpu_before_it_splits_a_free_one():
    full, seen = elsewhere(*(job(share=300) for _ in range(8)))
    assert gpu_for(job(share=300), [node("a", 2), full], [on("a/1", 410), *seen]) == "a/1"


def test_a_frugal_job_goes_where_hungry_ones_could_not():
    nodes = [node("rich", 1, cpus=32), node("short", 2, cpus=12)]
    full, seen = elsewhere(*(job(cpus=16) for _ in range(4)))
    assert layout(nodes, job(cpus=2)) == {"rich": 1}
    assert layout([*nodes, full], job(cpus=2), seen) == {"short": 1}


def test_of_equally_fast_types_the_one_that_others_insist_on_is_kept_for_them():
    nodes = [node("a", 2, "v100"), node("b", 4, "a10")]
    assert layout(nodes, job()) == {"a": 1}
    assert layout(nodes, job(), [held("a", 1, types=["v100"])]) == {"b": 1}


def test_waiting_jobs_count_in_the_mix():
    nodes, first = [node("a", 2, "v100"), node("b", 4, "a10")], job(priority=1)
    made = plan(nodes, [first, job(2, types=["v100"])])
    assert [start.slots[0].node for start in made.starts] == ["b", "a"]


def test_an_idle_node_stays_idle_though_no_large_job_has_come_yet():
    full, seen = elsewhere(*(job(2, cpus=2) for _ in range(8)))
    running = [held("b", 6, cpus=2), *seen]
    assert layout([node("a", 8), node("b", 8), full], job(cpus=1), running) == {"b": 1}


def test_with_room_to_spare_speed_outranks_packing_unless_it_is_guessed_for_a_share():
    nodes, running = [node("a", 2), node("v", 2, "v100")], [on("v/0", 500)]
    assert gpu_for(job(), nodes, running) == "a/0"
    assert gpu_for(job(share=500, speeds=speeds(a100=2, v100=1)), nodes, running) == "a/0"
    assert gpu_for(job(share=500), nodes, running) == "v/0"


@pytest.mark.parametrize(
    ("busy", "slow_type", "measured", "best"),
    [
        (2, "p100", {}, "slow"),
        (1, "p100", {}, "fast"),  # there is room to spare
        (2, "p100", {"speeds": speeds(v100=1, p100=0.6)}, "fast"),
        (2, "k80", {}, "fast"),  # far too slow
    ],
)
def test_on_a_guess_a_small_job_spares_the_last_fast_node(busy, slow_type, measured, best):
    taken = [node(f"n{n}", 4, "v100") for n in range(busy)]
    running = [held(each.name, 4, cpus=4) for each in taken]
    full, seen = elsewhere(*(job(cpus=1) for _ in range(8 * busy)))
    nodes = [*taken, full, node("fast", 4, "v100"), node("slow", 1, slow_type)]
    assert layout(nodes, job(cpus=1, **measured), running + seen) == {best: 1}


@pytest.mark.parametrize("gpus", [0, 2])
def test_a_job_without_gpus_is_placed_though_no_gpu_suits_any_job(gpus):
    nodes = [replace(node("a", gpus), needs_account=True, sharing="never")]
    plain = job(0, cpus=1)
    plain = replace(plain, request=replace(plain.request, account="ada"))
    assert [start.job for start in plan(nodes, [job(share=500), plain]).starts] == [plain.id]


def test_an_ordinary_job_is_expected_on_nodes_that_need_an_account():
    nodes = [replace(n, needs_account=True) for n in (node("a", 2, cpus=8), node("b", 2, cpus=64))]
    ledger, plain = Ledger.without(Cluster(nodes)), Request((0,), cpus=8, account="ada")
    mix = Mix(ledger.cluster, {Request(share=500): 1})
    assert find(plain, Shape(0, 1), ledger, "", mix=mix).slots(plain)[0].node == "b"


def test_the_mix_never_changes_whether_a_job_fits_and_its_order_changes_nothing():
    rng = random.Random(1)
    sizes = [(rng.choice([1, 2, 8]), rng.choice([8, 32, 96])) for _ in range(12)]
    nodes = [node(f"n{i}", gpus, cpus=cpus) for i, (gpus, cpus) in enumerate(sizes)]
    cluster = Cluster([*nodes[:6], *(replace(each, sharing="anyone") for each in nodes[6:])])
    ledger, counts, placed = Ledger.without(cluster), {}, 0
    for _ in range(200):
        wishes = rng.choice([{"share": 150}, {"share": 470}, {"share_memory_mib": 9000}, {}])
        request = job(team=rng.choice("tx"), cpus=rng.choice([None, 1, 6]), **wishes).request
        counts[request] = counts.get(request, 0) + 1
        mixes = Mix(cluster, counts), Mix(cluster, dict(reversed(counts.items())))
        one, other = (find(request, Shape(1, 1), ledger, "a100", mix=mix) for mix in mixes)
        rooms = [room for room in ledger.rooms.values() if room.has_cpus_and_memory(request, 1)]
        assert one == other
        assert bool(one) == any(room.open_to(request) for room in rooms)
        if one:
            assert ledger.holds(one.slots(request))
            ledger.take(one.slots(request))
            placed += 1
    assert 30 < placed < 200
