from types import SimpleNamespace

import pytest

from portal.server import tick_task


@pytest.fixture
def ticks(monkeypatch):
    """`ticks(at, took_s, orders)` tells whether a wake-up at that time is answered at once."""
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(tick_task, "time", clock)
    monkeypatch.setattr(tick_task, "_rest", tick_task._Rest())
    timer = SimpleNamespace(start=lambda: None)
    monkeypatch.setattr(tick_task, "threading", SimpleNamespace(Timer=lambda *_: timer))

    def woken(at, took_s=0.02, orders=()):
        def tick():
            clock.now += took_s
            return set(orders)

        monkeypatch.setattr(tick_task.tick, "tick", tick)
        clock.now = at
        tick_task.run_tick()
        return clock.now > at

    return woken


def test_a_stream_of_wake_ups_that_start_nothing_is_answered_after_rests(ticks):
    assert [ticks(at) for at in (1, 1.03, 1.09, 1.11)] == [True, False, False, True]


def test_quick_ticks_do_not_rest_while_jobs_are_starting(ticks):
    assert ticks(1, orders=[7])
    assert [ticks(at) for at in (1.03, 1.06, 1.3, 1.33)] == [True, True, True, False]


def test_a_slow_tick_rests_even_then_but_for_a_second_at_most(ticks):
    assert ticks(1, took_s=3, orders=[7])
    assert [ticks(at) for at in (4.9, 5.1)] == [False, True]
