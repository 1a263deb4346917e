"""The files that a job has brought back."""

import asyncio
import tarfile
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path, PurePosixPath

from agents.archives import MAX_OUTPUT_FILES
from portal.jobs.models import Job, Worker
from portal.telemetry.logs import CHUNK_BYTES, outputs_of


@dataclass(frozen=True)
class Output:
    path: str
    size_bytes: int
    archive: Path
    offset: int


def of(job: Job, attempt: int | None = None) -> list[Output]:
    """Of the latest attempt that has ended, unless one is named."""
    workers = Worker.objects.filter(attempt__job=job, rank=0, ended_at__isnull=False)
    worker = (workers.filter(attempt__number=attempt) if attempt else workers).last()
    found = []
    if worker:
        archive = outputs_of(worker.key).whole
        with suppress(OSError, tarfile.TarError), tarfile.open(archive, "r:") as members:
            for member in islice(members, MAX_OUTPUT_FILES):
                path = PurePosixPath(member.name.encode(errors="replace").decode())
                if member.isreg() and not path.is_absolute() and ".." not in path.parts:
                    found.append(Output(str(path), member.size, archive, member.offset_data))
    return found


async def stream(path: Path, offset: int, size: int) -> AsyncIterator[bytes]:
    with path.open("rb") as file:
        file.seek(offset)
        while size and (data := await asyncio.to_thread(file.read, min(size, CHUNK_BYTES))):
            size -= len(data)
            yield data
