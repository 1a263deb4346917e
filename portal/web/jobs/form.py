"""The submission form. It only turns what was typed into a submission; the checks are shared."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from django import forms

from portal.cluster import queries as inventory
from portal.jobs import field_text, sweeps
from portal.jobs.declaration import Declared, Input, Section
from portal.jobs.environment import defaults
from portal.jobs.field_types import MAX_PARALLEL
from portal.jobs.fields import FIELDS
from portal.jobs.sbatch.script import SBATCH, is_slurm_script
from portal.jobs.sbatch.translate import dependency_fields
from portal.people.models import User
from portal.web.jobs.text_fields import Parsed
from scheduler import wording

_WITH_INPUT = [(field, field.input) for field in (*FIELDS.values(), MAX_PARALLEL) if field.input]
_WITH_INPUT.sort(key=lambda pair: (list(Section).index(pair[1].section), pair[1].row))
INPUTS = {field.input_name: (field, input) for field, input in _WITH_INPUT}
# The input beside which a field's errors are shown.
INPUT_FOR_ERRORS = {field.name: name for name, (field, _) in INPUTS.items()}
INPUT_FOR_ERRORS |= {"script": "command", "snapshot": "outputs"}
# Inputs, and the fields of the submission that they make together.
_COMBINED: dict[tuple[str, ...], tuple[str, ...]] = {
    ("command", "args", "sbatch"): ("command", "script", "args", "sbatch", "origin"),
    ("array", "max_parallel"): ("array",),
    ("after",): ("after", "after_mode", "singleton"),
}
_FIELDS_BY_INPUTS = _COMBINED | {
    (name,): (field.name,)
    for name, (field, _) in INPUTS.items()
    if not any(name in inputs for inputs in _COMBINED)
}


@dataclass(frozen=True)
class ShownSection:
    title: str
    is_folded: bool
    is_used: bool  # it has a value or an error to show
    rows: list[list[forms.BoundField]]


class JobForm(forms.Form):
    def __init__(self, user: User, data: Any, like: Mapping[str, Any] | None) -> None:
        """`like` is a submission to start from."""
        super().__init__(data, initial=_initial(like) if like else None, label_suffix="")
        self._like = like = like or {}
        self.fields |= {name: _form_field(*declared) for name, declared in INPUTS.items()}
        self.fields["command"].required = True
        teams, types = self.fields["team"], self.fields["gpu_types"]
        assert isinstance(teams, forms.ChoiceField)
        assert isinstance(types, forms.ChoiceField)
        names, saved = [team.name for team in user.own_teams], defaults.of(user)
        usual = saved["team"] if saved["team"] in names else next(iter(names), None)
        teams.choices = [
            ("", f"usual ({usual})" if usual else "none"),
            *((name, name) for name in dict.fromkeys([*names, like.get("team")]) if name),
        ]
        known = dict.fromkeys(like.get("gpu_types") or ()) | inventory.gpu_types()
        types.choices = [
            (name, f"{name} ({wording.memory(mib)})" if mib else name)
            for name, mib in known.items()
        ]
        if is_slurm_script(like):
            saved["workdir"] = like.get("origin", {}).get("dir") or saved["workdir"]
        for name in filter(saved.get, ("workdir", "setup")):
            self.fields[name].widget.attrs["placeholder"] = saved[name]

    @property
    def sections(self) -> list[ShownSection]:
        rows: dict[Section, dict[int, list[forms.BoundField]]] = {}
        for name, (_, input) in INPUTS.items():
            if name in self.fields:
                rows.setdefault(input.section, {}).setdefault(input.row, []).append(self[name])
        return [
            ShownSection(
                section.value,
                is_folded=section not in (Section.MAIN, Section.SHARING),
                is_used=any(field.value() or field.errors for row in own.values() for field in row),
                rows=list(own.values()),
            )
            for section, own in rows.items()
        ]

    def clean(self) -> dict[str, Any]:
        for name in {"env", "grid", "outputs", "after"}.intersection(self.errors):
            if not self._is_changed(name):  # it holds a value that cannot be typed, and keeps it
                del self.errors[name]
        return self.cleaned_data

    def submission(self) -> dict[str, Any]:
        """What was typed. A field that is as it was shown keeps its exact value from `like`."""
        found, like = self._typed(), self._like
        is_same_script = not any(map(self._is_changed, ("command", "sbatch")))
        for inputs, fields in _FIELDS_BY_INPUTS.items():
            is_empty = not any(map(self.initial.get, inputs))
            # An edited script fills the empty fields anew.
            if any(map(self._is_changed, inputs)) or (is_empty and not is_same_script):
                continue
            found = {name: value for name, value in found.items() if name not in fields}
            found |= {name: like[name] for name in fields if name in like}
        if withheld := {k: v for k, v in (like.get("env") or {}).items() if v is None}:
            found["env"] = withheld | found.get("env", {})
        return found

    def _is_changed(self, name: str) -> bool:
        if name not in self.fields:
            return False
        field, shown, sent = self.fields[name], self.initial.get(name), self[name].data
        if not isinstance(field, forms.CharField):
            return field.has_changed(shown, sent)
        # A browser sends CRLF from a text area, and drops the line breaks from any other field.
        line_break = "\n" * isinstance(field.widget, forms.Textarea)
        return len({re.sub(r"\r\n?|\n", line_break, text or "") for text in (shown, sent)}) > 1

    def _typed(self) -> dict[str, Any]:
        values = filled_fields(self.cleaned_data)
        text, origin = values["command"], self._like.get("origin")
        is_slurm = bool(SBATCH.search(text.lstrip("\ufeff"))) or "sbatch" in values
        if self._like.get("sbatch") is not None or is_slurm:  # whole, so line numbers hold
            values["script"] = values.pop("command")
            values.setdefault("sbatch", None if is_slurm else [])
        elif text.lstrip("\ufeff \t\r\n").startswith("#!"):
            values["script"] = values.pop("command").lstrip("\ufeff \t\r\n")
        elif "args" in values:
            values["script"] = values.pop("command")
        if origin:
            values["origin"] = origin
            if is_slurm_script(self._like) and not (
                is_slurm_script(values) or "snapshot" in values
            ):
                values.setdefault("workdir", origin.get("dir"))
        if "max_parallel" in values:
            values["array"] = values.get("array", {}) | {"max_parallel": values.pop("max_parallel")}
        elif "array" in values:  # without a limit of its own, the script's stands
            values["array"] = {name: value for name, value in values["array"].items() if value}
        dependency = values.pop("after", None)
        return values | dependency_fields(dependency, sweeps.task_id)


def filled_fields(cleaned_data: Mapping[str, Any]) -> dict[str, Any]:
    """The inputs that were not left empty, by the names that a submission has for them."""
    return {
        INPUTS[name][0].name: value
        for name, value in cleaned_data.items()
        if name in INPUTS and (value or (value == 0 and value is not False))
    }


def _form_field(field: Declared, input: Input) -> forms.Field:
    hint = field.help if input.hint is None else input.hint
    options: dict[str, Any] = {"label": input.label, "help_text": hint}
    if input.lines > 1:
        options["widget"] = forms.Textarea({"rows": input.lines, "spellcheck": "false"})
    if field.type.control is None:
        return Parsed(field.type.read, input.placeholder, **options)
    made = field.type.control(required=False, **options)
    if input.placeholder:
        made.widget.attrs["placeholder"] = input.placeholder
    return made


def _initial(spec: Mapping[str, Any]) -> dict[str, Any]:
    """What each input shows. A zero is shown only where an empty input would mean more."""
    shown = {
        name: field.type.write(value)
        for name, (field, _) in INPUTS.items()
        if (value := spec.get(field.name)) or (value == 0 and field.default)
    }
    if spec.get("signal_lead_s") == FIELDS["signal_lead_s"].default and not spec.get("signal"):
        del shown["signal_lead"]
    return shown | {
        "command": spec.get("script") or spec.get("command"),
        "max_parallel": (spec.get("array") or {}).get("max_parallel"),
        "after": field_text.write_dependencies(spec),
    }
