"""A scheduler that runs for months keeps nothing of jobs that have ended, bar their history."""

import gc
import weakref

from scheduler import learned_speeds
from scheduler.draft import Draft
from scheduler.learned_speeds import Run
from scheduler.model import Policy
from scheduler.placement.cluster import index
from scheduler.placement.options import option_finder
from scheduler.sim import forward
from tests.scheduler.builders import cluster, held, job, node, plan


def learned(rate):
    run = Run("w", "a100", 1, 0, "n", "report", 10, 100, rate, None)
    return learned_speeds.workload([run], {}).speeds


def test_equal_runs_give_one_object_while_a_job_has_it():
    assert learned(3) is learned(3) is not learned(4)


def test_a_workloads_earlier_speeds_go_with_the_last_job_that_had_them():
    nodes = (node("n", 2),)
    finder, earlier = option_finder(index(nodes), True, True), []
    for rate in range(1, 30):
        speeds = learned(rate)
        run = held("n", [0], speeds=speeds)
        plan(nodes, [job(speeds=speeds)], [run])
        finder.rates_of(run)
        finder.typical_rate(run.job.request, speeds)
        earlier.append(weakref.ref(speeds))
    gc.collect()
    assert [each() for each in earlier[:-3]] == [None] * 26


def test_a_round_leaves_no_draft_to_the_garbage_collector():
    def drafts():
        return sum(type(each) is Draft for each in gc.get_objects())

    gc.disable()
    try:
        before = drafts()
        plan([node("a", 2)], [job(share=500), job(), job(2)])
        assert drafts() == before
    finally:
        gc.enable()


def test_a_forecast_keeps_the_draws_only_of_jobs_that_have_not_ended():
    for _ in range(3):
        waiting = job()
        forward.run_futures(
            cluster([node("a", 1)], [waiting]), Policy(), [waiting.id], lambda: True
        )
    assert [key[0] for key in forward._chances] == [waiting.id]
