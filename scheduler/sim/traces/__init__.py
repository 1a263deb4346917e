"""Read a trace in any of the known formats, which is recognised from its content."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from zoneinfo import ZoneInfo

from scheduler.sim.model import Trace, TraceJob
from scheduler.sim.traces import alibaba, gavel, helios, history, philly, recorded, sacct
from scheduler.sim.traces.gavel import read_speeds
from scheduler.sim.traces.table import MAX_BYTES, Table, TraceError, column_key, decode
from scheduler.sim.traces.teams import read_teams, with_teams
from scheduler.speeds import Speeds
from scheduler.text_files import lines_of, openings

__all__ = [
    "MAX_BYTES",
    "TraceError",
    "read",
    "read_sacct",
    "read_speeds",
    "read_teams",
    "read_tenants",
    "with_teams",
]

NO_ZONE = (
    "The times in this file name no zone, so a run or a wait across a change of the clocks may "
    "be an hour off. Give --time-zone, such as Europe/Berlin."
)
WITH_HEADERS = (
    (history.recognises, history.records),
    (helios.recognises, helios.records),  # before sacct, which also has a JobID
    (sacct.recognises, sacct.records),
    (philly.recognises, philly.records),
    (alibaba.recognises, alibaba.records),
)


def read(
    data: bytes,
    gpu_types: Iterable[str],
    speeds: Mapping[str, Speeds] | None = None,
    zone: ZoneInfo | None = None,
    warn: Callable[[str], None] = lambda _: None,
) -> Trace:
    """Read a trace, for a cluster with these GPU types.

    Jobs that cannot be replayed are counted.
    """
    lines, types = lines_of(decode(data)), frozenset(gpu_types)
    for index, delimiter, cells in openings(lines):
        table = Table(lines, delimiter, tuple(map(column_key, cells)), index + 1, zone)
        for recognises, records in WITH_HEADERS:
            if recognises(table):
                found = list(records(table, types))
                if any(record and record.lacks_zone for record in found):
                    warn(NO_ZONE)
                return _trace(recorded.as_jobs(filter(None, found), types), len(found))
    for index, delimiter, cells in openings(lines):
        if columns := gavel.columns_of(cells):
            titled = all(gavel.is_title(line, delimiter) for line in lines[:index])
            jobs = list(
                gavel.jobs(Table(lines, delimiter, columns, index if titled else 0), speeds)
            )
            return _trace(list(filter(None, jobs)), len(jobs))
    if not any(map(str.strip, lines)):
        raise TraceError("the file is empty")
    raise TraceError(
        "line 1: not a known format. Expected a Gavel trace (7 or 10 columns), or with its "
        "header: Helios's, Philly's or Alibaba's CSV, the output of `sacct -P`, or the portal's "
        "usage.csv"
    )


def read_sacct(data: bytes, zone: ZoneInfo | None = None) -> list[recorded.Record | None]:
    """Slurm's jobs with their real waits, running ones included. None is a job without GPUs."""
    lines = lines_of(decode(data))
    for index, delimiter, cells in openings(lines):
        table = Table(lines, delimiter, tuple(map(column_key, cells)), index + 1, zone)
        if sacct.recognises(table):
            table.require("Start")
            return list(sacct.records(table, None, with_running=True))
    raise TraceError("line 1: expected the output of `sacct -P`, with its header")


def read_tenants(data: bytes) -> dict[str, int] | None:
    """How many nodes each tenant has, if this is such a list."""
    lines = lines_of(decode(data))
    for index, delimiter, cells in openings(lines):
        table = Table(lines, delimiter, tuple(map(column_key, cells)), index + 1)
        if helios.lists_nodes(table):
            return helios.nodes(table)
    return None


def _trace(jobs: Sequence[TraceJob], listed: int) -> Trace:
    """Number the jobs in order of arrival, and move the first to time 0."""
    if not listed:
        raise TraceError("the file has a header but no jobs")
    ordered = sorted(jobs, key=lambda job: job.arrival_s)
    numbered = (
        replace(job, id=number, arrival_s=job.arrival_s - ordered[0].arrival_s)
        for number, job in enumerate(ordered, 1)
    )
    return Trace(tuple(numbered), skipped=listed - len(jobs))
