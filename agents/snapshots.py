"""Fetch snapshots of code from the portal, once for all of a sweep's tasks."""

import hashlib
import os
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from http.client import HTTPException
from pathlib import Path
from urllib.parse import urlsplit

from agents import protocol
from agents.journal import LaunchError

KEEP_S = 3600
TRIES = 5


class Snapshots:
    def __init__(self, folder: Path, url: str, token: str, on_arrival: Callable[[], None]) -> None:
        self._folder, self._url, self._token, self._on_arrival = folder, url, token, on_arrival
        self._pool = ThreadPoolExecutor(2, "snapshots")
        self._fetches: dict[str, Future[None]] = {}

    def ready(self, digest: str) -> Path | None:
        """None while it is on its way. Raises LaunchError."""
        path = self._folder / digest
        if (fetch := self._fetches.get(digest)) and fetch.done():
            self._fetches.pop(digest).result()
        with suppress(FileNotFoundError):
            os.utime(path)
            return path
        if digest not in self._fetches:
            self._fetches[digest] = self._pool.submit(self._fetch, digest)
            self._fetches[digest].add_done_callback(lambda _: self._on_arrival())
        return None

    def _fetch(self, digest: str) -> None:
        for tried in range(1, TRIES + 1):
            try:
                return self._download(digest)
            except (OSError, HTTPException) as error:
                is_refusal = isinstance(error, urllib.error.HTTPError) and error.code < 500
                if is_refusal or tried == TRIES:
                    raise LaunchError(f"Cannot fetch the job's snapshot: {error}.") from None
                time.sleep(tried**2)
        return None

    def _download(self, digest: str) -> None:
        self._folder.mkdir(mode=0o700, exist_ok=True)
        for old in self._folder.iterdir():
            with suppress(FileNotFoundError):
                if old.stat().st_mtime < time.time() - KEEP_S:
                    old.unlink()
        request = urllib.request.Request(
            f"{self._url.rstrip('/')}{protocol.SNAPSHOT_PATH}{digest}/",
            headers={"Authorization": f"Bearer {self._token}"},
        )
        is_local = urlsplit(self._url).hostname in ("127.0.0.1", "localhost")
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({} if is_local else None))
        with (
            opener.open(request, timeout=30) as response,
            tempfile.NamedTemporaryFile(dir=self._folder) as draft,
        ):
            seen = hashlib.sha256()
            while data := response.read(1 << 20):
                seen.update(data)
                draft.write(data)
            if seen.hexdigest() != digest:
                raise OSError("it arrived damaged")
            draft.flush()
            os.fsync(draft.fileno())
            os.link(draft.name, self._folder / digest)
