import pytest

from portal.celery import TICK, Periodic
from portal.core import wakeups
from portal.server import task_loop

EACH_SECOND = Periodic("each_second", "", 1)


class Clock:
    """Waiting moves it on, unless a wake-up is there."""

    def __init__(self):
        self.now, self.is_woken = 0.0, False

    def monotonic(self):
        return self.now

    def wait(self, timeout_s):
        was_woken, self.is_woken = self.is_woken, False
        self.now += 0 if was_woken else max(timeout_s, 0)
        return was_woken


@pytest.fixture
def clock(monkeypatch):
    made = Clock()
    monkeypatch.setattr(task_loop, "time", made)
    monkeypatch.setattr(wakeups, "wait", made.wait)
    monkeypatch.setattr(task_loop, "close_old_connections", lambda: None)
    return made


def loop_of(clock, ran):
    return task_loop.TaskLoop(
        {each: lambda n=each.name: ran.append((clock.now, n)) for each in (TICK, EACH_SECOND)}
    )


def test_it_sleeps_until_a_task_is_due_and_ticks_at_once_when_woken(clock):
    loop = loop_of(clock, ran := [])
    loop.run_next()
    clock.now, clock.is_woken = 1.5, True
    loop.run_next()
    loop.run_next()
    assert ran == [(1, "each_second"), (1.5, "tick"), (2, "tick"), (2, "each_second")]


def test_a_stream_of_wake_ups_starves_no_task_and_missed_times_do_not_pile_up(clock):
    loop = loop_of(clock, ran := [])
    for clock.now in (60.5, 60.75, 61):
        clock.is_woken = True
        loop.run_next()
    assert [at for at, name in ran if name == "each_second"] == [60.5, 61]


def test_a_task_that_fails_is_logged_and_stops_no_other(clock, caplog):
    ran = []
    loop = task_loop.TaskLoop({TICK: lambda: 1 / 0, EACH_SECOND: lambda: ran.append(clock.now)})
    for _ in range(3):
        loop.run_next()
    assert ran == [1, 2, 3]
    assert "Task gpuyard.tick failed" in caplog.text
