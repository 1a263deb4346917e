"""What keeps the dashboard quick on a large cluster must not change what it shows."""

import gc
import json
import pickle
import re

from portal.core import bus
from portal.reports import overview, overview_builder, shared_overview
from portal.web.cluster import gpu_map
from portal.web.sockets.overview_feed import Feed


def test_an_overview_is_stored_without_a_second_copy_of_its_gpus(lab):
    lab.agent(gpus=8)
    built = overview_builder.build()
    size = len(pickle.dumps(built))
    assert len(built.gpus) == 8
    assert len(pickle.dumps(built)) == size
    assert pickle.loads(pickle.dumps(built)).gpus == built.gpus


def test_a_browser_gets_its_own_nodes_and_each_tile_when_it_changes(lab):
    first, _ = lab.agent("n1", gpus=1), lab.agent("n2", gpus=1)
    feed, uuid = Feed("owner"), first.devices[0].uuid
    feed.subscribe('{"nodes": ["n1", "gone"], "tiles": true}')

    def next_message():
        shared_overview.publish()
        return json.loads(feed.message(shared_overview.latest()))

    assert list(next_message()["tiles"]) == [uuid, "caption n1"]
    first.sample()
    message = next_message()
    assert (message["gpus"], message["tiles"]) == ({uuid: [80, 1000, None, 100]}, {})
    job = lab.submit(name='<i>"', only_nodes=["n1"])
    message = next_message()
    assert message["moved"] == {"jobs": [job.pk], "owners": ["owner"]}
    assert "owner (you)" in message["tiles"]["caption n1"]
    assert "held mine" in message["tiles"][uuid]
    assert "&lt;i&gt;&quot;" in message["tiles"][uuid]


def test_many_browsers_pause_for_different_times_so_that_they_do_not_come_at_once(lab, monkeypatch):
    monkeypatch.setattr(bus, "listeners", lambda _: 300)
    shared = shared_overview.latest()
    pauses_s = {json.loads(Feed("owner").message(shared))["pause_s"] for _ in range(100)}
    assert 75 <= min(pauses_s) < 100 < max(pauses_s) <= 125


def test_nothing_that_was_drawn_of_a_job_outlasts_it(lab):
    agent, browser = lab.agent(gpus=1), lab.browser()
    for _ in range(3):
        job = lab.submit(name="passing")
        shared_overview.publish()
        assert f"#{job.pk} passing" in browser.get("/").text
        agent.start(job)
        agent.end(job)
        lab.tick()
    gc.collect()
    holders = [each for each in gc.get_objects() if type(each) is overview.Holder]
    assert {each.job for each in holders if each.name == "passing"} == {job.pk}


def test_a_large_map_comes_in_parts_and_can_be_searched(lab, monkeypatch):
    monkeypatch.setattr(gpu_map, "MOST_NODES", 2)
    monkeypatch.setattr(gpu_map, "NODES_A_PART", 2)
    for number in (1, 2, 10):
        lab.agent(f"n{number}")
    lab.submit(lab.outsider, only_nodes=["n10"])

    def shown(query):
        return re.findall(r'data-node="(\w+)"', lab.browser().get(f"/?{query}").text)

    assert shown("") == shown("part=x") == ["n1", "n2"]
    assert shown("part=2") == shown("find=SPEECH") == ["n10"]
    assert shown("find=nobody") == []
