"""Who held which GPU with whom, and how much of it, in thousandths."""

from collections.abc import Iterator

from benchmarks.chaos import workload
from benchmarks.chaos.evidence import Evidence, grouped
from benchmarks.chaos.ledger import Run
from scheduler.gpu_shares import WHOLE_GPU, as_gpus


def violations(evidence: Evidence) -> dict[str, list[str]]:
    in_company, overfull, mixed, forbidden = [], [], [], []
    for gpu, runs in company(evidence):
        shares = [evidence.shape_of(run).share for run in runs]
        teams = {workload.TEAM_OF[evidence.specs[run.name].user] for run in runs}
        sharing = workload.SHARING[runs[0].node]
        said = f"{gpu} on {runs[0].node} served {' and '.join(map(str, runs))}: {shares}"
        if WHOLE_GPU in shares:
            in_company += [said] * (len(runs) > 1)
        elif sum(shares) > WHOLE_GPU:
            overfull.append(said)
        elif sharing == "never":
            forbidden.append(said)
        elif sharing == "team" and len(teams) > 1:
            mixed.append(said)
    return {
        "whole jobs with company": in_company,
        "cards over a whole": overfull,
        "two teams on a card": mixed,
        "shares where none may be": forbidden,
        "caps exceeded": [
            f"{holder} held {as_gpus(most)} GPUs, over a cap of {as_gpus(cap)}"
            for holder, (most, cap) in peaks(evidence).items()
            if most > cap
        ],
    }


def company(evidence: Evidence) -> Iterator[tuple[str, list[Run]]]:
    """All who were on a GPU, each time that one more came."""
    for gpu, runs in grouped(evidence.runs, lambda run: run.gpus).items():
        present: list[Run] = []
        for run in sorted(runs, key=lambda run: run.first):
            present = [*(other for other in present if other.last > run.first), run]
            yield gpu, present


def peaks(evidence: Evidence) -> dict[str, tuple[int, int]]:
    """The most that each capped user and team held at once, and the cap."""
    found = {}
    for holder, cap in (workload.USER_CAPS | workload.TEAM_CAPS).items():
        changes = []
        for run in evidence.runs:
            user, amount = (
                evidence.specs[run.name].user,
                len(run.gpus) * evidence.shape_of(run).share,
            )
            if holder in (user, workload.TEAM_OF[user]):
                changes += [(run.first, amount), (run.last + 1, -amount)]
        held = most = 0
        for _, change in sorted(changes):
            held += change
            most = max(most, held)
        found[holder] = most, cap * WHOLE_GPU
    return found
