"""The value of each option, typed. A reader raises ValueError, and may warn on its directive."""

import math
import re
import signal
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

from django.conf import settings
from django.utils import timezone

from agents.protocol.slurm_syntax import hostlist
from gpuyard import units
from gpuyard.environment import LIMITS
from portal.jobs.sbatch import options
from portal.jobs.sbatch.script import Directive

_N = "([0-9]{1,9})"
WHEN = {
    "after": "started",
    "afterany": "ended",
    "afterok": "succeeded",
    "afternotok": "failed",
    "aftercorr": "task_succeeded",
}
_MAIL = {
    "BEGIN": ["started"],
    "END": ["ended", "failed"],
    "FAIL": ["failed"],
    "REQUEUE": ["preempted"],
    "ALL": ["started", "ended", "failed", "preempted"],
    "INVALID_DEPEND": ["failed"],
    "TIME_LIMIT": ["failed"],
    "NONE": [],
}


class Gpus(NamedTuple):
    number: int
    type: str = ""


class Gres(NamedTuple):
    gpus: Gpus | None
    others: list[str]
    written: list[str]  # each of the others, with its count
    share: int = 0  # thousandths of its one GPU, if it asks for a part
    shards: int = 0


class Link(NamedTuple):
    when: str
    job: int
    task: int | None
    delay_s: int


class Dependency(NamedTuple):
    links: list[Link]
    needs_any: bool
    singleton: bool


def _positive(text: str, _: Directive) -> int:
    if not re.fullmatch(_N, text) or not int(text):
        raise ValueError("Give a whole number from 1.")
    return int(text)


def _nodes(text: str, directive: Directive) -> int:
    low, dash, high = text.partition("-")
    least = _positive(low, directive)
    if dash and _positive(high, directive) < least:
        raise ValueError("The range runs backwards.")
    if dash and int(high) > least:
        directive.warn(f"Of a range of nodes, the job gets the low end: {least}.")
    return least


def _time(text: str, directive: Directive) -> int | None:
    if text.lower() in ("unlimited", "infinite", "-1"):
        return None
    if not (found := re.fullmatch(rf"(?:{_N}-)?{_N}(?::{_N})?(?::{_N})?", text)):
        with suppress(ValueError):
            return units.parse_duration(text) or None
        raise ValueError("Write minutes, H:MM:SS or D-HH:MM:SS, or a time with units such as 2h.")
    days, *parts = found.groups()
    sizes = (3600, 60, 1) if days or parts[2] else (60, 1, 0)
    seconds = int(days or 0) * 86400 + sum(
        int(part or 0) * size for part, size in zip(parts, sizes, strict=True)
    )
    if parts[1] and not (days or parts[2]):
        directive.warn("As in Slurm, two numbers are minutes and seconds, not hours and minutes.")
    if seconds % 60:
        directive.warn("As in Slurm, the limit is rounded up to a whole minute.")
    return math.ceil(seconds / 60) * 60 or None


def _memory(text: str, _: Directive) -> int:
    if found := re.fullmatch(r"([0-9]{1,12})(kb?)?", text.lower()):
        return math.ceil(int(found[1]) / 1024) if found[2] else int(found[1])
    return units.parse_memory(text)


def read_gpus(text: str, _: Directive) -> Gpus:
    found = re.fullmatch(r"(?:gpu:)?(?:([^\s:,]+):)?([0-9]{1,6})|([a-z][^\s:,]*)", text.lower())
    if not found:
        raise ValueError("Write a count, or one type and a count, such as a100:4.")
    return Gpus(1, found[3]) if found[3] else Gpus(int(found[2]), found[1] or "")


def _gres(text: str, directive: Directive) -> Gres:
    parts = [part.removeprefix("gres/").partition(":") for part in text.lower().split(",")]
    gpus = [read_gpus(rest or "1", directive) for name, _, rest in parts if name == "gpu"]
    if len(gpus) > 1:
        raise ValueError("A job has GPUs of one kind. For either type, use -C 'a100|v100'.")
    others = [name for name, _, _ in parts if name not in ("gpu", "none")]
    written = [
        part for part, (name, _, _) in zip(text.split(","), parts, strict=True) if name in others
    ]
    return Gres(gpus[0] if gpus else None, others, written)


def parse_array(text: str) -> dict[str, Any]:
    return units.parse_array(text, settings.MAX_SWEEP_TASKS)


def parse_dependency(text: str) -> Dependency:
    links, singleton = [], False
    for part in filter(None, re.split("[,?]", "".join(text.lower().split()))):
        kind, *jobs = ["afterany", *part.split(":")] if part[0].isdigit() else part.split(":")
        if part == "singleton":
            singleton = True
            continue
        if kind not in WHEN or not jobs:
            raise ValueError(f"Write KIND:JOB with one of {', '.join(WHEN)}; or singleton.")
        links += [_link(WHEN[kind], job) for job in jobs]
    if singleton and "?" in text:
        raise ValueError("singleton cannot be one of several alternatives.")
    return Dependency(links, "?" in text, singleton)


def _link(when: str, job: str) -> Link:
    if not (found := re.fullmatch(rf"([0-9]{{1,18}})(?:_(?:{_N}|\*))?(?:\+([0-9]{{1,6}}))?", job)):
        why = " Variables are not expanded in directives: pass -d to sbatch." * ("$" in job)
        raise ValueError(f"{job[:40]!r} is not a job's id.{why}")
    return Link(when, int(found[1]), int(found[2]) if found[2] else None, int(found[3] or 0) * 60)


def _dependency(text: str, directive: Directive) -> Dependency:
    if "?" in text and "," in text:
        directive.warn("As in Slurm, with one ? among them any one of the conditions is enough.")
    return parse_dependency(text)


def _signal(text: str, _: Directive) -> dict[str, Any]:
    if not (found := re.fullmatch(r"(?:([RB]{1,2}):)?(\w{1,12})(?:@([0-9]{1,5}))?", text.upper())):
        raise ValueError("Write [B:]NAME[@SECONDS], such as B:USR1@90.")
    names = {str(int(known)): known.name for known in signal.Signals}
    return {
        "signal": names.get(found[2], found[2]),
        "signal_lead_s": max(int(found[3] or 60), 1),
        "signal_target": "main" if "B" in (found[1] or "") else "handlers",
    }


def _begin(text: str, directive: Directive) -> datetime:
    if found := re.fullmatch(rf"now(?:\+{_N}(?:(second|minute|hour|day|week)s?)?)?", text.lower()):
        with suppress(OverflowError):
            return timezone.now() + timedelta(**{f"{found[2] or 'second'}s": int(found[1] or 0)})
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise ValueError("Write now+2hours, or a date such as 2030-01-31T18:00+01:00.") from None
    if moment.tzinfo is None:
        directive.warn("A time without an offset is taken as UTC.")
    return moment.replace(tzinfo=moment.tzinfo or UTC)


def _mail(text: str, directive: Directive) -> list[str]:
    kinds = text.upper().split(",")
    for kind in kinds:
        if re.fullmatch(r"TIME_LIMIT_[589]0|STAGE_OUT|ARRAY_TASKS", kind):
            directive.warn(f"No mail is sent for {kind}.")
        elif kind not in _MAIL:
            raise ValueError(f"Choose among {', '.join(_MAIL)}.")
    return list(dict.fromkeys(event for kind in kinds for event in _MAIL.get(kind, ())))


def _literal(text: str, directive: Directive) -> str:
    if directive.line and ("$" in text or text.startswith("~")):
        directive.warn("As in Slurm, ~ and variables are not expanded in directives.")
    if text.startswith("="):
        directive.warn("As in Slurm, the = after a short option is part of the value.")
    if len(text) > 1024:
        raise ValueError("It is longer than 1,024 characters.")
    return text


def _hosts(text: str, _: Directive) -> list[str]:
    try:
        return hostlist.expand(text)
    except ValueError as error:
        raise ValueError(f"Cannot read the list of nodes: {error}.") from None


def _nice(text: str, _: Directive) -> int:
    if not re.fullmatch(r"-?[0-9]{1,10}", text or "100"):
        raise ValueError("Give a whole number.")
    return int(text or 100)


def _limit_names(text: str, _: Directive) -> tuple[str, ...]:
    names = [name.removeprefix("RLIMIT_") for name in (text or "ALL").upper().split(",")]
    if not set(names) <= {"ALL", "NONE", *LIMITS}:
        raise ValueError(f"Choose ALL, NONE, or some of {', '.join(LIMITS)}.")
    return LIMITS if "ALL" in names else tuple(name for name in names if name != "NONE")


def _login_mode(text: str, directive: Directive) -> bool:
    if not re.fullmatch(r"[0-9]*[LS]?", text, re.IGNORECASE):
        raise ValueError("It takes a number of seconds, and then L or S.")
    if text.upper().endswith("S"):
        directive.warn("The mode S is read as L: a login's profile is read.")
    return True


def _one_of(*choices: str) -> Callable[[str, Directive], str]:
    def choose(text: str, _: Directive) -> str:
        if text.lower() not in choices:
            raise ValueError(f"Choose one of {', '.join(filter(None, choices))}.")
        return text.lower()

    return choose


_COUNTS = "cpus-per-gpu cpus-per-task mincpus ntasks ntasks-per-gpu ntasks-per-node"
READERS: dict[str, Callable[[str, Directive], Any]] = {
    **dict.fromkeys(_COUNTS.split(), _positive),
    **dict.fromkeys(("mem", "mem-per-cpu", "mem-per-gpu"), _memory),
    **dict.fromkeys(("gpus", "gpus-per-node", "gpus-per-task"), read_gpus),
    **dict.fromkeys(("account", "chdir", "constraint", "partition"), _literal),
    **dict.fromkeys(("error", "input", "job-name", "output"), _literal),
    **dict.fromkeys(("exclude", "nodelist"), _hosts),
    "array": lambda text, _: parse_array(text),
    "begin": _begin,
    "dependency": _dependency,
    "exclusive": _one_of("", "user", "mcs"),
    "export": lambda text, _: text,
    **dict.fromkeys(("distribution", "gpu-bind", *options.FOR_CONTAINERS), lambda text, _: text),
    **dict.fromkeys(("ignore-pbs", "overcommit"), lambda *_: True),
    "get-user-env": _login_mode,
    "gres": _gres,
    "propagate": _limit_names,
    "hold": lambda *_: True,
    "mail-type": _mail,
    "nice": _nice,
    "no-requeue": lambda *_: False,
    "nodes": _nodes,
    "open-mode": _one_of("append", "truncate"),
    "requeue": lambda *_: True,
    "signal": _signal,
    "time": _time,
}
