"""Place the pods of Alibaba's GPU trace through the scheduler, and report how well they pack.

    python -m benchmarks.packing --nodes FILE --pods FILE --placements OUT
    python -m benchmarks.packing --nodes FILE --pods FILE... --seeds 10

The first places one list in the file's order. The second prints a table: the percentage of all
GPUs that is allocated once 100% and 130% have arrived. docs/performance.md names the files.
"""

import argparse
import csv
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean
from typing import TextIO, TypeVar

from benchmarks.packing import fgd, openb, placing, protocol
from benchmarks.packing.openb import Pod
from scheduler.model import Node
from scheduler.text_files import UnreadableError

T = TypeVar("T")


def write_placements(nodes: Sequence[Node], pods: Sequence[Pod], out: TextIO) -> None:
    index = {gpu.uuid: str(number) for node in nodes for number, gpu in enumerate(node.gpus)}
    slots = list(placing.by_scheduler(nodes, pods))
    rows = [
        (pod.name, slot.node, "|".join(index[uuid] for uuid in slot.gpus))
        for pod, slot in zip(pods, slots, strict=True)
        if slot
    ]
    csv.writer(out, lineterminator="\n").writerows([("name", "node", "gpus"), *rows])
    percent = protocol.allocated(nodes, pods, slots)[1]
    print(f"Placed {len(rows):,} of {len(pods):,} pods, which hold {percent:.2f}% of the GPUs.")


def print_row(name: str, nodes: Sequence[Node], pods: Sequence[Pod], seeds: int) -> None:
    if not any(pod.thousandths for pod in pods):
        raise SystemExit(f"{name}: no pod asks for a GPU, so the cluster would never fill.")
    draws = [protocol.arrivals(nodes, pods, seed) for seed in range(1, seeds + 1)]
    plain = [protocol.allocated(nodes, each, placing.by_best_fit(nodes, each)) for each in draws]
    told = [protocol.allocated(nodes, each, fgd.by_fgd(nodes, each)) for each in draws]
    began = time.process_time()
    ours = [protocol.allocated(nodes, each, placing.by_scheduler(nodes, each)) for each in draws]
    cpu_s, ends = (time.process_time() - began) / seeds, [end for _, end in ours]
    spread = f"{min(ends):.2f} to {max(ends):.2f}"
    cells = name, _means(ours), spread, _means(told), _means(plain), f"{cpu_s:.0f}"
    print(f"| {' | '.join(cells)} |", flush=True)


def _means(figures: Sequence[tuple[float, float]]) -> str:
    return " / ".join(f"{fmean(each):.2f}" for each in zip(*figures, strict=True))


def _read(path: Path, reader: Callable[[bytes], T]) -> T:
    try:
        return reader(path.read_bytes())
    except UnreadableError as error:
        raise SystemExit(f"{path}: {error}.") from None


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.packing",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--nodes", type=Path, required=True, metavar="FILE")
    parser.add_argument("--pods", type=Path, required=True, metavar="FILE", nargs="+")
    mode = parser.add_mutually_exclusive_group(required=True)
    mode.add_argument("--placements", type=Path, metavar="OUT", help="a CSV: name, node, gpus")
    mode.add_argument("--seeds", type=int, metavar="N", help="shuffle each list so many times")
    parser.add_argument(
        "--change",
        choices=protocol.CHANGES,
        nargs="+",
        help="with --seeds, make other mixes from each list",
    )
    return parser


def main(arguments: Sequence[str] | None = None) -> None:
    parser = _parser()
    options = parser.parse_args(arguments)
    if options.placements and (len(options.pods) > 1 or options.change):
        parser.error("--placements takes one list of pods, and no --change")
    if not options.placements and options.seeds < 1:
        parser.error("--seeds must be at least 1")
    try:
        nodes = _read(options.nodes, openb.read_nodes)
        lists = [(path.stem, _read(path, openb.read_pods)) for path in options.pods]
        if options.placements:
            with options.placements.open("w", encoding="utf-8", newline="") as out:
                write_placements(nodes, lists[0][1], out)
            return
    except OSError as error:
        raise SystemExit(f"{error.filename}: {error.strerror}.") from None
    print("| Pod list | gpuyard | Its seeds at 130% | FGD | Best fit | CPU s a seed |")
    print("|---|---|---|---|---|---|")
    for name, pods in lists:
        for change in options.change or ["none"]:
            label = name if change == "none" else f"{name}, {change}"
            try:
                changed = protocol.changed(pods, change)
            except ValueError as error:
                raise SystemExit(f"{label}: {error}.") from None
            print_row(label, nodes, changed, options.seeds)


if __name__ == "__main__":
    main()
