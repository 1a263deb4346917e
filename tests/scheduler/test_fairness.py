from collections import Counter

import pytest

from scheduler.fairshare import decayed_seconds
from scheduler.model import Policy, Team
from tests.scheduler.builders import held, job, node, plan

WEEK = 7 * 86400


def shares(made, by="team"):
    found = Counter()
    for start in made.starts:
        found[getattr(start, by)] += start.gpu_count
    return found


def test_teams_share_by_weight_whoever_submitted_first():
    queue = [job(team=team) for team in "a" * 20 + "b" * 20]
    made = plan([node("n", 12)], queue, teams={"a": Team(weight=1), "b": Team(weight=3)})
    assert shares(made) == {"a": 3, "b": 9}


def test_users_within_a_team_share_equally():
    made = plan([node("n", 8)], [job(user=user) for user in "x" * 20 + "y" * 20])
    assert shares(made, "user") == {"x": 4, "y": 4}


def test_splitting_work_into_small_jobs_buys_no_larger_share():
    queue = [job(1, "a") for _ in range(30)] + [job(4, "b") for _ in range(10)]
    assert shares(plan([node("n", 16)], queue)) == {"a": 8, "b": 8}


def test_past_usage_counts_and_fades():
    def winner(a_ended_weeks_ago):
        now, policy = 100 * WEEK, Policy()
        end = now - a_ended_weeks_ago * WEEK
        usage = {
            ("a", "u"): decayed_seconds(end - 3000, end, now, policy),
            ("b", "u"): decayed_seconds(now - 1000, now, now, policy),
        }
        return plan([node("n", 1)], [job(team="a"), job(team="b")], usage=usage).starts[0].team

    assert (winner(0), winner(1), winner(2)) == ("b", "b", "a")


def test_usage_halves_in_a_half_life():
    assert decayed_seconds(0, 60, 60 + WEEK, Policy()) == pytest.approx(30, rel=1e-3)


def test_a_team_below_its_guarantee_is_served_first():
    queue = [job(team=team) for team in "a" * 9 + "b" * 9]
    made = plan(
        [node("n", 8)], queue, teams={"b": Team(guaranteed_gpus=6)}, usage={("b", "u"): 1e9}
    )
    assert shares(made) == {"a": 2, "b": 6}


def test_a_users_cap_spans_their_teams():
    made = plan(
        [node("n", 8)], [job(team="a"), job(team="b")], [held("n", 2, "c", "u")], user_caps={"u": 3}
    )
    assert len(made.starts) == 1
    assert [reason.code for reason in made.waiting.values()] == ["user_cap"]


def test_a_gpu_cap_does_not_hold_back_cpu_jobs():
    assert plan([node("n", 8)], [job(0)], [held("n", 2, "t")], teams={"t": Team(max_gpus=1)}).starts
