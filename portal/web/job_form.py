"""The submission form. It only turns what was typed into a submission; the checks are shared."""

import shlex
import uuid
from collections.abc import Callable, Mapping
from math import prod
from typing import Any

from django import forms

from agents.injob import hostlist
from gpuyard import units
from portal.accounts.models import User
from portal.inventory import queries as inventory
from portal.jobs import sweeps
from portal.jobs.fields import SIGNALS
from portal.jobs.models import News
from portal.slurm.script import SBATCH
from portal.slurm.translate import dependency_fields
from portal.slurm.values import parse_array
from portal.web import typed
from portal.web.typed import Parsed
from scheduler import words

# Where the form's field has another name than the submission's.
WITHOUT_UNIT = {
    "memory_mib": "memory",
    "time_limit_s": "time_limit",
    "signal_lead_s": "signal_lead",
    "lease_s": "lease",
}
RENAMED = {"script": "command", "snapshot": "outputs", **WITHOUT_UNIT}
SECTIONS = {
    "host": "nodes cpus memory retries args env distributed only_nodes excluded_nodes "
    "exclusive sbatch",
    "scheduling": "resumable interruptible priority workload signal signal_lead signal_target "
    "lease",
    "sweep": "grid array max_parallel after begin",
    "inside": "image interactive web_tool",
    "files": "snapshot outputs notify",
}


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
        help_text="Run by bash, unless it begins with a #! line. "
        "#SBATCH lines fill the fields left empty.",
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
        typed.variables,
        "WANDB_PROJECT=demo",
        label="Environment",
        widget=forms.Textarea({"rows": 3}),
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
    lease = Parsed(
        units.parse_duration,
        "none",
        help_text="Cut off from the portal for so long, it is killed and run again.",
    )
    grid = Parsed(
        typed.grid,
        "LR = 0.1, 0.01, 0.001\nSEED = 1, 2, 3",
        label="Grid",
        widget=forms.Textarea({"rows": 3}),
        help_text="One task for each combination. The command reads them as $LR and $SEED.",
    )
    array = Parsed(parse_array, "0-99", label="Or indices", help_text="In $GPUYARD_TASK_INDEX.")
    max_parallel = forms.IntegerField(
        label="At most at once",
        required=False,
        widget=forms.NumberInput({"placeholder": "no limit"}),
    )
    after = Parsed(
        typed.after,
        "41, 42",
        label="After jobs",
        help_text="That must succeed first. Or as in Slurm: afterany:41.",
    )
    begin = Parsed(
        str, "2030-01-31T18:00+01:00", label="Not before", help_text="UTC, or with an offset."
    )
    snapshot = forms.CharField(widget=forms.HiddenInput, required=False)
    outputs = Parsed(
        shlex.split,
        "model.pt results/",
        label="Files to bring back",
        help_text="Files, folders or globs in the working folder.",
    )
    notify = forms.MultipleChoiceField(
        label="Also mail me when it has",
        required=False,
        choices=[(name, name.replace("preempted", "been preempted")) for name in News.values],
        widget=forms.CheckboxSelectMultiple,
    )
    only_nodes = Parsed(hostlist.expand, "any", label="Only on nodes")
    excluded_nodes = Parsed(hostlist.expand, "none", label="Not on nodes")
    exclusive = forms.BooleanField(required=False, label="No other job shares its nodes")
    image = Parsed(
        str,
        "none",
        label="Container image",
        help_text="Such as docker.io/pytorch/pytorch, or a path on the node.",
    )
    interactive = forms.BooleanField(
        required=False,
        label="Interactive: I work inside it",
        help_text="It goes ahead of your other jobs, has limits of its own, and ends if it idles.",
    )
    web_tool = Parsed(
        str, "none", help_text="Its name, if the command serves HTTP on $GPUYARD_WEB_SOCKET."
    )
    sbatch = Parsed(
        shlex.split, "--ntasks=4", label="sbatch flags", help_text="They override the script's."
    )

    def __init__(self, user: User, data: Any, like: Mapping[str, Any] | None) -> None:
        """`like` is a submission to start from."""
        super().__init__(data, initial=_initial(like) if like else None, label_suffix="")
        self._like = like or {}
        teams, types = self.fields["team"], self.fields["gpu_types"]
        assert isinstance(teams, forms.ChoiceField)
        assert isinstance(types, forms.ChoiceField)
        # The first is sent as no choice, which leaves a script free to name an account.
        first = [("", team.name) for team in user.own_teams[:1]]
        teams.choices = [*first, *((team.name, team.name) for team in user.own_teams[1:])]
        if first and self.data.get("team") == first[0][1]:
            teams.choices = [(team.name, team.name) for team in user.own_teams]
        types.choices = [
            (name, f"{name} ({words.memory(mib)})" if mib else name)
            for name, mib in inventory.gpu_types().items()
        ]

    @property
    def used(self) -> dict[str, bool]:
        """Which folded sections have something to show."""
        return {
            section: any(self[name].value() or self[name].errors for name in names.split())
            for section, names in SECTIONS.items()
        }

    def submission(self) -> dict[str, Any]:
        values = {k: v for k, v in self.cleaned_data.items() if v or (v == 0 and v is not False)}
        values.pop("key", None)
        text = values["command"]
        is_slurm = bool(SBATCH.search(text.lstrip("\ufeff"))) or "sbatch" in values
        if self._like.get("sbatch") is not None or is_slurm:  # whole, so line numbers hold
            values["script"] = values.pop("command")
            values.setdefault("sbatch", None if is_slurm else [])
            values |= {"origin": self._like["origin"]} if "origin" in self._like else {}
        elif text.lstrip("\ufeff \t\r\n").startswith("#!"):
            values["script"] = values.pop("command").lstrip("\ufeff \t\r\n")
        elif "args" in values:
            values["script"] = values.pop("command")
        if limit := values.pop("max_parallel", None):
            values["array"] = values.get("array", {}) | {"max_parallel": limit}
        values |= dependency_fields(values.pop("after", None), sweeps.task_id)
        theirs = {ours: name for name, ours in WITHOUT_UNIT.items()}
        return {theirs.get(name, name): value for name, value in values.items()}


def _initial(spec: Mapping[str, Any]) -> dict[str, Any]:
    def text(name: str, write: Callable[[Any], str]) -> str:
        return write(spec[name]) if spec.get(name) else ""

    array, gpus = spec.get("array") or {}, spec.get("gpus", [])
    is_whole_grid = spec.get("grid") and len(array.get("indices", ())) == prod(
        map(len, spec["grid"].values())
    )
    return {
        **spec,
        **{name: text(name, shlex.join) for name in ("args", "outputs", "sbatch")},
        **{name: text(name, ",".join) for name in ("only_nodes", "excluded_nodes")},
        **{name: spec.get(name) or None for name in ("retries", "priority")},
        "command": spec.get("script") or spec.get("command"),
        "env": "\n".join(typed.variable_line(*pair) for pair in spec.get("env", {}).items()),
        "gpus": ", ".join(map(str, gpus if isinstance(gpus, list) else [gpus])),
        "signal_lead": text("signal_lead_s", units.format_duration) if spec.get("signal") else "",
        "signal_target": spec.get("signal_target", "").replace("handlers", ""),
        "memory": text("memory_mib", "{}M".format),
        "time_limit": text("time_limit_s", units.format_duration),
        "lease": text("lease_s", units.format_duration),
        "grid": text("grid", typed.grid_text),
        "array": "" if is_whole_grid else typed.indices_text(array.get("indices", ())),
        "max_parallel": array.get("max_parallel"),
        "after": typed.after_text(spec),
    }
