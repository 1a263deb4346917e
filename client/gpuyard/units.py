"""Durations, sizes and counts as people type them. What is ambiguous is refused, not guessed."""

import math
import re
from typing import Any

_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_PART = re.compile(
    r"(\d{1,12}(?:\.\d+)?)\s*(d(?:ays?)?|h(?:ours?|rs?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?)\s*"
)
_CLOCK = re.compile(r"(?:(\d{1,6})-)?(\d{1,6}):(\d\d):(\d\d)")
_N = "([0-9]{1,9})"
_MEMORY = re.compile(r"(\d{1,12}(?:\.\d+)?)\s*([mgt])(?:i?b)?")


def parse_duration(text: str) -> int:
    """Seconds, from the likes of 90m, 1d 12h or 2-12:00:00."""
    cleaned = text.strip().lower()
    if clock := _CLOCK.fullmatch(cleaned):
        return sum(
            int(part or 0) * unit
            for part, unit in zip(clock.groups(), _SECONDS.values(), strict=True)
        )
    if not cleaned or len(cleaned) > 80 or _PART.sub("", cleaned):
        raise ValueError("Write a duration with units, such as 90m, 12h or 2d, or as HH:MM:SS.")
    return math.ceil(
        sum(float(number) * _SECONDS[unit[0]] for number, unit in _PART.findall(cleaned))
    )


def format_duration(seconds: float, parts: int = 4) -> str:
    """With at most `parts` neighbouring units, rounded down."""
    left = max(int(seconds), 0)
    found: list[tuple[int, str]] = []
    for unit, size in _SECONDS.items():
        number, left = divmod(left, size)
        if number or found:
            found.append((number, unit))
    return " ".join(f"{number}{unit}" for number, unit in found[:parts] if number) or "0s"


def format_roughly(seconds: float) -> str:
    """An estimate, in no finer units than it deserves."""
    step = 5 if seconds < 60 else 60
    return format_duration(max(round(seconds / step), 1) * step, parts=2)


def format_wait(seconds: float) -> str:
    return "any moment" if seconds < 5 else f"in about {format_roughly(seconds)}"


def format_range(shortest_s: float, longest_s: float) -> str:
    """Such as "in 20m to 3h". Empty if its ends read alike."""
    shortest, longest = format_roughly(shortest_s), format_roughly(longest_s)
    if shortest == longest:
        return ""
    return f"within {longest}" if shortest_s < 5 else f"in {shortest} to {longest}"


def parse_memory(text: str) -> int:
    """MiB. As in Slurm, G means GiB."""
    match = _MEMORY.fullmatch(text.strip().lower())
    if match is None:
        raise ValueError("Write a size with its unit, such as 512M, 32G or 1T.")
    return math.ceil(float(match[1]) * (1 << 10 * "mgt".index(match[2])))


def parse_counts(text: str) -> int | float | list[int]:
    """One count, several acceptable ones, or a share of one GPU."""
    if re.fullmatch(r"[0-9]{0,9}\.[0-9]{1,20}", text.strip()):
        return int(number) if (number := float(text)).is_integer() else number
    if re.fullmatch(r"0,[0-9]*5|1/[0-9]+|2/3|3/4", text.strip()):
        raise ValueError("Write a share with a point, as 0.25, or a choice of counts, as '1, 4'.")
    parts = re.split(r"\s*[,;/]\s*|\s+", text.strip())
    if not all(re.fullmatch(r"[0-9]{1,9}", part) for part in parts):
        raise ValueError("Write a whole number, several such as 4, 8, or one share such as 0.25.")
    return int(parts[0]) if len(parts) == 1 else [int(part) for part in parts]


def parse_array(text: str, most: int = 200_000) -> dict[str, Any]:
    """As the field `array`, from the likes of 1-7:2,10%4."""
    ranges, percent, limit = "".join(text.split()).partition("%")
    if percent and not re.fullmatch(_N, limit):
        raise ValueError("After % comes the most tasks that run at once.")
    indices: list[int] = []
    for part in ranges.removeprefix("[").removesuffix("]").split(","):
        found = re.fullmatch(rf"{_N}(?:-{_N}(?::{_N})?)?", part)
        if not found or not int(found[3] or 1):
            raise ValueError("Write indices from 0, such as 0-9, 1,3,8 or 0-90:10.")
        numbers = range(int(found[1]), int(found[2] or found[1]) + 1, int(found[3] or 1))
        if not numbers:
            raise ValueError(f"The range {part} runs backwards.")
        if len(indices) + len(numbers) > most:
            raise ValueError(f"A sweep has at most {most:,} tasks.")
        indices += numbers
    return {"indices": indices, "max_parallel": int(limit or 0) or None}
