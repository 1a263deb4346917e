"""How long samples stay in the cache."""

import time

import pytest

from portal.monitoring.telemetry import history

HOUR = 1_800_000_000 // 3600 * 3600


@pytest.mark.parametrize(("nodes", "fine_minutes"), [(10, 58), (500, 38), (1000, 18), (5000, 18)])
def test_many_nodes_keep_fewer_samples_and_their_charts_have_no_gap(
    db, monkeypatch, settings, nodes, fine_minutes
):
    settings.CACHES = {"default": {"BACKEND": "django.core.cache.backends.locmem.LocMemCache"}}
    monkeypatch.setattr(history, "_recorders", set())
    first, *_ = (history.Recorder(f"{nodes}:{number}") for number in range(nodes))
    source, now = f"{nodes}:0", HOUR
    monkeypatch.setattr(time, "time", lambda: now)
    while now < HOUR + 58 * 60:
        first.add(now, ("m",), {"g": [50]})
        now += history.STEP_S
        if now % history.FINE_S == 0:
            history.roll_up([source], now)
    points = history.between(source, HOUR, now, now)
    assert sum(point.span_s == history.STEP_S for point in points) == fine_minutes * 12
    assert sum(point.span_s for point in points) == 58 * 60
    assert set(history.series(points, "g", "m")[1]) == {50}
