"""Shares of one GPU in the simulator: in traces, in its figures, and over time."""

import pytest

from scheduler.model import Policy, Request
from scheduler.sim import metrics, traces
from scheduler.sim.engine import simulate
from scheduler.sim.model import Rules, Trace, TraceJob
from tests.scheduler.builders import HOUR, node, speeds

TRUTH = speeds(a100=1)
PODS = """\
name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec,creation_time,deletion_time,scheduled_time
p0,3152,5600,1,460,A100|T4,10,110,20
p1,1000,1024,2,1000,,30,90,30
p2,1000,1024,0,0,,40,90,40
p3,1000,1024,1,50,,50,90,
"""
USAGE = """job,attempt,owner,team,outcome,gpus,gpu_hours,submitted_at
1,1,kim,vision,succeeded,0.25,0.5,2026-01-05 10:00:00
"""


def read(text):
    return traces.read(text.encode(), ["a100"])


def test_alibabas_pods_and_the_portals_own_usage_bring_their_shares():
    trace = read(PODS)
    assert [(job.arrival_s, job.work, job.request) for job in trace.jobs] == [
        (0, 90, Request(share=460, gpu_types=frozenset(["a100"]), cpus=4, memory_mib=5600)),
        (20, 60, Request((2,), cpus=1, memory_mib=1024)),
    ]
    assert trace.skipped == 2
    for text in (USAGE, USAGE.replace(",", ";").replace("0.", "0,")):
        assert [(job.work, job.request) for job in read(text).jobs] == [
            (2 * HOUR, Request(share=250))
        ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (PODS.replace("460", "1460"), "line 2: gpu_milli must be a plain number from 1 to 1,000"),
        (PODS.replace("2,1000,", "2,500,"), "line 3: gpu_milli must be 1000 for a pod of several"),
        (PODS.replace("110", "15"), "line 2: deletion_time must be at or after scheduled_time"),
        (PODS.replace("creation_time", "x"), "the header has no column creation_time"),
        (USAGE.replace("0.25", "0.0004"), "gpus must be a whole number, or a share with at most"),
        (USAGE.replace("0.25", "1.5"), "gpus must be a whole number"),
    ],
)
def test_a_bad_share_in_a_trace_is_named(text, cause):
    with pytest.raises(traces.TraceError, match=cause):
        read(text)


def replay(jobs, **more):
    return simulate([node("a", 1, sharing="team")], Trace(tuple(jobs)), Policy(), Rules(), **more)


def test_the_figures_count_a_share_as_its_part_of_a_gpu():
    usage = []
    result = replay(
        [TraceJob(1, 0, Request(share=250), TRUTH, 100), TraceJob(2, 0, Request(), TRUTH, 100)],
        watch=lambda world: usage.append(sum(world.snapshot().usage.values())),
    )
    summary = metrics.summarise(result)
    assert (summary.utilization, summary.avg_fragments) == (125 / 200, 75 / 200)
    assert result.timeline[0].held_by_team == {"default": 0.25}
    assert usage[-1] == pytest.approx(125 * 2.2, rel=1e-3)  # an A100's price


def test_a_shared_run_teaches_nothing_of_a_whole_one():
    told = {}
    jobs = [
        TraceJob(n, n * 1000, request, TRUTH, 500, "train", reported_work=500)
        for n, request in enumerate([Request(share=250), Request(), Request()])
    ]

    def watch(world):
        for run in world.running.values():
            same = [e for e in world.snapshot().history.runs_of("default") if e.workload == "train"]
            told.setdefault(run.job.id, (set(run.job.profile.speeds.measured_types), len(same)))

    replay(jobs, watch=watch)
    assert told == {0: (set(), 0), 1: (set(), 0), 2: ({"a100"}, 1)}


@pytest.mark.parametrize("is_own", [True, False])
@pytest.mark.parametrize(
    ("stream", "every_s", "lone", "team"),
    [
        (Request(share=250), 70, Request(), "default"),
        (Request(share=250), 70, Request(share=900), "default"),
        (Request(share=250), 140, Request(share=250), "another"),
        (Request(), 280, Request(share=250), "default"),
    ],
)
def test_a_stream_of_one_size_starves_no_job_of_another(stream, every_s, lone, team, is_own):
    """Though the stream's jobs are known to be short, and it is long: patience plus two runs."""
    jobs = [
        TraceJob(n, n * every_s, stream, TRUTH, 300, time_limit_s=310)
        for n in range(1, 4000 // every_s)
    ]
    user = "default" if is_own else "lone"
    jobs.append(TraceJob(0, 1000, lone, TRUTH, 10 * HOUR, team=team, user=user))
    assert metrics.wait_s(replay(jobs).jobs[0]) <= 600 + 2 * 300
