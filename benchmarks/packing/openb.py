"""Read the node and pod lists of Alibaba's trace, which it calls openb.

Its CPUs come in thousandths. The scheduler only adds and compares them, so they stay in that unit.
"""

from collections.abc import Iterator
from typing import NamedTuple

from scheduler import text_files
from scheduler.gpu_shares import WHOLE_GPU
from scheduler.model import Gpu, Node, Request
from scheduler.sim.traces.table import Row, Table, TraceError, column_key, decode

GPU_MEMORY_MIB = 16384  # the lists give none, and no pod asks for any
MOST = 10**9
MOST_GPUS = 1024


class Pod(NamedTuple):
    name: str
    request: Request

    @property
    def thousandths(self) -> int:
        return self.request.share or self.request.least * WHOLE_GPU


def read_nodes(data: bytes) -> tuple[Node, ...]:
    nodes = tuple(map(_node, _rows(data, "sn", "cpu_milli", "memory_mib", "gpu", "model")))
    if not any(node.gpus for node in nodes):
        raise TraceError("no node has a GPU")
    return nodes


def read_pods(data: bytes) -> list[Pod]:
    requests: dict[Request, Request] = {}
    pods = []
    for row in _rows(data, "name", "cpu_milli", "memory_mib", "num_gpu", "gpu_milli"):
        request = _request(row)
        pods.append(Pod(row.name("name"), requests.setdefault(request, request)))
    return pods


def _rows(data: bytes, *columns: str) -> Iterator[Row]:
    """The first of the columns names each row."""
    lines, keys = text_files.lines_of(decode(data)), set(map(column_key, columns))
    header = text_files.find_header(lines, lambda cell: column_key(cell) in keys)
    if header is None:
        raise TraceError(f"expected a header with the columns {', '.join(columns)}")
    index, delimiter = header
    _, cells = next(text_files.records(lines, delimiter, index))
    table = Table(lines, delimiter, tuple(map(column_key, text_files.trimmed(cells))), index + 1)
    table.require(*columns)
    seen: dict[str, int] = {}
    for row in table.rows():
        if (line := seen.setdefault(name := row.name(columns[0]), row.line)) != row.line:
            raise TraceError(f"line {row.line}: {name} is also on line {line}")
        yield row
    if not seen:
        raise TraceError("the file has a header but no rows")


def _node(row: Row) -> Node:
    name, number = row.name("sn"), row.whole("gpu", high=MOST_GPUS)
    kind = row.name("model").lower() if number else ""
    gpus = tuple(Gpu(f"{name}/{index}", kind, GPU_MEMORY_MIB) for index in range(number))
    return Node(name, gpus, row.whole("cpu_milli", high=MOST), row.whole("memory_mib", high=MOST))


def _request(row: Row) -> Request:
    gpus = row.whole("num_gpu", high=MOST_GPUS)
    each = row.whole("gpu_milli", 1, WHOLE_GPU) if gpus else WHOLE_GPU
    if gpus > 1 and each < WHOLE_GPU:
        raise row.bad("gpu_milli", f"{WHOLE_GPU} for a pod of several GPUs")
    types = {kind.strip() for kind in row.text("gpu_spec").lower().split("|")} - {""}
    return Request(
        (gpus,),
        nodes=1,
        gpu_types=frozenset(types if gpus else ()),
        cpus=row.whole("cpu_milli", high=MOST),
        memory_mib=row.whole("memory_mib", high=MOST),
        share=each % WHOLE_GPU,
    )
