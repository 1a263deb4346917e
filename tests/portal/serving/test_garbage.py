import gc
import weakref

import pytest

from portal.server import allocator
from portal.serving import garbage


class Cycle:
    def __init__(self):
        self.itself = self


def test_cycles_are_freed_each_time_enough_bytes_have_passed():
    garbage.add(garbage.COLLECT_AFTER_BYTES)  # whatever earlier tests have added
    gc.disable()
    try:
        for _ in range(2):
            cycle = weakref.ref(Cycle())
            garbage.add(garbage.COLLECT_AFTER_BYTES - 1)
            assert cycle() is not None
            garbage.add(1)
            assert cycle() is None
    finally:
        gc.enable()


def test_cycles_are_freed_as_time_passes_although_no_bytes_do(monkeypatch):
    left = []

    def pass_a_minute(_seconds):
        if left:
            raise InterruptedError
        cycle = Cycle()
        gc.collect(1)  # it is old, so that only a full collection frees it
        left.append(weakref.ref(cycle))

    monkeypatch.setattr(garbage, "sleep", pass_a_minute)
    with pytest.raises(InterruptedError):
        garbage.keep_collecting(allocator.trim_heap)
    assert left[0]() is None
