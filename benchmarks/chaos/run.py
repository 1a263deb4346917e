"""One run: start a site, submit through the faults, let it settle, and gather the evidence."""

import json
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from itertools import count, groupby
from pathlib import Path
from typing import Any

import httpx
import psutil

from benchmarks.chaos import checks, gpu_checks, ledger, workload
from benchmarks.chaos.evidence import Ending, Evidence
from benchmarks.chaos.faults import Faults
from benchmarks.chaos.ledger import Ledger
from benchmarks.chaos.stack import Stack, processes_of
from benchmarks.chaos.upgrade import Upgrade
from benchmarks.chaos.users import Users
from scheduler.gpu_shares import as_gpus

UNENDED = ("queued", "starting", "running", "stopping")
BACKLOG = 80  # of unended jobs, so that submissions go on through the whole run
LOOK_EVERY = 10  # submissions
STUCK_AFTER_S = 200  # with no new start in the ledger


@dataclass(frozen=True)
class Result:
    violations: dict[str, list[str]]
    faults: Counter[str]
    figures: dict[str, object]


def run(
    folder: Path, jobs: int, seed: int, submit_for_s: float = float("inf"), release: str = ""
) -> Result:
    """Every account must be able to reach the folder. Each process's output stays in it.

    With a `release`, that commit runs the first jobs, and is upgraded to this working tree.
    """
    book, specs = Ledger(folder / "ledger"), workload.specs(jobs, seed, upgrades=bool(release))
    calm, given_up = threading.Event(), threading.Event()
    with ExitStack() as cleanup:
        stack = Stack(folder, cleanup, GPUYARD_LOG_CAP_MIB=str(workload.LOG_CAP_BYTES >> 20))
        stack.mount_disks(jobs)
        cutter = stack.relay_ticks()
        stack.start(release=release)
        users = cleanup.enter_context(closing(Users(stack, book, given_up)))
        threads = cleanup.enter_context(ThreadPoolExecutor())
        cleanup.callback(given_up.set)
        cleanup.callback(calm.set)
        began, upgrade = time.monotonic(), Upgrade(stack, book)
        faults = Faults(stack, seed, book.starts, upgrade)
        raging = threads.submit(faults.rage, calm)
        until = began + submit_for_s
        submitting = threads.submit(_submit, users, specs, until, upgrade, given_up)
        watch = partial(_while_jobs_start, book, [raging, submitting])
        watch(until=lambda: submitting.done() and faults.rounds > 0 and upgrade.is_over)
        calm.set()
        raging.result()
        watch(until=lambda: submitting.done() and not users.count(UNENDED))
        figures: dict[str, object] = {"seconds": round(time.monotonic() - began)}
        evidence = _evidence(folder, specs, users)
        violations = checks.violations(evidence) | {
            "submissions never answered": [] if submitting.done() else ["it got stuck"],
            "requests refused for no reason": users.refusals + users.failed_errands(),
            "answers of 500": users.errors,
            "programs that died by themselves": stack.parts.crashes,
        }
        if any(violations.values()):
            stack.copy_disks(folder / "disks")
        figures |= _figures(evidence) | {
            "requests repeated": users.repeats,
            "starts refused, with no database": len(stack.parts.refused_starts),
            "ticks cut": dict(cutter.landed),
            "upgraded under load": upgrade.done,
            "load average, and cores": (round(os.getloadavg()[1], 1), os.cpu_count()),
        }
        return Result(violations, faults.counts, figures)


def _submit(
    users: Users,
    specs: list[workload.JobSpec],
    until: float,
    upgrade: Upgrade,
    given_up: threading.Event,
) -> None:
    first_new = next((spec for spec in specs if spec.is_new_to_the_release), None)
    requests = groupby(specs, lambda spec: spec.name if spec.batch is None else spec.batch)
    for number, together in enumerate(list(group) for _, group in requests):
        while number % LOOK_EVERY == 0 and users.count(UNENDED) > BACKLOG:
            time.sleep(0.5)
        if time.monotonic() > until and upgrade.is_over:
            return
        if together[0] is first_new:
            while not upgrade.has_a_new_agent and not given_up.wait(0.3):
                pass
            users.allow_sharing()
        users.submit(together)


def _while_jobs_start(book: Ledger, work: list[Future[None]], until: Callable[[], bool]) -> None:
    """A site that is stuck is judged as it stands."""
    starts, since = book.starts(), time.monotonic()
    while not until() and time.monotonic() - since < STUCK_AFTER_S:
        time.sleep(0.5)
        if book.starts() > starts:
            starts, since = book.starts(), time.monotonic()
        for ended in filter(Future.done, work):
            ended.result()


def _evidence(folder: Path, specs: list[workload.JobSpec], users: Users) -> Evidence:
    lines, jobs = (folder / "ledger").read_text(), list(_jobs(users))
    (folder / "jobs.jsonl").write_text("".join(f"{json.dumps(job)}\n" for job in jobs))
    return Evidence(
        {spec.name: spec for spec in specs},
        dict(users.acknowledged),
        {job["id"]: _ending(job) for job in jobs},
        ledger.runs(lines),
        ledger.notes(lines),
        partial(_log_of, users),
        _left_over(folder),
    )


def _jobs(users: Users) -> Iterator[dict[str, Any]]:
    for number in count(1):
        page = users.ask("admin", "GET", "jobs/", params={"page": number}).json()
        yield from page["results"]
        if not page["next"]:
            return


def _ending(job: dict[str, Any]) -> Ending:
    outcomes = [attempt["outcome"] for attempt in job["attempts"]]
    lasted_s = [_lasted_s(attempt) for attempt in job["attempts"]]
    return Ending(job["name"], job["state"], job["exit_code"], outcomes, lasted_s)


def _lasted_s(attempt: dict[str, Any]) -> float:
    if not (attempt["started_at"] and attempt["ended_at"]):
        return 0
    start, end = (datetime.fromisoformat(attempt[key]) for key in ("started_at", "ended_at"))
    return round((end - start).total_seconds(), 3)


def _log_of(users: Users, run: ledger.Run) -> bytes:
    which = {"attempt": run.attempt, "worker": run.rank}
    with suppress(httpx.HTTPStatusError):
        return users.ask("admin", "GET", f"jobs/{run.job}/log/", params=which).content
    return b""


def _left_over(folder: Path) -> list[str]:
    psutil.wait_procs(processes_of(folder), timeout=5)  # a supervisor records the end, then leaves
    return [f"{p.pid}: {' '.join(p.info['cmdline'] or [])}" for p in processes_of(folder)]


def _figures(evidence: Evidence) -> dict[str, object]:
    """These show that the checks had something to judge."""
    endings = evidence.endings.values()
    written = (len(workload.output(r.job, r.attempt, r.rank, 1)) * r.lines for r in evidence.runs)
    events = Counter(note.event for notes in evidence.notes.values() for note in notes)
    company = [len(runs) for _, runs in gpu_checks.company(evidence)]
    return {
        "jobs acknowledged": len(evidence.acknowledged),
        "jobs": dict(Counter(ending.state for ending in endings)),
        "attempts": dict(Counter(outcome for ending in endings for outcome in ending.outcomes)),
        "workers in the ledger": len(evidence.runs),
        "MiB of output": sum(written) >> 20,
        "holds": events["held"],
        "edits, and those too late": (events["edited"], events["refused"]),
        "starts on a card in use": sum(size > 1 for size in company),
        "most jobs on a card": max(company, default=0),
        "most GPUs held, and the cap": {
            holder: tuple(map(as_gpus, peak)) for holder, peak in gpu_checks.peaks(evidence).items()
        },
    }
