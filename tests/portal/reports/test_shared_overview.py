"""An overview that nobody reads is built only as often as the charts need it."""

import time

from django.core.cache import cache

from portal.monitoring.telemetry import history
from portal.reports import shared_overview
from portal.server.periodic_tasks import publish_overview


def builds_in(seconds, monkeypatch, is_read):
    cache.clear()
    built, publish, began = [], shared_overview.publish, time.time() // 60 * 60 + 60
    with monkeypatch.context() as patch:
        patch.setattr(shared_overview, "publish", lambda: built.append(publish()))
        for second in range(seconds):
            patch.setattr(time, "time", lambda now=began + second: now)
            if is_read and not second:
                shared_overview.latest()
            publish_overview()
    return len(built)


def test_it_is_built_each_second_only_while_someone_reads_it(lab, monkeypatch):
    lab.agent()
    assert builds_in(20, monkeypatch, is_read=False) == 20 / history.STEP_S
    assert builds_in(20, monkeypatch, is_read=True) == 20
