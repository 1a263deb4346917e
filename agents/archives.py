"""Tar files: a snapshot of the code on its way in, and declared outputs on their way out."""

import glob
import gzip
import os
import shutil
import stat
import tarfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import IO

MAX_FILES = 100_000
MAX_UNPACKED_BYTES = 4 << 30
MAX_OUTPUT_FILES = 10_000
_LARGEST_READ = 1 << 20


class ArchiveError(Exception):
    pass


class _Wary(gzip.GzipFile):
    """tarfile would read a header of any size into memory, and any number of them."""

    def read(self, size: int | None = -1) -> bytes:
        if not 0 <= (size or 0) <= _LARGEST_READ or self.tell() > 2 * MAX_UNPACKED_BYTES:
            raise ArchiveError("It has a header that is too large.")
        return super().read(size or 0)


def _members(file: IO[bytes]) -> Iterator[tuple[PurePosixPath, tarfile.TarInfo, tarfile.TarFile]]:
    """Only files, folders and symbolic links, each inside the folder and beneath no link."""
    seen: dict[PurePosixPath, bool] = {}  # whether it is a folder
    size = 0
    try:
        with tarfile.open(fileobj=_Wary(fileobj=file, mode="rb"), mode="r:") as archive:
            for count, member in enumerate(archive, 1):
                path, size = _place(member, seen), size + max(member.size, 0)
                if count > MAX_FILES or len(seen) > 2 * MAX_FILES or size > MAX_UNPACKED_BYTES:
                    most = f"{MAX_FILES:,} files or {MAX_UNPACKED_BYTES >> 30} GiB"
                    raise ArchiveError(f"Unpacked, it is more than {most}.")
                yield path, member, archive
    except (tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError, RecursionError) as error:
        raise ArchiveError(f"It is not a whole .tar.gz file: {error}.") from None


def _place(member: tarfile.TarInfo, seen: dict[PurePosixPath, bool]) -> PurePosixPath:
    path, name = PurePosixPath(member.name), ascii(member.name[:200])
    if path.is_absolute() or ".." in path.parts or "\0" in member.name + member.linkname:
        raise ArchiveError(f"{name} would land outside the folder.")
    if len(member.name) > 1024 or len(path.parts) > 64 or member.size < 0:
        raise ArchiveError(f"{name} has too long a name, or no size.")
    if not (member.isreg() or member.isdir() or member.issym()) or member.sparse:
        raise ArchiveError(f"{name} is neither a plain file, a folder nor a symbolic link.")
    if not all(seen.setdefault(parent, True) for parent in path.parents):
        raise ArchiveError(f"{name} lies beneath a link or a file.")
    if not (member.isdir() and seen.get(path, True)) and (path in seen or not path.parts):
        raise ArchiveError(f"{name} is there twice.")
    seen[path] = member.isdir()
    return path


def check(file: IO[bytes]) -> int:
    """How many files it holds. Raises ArchiveError."""
    return sum(not member.isdir() for _, member, _ in _members(file))


def unpack(file: IO[bytes], folder: Path) -> None:
    """Into a new folder. Links are made last, so that nothing is written through one."""
    folder.mkdir()
    links = []
    for path, member, archive in _members(file):
        target = folder / path
        (target if member.isdir() else target.parent).mkdir(parents=True, exist_ok=True)
        if member.issym():
            links.append((target, member.linkname))
        elif content := archive.extractfile(member):
            with target.open("xb") as written:
                shutil.copyfileobj(content, written)
            target.chmod(0o755 if member.mode & 0o100 else 0o644)
            os.utime(target, (min(max(member.mtime, 0), 2**32),) * 2)
    for target, source in links:
        target.symlink_to(source)


def pack(patterns: Sequence[str], file: IO[bytes], cap_bytes: int) -> tuple[list[str], bool]:
    """The matching files of the current folder. Returns remarks, and whether all of them fit."""
    remarks, found = [], {}
    for pattern in patterns:
        names = glob.glob(pattern, recursive=True)  # noqa: PTH207  (Path.glob skips files at **)
        matches = [path for name in sorted(names) for path in _all(name)]
        found.update(dict.fromkeys(matches))
        if not matches:
            remarks.append(f"No file matches the output {pattern}.")
    left_out = []
    with tarfile.open(fileobj=file, mode="w|", dereference=True) as archive:
        for count, name in enumerate(found):
            try:
                size = Path(name).stat().st_size
                if count >= MAX_OUTPUT_FILES or size > cap_bytes:
                    raise OSError
                archive.add(name, recursive=False)
                cap_bytes -= size
            except OSError:
                left_out.append(name)
    if left_out:
        remarks.append(
            f"{len(left_out):,} output files, such as {left_out[0][:200]}, are unreadable or past "
            f"the limit. They stay in {Path.cwd()} on the node."
        )
    return remarks, not left_out


def _all(name: str) -> Iterator[str]:
    """The file itself, or all in a folder."""
    inside = (Path(root, file) for root, _, files in os.walk(name) for file in sorted(files))
    for path in (Path(name), *inside):
        try:
            if stat.S_ISREG(path.stat().st_mode):
                yield str(path)
        except OSError:
            continue
