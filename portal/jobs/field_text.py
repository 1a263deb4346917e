"""The values of a job's fields as text in the form. A reader raises ValueError."""

import json
import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from gpuyard import lists, units
from portal.jobs.sbatch import values


def read_variables(text: str) -> dict[str, str]:
    """Lines as in a .env file."""
    found = {}
    for number, line in enumerate(re.split(r"\r\n?|\n", text.removeprefix("\ufeff")), 1):
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        name, equals, value = line.strip().removeprefix("export ").partition("=")
        if not equals:
            raise ValueError(f"Line {number}: write NAME=value.")
        try:
            found[name.strip()] = _unquoted(value)
        except ValueError as error:
            raise ValueError(f"Line {number}: {error}") from None
    return found


def _unquoted(value: str) -> str:
    """Double quotes allow escapes such as \\n. A # after a space begins a comment."""
    if quoted := re.fullmatch(r"""("(?:[^"\\]|\\.)*"|'[^']*')(?:\s+#.*)?""", value.strip()):
        try:
            return str(json.loads(quoted[1]))
        except ValueError:
            return quoted[1][1:-1]
    value = re.split(r"\s#", value)[0].strip()
    if re.search(r"[\s;][A-Z_][A-Z0-9_]*=", value):
        raise ValueError("write one variable a line, or put this value in quotes.")
    return value


def write_variables(env: Mapping[str, str | None]) -> str:
    return "\n".join(_variable_line(name, value) for name, value in env.items())


def _variable_line(name: str, value: str | None) -> str:
    if value is None:
        return f"# {name}=  # private: remove the first # and give your own value"
    plain = value.isprintable() and not re.search(r"""[\s;"']""", value)
    return f"{name}={value if plain else json.dumps(value, ensure_ascii=not value.isprintable())}"


def read_paths(text: str) -> list[str]:
    """With commas, semicolons or spaces between them, and quotes around one that has those."""
    if re.search(r"\{[^}]*,", text):
        raise ValueError("Braces are not expanded. List each name, or use *.")
    words = shlex.shlex(text, posix=True)
    words.whitespace, words.whitespace_split, words.commenters = " \t,;", True, ""
    return list(words)


def write_paths(names: Sequence[str]) -> str:
    return ", ".join(
        json.dumps(n, ensure_ascii=False) if re.search(r"""[\s,;"'\\]""", n) else n for n in names
    )


def read_grid(text: str) -> dict[str, list[str]]:
    """Lines of NAME = one, two, "with, a comma"."""
    found = {}
    for number, line in enumerate(text.removeprefix("\ufeff").splitlines(), 1):
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        name, equals, rest = (part.strip() for part in line.partition("="))
        if not (equals and rest) or name in found:
            raise ValueError(f"Line {number}: write NAME = one, two, three, once for each name.")
        try:
            found[name] = lists.parse_values(rest)
        except ValueError as error:
            raise ValueError(f"Line {number}: {error}") from None
    return found


def write_grid(points: Mapping[str, Sequence[object]]) -> str:
    return "\n".join(f"{k} = {lists.format_values([*map(str, row)])}" for k, row in points.items())


def read_gibibytes(text: str) -> float:
    """A bare number is GiB, as the label says."""
    try:
        return float(text)
    except ValueError:
        return units.parse_memory(text) / 1024


def write_counts(counts: float | Sequence[int]) -> str:
    return ", ".join(map(str, counts if isinstance(counts, list) else [counts]))


def write_indices(indices: Sequence[int]) -> str:
    runs: list[list[int]] = []
    for index in indices:
        if runs and runs[-1][1] + 1 == index:
            runs[-1][1] = index
        else:
            runs.append([index, index])
    return ",".join(str(low) if low == high else f"{low}-{high}" for low, high in runs)


def write_dependencies(spec: Mapping[str, Any]) -> str:
    kinds = {when: kind for kind, when in values.WHEN.items()}
    parts = [
        f"{kinds[link['when']]}:{link['job']}"
        + (f"+{-(-link['delay_s'] // 60)}" if link.get("delay_s") else "")
        for link in spec.get("after") or ()
    ]
    parts += ["singleton"] if spec.get("singleton") else []
    return ("?" if spec.get("after_mode") == "any" else ",").join(parts)


def read_dependencies(text: str) -> values.Dependency:
    """As Slurm's --dependency, but a bare id must succeed, as most people mean."""
    return values.parse_dependency(re.sub(r"(^|[,?])\s*#?(?=[0-9])", r"\1afterok:", text))
