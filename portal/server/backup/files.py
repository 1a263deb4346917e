"""The files that belong to a site. The local agent's journal does not: it is a node's."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO

from django.conf import settings

from portal.server.backup.archive import DamagedError, Writer

FOLDERS = ("logs", "outputs", "snapshots")
_NAME = re.compile(rf"({'|'.join(FOLDERS)})(/(?!draft-)[\w-][\w.-]*)+", re.ASCII)


def pack(writer: Writer) -> None:
    for name in (name for folder in FOLDERS for name in _walk(folder)):
        # A running job's log grows meanwhile, and at its cap loses its middle.
        with suppress(FileNotFoundError), open(f"{settings.DATA_DIR}/{name}", "rb") as file:
            writer.copy(name, file, os.fstat(file.fileno()).st_size)


def unpack(name: str, content: IO[bytes], into: Path) -> None:
    if not _NAME.fullmatch(name):
        raise DamagedError(f"{name[:80]!r} does not belong in it")
    path = into / name
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        shutil.copyfileobj(content, file)


def are_any() -> bool:
    return any(next(_walk(folder), None) for folder in FOLDERS)


def _walk(folder: str) -> Iterator[str]:
    with suppress(FileNotFoundError), os.scandir(f"{settings.DATA_DIR}/{folder}") as found:
        # Listed first: only the last of a log's segments is then copied while it still grows.
        for name, is_folder in [(f"{folder}/{each.name}", each.is_dir()) for each in found]:
            if is_folder:
                yield from _walk(name)
            elif _NAME.fullmatch(name):
                yield name
