"""Shares of one GPU in a round: who gets them, what they count for, and who stops for whom."""

from dataclasses import replace

import pytest

from scheduler import forecast, invariants, pools
from scheduler.cycle import decide
from scheduler.explanations import admission
from scheduler.model import (
    POLICIES,
    BookingWindow,
    Placement,
    Plan,
    Policy,
    Run,
    Slot,
    Team,
    User,
)
from scheduler.time_limit_raise import lowest_ceiling
from tests.scheduler.builders import (
    HOUR,
    NOW,
    after,
    cluster,
    held,
    holdings,
    job,
    layout,
    node,
    plan,
    settled,
    sharer,
    stopped,
)


def quarters(number, **more):
    return [job(share=250, **more) for _ in range(number)]


def ids(runs):
    return {run.job.id for run in runs}


@pytest.mark.parametrize("policy", POLICIES)
def test_every_policy_fills_a_gpu_exactly_in_one_round(policy):
    made = plan([node("a", 1)], [job(share=100) for _ in range(11)], policy=Policy(policy))
    assert [slot.share for start in made.starts for slot in start.slots] == [100] * 10


@pytest.mark.parametrize(
    "limits",
    [
        {"user_caps": {"u": 1}},
        {"teams": {"t": Team(max_gpus=1)}},
        {"teams": {"t": Team(max_by_type={"a100": 1})}},
        {"users": {"u": User(max_by_type={"a100": 1})}},
    ],
)
def test_a_cap_of_one_gpu_is_four_quarters(limits):
    made = plan([node("a", 4)], quarters(5), **limits)
    (reason,) = made.waiting.values()
    assert len(made.starts) == 4
    assert "holds 1 of its cap of 1 " in reason.text
    assert reason.text.endswith("this job needs 0.25 more.")


def test_a_share_by_memory_counts_by_the_card_that_it_gets():
    nodes = [node("small", 1, "t4", gib=16), node("large", 1, gib=80)]
    wishes = [job(share_memory_mib=10 * 1024, types=[kind]) for kind in ("t4", "a100", "a100")]
    running = [sharer("large/0", 200, "t", "u")]
    made = plan(nodes, wishes, running, user_caps={"u": 1})
    assert [start.slots[0].share for start in made.starts] == [645, 129]
    assert "holds 0.974 of its cap of 1 GPU; this job needs 0.129 more" in str(made.waiting)


def test_fair_turns_go_by_what_is_held_and_not_by_the_number_of_jobs():
    queue = [*quarters(20, user="x"), *(job(user="y") for _ in range(8))]
    assert holdings(settled(cluster([node("a", 4)], queue)), "user") == {"x": 2, "y": 2}


def test_a_share_takes_only_its_size_from_a_user_above_their_fair_share():
    running = [sharer("a/0", 250, "t", "rich", resumable=True) for _ in range(4)]
    state = settled(cluster([node("a", 1)], quarters(4), running))
    assert holdings(state, "user") == {"rich": 0.5, "u": 0.5}


def test_a_guarantee_stops_all_sharers_of_one_gpu_and_nobody_else():
    """The borrower may lose only one GPU's worth, and its youngest jobs are on both."""
    running = [sharer(f"a/{n % 2}", 250, ran=HOUR + n, interruptible=True) for n in range(8)]
    teams = {"t": Team(guaranteed_gpus=1), "other": Team(guaranteed_gpus=1)}
    state = cluster([node("a", 2)], [wish := job()], running, teams=teams)
    assert stopped(decide(state, Policy())) == dict.fromkeys(ids(running[::2]), wish.id)
    assert holdings(settled(state)) == {"t": 1, "other": 1}


def test_several_whole_gpus_are_taken_where_the_least_is_lost():
    shares = {"a/0": [500, 500], "a/1": [900], "b/0": [100, 100], "b/1": [300]}
    running = [sharer(u, each, interruptible=True) for u, on in shares.items() for each in on]
    made = plan([node("a", 2), node("b", 2)], [job(2)], running, teams={"t": Team(1, 2)})
    assert set(stopped(made)) == ids(running[3:])


@pytest.mark.parametrize(("sharing", "stops"), [("anyone", 2), ("team", 4)])
def test_a_share_stops_only_as_many_as_it_needs(sharing, stops):
    running = [sharer("a/0", 250, interruptible=True) for _ in range(4)]
    firm, youngest = held("a", [1]), held("a", [1], ran=600, interruptible=True)
    nodes, teams = [node("a", 2, sharing=sharing)], {"t": Team(guaranteed_gpus=1)}
    made = plan(nodes, [job(share=400)], [*running, firm], teams=teams)
    assert len(made.stops) == stops
    if sharing == "anyone":  # and not a whole job, which would lose more
        made = plan(nodes, [job(share=400)], [*running, youngest], teams=teams)
        assert set(stopped(made)) < ids(running)


def test_nobody_stops_on_a_gpu_that_cannot_be_cleared():
    running = [sharer("a/0", 250, interruptible=True), sharer("a/0", 250, time_limit_s=800)]
    assert not plan([node("a", 1)], [job()], running, teams={"t": Team(1, 1)}).stops


def test_shares_that_cannot_be_stopped_leave_another_teams_guarantee_whole():
    """Three shares of 0.6 are less than two GPUs, but would tie up three."""
    teams = {"t": Team(guaranteed_gpus=2), "other": Team(guaranteed_gpus=2)}
    queue = [job(share=share) for share in (600, 600, 600, 400, 400)]
    made = plan([node("a", 4)], queue, teams=teams)
    assert len({start.slots[0].gpus for start in made.starts}) == 2
    assert list(made.waiting) == [queue[2].id]
    assert made.waiting[queue[2].id].code == "guaranteed_to_others"


def test_a_share_joins_its_teams_slow_gpu_when_the_fast_ones_are_guaranteed_to_others():
    nodes, teams = [node("a", 1), node("v", 1, "v100")], {"other": Team(guaranteed_gpus=1)}
    running = [sharer("v/0", 250, "t")]
    assert layout(nodes, job(share=250), running, teams=teams) == {"v": 1}


def test_teams_without_a_guarantee_share_the_one_spare_gpu():
    queue = [job(share=250, team=name) for name in "wxyz"]
    made = plan([node("a", 2, sharing="anyone")], queue, teams={"owner": Team(1, 1)})
    assert len(made.starts) == 4
    assert len({start.slots[0].gpus for start in made.starts}) == 1


def test_a_short_share_may_stay_longer_only_if_it_borrows_nothing():
    own, short = sharer("a/0", 250, "t"), sharer("a/0", 250, "t", time_limit_s=600)
    apart = sharer("a/1", 250, "t", time_limit_s=600)
    teams = {"t": Team(guaranteed_gpus=1), "other": Team(guaranteed_gpus=1)}
    state = cluster([node("a", 2)], [], [own, short, apart], teams=teams)
    assert lowest_ceiling(state, Policy(), short) is None
    assert lowest_ceiling(state, Policy(), apart).reason.code == "borrowing"


def test_a_booking_closes_the_rest_of_a_shared_gpu():
    booked = BookingWindow("repairs", None, NOW + 60, NOW + HOUR, frozenset(["a/0"]))
    reason = layout([node("a", 1)], job(share=250), [sharer("a/0", 250, "t")], windows=(booked,))
    assert reason.code == "maintenance"


def test_a_reserved_share_keeps_newcomers_off_but_never_stops_an_earlier_neighbour():
    leaving = sharer("a/0", 400, "t", time_limit_s=HOUR + 60)
    neighbour = sharer("a/0", 400, "t", "u", resumable=True)
    wish = job(share=600, waited=HOUR)
    state = cluster([node("a", 1)], [wish], [leaving, neighbour])
    state = after(state, decide(state, Policy()), 20, new=[job(share=200, user="new")])
    made = decide(state, Policy())
    assert (made.starts, made.stops) == ((), ())
    assert "1 job must end first" in made.waiting[wish.id].text
    state = after(state, made, 40, ended={leaving.job.id})
    assert [start.job for start in decide(state, Policy()).starts] == [wish.id]


def test_a_short_share_is_a_guest_on_the_rest_of_a_reserved_gpu():
    running = [sharer("a/0", 500, "t", time_limit_s=2 * HOUR)]
    brief, lasting = job(share=250, time_limit_s=600), job(share=250, time_limit_s=9 * HOUR)
    made = plan([node("a", 1)], [job(waited=HOUR), brief, lasting], running)
    assert [start.job for start in made.starts] == [brief.id]
    assert "kept for job" in made.waiting[lasting.id].text


@pytest.mark.parametrize(
    ("nodes", "running", "wish", "text"),
    [
        (
            [node("a", 1)],
            [sharer("a/0", 250)],
            {"share": 250},
            "Needs 0.25 GPUs; only GPUs that another team shares have room (1), "
            "and their nodes keep teams apart.",
        ),
        (
            [node("a", 2), node("b", 1, sharing="never")],
            [sharer("a/0", 600, "t"), sharer("a/1", 700, "t")],
            {"share": 500},
            "Needs 0.5 GPUs; of 2 that may be shared, none has more than 0.4 free.",
        ),
        (
            [node("a", 1)],
            [sharer("a/0", 900, "t")],
            {"share_memory_mib": 10240},
            "Needs 10 GiB of a shared GPU; of 1 that may be shared, "
            "none has more than 7.8 GiB free.",
        ),
        (
            [node("a", 1)],
            [held("a", 1)],
            {"share": 1},
            "Needs 0.001 GPUs; of 1 that may be shared, none has room.",
        ),
        (
            [node("a", 1)],
            [sharer("a/0", 1, "t")],
            {},
            "Needs 1 GPU; of 1, none is free. Another 1 is partly held by shares.",
        ),
        (
            [node("a", 1, cpus=4)],
            [sharer("a/0", 250, "t")],
            {"share": 250, "cpus": 4},
            "Needs 4 CPUs on a node; a has room on a GPU, but only 3 free CPUs.",
        ),
    ],
)
def test_a_waiting_job_is_told_what_it_lacks(nodes, running, wish, text):
    assert layout(nodes, job(**wish), running).text == text


@pytest.mark.parametrize(
    ("sharing", "wish", "field", "text"),
    [
        ("never", {"share": 250}, "gpus", "needs 0.25 GPUs, and no node allows sharing the 2 GPUs"),
        ("team", {"share_memory_mib": 80 * 1024}, "shared_gpu_memory_gib", "with 77.6 GiB"),
        ("team", {"share": 250, "types": ["h100"]}, "gpu_types", "There is no GPU type 'h100'"),
        ("team", {"share": 250, "cpus": 65}, "cpus", "at most 64 fit"),
    ],
)
def test_a_share_that_could_never_run_is_refused_with_the_cause(sharing, wish, field, text):
    refusal = admission.refusal(job(**wish), 1, cluster([node("a", 2, sharing=sharing)]))
    assert refusal.field == field
    assert text in refusal.text


@pytest.mark.parametrize(
    ("sharing", "there", "asked", "given", "problem"),
    [
        ("team", sharer("a/0", 750, "t"), 250, 250, None),
        ("anyone", sharer("a/0", 750), 250, 250, None),
        ("team", sharer("a/0", 751, "t"), 250, 250, "too little left"),
        ("team", sharer("a/0", 1, "t"), 0, 1000, "is taken"),
        ("anyone", held("a", 1), 1, 1, "is taken"),
        ("team", sharer("a/0", 250, "t"), 0, 250, "did not ask for that share"),
        ("team", sharer("a/0", 250, "t"), 500, 250, "did not ask for that share"),
        ("team", sharer("a/0", 250), 250, 250, "does not let teams share"),
        ("never", sharer("a/0", 250, "t"), 250, 250, "does not take it"),
    ],
)
def test_the_recheck_adds_up_each_gpu(sharing, there, asked, given, problem):
    wish = job(share=asked)
    made = Plan((Placement(wish.id, (Slot("a", ("a/0",), 1, 1024, given),)),))
    found = invariants.violations(cluster([node("a", 1, sharing=sharing)], [wish], [there]), made)
    assert problem in found[wish.id] if problem else not found


def test_a_share_is_expected_to_start_when_enough_of_its_gpu_is_free():
    running = [sharer("a/0", 250, "t", ran=0, time_limit_s=n * 600) for n in (1, 2, 3, 4)]
    for wish, wait_s in ((job(share=250), 600), (job(share=500), 1200), (job(), 2400)):
        state = cluster([node("a", 1)], [wish], running)
        found = forecast.start_estimates(state, Policy(), Plan(), [wish], lambda: True)
        assert found[wish.id].at == NOW + wait_s


def test_shares_that_wait_in_a_pool_count_by_their_size():
    host = node("s", 1, pool="slurm")
    runs = [Run(wish, (Slot("s", (), 1, 1024),)) for wish in quarters(3)]
    handed = dict.fromkeys(ids(runs), pools.HandedJob("slurm", [1], frozenset(["a100"])))
    state = cluster([host], [], pools.with_stand_in_gpus(runs, handed, [host]))
    assert holdings(state) == {"t": 0.75}
    assert len(decide(replace(state, queue=tuple(quarters(2))), Policy()).starts) == 1
