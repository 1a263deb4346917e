"""Agents on the real protocol, whose jobs are only made up: each runs a while and prints lines."""

import asyncio
import random
import time
from contextlib import suppress
from dataclasses import dataclass

from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import WebSocketException

from agents.protocol import messages
from agents.protocol.async_helpers import first_of
from agents.protocol.messages import Desired, LogChunk, Progress, Report, ShareUse, WorkerReport
from agents.protocol.os_helpers import allow_many_files
from benchmarks.scale import world

LINE = b"step 1200/9000  loss 0.4172  lr 3.0e-4  5.5 it/s\n"
LINE_EVERY_S = 10
NEW_SAMPLES_EVERY_S = 10  # making them up costs more than sending them
STEPS_A_SECOND = 5.5


@dataclass
class _Run:
    gpus: tuple[str, ...]
    started_at: float
    ends_at: float
    share_mib: int | None
    cause: str = "exit"

    def log_end(self, now: float) -> int:
        return len(LINE) * int((min(now, self.ends_at) - self.started_at) // LINE_EVERY_S)

    def report(self, key: str, now: float) -> WorkerReport:
        ended = {"ended_at": self.ends_at, "cause": self.cause, "exit_code": 0}
        facts = {"key": key, "started_at": self.started_at, "log_end": self.log_end(now)}
        return WorkerReport.model_validate(facts | (ended if now >= self.ends_at else {}))

    def progress(self, now: float) -> Progress:
        done, total = (STEPS_A_SECOND * (at - self.started_at) for at in (now, self.ends_at + 1))
        return Progress(source="output", done=min(done, total), total=total, rate=STEPS_A_SECOND)


class Agent:
    def __init__(self, url: str, number: int, token: str) -> None:
        self._url, self._number, self._token = url, number, token
        self._backend, self._runs = world.backend(number), dict[str, _Run]()
        self._desired, self._sequence = Desired(acknowledged=0), 0
        self._samples, self._sampled_at = self._backend.read({}).samples, 0.0
        self._news, self._answered = asyncio.Event(), asyncio.Event()

    async def run(self) -> None:
        address = self._url.replace("http", "ws") + messages.SOCKET_PATH
        headers = {"Authorization": f"Bearer {self._token}"}
        while True:
            await asyncio.sleep(random.uniform(0, 5))
            with suppress(OSError, WebSocketException):
                async with connect(
                    address, additional_headers=headers, compression=None, proxy=None
                ) as socket:
                    await first_of(self._listen(socket), self._report(socket))

    async def _listen(self, socket: ClientConnection) -> None:
        async for message in socket:
            self._desired, now = Desired.model_validate_json(message), time.time()
            for key in self._desired.forget:
                self._runs.pop(key, None)
            for order in self._desired.workers:
                if order.launch and order.key not in self._runs:
                    length_s = random.Random(order.launch.job_id).expovariate(1 / world.MEAN_RUN_S)
                    gpus, share_mib = order.launch.gpus, order.launch.gpu_memory_mib
                    self._runs[order.key] = _Run(gpus, now, now + length_s, share_mib)
                    self._news.set()
                if order.stop and (run := self._runs.get(order.key)) and run.ends_at > now:
                    run.ends_at, run.cause = now, "stopped"
                    self._news.set()
            if self._desired.acknowledged == self._sequence:
                self._answered.set()

    async def _report(self, socket: ClientConnection) -> None:
        inventory: messages.Inventory | None = world.inventory(self._number)
        next_beat = 0.0
        while True:
            self._news.clear()
            self._answered.clear()
            now = time.time()
            if is_beat := now >= next_beat:
                next_beat = now + messages.HEARTBEAT_S
            await socket.send(self._next(now, is_beat, inventory).model_dump_json())
            await self._answered.wait()
            inventory, runs = None, [run for run in self._runs.values() if run.ends_at > now]
            lines = (now + (run.started_at - now) % LINE_EVERY_S for run in runs)
            line_at = max(min(lines, default=next_beat), now + self._desired.log_pause_s)
            with suppress(TimeoutError):
                until = min(next_beat, line_at, *(run.ends_at for run in runs))
                async with asyncio.timeout(until - time.time() + 0.002):
                    await self._news.wait()

    def _next(self, now: float, is_beat: bool, inventory: messages.Inventory | None) -> Report:
        self._sequence += 1
        if now - self._sampled_at > NEW_SAMPLES_EVERY_S:
            busy = {uuid: key for key, run in self._runs.items() for uuid in run.gpus}
            self._samples, self._sampled_at = self._backend.read(busy).samples, now
        stored = self._desired.log_offsets
        return Report(
            boot_id="boot",
            sequence=self._sequence,
            sent_at=now,
            inventory=inventory,
            workers=tuple(run.report(key, now) for key, run in self._runs.items()),
            samples=dict(self._samples) if is_beat else None,
            shares={
                key: ShareUse(utilization=20, memory_used_mib=run.share_mib // 2)
                for key, run in self._runs.items()
                if is_beat and run.share_mib
            },
            logs=tuple(
                LogChunk(key=key, offset=stored[key], data=LINE * (behind // len(LINE)))
                for key, run in self._runs.items()
                if key in stored and (behind := run.log_end(now) - stored[key]) > 0
            ),
            progress={key: run.progress(now) for key, run in self._runs.items() if is_beat},
        )


def serve(url: str, tokens: list[str]) -> None:
    async def every() -> None:
        await asyncio.gather(*(Agent(url, *each).run() for each in enumerate(tokens)))

    allow_many_files()
    asyncio.run(every())
