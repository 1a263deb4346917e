"""Django over ASGI, with each request in one thread of a pool from start to end.

Django's own handler starts a thread for each request, and changes threads a dozen times on the way
through the middleware. With it, a submission takes 18 ms of CPU instead of 9.5.
"""

import asyncio
import os
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import Context
from typing import IO, Any, TypeVar

from django.core import signals
from django.core.exceptions import RequestAborted
from django.core.handlers.asgi import ASGIHandler, get_script_prefix
from django.db import close_old_connections
from django.http import FileResponse, HttpResponse
from django.http.response import HttpResponseBase
from django.urls import set_script_prefix

from agents.protocol.async_helpers import first_of
from portal.serving import garbage

THREADS = 40
LOOP = "gpuyard.loop"  # in a request's scope, for a view that must reach the agents' sockets
T = TypeVar("T")
# Open pages fetch themselves in bursts. Served all at once, they would hold up people's clicks.
REDRAW = (b"x-requested-with", b"redraw")
REDRAWS_AT_ONCE = 2
LONGEST_TURN_S = 0.5  # a slower one goes on beside the next


class Handler(ASGIHandler):
    def __init__(self) -> None:
        self.load_middleware(is_async=False)
        self._threads = ThreadPoolExecutor(THREADS, "request")
        self._redraws = asyncio.Semaphore(REDRAWS_AT_ONCE)

    async def handle(self, scope: Any, receive: Any, send: Any) -> None:
        try:
            body = await self.read_body(receive)
        except RequestAborted:
            return
        scope[LOOP] = asyncio.get_running_loop()
        with body:
            run = self._in_turn if REDRAW in scope["headers"] else self._in_thread
            response = await run(self._respond, scope, body)
            if not response.streaming:
                return await self.send_response(response, send)
            try:
                with suppress(ConnectionError):  # its source broke off, and so does the answer
                    await first_of(self.send_response(response, send), receive())  # or a disconnect
            finally:
                self._threads.submit(response.close)

    def _in_thread(self, work: Callable[..., T], *args: object) -> Awaitable[T]:
        return asyncio.wrap_future(self._threads.submit(Context().run, work, *args))

    async def _in_turn(self, work: Callable[..., T], *args: object) -> T:
        async with self._redraws:
            result = asyncio.ensure_future(self._in_thread(work, *args))
            await asyncio.wait([result], timeout=LONGEST_TURN_S)
        return await result

    def _respond(self, scope: Any, body: IO[bytes]) -> HttpResponseBase:
        """The database's connection is given back before a slow reader gets the first byte."""
        garbage.add(body.seek(0, os.SEEK_END))
        body.seek(0)
        set_script_prefix(get_script_prefix(scope))
        signals.request_started.send(sender=type(self), scope=scope)
        try:
            request, refusal = self.create_request(scope, body)
            response = self.get_response(request) if request else refusal
            assert response is not None
            if isinstance(response, FileResponse):
                response.block_size = self.chunk_size
            if isinstance(response, HttpResponse):
                garbage.add(response.tell())
            if not response.streaming:
                response.close()
            return response
        finally:
            close_old_connections()
