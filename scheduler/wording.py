"""Put numbers and requests into words for messages."""

from collections.abc import Iterable

from scheduler.gpu_shares import WHOLE_GPU, as_gpus
from scheduler.model import Request


def count(number: float, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "s")


def figure(thousandths: int) -> str:
    """So many thousandths of a GPU as a number: "2" or "0.25"."""
    return f"{as_gpus(thousandths):,}"


def amount(thousandths: int, noun: str = "GPU") -> str:
    """For example "1 GPU" or "0.25 a100 GPUs"."""
    return count(as_gpus(thousandths), noun)


def are(number: int) -> str:
    return {0: "none is", 1: "1 is"}.get(number, f"{number:,} are")


def memory(mib: float) -> str:
    if mib < 1024:
        return f"{mib:.0f} MiB"
    return f"{mib / 1024:,.1f}".removesuffix(".0") + " GiB"


def either(names: Iterable[str]) -> str:
    *rest, last = sorted(names)
    return f"{', '.join(rest)} or {last}" if rest else last


def gpus(request: Request, number: int) -> str:
    """For example "4 a100 GPUs with 40 GiB or more", "0.25 GPUs" or "10 GiB of a shared GPU"."""
    kind = f"{either(request.gpu_types)} GPU" if request.gpu_types else "GPU"
    least = request.min_gpu_memory_mib
    size = f" with {memory(least)} or more" if least else ""
    if request.share_memory_mib:
        return f"{memory(request.share_memory_mib)} of a shared {kind}{size}"
    return amount(request.share or number * WHOLE_GPU, kind) + size


def on_nodes(nodes: int | None) -> str:
    return "on one node" if nodes == 1 else f"on {nodes} nodes" if nodes else "in all"
