"""Make all of a process's threads allocate from one heap, and give back what is free in it.

glibc gives threads up to eight heaps for each core, and each grows to the most that it ever held.
Work moves between threads here, so a process would grow for hours with memory that is free.
"""

import ctypes
import os

M_ARENA_MAX = -8  # from malloc.h


def use_one_heap() -> None:
    """Before any thread starts. Threads seldom wait for it, as one at a time runs Python."""
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)  # only glibc needs it
    if mallopt and "MALLOC_ARENA_MAX" not in os.environ:
        mallopt(M_ARENA_MAX, 1)


def trim_heap() -> None:
    """By itself, glibc gives back only the heap's end, and the holes before that add up."""
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(ctypes.c_size_t(0))
