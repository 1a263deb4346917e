import random
from dataclasses import replace

import pytest

from scheduler.gpu_shares import memory_of
from scheduler.model import Run, Slot
from scheduler.placement.cluster import Cluster
from scheduler.placement.fit import Shape, place, shape_for
from scheduler.placement.ledger import Ledger
from scheduler.placement.offers import first_for_share
from tests.scheduler.builders import job, node, plan


def on(uuid, share, team="t"):
    return Run(job(team=team, share=share), (Slot(uuid.split("/")[0], (uuid,), 1, 1024, share),))


def slot_for(wish, nodes, running=()):
    slots = place(wish.request, Shape(1, 1), Ledger.without(Cluster(nodes), running))
    return slots and slots[0]


def test_shares_fill_a_gpu_exactly_and_no_further():
    running = [on("a/0", 333), on("a/0", 333)]
    assert slot_for(job(share=334), [node("a", 2)], running).gpus == ("a/0",)
    assert slot_for(job(share=335), [node("a", 2)], running).gpus == ("a/1",)


def test_a_whole_job_never_joins_a_share():
    assert slot_for(job(), [node("a", 1)], [on("a/0", 1)]) is None


@pytest.mark.parametrize(
    ("sharing", "teams"), [("never", ""), ("team", "t"), ("anyone", "tx")], ids=str
)
def test_a_node_says_whose_jobs_may_be_together(sharing, teams):
    nodes, running = [node("a", 1, sharing=sharing)], [on("a/0", 500)]
    assert "".join(t for t in "tx" if slot_for(job(team=t, share=100), nodes, running)) == teams


def test_a_share_by_memory_is_the_least_that_holds_it_on_a_card_large_enough():
    nodes, wish = [node("a", 1, gib=16), node("b", 1, gib=80)], job(share_memory_mib=20_000)
    slot = slot_for(wish, nodes)
    assert slot.node == "b"
    assert memory_of(slot.share - 1, 80 * 1024) < 20_000 <= memory_of(slot.share, 80 * 1024)
    assert shape_for(wish.request, 1, Ledger.installed(Cluster(nodes[:1]))) is None


def test_default_cpus_and_memory_follow_the_share():
    nodes = [node("a", 2, cpus=64, memory_gib=512)]
    whole, fifth = slot_for(job(), nodes), slot_for(job(share=200), nodes)
    assert (fifth.cpus, fifth.memory_mib) == (whole.cpus // 5, whole.memory_mib // 5)


def test_a_gpu_that_is_kept_for_a_whole_job_takes_no_new_share():
    ledger = Ledger.without(Cluster([node("a", 1)]), [run := on("a/0", 200)])
    kept = (ledger.rooms["a"].part_of(Slot("a", ("a/0",), 0, 0)),)
    ledger.take(kept)
    assert not ledger.holds(run.slots)
    ledger.give(run.slots)
    assert not ledger.has_free_gpu()
    ledger.give(kept)
    assert ledger.free_gpus == {"a100": 1}


def test_a_gpu_out_of_service_offers_nothing_beside_its_shares():
    whole = node("a", 1)
    broken = replace(whole, gpus=(replace(whole.gpus[0], in_service=False),))
    ledger = Ledger.without(Cluster([broken]), [run := on("a/0", 200)])
    assert not ledger.has_free_gpu()
    ledger.give(run.slots)
    assert not ledger.has_free_gpu()


def test_taking_and_giving_in_any_order_agrees_with_a_fresh_count():
    rng = random.Random(1)
    cluster = Cluster([node("a", 2), node("b", 3, sharing="anyone"), node("c", 1, "v100", 16)])
    ledger, running = Ledger.without(cluster), []
    for _ in range(400):
        wish = job(team=rng.choice("tx"), share=rng.choice([0, 100, 250, 500, 700]))
        if slots := place(wish.request, Shape(1, 1), ledger):
            assert ledger.holds(slots)
            ledger.take(slots)
            running.append(Run(wish, slots))
        else:
            ledger.give(running.pop(rng.randrange(len(running))).slots)
        fresh = Ledger.without(cluster, running)
        assert (ledger.rooms, ledger.with_part) == (fresh.rooms, fresh.with_part)
        assert (ledger.with_free, ledger.free_gpus) == (fresh.with_free, fresh.free_gpus)


def test_a_share_that_finds_no_room_rules_out_larger_ones_only_until_some_is_given_back():
    first = on("a/0", 600)
    ledger = Ledger.without(Cluster([node("a", 1)]), [first])

    def fits(share):
        return first_for_share(job(share=share).request, ledger) is not None

    assert [fits(500), fits(700), fits(400)] == [False, False, True]
    ledger.give(first.slots)
    assert fits(700)


@pytest.mark.parametrize("sharing", ["never", "team"])
def test_a_share_is_told_that_the_cluster_has_no_gpus(sharing):
    (reason,) = plan([node("a", 0, sharing=sharing)], [job(share=500)]).waiting.values()
    assert "needs 0.5 GPUs, and the cluster has 0" in reason.text
