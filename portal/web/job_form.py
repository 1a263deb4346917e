"""The submission form. It only turns what was typed into a submission; the checks are shared."""

import json
import re
import shlex
import uuid
from collections.abc import Callable
from typing import Any

from django import forms

from gpuyard import units
from portal.accounts.models import User
from portal.inventory import queries as inventory
from portal.jobs.models import Job
from portal.jobs.submission import SIGNALS
from scheduler import words

# Where the form's field has another name than the submission's.
WITHOUT_UNIT = {
    "memory_mib": "memory",
    "time_limit_s": "time_limit",
    "signal_lead_s": "signal_lead",
}
RENAMED = {"script": "command", **WITHOUT_UNIT}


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


def _variables(text: str) -> dict[str, str]:
    """Lines as in a .env file."""
    variables = {}
    for number, line in enumerate(re.split(r"\r\n?|\n", text.removeprefix("\ufeff")), 1):
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        name, equals, value = (
            part.strip() for part in line.strip().removeprefix("export ").partition("=")
        )
        if not equals:
            raise ValueError(f"Line {number}: write NAME=value.")
        variables[name] = _unquoted(value)
    return variables


def _unquoted(value: str) -> str:
    """Double quotes allow escapes such as \\n."""
    if len(value) < 2 or value[0] != value[-1] or value[0] not in "'\"":
        return value
    try:
        return str(json.loads(value))
    except ValueError:
        return value[1:-1]


def _variable_line(name: str, value: str) -> str:
    plain = value.isprintable() and value == value.strip(" '\"")
    return f"{name}={value if plain else json.dumps(value)}"


class JobForm(forms.Form):
    key = forms.CharField(
        widget=forms.HiddenInput, required=False, max_length=64, initial=uuid.uuid4
    )
    command = forms.CharField(
        label="Command or script",
        strip=False,
        widget=forms.Textarea(
            {"rows": 6, "spellcheck": "false", "placeholder": "python train.py --epochs 10"}
        ),
        help_text="Run by bash, unless it begins with a #! line.",
    )
    name = forms.CharField(required=False, help_text="Everyone sees it.")
    workdir = Parsed(
        str, "~", label="Working folder", help_text="On the node. It is made if missing."
    )
    team = forms.ChoiceField(required=False)
    gpus = Parsed(
        units.parse_counts,
        "1",
        label="GPUs",
        initial="1",
        help_text="The total, or a choice such as 4, 8.",
    )
    gpu_types = forms.MultipleChoiceField(
        label="GPU types",
        required=False,
        widget=forms.CheckboxSelectMultiple,
        help_text="None ticked means any.",
    )
    min_gpu_memory_gib = forms.FloatField(label="GPU memory, at least (GiB)", required=False)
    time_limit = Parsed(units.parse_duration, "none", help_text="Such as 90m, 12h or 2d.")
    nodes = forms.IntegerField(
        required=False, widget=forms.NumberInput({"placeholder": "fewest that fit"})
    )
    cpus = forms.IntegerField(
        label="CPUs a node",
        required=False,
        widget=forms.NumberInput({"placeholder": "by GPU count"}),
    )
    memory = Parsed(
        units.parse_memory, "by GPU count", label="Memory a node", help_text="Such as 32G."
    )
    retries = forms.IntegerField(required=False, widget=forms.NumberInput({"placeholder": "0"}))
    args = Parsed(shlex.split, label="Script arguments")
    env = Parsed(
        _variables, "WANDB_PROJECT=demo", label="Environment", widget=forms.Textarea({"rows": 3})
    )
    distributed = forms.BooleanField(
        required=False, label="It may be spread over more nodes than it needs"
    )
    share_with_team = forms.BooleanField(
        required=False, label="My team may see the command, environment and output"
    )
    resumable = forms.BooleanField(
        required=False,
        label="Resumable: it checkpoints, and picks up from there when it is run again",
        help_text="It may borrow idle GPUs, and be moved to faster ones or paused for others.",
    )
    interruptible = forms.BooleanField(
        required=False,
        label="Interruptible: it may be run again from its start",
        help_text="It may borrow another team's idle GPUs, until that team needs them.",
    )
    signal = forms.ChoiceField(
        label="Warning signal",
        required=False,
        choices=[("", "none"), *((name, name) for name in SIGNALS)],
        help_text="Before its time limit or a preemption.",
    )
    signal_lead = Parsed(units.parse_duration, "60s", label="How long before")
    signal_target = forms.ChoiceField(
        label="Sent to",
        required=False,
        choices=[("", "processes that handle it"), ("main", "the first process"), ("all", "all")],
    )
    priority = forms.IntegerField(
        required=False,
        widget=forms.NumberInput({"placeholder": "0"}),
        help_text="Among your own jobs. Higher goes first.",
    )
    workload = Parsed(str, "by the command", help_text="Runs with one tag share learned speeds.")

    def __init__(self, user: User, data: Any, like: Job | None) -> None:
        super().__init__(data, initial=_initial(like) if like else None, label_suffix="")
        teams, types = self.fields["team"], self.fields["gpu_types"]
        assert isinstance(teams, forms.ChoiceField)
        assert isinstance(types, forms.ChoiceField)
        teams.choices = [(team.name, team.name) for team in user.own_teams]
        types.choices = [
            (name, f"{name} ({words.memory(mib)})" if mib else name)
            for name, mib in inventory.gpu_types().items()
        ]

    @property
    def more_options_used(self) -> bool:
        return self._any_used("nodes", "cpus", "memory", "retries", "args", "env", "distributed")

    @property
    def scheduling_options_used(self) -> bool:
        warning = "signal", "signal_lead", "signal_target"
        return self._any_used("resumable", "interruptible", "priority", "workload", *warning)

    def _any_used(self, *names: str) -> bool:
        return any(self[name].value() or self[name].errors for name in names)

    def submission(self) -> dict[str, Any]:
        values = {
            name: value for name, value in self.cleaned_data.items() if value not in (None, "")
        }
        values.pop("key", None)
        if values["command"].lstrip("\ufeff \t\r\n").startswith("#!"):
            values["script"] = values.pop("command").lstrip("\ufeff \t\r\n")
        elif "args" in values:
            values["script"] = values.pop("command")
        theirs = {ours: name for name, ours in WITHOUT_UNIT.items()}
        return {theirs.get(name, name): value for name, value in values.items()}


def _initial(job: Job) -> dict[str, Any]:
    payload, resources = job.payload, job.resources
    return job.spec(private=True) | {
        "command": payload.script or payload.command,
        "args": shlex.join(payload.args),
        "env": "\n".join(_variable_line(name, value) for name, value in payload.env.items()),
        "gpus": ", ".join(map(str, resources.gpu_counts)),
        "retries": resources.retries or None,
        "priority": resources.priority or None,
        "signal_lead": units.format_duration(resources.signal_lead_s) if resources.signal else "",
        "signal_target": resources.signal_target.replace("handlers", ""),
        "memory": f"{resources.memory_mib}M" if resources.memory_mib else "",
        "time_limit": units.format_duration(resources.time_limit_s)
        if resources.time_limit_s
        else "",
    }
