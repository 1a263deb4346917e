"""A job's times stay true, however late the portal gets to its report."""

import time
from types import SimpleNamespace

import pytest

from agents.protocol.messages import WorkerReport
from portal.backends import peer_clock
from portal.jobs.models import Worker


@pytest.mark.parametrize("behind_s", [0, 1.5, 3600, -3600])
@pytest.mark.parametrize("waits_s", [[0, 0, 40, 0], [0, 8, 8, 8]])
def test_a_report_that_waited_does_not_change_the_correction(monkeypatch, behind_s, waits_s):
    portals = SimpleNamespace(now=1e9, time=lambda: portals.now)
    monkeypatch.setattr(peer_clock, "time", portals)
    clock = peer_clock.PeerClock()
    for wait_s in waits_s:
        sent_at = portals.now - behind_s
        portals.now += wait_s
        clock.hear(sent_at)
        assert clock.shift_s == (behind_s if abs(behind_s) > 2 else 0)
        portals.now += 2


def test_a_sessions_first_report_keeps_its_times_though_the_database_held_it_up(lab, monkeypatch):
    agent, job = lab.agent(), lab.submit()
    agent.session, agent.sequence = type(agent.session)(agent.node), 0
    sent_at = time.time()
    with monkeypatch.context() as later:
        later.setattr(time, "time", lambda: sent_at + 8)
        started = WorkerReport(key=agent.key(job), started_at=sent_at)
        agent.report(sent_at=sent_at, workers=(started,))
    assert Worker.objects.get().started_at.timestamp() == pytest.approx(sent_at, abs=0.001)
