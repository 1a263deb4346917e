"""Read what Slurm's commands print. Pure.

Names, comments and reasons may hold any character, line breaks included. So fields are parted by a
random word that is new at each poll.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from agents.protocol.slurm import Partition, Share
from agents.protocol.slurm_syntax.hostlist import expand
from agents.slurm_bridge import versions
from agents.slurm_bridge.versions import Gpus

_TOKEN = re.compile(r"gpuyard[-:]([0-9a-f]{32})")
_RECORD = re.compile(r"^JobId=(\d{1,10}) (?=(?:\w+=\S+ ){0,9}JobName=)", re.MULTILINE)
_SHARE = re.compile(r"\sNodes=(\S+) CPU_IDs=(\S*) Mem=(\d+) GRES=(\S*)")


@dataclass(frozen=True)
class NodeRow:
    name: str
    address: str
    state: str
    cpus: int
    used_cpus: int
    memory_mib: int
    used_memory_mib: int
    gpus: tuple[Gpus, ...]
    used_gpus: tuple[int, ...]
    partitions: tuple[str, ...]
    features: tuple[str, ...]
    reason: str
    gpu_parts: dict[str, int] = field(default_factory=dict)  # as in SlurmNode


@dataclass(frozen=True)
class JobRow:
    id: int
    uid: int
    state: str
    key: str = ""  # our token, if it carries one
    shown_id: str = ""  # such as 12_3 for an array's task
    account: str = ""
    name: str = ""
    reason: str = ""
    nodes: str = ""
    exit_code: int = 0  # 128 + N for a signal
    restarts: int = 0
    submitted_at: int = 0  # a requeue moves it
    started_at: int = 0
    ended_at: int = 0

    @property
    def is_over(self) -> bool:
        return self.state in versions.OVER

    @property
    def is_waiting(self) -> bool:
        return self.state in versions.WAITING

    @property
    def holds(self) -> bool:
        return bool(self.nodes) and not (self.is_over or self.is_waiting)


def layout(fields: Sequence[str], mark: str) -> str:
    """For --Format. With no width, nothing is cut or padded."""
    return ",".join(f"{name}:{mark}" for name in fields)


def nodes(text: str, mark: str) -> dict[str, NodeRow]:
    """sinfo prints a node once for each of its partitions."""
    found: dict[str, NodeRow] = {}
    for row in _rows(text, mark, versions.NODE_FIELDS):
        name, partition = row["NodeList"], row["PartitionName"]
        if known := found.get(name):
            found[name] = replace(known, partitions=(*known.partitions, partition))
            continue
        used_cpus, *_, cpus = map(_number, row["CPUsState"].split("/"))
        found[name] = NodeRow(
            name=name,
            address=row["NodeAddr"],
            state=row["StateComplete"].lower(),
            cpus=cpus,
            used_cpus=used_cpus,
            memory_mib=_number(row["Memory"]),
            used_memory_mib=_number(row["AllocMem"]),
            gpus=tuple(versions.gpus(row["Gres"])),
            used_gpus=_indices(row["GresUsed"]),
            partitions=(partition,),
            features=tuple(filter(None, _or_empty(row["Features"]).split(","))),
            reason=_or_empty(row["Reason"]),
            gpu_parts=_gpu_parts(row["Gres"]),
        )
    return found


def jobs(text: str, mark: str) -> list[JobRow]:
    return [
        JobRow(
            id=_number(row["JobID"]),
            uid=_number(row["UserID"]),
            state=row["State"],
            key=_key(f"{row['Command']} {row['Comment']}"),
            shown_id=row["JobArrayID"],
            account=row["UserName"],
            name=row["Name"],
            reason=_or_empty(row["Reason"]),
            nodes=row["NodeList"],
            exit_code=versions.exit_code(row["exit_code"]),
            restarts=_number(row["RestartCnt"]),
            submitted_at=_number(row["SubmitTime"]),
            started_at=_number(row["StartTime"]),
            ended_at=_number(row["EndTime"]),
        )
        for row in _rows(text, mark, versions.JOB_FIELDS)
    ]


def ended_jobs(text: str, mark: str) -> list[JobRow]:
    """From sacct --parsable."""
    rows = (
        JobRow(
            id=_number(row["JobIDRaw"]),
            uid=_number(row["UID"]),
            state=row["State"].partition(" ")[0],  # CANCELLED by 1000
            key=_key(row["SubmitLine"]),
            nodes=row["NodeList"],
            exit_code=versions.exit_code(row["ExitCode"]),
            started_at=_number(row["Start"]),
            ended_at=_number(row["End"]),
        )
        for row in _rows(text, mark, versions.ENDED_JOB_FIELDS)
    )
    return [row for row in rows if row.is_over]


def shares(text: str, names: Iterable[str] = ()) -> dict[int, dict[str, Share]]:
    """By job and node, from `scontrol --details --oneliner show job`.

    That has no safe separator, so the jobs' `names` are taken out first. Other texts could still
    pose as a job, so an id that occurs twice is left out.
    """
    for name in sorted({name for name in names if "=" in name}, key=len, reverse=True):
        text = text.replace(f" JobName={name} ", " JobName= ")
    _, *pieces = _RECORD.split(text)
    times = Counter(pieces[::2])
    found: dict[int, dict[str, Share]] = {}
    for number, record in zip(pieces[::2], pieces[1::2]):
        for hosts, cpus, memory_mib, gres in _SHARE.findall(record) if times[number] == 1 else ():
            with suppress(ValueError):
                for node in expand(hosts):
                    size = {
                        "cpus": len(versions.numbers(cpus[:2000])),
                        "memory_mib": int(memory_mib),
                        "parts": min(sum(kind.number for kind in _parts(gres)), 2**31 - 1),
                    }
                    share = Share(node=node, gpus=_indices(gres), **size)
                    found.setdefault(int(number), {}).setdefault(node, share)
    return found


def partitions(text: str) -> tuple[Partition, ...]:
    """From `scontrol --oneliner show partition`."""
    rows = (dict(re.findall(r"(\S+?)=(\S*)", line)) for line in text.splitlines())
    return tuple(
        Partition(
            name=row["PartitionName"],
            longest_s=_seconds(row.get("MaxTime", "")),
            is_default=row.get("Default") == "YES",
            is_restricted=row.get("RootOnly") == "YES"
            or row.get("ReqResv") == "YES"
            or any(row.get(f"Allow{who}", "ALL") != "ALL" for who in ("Groups", "Accounts")),
        )
        for row in rows
        if "PartitionName" in row
    )


def settings(text: str) -> dict[str, str]:
    """From `scontrol show config`."""
    return dict(re.findall(r"^(\w+) += (.*)$", text, re.MULTILINE))


def _rows(text: str, mark: str, fields: Sequence[str]) -> Iterator[dict[str, str]]:
    *values, rest = text.split(mark)
    if len(values) % len(fields) or rest.strip():
        raise ValueError(f"it does not have the fields {', '.join(fields)}")
    for at in range(0, len(values), len(fields)):
        first, *others = values[at : at + len(fields)]
        yield dict(zip(fields, [first.strip(), *others]))


def _indices(gres: str) -> tuple[int, ...]:
    """Of the GPUs that are in use, whole or in part."""
    kinds = [*versions.gpus(gres[:2000]), *_parts(gres)]
    return tuple(sorted({n for kind in kinds for n in kind.indices[:256]}))


def _parts(gres: str) -> list[Gpus]:
    return [kind for name in versions.GPU_PARTS for kind in versions.gpus(gres[:2000], name)]


def _gpu_parts(gres: str) -> dict[str, int]:
    """Slurm tells only the totals of each type, and spreads them evenly unless told otherwise."""
    cards, found = _totals(versions.gpus(gres)), {}
    for name in versions.GPU_PARTS if sum(cards.values()) else ():
        if parts := _totals(versions.gpus(gres, name)):
            each, rest = divmod(sum(parts.values()), sum(cards.values()))
            is_even = "" in parts or parts == {kind: n * each for kind, n in cards.items()}
            found[name] = each if is_even and not rest and each < 2**31 else 0
    return found


def _totals(kinds: Iterable[Gpus]) -> Counter[str]:
    return sum((Counter({kind.type: kind.number}) for kind in kinds), Counter())


def _key(text: str) -> str:
    return found[1] if (found := _TOKEN.search(text)) else ""


def _number(text: str) -> int:
    """0 for N/A and its kin."""
    return int(found[0]) if (found := re.match(r"\d+", text)) else 0


def _or_empty(text: str) -> str:
    return "" if text.lower() in ("none", "(null)") else text


def _seconds(text: str) -> int | None:
    if not (found := re.fullmatch(r"(?:(\d+)-)?(\d+):(\d+):(\d+)", text)):
        return None
    days, hours, minutes, seconds = (int(part or 0) for part in found.groups())
    return min(((days * 24 + hours) * 60 + minutes) * 60 + seconds, 2**31 - 1)
