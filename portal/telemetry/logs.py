"""Where the workers' output is kept, and how it is read."""

import asyncio
import re
from collections.abc import AsyncIterator

from django.conf import settings

from agents.logs import Log

CHUNK_BYTES = 256 << 10
TAIL_BYTES = 16 << 10
PRUNED = "Its output was deleted, as it was older than logs are kept here."


def log_of(worker_key: str) -> Log:
    return Log(settings.DATA_DIR / "logs" / worker_key[:2] / worker_key)


def outputs_of(worker_key: str) -> Log:
    """One tar file, which arrives by offset as a log does."""
    return Log(settings.DATA_DIR / "outputs" / worker_key[:2] / worker_key)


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


def last_lines(log: Log, lines: int) -> str:
    """As a terminal would show them."""
    offset, data = max(log.end() - TAIL_BYTES, 0), b""
    while len(data) < TAIL_BYTES and (found := log.read(offset, TAIL_BYTES))[1]:
        offset, data = found[0] + len(found[1]), data + found[1]
    text = re.sub(
        r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b\x0c\x0e-\x1f]", "", data.decode(errors="replace")
    )
    rows = (row.rstrip("\r").rpartition("\r")[2][:300] for row in text.rstrip().split("\n"))
    return "\n".join(list(rows)[-lines:])
