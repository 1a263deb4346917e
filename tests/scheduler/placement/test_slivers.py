import pytest

from scheduler.explanations.fragmentation import Stranded, measure
from scheduler.model import Memory, Policy, Reservation, Slot
from tests.scheduler.builders import NOW, cluster, job, node
from tests.scheduler.placement.test_shared_gpus import on


@pytest.mark.parametrize(
    ("wishes", "cause"),
    [
        ({"share": 301}, "too_small"),
        ({}, "too_small"),
        ({"share": 300, "team": "x"}, "other_team"),
        ({"share": 300, "cpus": 64}, "short_of_cpus"),
        ({"share": 300, "types": ["v100"]}, "wrong_type"),
        ({"share": 300}, None),
    ],
)
def test_the_rest_of_a_shared_gpu_is_a_sliver_if_no_waiting_job_can_use_it(wishes, cause):
    wish = job(**wishes)
    found = measure(cluster([node("a", 1)], [wish], [on("a/0", 700)]), Policy())
    assert found.slivers == ({"a/0": Stranded(cause, wish.id)} if cause else {})
    assert not found.stranded


def test_a_full_gpu_has_no_sliver():
    running = [on("a/0", 700), on("a/0", 300)]
    assert not measure(cluster([node("a", 1)], [job(share=100)], running), Policy()).slivers


def test_a_free_gpu_that_is_never_shared_is_stranded_while_only_shares_wait():
    wish = job(share=100)
    found = measure(cluster([node("a", 1, sharing="never")], [wish]), Policy())
    assert found.stranded == {"a/0": Stranded("not_shared", wish.id)}


def test_the_rest_of_a_gpu_that_is_emptying_for_a_whole_job_is_reserved():
    whole, run = job(), on("a/0", 700)
    kept = Reservation(whole.id, (Slot("a", ("a/0",), 1, 1024),), (run.job.id,), NOW)
    memory = Memory(reservations=(kept,))
    state = cluster([node("a", 1)], [whole, job(share=100)], [run], memory=memory)
    assert measure(state, Policy()).slivers == {"a/0": Stranded("reserved", whole.id)}
