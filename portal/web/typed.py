"""What people type into text fields, read into values and written back."""

import csv
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from django import forms

from portal.slurm import values


class Parsed(forms.CharField):
    def __init__(
        self, parse: Callable[[str], object], placeholder: str = "", **options: Any
    ) -> None:
        super().__init__(required=False, **options)
        self.widget.attrs |= {"placeholder": placeholder, "spellcheck": "false"}
        self._parse = parse

    def clean(self, value: Any) -> Any:
        text = super().clean(value)
        try:
            return self._parse(text) if text else None
        except ValueError as error:
            raise forms.ValidationError(str(error)) from None


def variables(text: str) -> dict[str, str]:
    """Lines as in a .env file."""
    found = {}
    for number, line in enumerate(re.split(r"\r\n?|\n", text.removeprefix("\ufeff")), 1):
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        name, equals, value = (
            part.strip() for part in line.strip().removeprefix("export ").partition("=")
        )
        if not equals:
            raise ValueError(f"Line {number}: write NAME=value.")
        found[name] = _unquoted(value)
    return found


def _unquoted(value: str) -> str:
    """Double quotes allow escapes such as \\n."""
    if len(value) < 2 or value[0] != value[-1] or value[0] not in "'\"":
        return value
    try:
        return str(json.loads(value))
    except ValueError:
        return value[1:-1]


def variable_line(name: str, value: str) -> str:
    plain = value.isprintable() and value == value.strip(" '\"")
    return f"{name}={value if plain else json.dumps(value)}"


def grid(text: str) -> dict[str, list[str]]:
    """Lines of NAME = one, two, "with, a comma"."""
    found = {}
    for number, line in enumerate(text.removeprefix("\ufeff").splitlines(), 1):
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        name, equals, rest = (part.strip() for part in line.partition("="))
        if not (equals and rest) or name in found:
            raise ValueError(f"Line {number}: write NAME = one, two, three, once for each name.")
        try:
            row = next(csv.reader([rest], skipinitialspace=True))
        except csv.Error as error:
            raise ValueError(f"Line {number}: {error}.") from None
        found[name] = [value.strip() for value in row]
    return found


def grid_text(points: Mapping[str, Sequence[object]]) -> str:
    def cell(value: str) -> str:
        return '"{}"'.format(value.replace('"', '""')) if re.search('[,"]|^$', value) else value

    return "\n".join(f"{k} = {', '.join(cell(str(v)) for v in row)}" for k, row in points.items())


def indices_text(indices: Sequence[int]) -> str:
    runs: list[list[int]] = []
    for index in indices:
        if runs and runs[-1][1] + 1 == index:
            runs[-1][1] = index
        else:
            runs.append([index, index])
    return ",".join(str(low) if low == high else f"{low}-{high}" for low, high in runs)


def after_text(spec: Mapping[str, Any]) -> str:
    kinds = {when: kind for kind, when in values.WHEN.items()}
    parts = [
        f"{kinds[link['when']]}:{link['job']}"
        + (f"+{-(-link['delay_s'] // 60)}" if link.get("delay_s") else "")
        for link in spec.get("after") or ()
    ]
    parts += ["singleton"] if spec.get("singleton") else []
    return ("?" if spec.get("after_mode") == "any" else ",").join(parts)


def after(text: str) -> values.Dependency:
    """As Slurm's --dependency, but a bare id must succeed, as most people mean."""
    return values.parse_dependency(re.sub(r"(^|[,?])\s*#?(?=[0-9])", r"\1afterok:", text))
