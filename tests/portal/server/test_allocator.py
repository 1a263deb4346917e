import os
import platform
import subprocess
import sys

import pytest

PROGRAM = """
import ctypes, sys, threading
from portal.server import allocator

if sys.argv[1:]:
    allocator.use_one_heap()
together = threading.Barrier(4)
threads = [threading.Thread(target=lambda: (bytearray(9999), together.wait())) for _ in range(4)]
[thread.start() for thread in threads], [thread.join() for thread in threads]
ctypes.CDLL(None).malloc_stats()
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc has several heaps")
def test_threads_share_one_heap():
    env = {name: value for name, value in os.environ.items() if name != "MALLOC_ARENA_MAX"}

    def heaps(*words):
        done = subprocess.run([sys.executable, "-c", PROGRAM, *words], capture_output=True, env=env)
        return done.stderr.count(b"Arena ")

    assert heaps() > heaps("with it") == 1
