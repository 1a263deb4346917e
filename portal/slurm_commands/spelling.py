"""Times, sizes and lists as Slurm writes and reads them."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import datetime, time, timedelta
from itertools import groupby

from django.conf import settings
from django.utils import timezone

from portal.cluster.models import Node
from portal.jobs import shards
from portal.slurm_commands.call import CommandError, Shell

NULL = "(null)"
_NAMED_HOURS = {"today": 0, "midnight": 0, "noon": 12, "fika": 15, "teatime": 16}
_DATES = ("%Y-%m-%d", "%m/%d/%y", "%m.%d.%y", "%m%d%y", "%m/%d", "%m.%d", "%m%d")
_TIMES = ("%H:%M:%S", "%H:%M", "%I:%M:%S%p", "%I:%M%p", "%I%p", "%H")


def clock(seconds: float) -> str:
    """As squeue: 0:05, 1:30:00 or 2-00:00:00."""
    text = full_clock(seconds)
    return text if "-" in text else text.removeprefix("00:").removeprefix("0")


def full_clock(seconds: float) -> str:
    minutes, second = divmod(max(int(seconds), 0), 60)
    hours, minute = divmod(minutes, 60)
    days, hour = divmod(hours, 24)
    return f"{f'{days}-' if days else ''}{hour:02}:{minute:02}:{second:02}"


def moment(shell: Shell, at: datetime | None, missing: str = "Unknown") -> str:
    if at is None:
        return missing
    pattern = shell.env.get("SLURM_TIME_FORMAT", "")[:64]
    if "%" not in pattern or re.search("%[^a-zA-Z%]?[0-9]", pattern):
        pattern = "%Y-%m-%dT%H:%M:%S"
    # strftime would work out %s in the portal's own zone.
    return at.astimezone(shell.zone).strftime(pattern.replace("%s", str(int(at.timestamp()))))


def banner(shell: Shell) -> str:
    """The line with which long listings begin."""
    return f"{timezone.now().astimezone(shell.zone):%a %b %d %H:%M:%S %Y}"


def read_moment(shell: Shell, text: str) -> datetime:
    now, word = timezone.now().astimezone(shell.zone), text.lower().replace(" ", "t")
    with suppress(OverflowError):
        if found := re.fullmatch(r"now(?:([+-][0-9]{1,9})([a-z]*))?", word):
            units = ("seconds", "minutes", "hours", "days", "weeks")
            if unit := next((each for each in units if each.startswith(found[2] or "")), None):
                return now + timedelta(**{unit: int(found[1] or 0)})
    midnight = datetime.combine(now, time(), shell.zone)
    if word == "tomorrow" or word in _NAMED_HOURS:
        return midnight + timedelta(hours=_NAMED_HOURS.get(word, 24))
    both = (f"{day}{between}{hour}" for day in _DATES for between in "t-" for hour in _TIMES)
    for pattern in (*_DATES, *_TIMES[:-1], *both):
        # What the text leaves out is today's.
        rest = "" if "%y" in pattern.lower() else " %Y" if "%m" in pattern else " %Y-%m-%d"
        with suppress(ValueError):
            read = datetime.strptime(word + now.strftime(rest), pattern + rest)  # noqa: DTZ007
            if 1970 <= read.year < 9999:
                return read.replace(tzinfo=shell.zone)
    raise CommandError(f"Invalid time specification: {text}", bare=True)


def memory(mib: int, unit: str = "") -> str:
    """In the largest unit that divides it, unless one is named."""
    sizes = {"P": 1 << 30, "T": 1 << 20, "G": 1 << 10, "M": 1, "K": 1 / 1024}
    unit = unit or next(name for name, size in sizes.items() if mib % size == 0)
    return f"{mib / sizes[unit]:.2f}".removesuffix(".00") + unit if mib else "0"


def ranges(numbers: Iterable[int]) -> str:
    """Such as 1-3,7."""
    runs = groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0])
    spans = ([number for _, number in run] for _, run in runs)
    return ",".join(f"{span[0]}-{span[-1]}" if span[1:] else str(span[0]) for span in spans)


def gpu_resources(gpus: Counter[str], name: str = "gpu") -> dict[str, int]:
    """From counts by type, in which "" is any type."""
    typed = {f"gres/{name}:{kind}": count for kind, count in gpus.items() if kind}
    return {f"gres/{name}": gpus.total(), **typed} if gpus.total() else {}


def in_shards(share: int, node: Node | None = None) -> int:
    """Rounded up. A real Slurm's node has its own number."""
    return shards.needed_for(share, (shards.on(node) if node else 0) or settings.SHARDS_PER_GPU)


def pairs(values: Mapping[str, object]) -> str:
    return ",".join(f"{name}={value}" for name, value in values.items())
