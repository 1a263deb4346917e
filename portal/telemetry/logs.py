"""Where the workers' output is kept, and how it is read."""

import asyncio
from collections.abc import AsyncIterator

from django.conf import settings

from agents.logs import Log

CHUNK_BYTES = 256 << 10


def log_of(worker_key: str) -> Log:
    return Log(settings.DATA_DIR / "logs" / worker_key[:2] / worker_key)


def gap_notice(size: int) -> bytes:
    why = "A log keeps its start and its end."
    return f"\n[gpuyard: {size:,} bytes are left out here. {why}]\n".encode()


async def stream(log: Log, offset: int, end: int) -> AsyncIterator[bytes]:
    """The output from `offset` to `end`, with a notice in place of what was dropped."""
    while offset < end:
        start, data = await asyncio.to_thread(log.read, offset, CHUNK_BYTES)
        start = min(start, end) if data else end
        if start > offset:
            yield gap_notice(start - offset)
        yield data[: end - start]
        offset = start + len(data)
