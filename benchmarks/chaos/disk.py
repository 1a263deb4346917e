"""A small real file system, which can be filled to its last block. It needs root."""

import errno
import os
import subprocess
from pathlib import Path


class Disk:
    def __init__(self, folder: Path, size_mib: int) -> None:
        self.folder, self._ballast = folder, folder / "ballast"
        folder.mkdir(parents=True, exist_ok=True)
        options = f"size={size_mib}m,mode=700"
        subprocess.run(["mount", "-t", "tmpfs", "-o", options, "gpuyard", folder], check=True)

    def fill(self, but_bytes: int = 0) -> None:
        with self._ballast.open("ab", buffering=0) as ballast:
            piece = 1 << 30
            while piece >= 4096:
                try:
                    os.posix_fallocate(ballast.fileno(), ballast.seek(0, os.SEEK_END), piece)
                except OSError as error:
                    if error.errno != errno.ENOSPC:
                        raise
                    piece //= 2
            ballast.truncate(max(ballast.seek(0, os.SEEK_END) - but_bytes, 0))

    def free(self) -> None:
        self._ballast.unlink(missing_ok=True)

    def close(self) -> None:
        subprocess.run(["umount", "--lazy", self.folder], check=True)
