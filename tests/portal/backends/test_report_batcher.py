"""Agents' reports that arrive faster than they are stored."""

import asyncio
import threading

import pytest
from django.db import OperationalError

from portal.api.agent_socket import AgentSocket
from portal.backends.agent import report_batcher


@pytest.mark.django_db(transaction=True)
def test_an_agent_that_dials_a_process_with_a_backlog_is_told_to_try_later():
    async def dial():
        events, sent = asyncio.Queue(), asyncio.Queue()
        events.put_nowait({"type": "websocket.connect"})
        events.put_nowait({"type": "websocket.disconnect", "code": 1006})
        await AgentSocket()({"type": "websocket", "headers": []}, events.get, sent.put)
        first = sent.get_nowait()
        return first.get("status", first["type"])

    async def during_and_after():
        go = threading.Event()
        work = asyncio.gather(
            *(report_batcher.batcher.run(go.wait) for _ in range(report_batcher.BACKLOG))
        )
        await asyncio.sleep(0)
        during = await dial()
        go.set()
        await work
        return during, await dial()

    assert asyncio.run(during_and_after()) == (503, "websocket.close")


@pytest.mark.django_db(transaction=True)
def test_an_agent_that_dials_while_the_database_fails_is_told_to_try_later(monkeypatch):
    def fail(secret):
        raise OperationalError("database or disk is full")

    async def dial():
        events, sent = asyncio.Queue(), asyncio.Queue()
        events.put_nowait({"type": "websocket.connect"})
        events.put_nowait({"type": "websocket.disconnect", "code": 1006})
        scope = {"type": "websocket", "headers": [(b"authorization", b"Bearer any")]}
        await AgentSocket()(scope, events.get, sent.put)
        return sent.get_nowait()["status"]

    monkeypatch.setattr("portal.backends.base.connect", fail)
    assert asyncio.run(dial()) == 503
