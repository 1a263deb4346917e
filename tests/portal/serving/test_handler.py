"""Open pages' redraws take turns, so that they hold up nobody's click."""

import asyncio
import threading

from django.http import HttpResponse

from portal.serving import handler
from tests.support.waiting import wait_for


class Held(handler.Handler):
    def __init__(self):
        super().__init__()
        self.begun, self.go = [], threading.Event()

    def _respond(self, scope, body):
        self.begun.append(scope["path"])
        if scope["path"] == "/redraw":
            self.go.wait()
        return HttpResponse()

    async def ask(self, path, *headers):
        async def receive():
            return {"type": "http.request"}

        await self.handle({"path": path, "headers": headers}, receive, lambda _: asyncio.sleep(0))


def begun_of_ten_redraws(expected):
    async def burst():
        web = Held()
        redraws = asyncio.gather(*(web.ask("/redraw", handler.REDRAW) for _ in range(10)))
        try:
            await asyncio.to_thread(wait_for, lambda: len(web.begun) >= expected)
            await web.ask("/click")
            return web.begun.count("/redraw")
        finally:
            web.go.set()
            await redraws

    return asyncio.run(burst())


def test_a_click_passes_the_redraws_that_wait(monkeypatch):
    monkeypatch.setattr(handler, "LONGEST_TURN_S", 600)
    assert begun_of_ten_redraws(handler.REDRAWS_AT_ONCE) == handler.REDRAWS_AT_ONCE


def test_a_slow_redraw_does_not_keep_the_others_waiting(monkeypatch):
    monkeypatch.setattr(handler, "LONGEST_TURN_S", 0.001)
    assert begun_of_ten_redraws(10) == 10
