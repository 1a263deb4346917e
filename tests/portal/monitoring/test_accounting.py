"""Quotas at submission, budgets, the accounts, and pruning."""

import csv
import os
from datetime import UTC, date, datetime, timedelta
from operator import mul

import pytest
from django.core.management import call_command
from django.db import connection, transaction
from django.db.models import Q
from django.utils import timezone
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from portal.cluster import options
from portal.jobs import snapshots
from portal.jobs.logs import log_of
from portal.jobs.models import CodeSnapshot, GpuClaim
from portal.monitoring.accounting import budgets, day_sums, pruning, report
from portal.monitoring.accounting.models import DaySum, Summed, TeamDaySum
from portal.monitoring.accounting.periods import MICROSECOND
from portal.monitoring.telemetry import usage
from portal.people.models import Team, User
from portal.web.cluster import usage as usage_page
from scheduler.model import Policy
from tests.agents.protocol.test_archives import archive
from tests.portal.monitoring.test_health import alerts, kinds, running


def limit(holder, **values):
    type(holder).objects.filter(pk=holder.pk).update(**values)


def post(lab, user=None, **fields):
    return lab.api(user).post("/api/v1/jobs/", {"command": "true", **fields})


def test_the_shortest_longest_run_is_the_default_and_the_limit(lab):
    lab.agent()
    limit(lab.owner.own_teams[0], max_time_limit_s=7200)
    limit(lab.owner, max_time_limit_s=3600)
    assert [post(lab, u).json()["spec"]["time_limit_s"] for u in (lab.owner, lab.teammate)] == [
        3600,
        7200,
    ]
    assert (
        "team vision may run for at most 7,200 s" in post(lab, lab.teammate, time_limit_s=None).text
    )


def test_a_full_queue_refuses_new_jobs_but_not_a_repeat(lab):
    lab.agent()
    limit(lab.owner.own_teams[0], max_queued_jobs=2)
    api, key = lab.api(), {"Idempotency-Key": "k"}
    assert post(lab, lab.teammate, array={"indices": list(range(9))}).status_code == 201
    answers = [api.post("/api/v1/jobs/", {"command": "true"}, headers=key) for _ in range(2)]
    assert [answer.status_code for answer in answers] == [201, 201]
    assert "Team vision may have at most 2 jobs in the queue" in post(lab).text


def test_a_users_own_limits_hold_in_the_pages_too(lab):
    lab.agent()
    limit(lab.owner, max_queued_jobs=1, monthly_budget=0, max_by_type={"a100": 2})
    browser = lab.browser()
    answers = [browser.post("/jobs/new/", {"command": f"echo {n}"}) for n in range(2)]
    assert [answer.status_code for answer in answers] == [302, 400]
    assert "100% spent" in browser.get("/usage/").text


def test_lowering_every_quota_stops_no_job_and_a_cap_by_type_refuses_what_it_bars(lab):
    agent = lab.agent()
    job = running(lab, agent, gpus=2)
    lowered = {"max_by_type": {"a100": 1}, "max_time_limit_s": 1, "monthly_budget": 0}
    limit(lab.owner, **lowered)
    assert "at most 1 a100 GPU" in post(lab, gpus=2).text
    waiting = lab.submit()
    lab.wait(60, job)
    assert (job.state, waiting.reason_code) == ("running", "budget_spent")


def test_a_budget_warns_once_at_80_holds_jobs_at_100_and_lets_go_next_month(lab):
    middle = (timezone.now() + timedelta(40)).replace(day=10)
    lab.ahead = middle - timezone.now()
    agent, team = lab.agent(), lab.owner.own_teams[0]
    options.change(prices={"a100": 2.5})
    limit(team, monthly_budget=10)
    job = running(lab, agent, gpus=2)

    def after(hours):
        lab.wait(hours * 3600, job, step_s=hours * 3600)
        budgets.count(timezone.now())
        return len(alerts(lab.teammate))

    assert [after(hours) for hours in (1.5, 0.2, 0.1)] == [0, 1, 1]
    left = lab.api().get("/api/v1/me/quotas/").json()["results"][1]
    assert (left["held_gpus"], left["budget"]["left"]) == (2, pytest.approx(1, abs=0.05))
    assert after(0.3) == 2
    waiting, other = lab.submit(lab.teammate), lab.submit(lab.outsider)
    assert (job.state, waiting.reason_code, other.state) == ("running", "budget_spent", "starting")
    assert kinds() == ["budget"]
    agent.end(job)
    after(25 * 24)
    lab.tick(waiting)
    assert (waiting.state, kinds()) == ("starting", [])


def move_claims(spans):
    for claim, (start, end) in zip(GpuClaim.objects.all(), spans, strict=True):
        GpuClaim.objects.filter(pk=claim.pk).update(started_at=start, ended_at=end, closed_at=end)


def give_shares(shares):
    for claim, share in zip(GpuClaim.objects.all(), shares, strict=True):
        GpuClaim.objects.filter(pk=claim.pk).update(share=share)


def test_days_have_23_and_25_hours_and_a_month_ends_at_local_midnight(lab):
    lab.agent()
    lab.submit()
    options.change(time_zone="Europe/Paris")
    move_claims([(datetime(2025, 2, 28, 22, tzinfo=UTC), datetime(2025, 11, 1, tzinfo=UTC))])

    def held(since, until, period):
        asked = {"since": since, "until": until, "period": period}
        return [
            r["held_gpu_hours"]
            for r in lab.api().get("/api/v1/accounting/", asked).json()["results"]
        ]

    assert held("2025-03-29", "2025-03-31", "day") == [24, 23, 24]
    assert held("2025-10-26", "2025-10-26", "day") == [25]
    assert held("2025-02-01", "2025-03-31", "month") == [1, 31 * 24 - 1]


MOMENTS = st.timedeltas(timedelta(), timedelta(360)).map(
    lambda d: datetime(2025, 1, 2, tzinfo=UTC) + d
)


def test_the_accounts_equal_the_sum_of_the_claims_exactly(lab):
    lab.agent(), lab.agent("n2", kind="v100")
    for user, kind in ((lab.owner, "a100"), (lab.teammate, "v100"), (lab.outsider, "a100")):
        lab.submit(user, gpu_types=[kind])

    @settings(max_examples=40, suppress_health_check=list(HealthCheck))
    @given(
        st.lists(st.tuples(MOMENTS, MOMENTS).map(sorted), min_size=3, max_size=3),
        st.sampled_from(["UTC", "America/Santiago", "Australia/Lord_Howe", "Asia/Kathmandu"]),
        st.sampled_from(report.PERIODS),
        st.lists(st.sampled_from(list(report.GROUPS)), unique=True),
        st.lists(MOMENTS, max_size=2),
        st.booleans(),
        st.lists(st.integers(1, 1000), min_size=3, max_size=3),
    )
    def holds(spans, zone, period, by, summed_at, zone_changes, shares):
        options.change(time_zone="Asia/Tokyo" if zone_changes else zone)
        move_claims(spans)
        give_shares(shares)
        Summed.objects.all().delete()
        for at in summed_at:
            day_sums.catch_up(at)
        options.change(time_zone=zone)
        days = report.first_days(date(2025, 1, 1), date(2025, 12, 31), period)
        lines = report.lines(lambda _: Q(), days, by, timezone.now())
        lengths_us = ((end - start) // MICROSECOND for start, end in spans)
        assert sum(line.held_ns for line in lines) == sum(map(mul, lengths_us, shares))

    holds()


def test_shares_count_as_their_part_wherever_gpus_are_added_up(lab):
    agent = lab.agent()
    options.change(prices={"a100": 2})
    limit(lab.owner, monthly_budget=100, max_by_type={"a100": 2})
    lab.ahead = (timezone.now() + timedelta(40)).replace(day=10) - timezone.now()
    lab.wait(1)
    jobs = [running(lab, agent) for _ in range(2)]
    give_shares([100, 200])
    agent.sample(100, shares={jobs[0]: (10, 500), jobs[1]: (5, 500)})
    lab.wait(36_000, step_s=36_000)
    budgets.count(timezone.now())
    api = lab.api()
    own = api.get("/api/v1/me/quotas/").json()["results"][0]
    assert (own["held_gpus"], own["held_by_type"]) == (0.3, {"a100": 0.3})  # not 0.1 + 0.2
    assert own["budget"]["spent"] == pytest.approx(6, rel=0.05)
    for path in ("teams/vision/", "users/owner/"):
        assert api.get(f"/api/v1/{path}").json()["held_gpus"] == 0.3
    assert 'team_held_gpus{team="vision"} 0.3\n' in api.get("/metrics").text
    assert ">0.3<" in lab.browser().get("/people/").text
    page = lab.browser().get("/usage/").text
    assert "0.3 of at most 2" in page
    assert "<b>50%</b>" in page  # 15% of a card's time, of the 30% that was held
    rows = list(csv.DictReader(api.get("/api/v1/usage.csv").getvalue().decode().splitlines()))
    assert [row["gpus"] for row in rows] == ["0.1", "0.2"]
    assert [float(row["gpu_hours"]) for row in rows] == pytest.approx([1, 2], rel=0.05)
    decayed = usage.decayed_usage(now := timezone.now(), Policy())
    give_shares([1000] * len(jobs))
    whole = usage.decayed_usage(now, Policy())
    assert sum(decayed.values()) == pytest.approx(0.15 * sum(whole.values()), rel=0.01)


def test_ten_years_of_6000_gpus_add_up_exactly(lab):
    first, a_day_ns = date(2010, 1, 1), 6000 * 86400 * 10**9 - 1
    whose = {"team": lab.owner.own_teams[0], "owner": lab.owner}
    days = [first + timedelta(n) for n in range(3650)]
    DaySum.objects.bulk_create(DaySum(day=day, held_ns=a_day_ns, **whose) for day in days)
    Summed.objects.create(through=timezone.now(), time_zone="UTC")
    (line,) = report.lines(lambda _: Q(), [first, date(2021, 1, 1)], ["user"], timezone.now())
    assert line.held_ns == 3650 * a_day_ns > 2**64


@pytest.mark.parametrize("period", report.PERIODS)
def test_where_many_gpus_are_held_a_report_is_as_of_the_last_summing(lab, monkeypatch, period):
    agent = lab.agent()
    options.change(prices={"a100": 2.5})
    first, _, _ = (running(lab, agent, user=user) for user in (lab.owner, lab.owner, lab.outsider))
    give_shares([1000, 333, 1])
    GpuClaim.objects.update(started_at=timezone.now() - timedelta(40))
    agent.sample(100)
    today = report.today(timezone.now())
    days = report.first_days(today - timedelta(38), today + timedelta(1), period)

    def held(at):
        groups = ["user", "type"], ["team"]
        lines = (line for by in groups for line in report.lines(lambda _: Q(), days, by, at))
        return [(line.period, line.names, line.held_ns, round(line.cost, 6)) for line in lines]

    def check_summing():
        now, minute = timezone.now(), timedelta(minutes=1)
        with transaction.atomic():
            Summed.objects.all().delete()
            from_claims, later = held(now), held(now + 4 * minute)
            transaction.set_rollback(True)
        day_sums.catch_up(now)
        assert held(now + minute) == from_claims != later
        assert held(now + 4 * minute) == later  # the worker has stopped

    monkeypatch.setattr(day_sums, "MANY_CLAIMS", 1)
    check_summing()
    agent.end(first)
    for _ in range(2):  # its claim is closed, and then settled
        check_summing()
        lab.wait(600, step_s=600)
    assert DaySum.objects.filter(is_provisional=False).exists()


def test_a_report_is_the_same_before_and_after_its_claims_are_summed(lab, monkeypatch):
    monkeypatch.setattr(day_sums, "BATCH", 1)
    agent = lab.agent()
    for user in (lab.owner, lab.outsider, lab.owner):
        agent.start(job := lab.submit(user, gpus=2))
        agent.sample(100)
        agent.end(job)

    def answers():
        asked = [{"by": "user,type"}, {"period": "day", "user": "owner"}, {"type": "v100"}, {}]
        apis = lab.api(), lab.api(lab.admin)
        found = [api.get("/api/v1/accounting/", each).json() for api in apis for each in asked]
        return [line for answer in found for line in answer["results"]]

    before = answers()
    day_sums.catch_up(timezone.now() + timedelta(hours=1))
    GpuClaim.objects.all().delete()
    assert len(before) >= 5
    assert answers() == [pytest.approx(line) for line in before]


@pytest.mark.parametrize("is_summed", [False, True])
def test_the_usage_page_lists_everyone_and_draws_the_smallest_as_one(lab, monkeypatch, is_summed):
    monkeypatch.setattr(usage_page, "MOST_SERIES", 1)
    lab.agent()
    for user in (lab.owner, lab.teammate, lab.outsider):
        lab.submit(user)
    start = datetime(2025, 1, 2, 23, tzinfo=UTC)
    move_claims([(start, start + timedelta(hours=hours)) for hours in (2, 6, 3)])
    if is_summed:
        day_sums.catch_up(timezone.now())
    asked = {"by": "user", "since": "2025-01-01", "until": "2025-01-31"}
    shown = lab.browser(lab.admin).get("/usage/", asked).context
    assert [line.held_gpu_hours for line in (*shown["totals"], shown["total"])] == [6, 3, 2, 11]
    assert list(shown["bars"]["held_gpu_hours"].items()) == [
        ("teammate", {"2025-01-02": 1, "2025-01-03": 5}),
        ("all others", {"2025-01-02": 2, "2025-01-03": 3}),
    ]


def test_the_csv_has_every_attempt_is_safe_and_shows_only_ones_own_teams(lab):
    agent = lab.agent(gpus=1)
    job = running(lab, agent, interruptible=True)
    agent.sample(180)
    agent.sample(gpu0={"ecc_errors": 1})
    lab.tick()
    agent.end(job, 143, "stopped")
    other = lab.agent("n2", gpus=2)
    lab.tick()
    other.start(job)
    lab.submit(lab.outsider)
    other.sample(180, gpu0={"utilization": None, "power_w": None})
    other.end(job)
    Team.objects.filter(name="vision").update(name="=cmd()")
    asked = {"by": "team,user", "period": "all", "since": "2020-01-01"}
    (row,) = csv.DictReader(lab.api().get("/api/v1/accounting.csv", asked).text.splitlines())
    figures = [float(row[name]) for name in ("held_gpu_hours", "used_gpu_hours", "energy_kwh")]
    assert (row["team"], figures) == ("'=cmd()", pytest.approx([0.1, 0.04, 0.005], rel=0.1))
    assert len(lab.api(lab.admin).get("/api/v1/accounting/", asked).json()["results"]) == 2
    assert "=cmd()" in lab.browser(User.objects.get(username="owner")).get("/usage/").text


@pytest.mark.parametrize(
    "query",
    ["since=2026-02-30", "since=0001-01-01", "until=9999-12-31", "since=2001-01-01&period=day"],
)
def test_a_bad_period_is_refused_by_page_and_rest(lab, query):
    assert lab.api().get(f"/api/v1/accounting/?{query}").status_code == 400
    assert lab.browser().get(f"/usage/?{query}").status_code == 400


def test_old_logs_and_snapshots_are_pruned_and_the_accounts_stay(lab):
    agent = lab.agent()
    used, unused, saved = (snapshots.store(lab.owner, archive(name)) for name in "abc")
    lab.owner.templates.create(name="t", spec={"snapshot": saved.pk})
    old, live = lab.submit(), lab.submit(snapshot=used.pk)
    agent.start(live, logs=[(0, b"x")])
    agent.end(old, logs=[(0, b"x")])
    os.utime(snapshots.path_of(unused.digest), (0, 0))
    for days, logs in ((179, [1, 1]), (181, [0, 1])):
        pruning.prune(timezone.now() + timedelta(days))
        assert [log_of(agent.key(job)).end() for job in (old, live)] == logs
    assert set(CodeSnapshot.objects.all()) == {used, saved}
    assert [snapshots.path_of(each.digest).exists() for each in (used, unused)] == [True, False]
    assert lab.api().get(f"/api/v1/jobs/{old.pk}/log/").status_code == 410
    assert "was deleted" in lab.browser().get(f"/jobs/{old.pk}/").text
    assert GpuClaim.objects.count() == 2


@pytest.mark.django_db(transaction=True)
def test_the_last_releases_sums_are_kept_as_whole_gpus(lab):
    agent = lab.agent()
    job = running(lab, agent, gpus=2)
    lab.wait(60)
    agent.end(job)
    day_sums.catch_up(timezone.now() + timedelta(hours=1))
    held_us = sum((c.ended_at - c.started_at) // MICROSECOND for c in GpuClaim.objects.all())
    call_command("migrate", "accounting", "0003_day_sums", verbosity=0)
    try:
        with connection.cursor() as cursor:
            cursor.execute("SELECT SUM(held_us) FROM accounting_daysum")
            assert cursor.fetchone() == (held_us,)
    finally:
        call_command("migrate", verbosity=0)
    for table in (DaySum, TeamDaySum):
        assert sum(row.held_ns for row in table.objects.all()) == 1000 * held_us > 0
