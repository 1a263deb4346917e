"""Read the cluster file, which describes simulated nodes in TOML."""

import re
import tomllib
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any, get_args

from scheduler import text_files
from scheduler.gpu_shares import Sharing

MAX_BYTES = 1 << 20
MAX_NODES = 10_000
NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,54}")
KEYS = (
    "name",
    "count",
    "gpu_type",
    "gpus",
    "gpu_memory_gib",
    "rack",
    "cpus",
    "memory_gib",
    "speed",
    "sharing",
)


class ClusterFileError(ValueError):
    pass


@dataclass(frozen=True, slots=True)
class NodeSpec:
    name: str
    gpu_type: str
    gpus: int
    gpu_memory_mib: int
    rack: str
    cpus: int
    memory_mib: int
    speed: float
    sharing: Sharing | None = None  # None if the file does not say


def parse(data: bytes) -> list[NodeSpec]:
    document = _load(data)
    tables = document.pop("nodes", None)
    if document:
        raise ClusterFileError(
            f"unknown key '{next(iter(document))}'; the file holds only [[nodes]]"
        )
    if not tables or not isinstance(tables, list) or not all(isinstance(t, dict) for t in tables):
        raise ClusterFileError("no [[nodes]] table found")
    nodes: dict[str, NodeSpec] = {}
    for number, table in enumerate(tables, 1):
        try:
            for node in _expand(_lower_keys(table)):
                if nodes.setdefault(node.name, node) is not node:
                    raise ClusterFileError(f"the name '{node.name}' is used twice")
            if len(nodes) > MAX_NODES:
                raise ClusterFileError(f"more than {MAX_NODES:,} nodes")
        except ClusterFileError as error:
            raise ClusterFileError(f"[[nodes]] table {number}: {error}") from None
    return list(nodes.values())


def _load(data: bytes) -> dict[str, Any]:
    if len(data) > MAX_BYTES:
        raise ClusterFileError("the file is larger than 1 MiB")
    try:
        return _lower_keys(tomllib.loads(text_files.decode(data)))
    except text_files.UnreadableError as error:
        raise ClusterFileError(str(error)) from None
    except (ValueError, RecursionError) as error:
        raise ClusterFileError(f"not valid TOML: {error}") from None


def _lower_keys(table: dict[str, Any]) -> dict[str, Any]:
    lowered = {key.lower(): value for key, value in table.items()}
    if len(lowered) < len(table):
        raise ClusterFileError("a key stands twice, in different letter case")
    return lowered


def _expand(table: dict[str, Any]) -> list[NodeSpec]:
    for key in sorted(table.keys() - set(KEYS)):
        known = get_close_matches(key, KEYS, 1) or KEYS
        raise ClusterFileError(f"unknown key '{key}'; did you mean {', '.join(known)}?")
    name, count = _name(table, "name"), _whole(table, "count", 1, MAX_NODES, default=1)
    gpus = _whole(table, "gpus", 0, 64)
    rack = table.get("rack", "")
    if not isinstance(rack, str | int) or len(str(rack)) > 64 or not str(rack).isprintable():
        raise ClusterFileError("rack must be text of at most 64 characters")
    return [
        NodeSpec(
            name=name if count == 1 else f"{name}-{number}",
            gpu_type=_name(table, "gpu_type").lower() if gpus else "",
            gpus=gpus,
            gpu_memory_mib=round(_positive(table, "gpu_memory_gib") * 1024) if gpus else 0,
            rack=str(rack).strip(),
            cpus=_whole(table, "cpus", 1, 100_000, default=max(256, 16 * gpus)),
            memory_mib=round(_positive(table, "memory_gib", max(2048, 256 * gpus)) * 1024),
            speed=_positive(table, "speed", 1.0),
            sharing=_sharing(table["sharing"]) if "sharing" in table else None,
        )
        for number in range(1, count + 1)
    ]


def _value(table: dict[str, Any], key: str, default: object = None) -> object:
    value: object = table.get(key, default)
    if value is None:
        raise ClusterFileError(f"{key} is missing")
    return value


def _number(table: dict[str, Any], key: str, default: float | None) -> object:
    """The value, with a number in quotes read as a number."""
    value = _value(table, key, default)
    if isinstance(value, str) and re.fullmatch(r"[0-9]{1,9}(\.[0-9]{1,2})?", value):
        return float(value) if "." in value else int(value)
    return value


def _name(table: dict[str, Any], key: str) -> str:
    value = _value(table, key)
    if not isinstance(value, str) or not NAME.fullmatch(value.strip()):
        raise ClusterFileError(
            f"{key} must be up to 55 letters, digits, '.', '_' or '-', not {value!r}"
        )
    return value.strip()


def _sharing(value: object) -> Sharing:
    choices: tuple[Sharing, ...] = get_args(Sharing)
    for choice in choices:
        if isinstance(value, str) and value.strip().lower() == choice:
            return choice
    raise ClusterFileError(f'sharing must be "never", "team" or "anyone", not {value!r}')


def _whole(table: dict[str, Any], key: str, low: int, high: int, default: int | None = None) -> int:
    value = _number(table, key, default)
    if type(value) is not int or not low <= value <= high:
        raise ClusterFileError(
            f"{key} must be a whole number from {low} to {high:,}, not {value!r}"
        )
    return value


def _positive(table: dict[str, Any], key: str, default: float | None = None) -> float:
    value = _number(table, key, default)
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value <= 1e6:
        raise ClusterFileError(f"{key} must be a number above 0 and up to a million, not {value!r}")
    return float(value)
