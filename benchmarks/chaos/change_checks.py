"""Whether holds and edits were kept, going by the order of the ledger's lines."""

from collections.abc import Iterator, Sequence

from benchmarks.chaos import workload
from benchmarks.chaos.evidence import Evidence, grouped
from benchmarks.chaos.ledger import Note, Run
from scheduler.gpu_shares import WHOLE_GPU, memory_of


def violations(evidence: Evidence) -> dict[str, list[str]]:
    return {
        "held jobs that started": [
            f"{run} ran while it was held"
            for run in evidence.runs
            if _ran_while_held(run, evidence.notes.get(run.name, ()))
        ],
        "jobs that ran other than as edited": list(_not_as_edited(evidence)),
    }


def _ran_while_held(run: Run, notes: Sequence[Note]) -> bool:
    """Only a waiting job can be held, so no worker of it may even be alive by then."""
    holds = [note for note in notes if note.event in ("held", "releasing")]
    before = [note.event for note in holds if note.at < run.first]
    return before[-1:] == ["held"] or any(
        note.event == "held" and run.first < note.at < run.last for note in holds
    )


def _not_as_edited(evidence: Evidence) -> Iterator[str]:
    for runs in grouped(evidence.runs, lambda run: [(run.job, run.attempt)]).values():
        if len({run.edition for run in runs}) > 1:
            yield f"{runs[0]} and its peers ran as different editions"
    for run in evidence.runs:
        allowed = _editions_allowed(run, evidence.notes.get(run.name, ()))
        if run.edition not in allowed:
            yield f"{run} ran as edition {run.edition}, not as one of {sorted(allowed)}"
        elif not _has_its_shape(run, shape := evidence.shape_of(run)):
            yield f"{run} got {run.gpus} and {run.gpu_memory_mib} MiB, for {shape}"


def _editions_allowed(run: Run, notes: Sequence[Note]) -> set[int]:
    """The last one acknowledged while it lived or before, and any later one with no answer yet."""
    last = max((n.edition for n in notes if n.event == "edited" and n.at < run.last), default=0)
    sent = {n.edition for n in notes if n.event == "editing" and n.at < run.first}
    refused = {n.edition for n in notes if n.event == "refused"}
    return {edition for edition in {0, *sent} - refused if edition >= last}


def _has_its_shape(run: Run, shape: workload.Shape) -> bool:
    is_whole = shape.share == WHOLE_GPU
    memory_mib = 0 if is_whole else memory_of(shape.share, workload.CARD_GIB << 10)
    got = len(run.gpus) * shape.nodes, run.gpu_memory_mib
    return got == (shape.gpus, memory_mib) and run.rank < shape.nodes
