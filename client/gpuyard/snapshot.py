"""Pack a folder of code as git sees it: what is tracked, and what .gitignore does not name."""

import gzip
import os
import subprocess
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from gpuyard.errors import GpuyardError


def commit_of(folder: Path) -> dict[str, str]:
    """As parameters of the upload. Empty outside a repository."""
    if not (commit := _git(folder, "rev-parse", "--verify", "--quiet", "HEAD")):
        return {}
    changes = _git(folder, "status", "--porcelain", "--", ".")
    return {"commit": commit.strip(), "modified": "true" if changes else "false"}


def pack(folder: Path, file: IO[bytes], limit_bytes: int) -> None:
    """The same files give the same bytes, so the portal keeps them once."""
    if not folder.is_dir():
        raise GpuyardError(f"{folder} is not a folder.")
    paths = sorted(p for p in set(_files(folder)) if p.is_symlink() or p.is_file())
    # What git tracks may since have been put behind a link.
    paths = [
        p for p in paths if p.parent.resolve() == folder.resolve() / p.parent.relative_to(folder)
    ]
    if not paths:
        raise GpuyardError(f"{folder} holds no file that .gitignore does not name.")
    try:
        with (
            gzip.GzipFile("", "wb", 6, _Limited(file, limit_bytes), mtime=0) as zipped,
            tarfile.open(fileobj=zipped, mode="w") as archive,
        ):
            for path in paths:
                archive.inodes.clear()  # type: ignore[attr-defined]  # hard links go as copies
                archive.add(path, str(path.relative_to(folder)), recursive=False)
    except OSError as error:
        raise GpuyardError(f"Cannot pack {error.filename or folder}: {error.strerror}.") from None
    except _TooLargeError:
        sizes = sorted(((p.lstat().st_size, p.relative_to(folder)) for p in paths), reverse=True)
        largest = ", ".join(f"{path} ({size / 2**20:,.0f} MiB)" for size, path in sizes[:3])
        raise GpuyardError(
            f"The snapshot is larger than the limit of {limit_bytes >> 20:,} MiB. "
            f"Name data in .gitignore. The largest files: {largest}."
        ) from None


class _TooLargeError(Exception):
    pass


class _Limited:
    def __init__(self, file: IO[bytes], limit_bytes: int) -> None:
        self._file, self._limit_bytes = file, limit_bytes

    def write(self, data: bytes) -> int:
        if self._file.tell() + len(data) > self._limit_bytes:
            raise _TooLargeError
        return self._file.write(data)

    def flush(self) -> None:
        self._file.flush()


def _files(folder: Path) -> Iterator[Path]:
    listing = ("ls-files", "-z", "--cached", "--others", "--exclude-standard")
    names = _git(folder, *listing)
    if not names:  # no repository, or an ignored folder of one: an empty one reads .gitignore
        with tempfile.TemporaryDirectory() as empty:
            _git(Path(empty), "init", "--quiet")
            names = _git(folder, f"--git-dir={empty}/.git", "--work-tree=.", *listing)
    if names is None:
        yield from _all_files(folder)
        return
    for path in (folder / name for name in names.split("\0") if name):
        is_repository = path != folder and path.is_dir() and not path.is_symlink()
        yield from _files(path) if is_repository else [path]


def _all_files(folder: Path) -> Iterator[Path]:
    for path in folder.rglob("*"):
        if path.name in (".git", ".gitignore"):
            raise GpuyardError(f"{path} says what to leave out, and reading it needs git.")
        yield path


def _git(folder: Path, *words: str) -> str | None:
    try:
        done = subprocess.run(["git", *words], cwd=folder, capture_output=True, check=False)
    except OSError:
        return None
    return None if done.returncode else os.fsdecode(done.stdout)
