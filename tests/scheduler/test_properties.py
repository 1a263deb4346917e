import os
import re
from collections import Counter, defaultdict
from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from scheduler import invariants
from scheduler.cycle import decide
from scheduler.explanations import admission, fragmentation
from scheduler.fairness.quota import Quotas
from scheduler.gpu_shares import WHOLE_GPU
from scheduler.model import (
    POLICIES,
    BookingWindow,
    Placement,
    Plan,
    Policy,
    Run,
    Slot,
    Stop,
    Team,
    User,
)
from tests.scheduler.builders import (
    NOW,
    after,
    cluster,
    held,
    holdings,
    job,
    node,
    settled,
    speeds,
    stopped,
    where,
)

EXAMPLES = int(os.getenv("PROPERTY_EXAMPLES", "100"))
TYPES = st.sampled_from(["a100", "v100"])


@st.composite
def nodes(draw, name):
    made = node(
        name,
        draw(st.integers(0, 8)),
        cpus=draw(st.integers(1, 32)),
        memory_gib=draw(st.integers(1, 64)),
        rack=draw(st.sampled_from("12")),
        speed=draw(st.sampled_from([1.0, 1.0, 0.6])),
        online=draw(st.integers(0, 5)) < 5,
        gib=draw(st.sampled_from([80, 80, 16])),
        sharing=draw(st.sampled_from(["team", "team", "anyone", "never"])),
    )
    usual = draw(TYPES)
    kinds = st.sampled_from([usual] * 5 + ["t4"])
    gpus = (replace(g, type=draw(kinds), in_service=draw(st.integers(0, 9)) < 9) for g in made.gpus)
    return replace(made, gpus=tuple(gpus))


WORKLOADS = [None, speeds(a100=3, v100=1, t4=0.3), speeds(2.0, a100=1, v100=2), speeds(v100=1)]
WISHES = {
    "team": st.sampled_from("ab"),
    "user": st.sampled_from("xyz"),
    "types": st.just(()) | st.sets(TYPES),
    "cpus": st.none() | st.none() | st.integers(1, 16),
    "memory_mib": st.none() | st.none() | st.integers(100, 40_000),
    "time_limit_s": st.sampled_from([None, 600, 7200]),
    "priority": st.integers(0, 1),
    "resumable": st.booleans(),
    "interruptible": st.booleans(),
    "speeds": st.sampled_from(WORKLOADS),
    "work": st.sampled_from([None, 500, 5000, 50_000]),
}
whole_jobs = st.builds(
    job,
    gpus=st.integers(1, 4) | st.lists(st.integers(0, 10), min_size=1, max_size=2),
    nodes=st.sampled_from([None, None, None, 1, 2, 3]),
    distributed=st.booleans(),
    **WISHES,
)
by_size = st.builds(job, share=st.sampled_from([1, 250, 250, 333, 500, 600, 999]), **WISHES)
by_memory = st.builds(job, share_memory_mib=st.sampled_from([4096, 15_892, 40_000]), **WISHES)
jobs = st.sampled_from([whole_jobs] * 4 + [by_size] * 3 + [by_memory]).flatmap(lambda kind: kind)
teams = st.builds(
    Team,
    st.floats(0.1, 5),
    st.integers(0, 6),
    st.none() | st.integers(0, 12),
    st.dictionaries(TYPES, st.integers(1, 3), max_size=1),
    st.dictionaries(TYPES, st.integers(0, 4), max_size=1),
    st.sampled_from([False] * 9 + [True]),
)
users = st.builds(User, st.integers(0, 3), st.dictionaries(TYPES, st.integers(0, 4), max_size=1))


@st.composite
def windows(draw):
    start, name = NOW + draw(st.sampled_from([-10, 500, 3000])), draw(st.sampled_from(["n0", "n1"]))
    gpus = draw(st.sampled_from([2, 8]))
    uuids = frozenset(f"{name}/{index}" for index in range(gpus))
    whole = frozenset([name] if gpus == 8 else [])
    return BookingWindow(
        "no. 1", draw(st.sampled_from([None, "a"])), start, start + 2000, uuids, whole
    )


clusters = st.builds(
    cluster,
    st.integers(1, 5).flatmap(lambda n: st.tuples(*(nodes(f"n{i}") for i in range(n)))),
    st.lists(jobs, min_size=1, max_size=15),
    teams=st.dictionaries(st.sampled_from("ab"), teams),
    user_caps=st.dictionaries(st.sampled_from("xyz"), st.integers(0, 8), max_size=1),
    users=st.dictionaries(st.sampled_from("xyz"), users, max_size=1),
    windows=st.lists(windows(), max_size=2).map(tuple),
)
# Between two rounds: the seconds that pass, which runs end, and the jobs that come.
changes = st.tuples(
    st.sampled_from([0, 20, 400, 4000]),
    st.sets(st.integers(0, 9), max_size=3),
    st.lists(jobs, max_size=4),
)
histories = st.tuples(clusters, st.lists(changes, min_size=3, max_size=8))
policies = st.sampled_from(["default"] * 6 + list(POLICIES)).map(Policy)


def rounds(history, policy):
    snapshot, steps = history
    for seconds, ends, new in steps:
        made = decide(snapshot, policy)
        yield snapshot, made
        ended = {run.job.id for n, run in enumerate(snapshot.running) if n in ends}
        snapshot = after(snapshot, made, seconds, ended, new)


def assert_nothing_is_overcommitted(snapshot, runs):
    on_gpu = defaultdict(list)
    for run in runs:
        for slot in run.slots:
            for uuid in slot.gpus:
                on_gpu[uuid].append((run.job, slot.share))
    for host in snapshot.nodes:
        for gpu in host.gpus:
            holders = on_gpu[gpu.uuid]
            assert sum(share for _, share in holders) <= WHOLE_GPU
            assert all(share == wish.request.share_of(gpu) for wish, share in holders)
            assert host.sharing != "never" or not any(w.request.is_shared for w, _ in holders)
            assert host.sharing == "anyone" or len({wish.team for wish, _ in holders}) <= 1
        there = [slot for run in runs for slot in run.slots if slot.node == host.name]
        assert sum(slot.cpus for slot in there) <= host.cpus
        assert sum(slot.memory_mib for slot in there) <= host.memory_mib


def has_room(snapshot, runs):
    try:
        assert_nothing_is_overcommitted(snapshot, runs)
    except AssertionError:
        return False
    return True


def after_the_stops(snapshot, made):
    jobs = {job.id: job for job in (*snapshot.queue, *(run.job for run in snapshot.running))}
    staying = [r for r in snapshot.running if not r.stopping and r.job.id not in stopped(made)]
    return staying + [
        Run(jobs[new.job], new.slots) for new in (*made.starts, *made.memory.promises)
    ]


def assert_no_share_is_told_of_a_shortage_that_is_none(snapshot, made):
    is_kept = made.memory.reservations or "reclaiming" in {r.code for r in made.waiting.values()}
    for wish in () if is_kept or snapshot.windows else snapshot.queue:
        request = wish.request
        if request.is_shared and made.waiting[wish.id].code == "gpus_busy":
            for host in (host for host in snapshot.nodes if host.online):
                for gpu in (gpu for gpu in host.gpus if gpu.in_service and request.accepts(gpu)):
                    slot = Slot(host.name, (gpu.uuid,), 0, 0, request.share_of(gpu))
                    assert not has_room(snapshot, [*snapshot.running, Run(wish, (slot,))])


def assert_type_caps_hold(snapshot, runs):
    kind_of = {gpu.uuid: gpu.type for host in snapshot.nodes for gpu in host.gpus}
    for by, limits in (("team", snapshot.teams), ("user", snapshot.users)):
        for name, limit in limits.items():
            own = [slot for run in runs if getattr(run.job, by) == name for slot in run.slots]
            gpus = Counter()
            for uuid, share in ((uuid, slot.share) for slot in own for uuid in slot.gpus):
                gpus[kind_of[uuid]] += share
            assert all(gpus[kind] <= cap * WHOLE_GPU for kind, cap in limit.max_by_type.items())
            assert not (limit.out_of_budget and gpus)


@settings(max_examples=EXAMPLES)
@given(histories, policies)
def test_no_gpu_is_overfull_gangs_are_whole_and_caps_hold(history, policy):
    for snapshot, made in rounds(history, policy):
        assert invariants.violations(snapshot, made) == {}
        assert made.solver_fallbacks == 0
        jobs = {job.id: job for job in snapshot.queue}
        now = [*snapshot.running, *(Run(jobs[start.job], start.slots) for start in made.starts)]
        assert_nothing_is_overcommitted(snapshot, now)
        assert_nothing_is_overcommitted(snapshot, after_the_stops(snapshot, made))
        assert all(run.gpus in run.job.request.gpu_counts for run in now)
        assert all(run.job.request.nodes in (None, len(run.slots)) for run in now)
        held_now = replace(snapshot, running=now)
        for name, gpus in holdings(held_now).items():
            assert snapshot.team(name).max_gpus is None or gpus <= snapshot.team(name).max_gpus
        for name, gpus in holdings(held_now, "user").items():
            assert gpus <= snapshot.user_caps.get(name, gpus)
        assert_type_caps_hold(snapshot, now)
        assert sorted([*(start.job for start in made.starts), *made.waiting]) == sorted(jobs)
        assert all(re.search(r"\d", reason.text) for reason in made.waiting.values())


@settings(max_examples=EXAMPLES)
@given(histories)
def test_no_eviction_is_without_consent_a_minimum_run_or_a_beneficiary(history):
    for snapshot, made in rounds(history, Policy()):
        runs = {run.job.id: run for run in snapshot.running}
        for stop in made.stops:
            run = runs[stop.job]
            assert run.job.resumable or (run.job.interruptible and "borrowed" in stop.text)
            assert snapshot.now - run.started_at >= Policy().min_run_s
            assert stop.for_job in where(made)
            shares_a_node = where(made)[stop.for_job].keys() & {slot.node for slot in run.slots}
            has_caps = Quotas(snapshot).in_force
            assert shares_a_node or stop.for_job == stop.job or has_caps
            if run.job.request.is_shared and not (has_caps or made.memory.reservations):
                assert not has_room(snapshot, [*after_the_stops(snapshot, made), run])


@settings(max_examples=EXAMPLES)
@given(histories, policies)
def test_once_at_rest_it_is_stable_for_five_more_rounds(history, policy):
    *_, (snapshot, _) = rounds(history, policy)
    snapshot = settled(snapshot, policy)
    for _ in range(5):
        made = decide(snapshot, policy)
        assert (made.starts, made.stops) == ((), ())
        snapshot = after(snapshot, made)
    taken = {uuid for run in snapshot.running for slot in run.slots for uuid in slot.gpus}
    assert not taken & fragmentation.measure(snapshot, policy).stranded.keys()
    assert_no_share_is_told_of_a_shortage_that_is_none(snapshot, made)


@settings(max_examples=EXAMPLES)
@given(histories, policies)
def test_the_order_of_the_input_does_not_matter(history, policy):
    for snapshot, made in rounds(history, policy):
        backwards = replace(
            snapshot,
            nodes=snapshot.nodes[::-1],
            queue=snapshot.queue[::-1],
            running=snapshot.running[::-1],
            teams=dict(reversed(snapshot.teams.items())),
        )
        assert decide(backwards, policy) == made


@given(clusters)
def test_a_job_is_admitted_exactly_if_it_would_start_on_the_empty_cluster(snapshot):
    working = tuple(
        replace(n, online=True, gpus=tuple(replace(gpu, in_service=True) for gpu in n.gpus))
        for n in snapshot.nodes
    )
    plain = {name: replace(t, out_of_budget=False) for name, t in snapshot.teams.items()}
    snapshot = replace(snapshot, windows=(), teams=plain)
    for wish in snapshot.queue:
        admitted = any(not admission.refusal(wish, n, snapshot) for n in wish.request.gpu_counts)
        alone = replace(snapshot, nodes=working, queue=(replace(wish, interruptible=True),))
        assert admitted == bool(decide(alone, Policy()).starts)


def test_the_recheck_catches_a_bad_plan():
    first, second, firm = job(), job(), held("a", [1])
    same_gpu = tuple(Placement(wish.id, held("a", 1).slots) for wish in (first, second))
    snapshot = cluster([node("a", 2)], [first, second], [firm])
    assert list(invariants.violations(snapshot, Plan(same_gpu))) == [second.id]
    assert len(invariants.violations(replace(snapshot, user_caps={"u": 0}), Plan(same_gpu))) == 2
    eviction = Plan(same_gpu[:1], stops=(Stop(firm.job.id, first.id, ""),))
    assert list(invariants.violations(snapshot, eviction)) == [firm.job.id]
