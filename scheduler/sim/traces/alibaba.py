"""Read a pod list of Alibaba's `openb` trace, in which many pods ask for a share of one GPU."""

import math
from collections.abc import Iterator

from scheduler.gpu_shares import WHOLE_GPU
from scheduler.model import Request
from scheduler.sim.traces.recorded import Record
from scheduler.sim.traces.table import Row, Table

TIMES = ("creation_time", "scheduled_time", "deletion_time")


def recognises(table: Table) -> bool:
    return table.has("gpu_milli") or table.has("num_gpu", "cpu_milli")


def records(table: Table, gpu_types: frozenset[str]) -> Iterator[Record | None]:
    """The list names no owners, so all pods are one user's."""
    table.require("num_gpu", "gpu_milli", *TIMES)
    for row in table.rows():
        if not row.whole("num_gpu") or not all(map(row.text, TIMES[1:])):
            yield None
            continue
        created, scheduled, deleted = map(row.number, TIMES)
        if deleted < scheduled:
            raise row.bad("deletion_time", "at or after scheduled_time")
        yield Record(
            submitted_at=created,
            duration_s=deleted - scheduled,
            request=_request(row, gpu_types),
            team="default",
            user="default",
            succeeded=row.text("pod_phase").lower() != "failed",
        )


def _request(row: Row, gpu_types: frozenset[str]) -> Request:
    def optional(column: str) -> float:
        return row.number(column) if row.text(column) else 0

    gpus, share = row.whole("num_gpu"), row.whole("gpu_milli", 1, WHOLE_GPU)
    if gpus > 1 and share < WHOLE_GPU:
        raise row.bad("gpu_milli", f"{WHOLE_GPU} for a pod of several GPUs")
    return Request(
        gpu_counts=(gpus,),
        share=share % WHOLE_GPU,
        # A type that this cluster lacks binds nothing, so that other hardware can be tried.
        gpu_types=gpu_types.intersection(map(str.strip, row.text("gpu_spec").lower().split("|"))),
        cpus=math.ceil(optional("cpu_milli") / 1000) or None,
        memory_mib=math.ceil(optional("memory_mib")) or None,
    )
