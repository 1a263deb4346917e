import re
from collections import Counter
from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from scheduler import admission, fragmentation, invariants
from scheduler.cycle import decide
from scheduler.model import Plan, Policy, Team
from tests.scheduler.builders import after, cluster, held, job, node

TYPES = st.sampled_from(["a100", "v100"])


@st.composite
def nodes(draw, name):
    made = node(
        name,
        draw(st.integers(0, 8)),
        cpus=draw(st.integers(1, 32)),
        memory_gib=draw(st.integers(1, 64)),
        rack=draw(st.sampled_from("12")),
        online=draw(st.integers(0, 5)) < 5,
    )
    usual = draw(TYPES)
    kinds = st.sampled_from([usual] * 5 + ["t4"])
    gpus = (replace(g, type=draw(kinds), in_service=draw(st.integers(0, 9)) < 9) for g in made.gpus)
    return replace(made, gpus=tuple(gpus))


jobs = st.builds(
    job,
    gpus=st.lists(st.integers(0, 10), min_size=1, max_size=2),
    team=st.sampled_from("ab"),
    user=st.sampled_from("xyz"),
    types=st.sets(TYPES),
    nodes=st.none() | st.integers(1, 3),
    distributed=st.booleans(),
    cpus=st.none() | st.integers(1, 16),
    memory_mib=st.none() | st.integers(100, 40_000),
)
teams = st.builds(Team, st.floats(0.1, 5), st.integers(0, 4), st.none() | st.integers(0, 12))
clusters = st.builds(
    cluster,
    st.integers(1, 5).flatmap(lambda n: st.tuples(*(nodes(f"n{i}") for i in range(n)))),
    st.lists(jobs, min_size=1, max_size=15),
    teams=st.dictionaries(st.sampled_from("ab"), teams),
    user_caps=st.dictionaries(st.sampled_from("xyz"), st.integers(0, 8)),
)


@settings(max_examples=300)
@given(clusters)
def test_a_plan_overcommits_nothing_and_explains_every_job_left(snapshot):
    made = decide(snapshot, Policy())
    slots = [slot for start in made.starts for slot in start.slots]
    assert max(Counter(uuid for slot in slots for uuid in slot.gpus).values(), default=1) == 1
    for host in snapshot.nodes:
        assert sum(slot.cpus for slot in slots if slot.node == host.name) <= host.cpus
        assert sum(slot.memory_mib for slot in slots if slot.node == host.name) <= host.memory_mib
    assert invariants.violations(snapshot, made) == {}
    assert sorted([*(start.job for start in made.starts), *made.waiting]) == [
        j.id for j in snapshot.queue
    ]
    assert all(re.search(r"\d", reason.text) for reason in made.waiting.values())


@given(clusters)
def test_nothing_more_starts_in_the_next_round(snapshot):
    settled = after(snapshot, decide(snapshot, Policy()))
    assert decide(settled, Policy()).starts == ()
    taken = {uuid for start in settled.running for slot in start.slots for uuid in slot.gpus}
    assert not taken & fragmentation.measure(settled).stranded.keys()


@given(clusters)
def test_the_order_of_the_input_does_not_matter(snapshot):
    backwards = replace(snapshot, nodes=snapshot.nodes[::-1], queue=snapshot.queue[::-1])
    assert decide(backwards, Policy()) == decide(snapshot, Policy())


@given(clusters)
def test_a_job_is_admitted_exactly_if_it_would_start_on_the_empty_cluster(snapshot):
    working = tuple(
        replace(n, online=True, gpus=tuple(replace(gpu, in_service=True) for gpu in n.gpus))
        for n in snapshot.nodes
    )
    for wish in snapshot.queue:
        admitted = any(not admission.refusal(wish, n, snapshot) for n in wish.request.gpu_counts)
        alone = replace(snapshot, nodes=working, queue=(wish,))
        assert admitted == bool(decide(alone, Policy()).starts)


def test_the_recheck_catches_a_bad_plan():
    first, second = job(), job()
    same_gpu = [replace(held("a", 1, "t", "u"), job=wish.id) for wish in (first, second)]
    snapshot = cluster([node("a", 2)], [first, second])
    assert list(invariants.violations(snapshot, Plan(tuple(same_gpu), {}))) == [second.id]
    capped = replace(snapshot, user_caps={"u": 0})
    assert len(invariants.violations(capped, Plan(tuple(same_gpu), {}))) == 2
