"""The socket that an agent dials, or any other peer of a back end."""

import asyncio
import logging
from typing import Any

from django.db import Error as DatabaseError
from pydantic import ValidationError

from agents.protocol import messages
from agents.protocol.messages import Report
from portal.backends import base as backends
from portal.backends.agent.report_batcher import batcher
from portal.backends.agent.session import Session as AgentSession
from portal.core import bus, secret_tokens
from portal.serving.sockets import CLOSE_ERROR, Socket

logger = logging.getLogger(__name__)

WAITING_CALLS = 1024
MANY_NODES_PAUSE_S = 0.1  # a session with many nodes is hinted at for every change


class AgentSocket(Socket):
    def __init__(self) -> None:
        super().__init__()
        self._session: backends.Session | None = None
        # Answers must leave in the order made, or a stale launch could follow its own "forget".
        self._answering = asyncio.Lock()

    async def connect(self) -> None:
        if batcher.is_behind:
            return await self._put_off()
        secret = secret_tokens.bearer(self.header("authorization"))
        try:
            session = await batcher.run(backends.connect, secret) if secret else None
        except DatabaseError as error:
            logger.warning("Could not let an agent in: %s", error)
            return await self._put_off()
        self._session = session
        if session is None:
            return await self.close()
        await self.accept()
        if session.peer:
            self.keep_running(self._pass_on_calls(session.peer))
        return self.keep_running(self._push(session))

    async def _put_off(self) -> None:
        """Not `close`, whose 403 would tell it that its token is refused."""
        send: Any = self.base_send
        await send({"type": "websocket.http.response.start", "status": 503, "headers": []})
        await send({"type": "websocket.http.response.body", "body": b""})

    async def receive(self, text_data: str | None = None, bytes_data: bytes | None = None) -> None:
        assert self._session
        try:
            report = self._session.report_type.model_validate_json(text_data or bytes_data or "")
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            why = f"{'.'.join(map(str, first['loc']))} {first['msg']}".strip()
            return await self.close(
                messages.CLOSE_BAD_MESSAGE, why.encode("ascii", "replace")[:120].decode()
            )
        return await self._answer(report)

    async def disconnect(self, code: int) -> None:
        await super().disconnect(code)
        if self._session:
            batcher.sessions.discard(self._session)
            try:
                await batcher.run(self._session.close)
            except DatabaseError as error:  # the node counts as silent soon anyway
                logger.warning("Could not note that an agent has left: %s", error)

    async def _push(self, session: backends.Session) -> None:
        topic = bus.node_topic(session.node_id) if session.node_id else bus.ANY_NODE
        with bus.subscribe(topic) as hints:
            while True:
                if not session.has_more:
                    await hints.get()
                await self._answer(None)
                if not session.node_id:
                    await asyncio.sleep(MANY_NODES_PAUSE_S)

    async def _pass_on_calls(self, peer: str) -> None:
        with bus.subscribe(bus.calls_topic(peer), WAITING_CALLS) as calls:
            while True:
                await self.send(bytes_data=(await calls.get()).encode())

    async def _answer(self, report: Report | None) -> None:
        session = self._session
        assert session
        async with self._answering:
            try:
                if report is None:
                    desired = await batcher.run(session.refresh)
                elif isinstance(session, AgentSession):
                    batcher.sessions.add(session)
                    desired = await batcher.receive(session, report)
                else:
                    desired = await batcher.run(session.receive, report)
            except backends.SupersededError:
                return await self.close(
                    messages.CLOSE_SUPERSEDED, "the node was retired or has a newer session"
                )
            except DatabaseError as error:
                logger.warning("Could not serve an agent: %s", error)
                return await self.close(CLOSE_ERROR, "the portal's database does not answer")
            return await self.send(desired.model_dump_json()) if desired else None
