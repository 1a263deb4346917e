"""Which changes of its workers the agent reports between heartbeats."""

import asyncio
from types import SimpleNamespace

from agents.node import daemon
from agents.protocol.messages import WorkerReport

KEY = "a" * 32
UNSTARTED, STARTED = WorkerReport(key=KEY), WorkerReport(key=KEY, started_at=1)
PRINTED = WorkerReport(key=KEY, started_at=1, log_end=5)
ENDED = WorkerReport(key=KEY, started_at=1, ended_at=2, cause="exit", exit_code=0)


def reported(known, *states):
    """The worker is in the next of these states whenever the agent looks."""
    looks = iter(states)

    async def look():
        workers = SimpleNamespace(reports=lambda: (next(looks),))
        agent = SimpleNamespace(_workers=workers, _news=asyncio.Event())
        return await daemon.Agent._reports_after(agent, known)

    return daemon._news(asyncio.run(look()), known)


def test_a_worker_that_has_yet_to_start_or_is_forgotten_is_no_news():
    assert reported((), UNSTARTED) == []
    assert daemon._news((), (ENDED,)) == []


def test_a_start_is_told_together_with_an_end_that_follows_at_once():
    assert reported((UNSTARTED,), STARTED, ENDED) == [ENDED]
    assert reported((), STARTED, STARTED) == [STARTED]


def test_nothing_else_waits():
    assert reported((STARTED,), PRINTED) == [PRINTED]
    assert reported((), ENDED) == [ENDED]
