import runpy

import pytest
from django.core.cache import cache
from redis import Redis

from portal import settings as portal_settings
from portal.reports import overview_builder
from tests import services

pytestmark = pytest.mark.needs("services")


@pytest.fixture(autouse=True)
def _in_redis(settings, monkeypatch):
    with services.redis() as url:
        monkeypatch.setenv("REDIS_URL", url)
        settings.REDIS_URL, settings.CACHES = (
            url,
            runpy.run_path(portal_settings.__file__)["CACHES"],
        )
        yield


def test_what_the_last_release_cached_is_never_read(lab, settings):
    pickled_class_that_has_moved = b"cportal.telemetry.usage\nBook\n."
    with Redis.from_url(settings.REDIS_URL) as redis:
        redis.set("gpuyard:1:usage-book", pickled_class_that_has_moved)
        assert cache.get("usage-book") is None
        cache.set("usage-book", None)
        assert len(redis.keys("gpuyard:*:usage-book")) == 2
        cache.delete("usage-book")
    lab.agent()
    assert lab.submit().state == "starting"


def test_a_cluster_without_nodes_has_an_overview_though_there_is_no_key_to_ask_for(lab):
    assert not overview_builder.build().nodes
