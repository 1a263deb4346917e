"""The one validation of a submission, whichever way it came in."""

import re
from dataclasses import dataclass, fields
from typing import Any, get_args

from django.conf import settings
from drf_spectacular.utils import extend_schema_field
from rest_framework import serializers
from rest_framework.serializers import ValidationError

from agents.journal import SignalTarget
from agents.orders import RESERVED_VARIABLES
from portal.accounts.models import MAX_GPUS, Team, User
from portal.inventory import queries as inventory
from portal.jobs.models import Job
from portal.jobs.spec import Payload, Resources
from portal.validation import StrictSerializer
from scheduler import admission, model
from scheduler.cluster import index
from scheduler.options import menu

MAX_SCRIPT_BYTES = 1 << 20
MAX_TEXT_BYTES = 100 << 10  # Linux passes at most 128 KiB in one argument
MAX_ITEMS = 1000
SIGNALS = ("USR1", "USR2", "TERM", "INT", "HUP", "QUIT", "URG", "XCPU")
SBATCH = re.compile(r"^[ \t]*#SBATCH\b", re.MULTILINE)
VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


class Text(serializers.CharField):
    """A string exactly as given: a number is not one, and no space is trimmed."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**{"trim_whitespace": False, "allow_blank": True, **options})

    def to_internal_value(self, data: Any) -> str:
        if not isinstance(data, str):
            self.fail("invalid")
        return super().to_internal_value(data)


_COUNT = {"type": "integer", "minimum": 0, "maximum": MAX_GPUS}


@extend_schema_field({"oneOf": [_COUNT, {"type": "array", "items": _COUNT, "minItems": 1}]})
class GpuCounts(serializers.Field[Any, Any, Any, Any]):
    def to_internal_value(self, data: Any) -> Any:
        counts = data if isinstance(data, list) else [data]
        if not 0 < len(counts) <= 16 or not all(
            type(n) is int and 0 <= n <= MAX_GPUS for n in counts
        ):
            raise ValidationError(
                f"Give a whole number from 0 to {MAX_GPUS:,}, or a list of up to 16 of them."
            )
        return data

    def to_representation(self, value: Any) -> Any:
        return value


def _optional_number(low: int, high: int, help_text: str) -> serializers.IntegerField:
    return serializers.IntegerField(
        min_value=low, max_value=high, required=False, allow_null=True, help_text=help_text
    )


def _flag(help_text: str) -> serializers.BooleanField:
    return serializers.BooleanField(required=False, help_text=help_text)


class SubmissionSerializer(StrictSerializer):
    command = Text(required=False, allow_null=True, help_text="A line for `bash -c`.")
    script = Text(
        required=False, allow_null=True, help_text="A whole script, instead of a command."
    )
    args = serializers.ListField(child=Text(), required=False, max_length=MAX_ITEMS)
    env = serializers.DictField(child=Text(), required=False)
    workdir = Text(required=False, allow_null=True, max_length=1024, help_text="Default: home.")
    name = Text(required=False, allow_null=True, max_length=200, trim_whitespace=True)
    team = Text(required=False, allow_null=True, max_length=64, trim_whitespace=True)
    share_with_team = _flag("Teammates may see the command, environment and output.")
    gpus = GpuCounts(required=False, help_text="The job's total, or a list of acceptable totals.")
    nodes = _optional_number(1, 10_000, "Null for the fewest that fit.")
    distributed = _flag("It can run spread over more nodes than it needs.")
    gpu_types = serializers.ListField(
        child=Text(max_length=128, allow_blank=False, trim_whitespace=True),
        required=False,
        max_length=64,
    )
    min_gpu_memory_gib = serializers.FloatField(
        min_value=0, max_value=100_000, required=False, allow_null=True
    )
    cpus = _optional_number(1, 100_000, "For each node. Null: in proportion to the GPUs.")
    memory_mib = _optional_number(16, 2**30, "For each node. Null: in proportion to the GPUs.")
    time_limit_s = _optional_number(1, 10**9, "For each attempt. Null for none.")
    retries = serializers.IntegerField(min_value=0, max_value=100, required=False)
    resumable = _flag("It checkpoints, so it may be stopped and moved.")
    interruptible = _flag("It may be requeued to make room for another team.")
    priority = serializers.IntegerField(
        min_value=-1000, max_value=1000, required=False, help_text="Among your own jobs."
    )
    workload = Text(
        required=False,
        allow_null=True,
        max_length=200,
        trim_whitespace=True,
        help_text="Your runs with one tag share their learned speeds. Default: by the command.",
    )
    signal = Text(
        required=False, allow_null=True, help_text="Sent before a time limit or a preemption."
    )
    signal_lead_s = serializers.IntegerField(min_value=1, max_value=86400, required=False)
    signal_target = serializers.ChoiceField(get_args(SignalTarget), required=False)

    def validate_signal(self, name: str | None) -> str | None:
        name = (name or "").strip().upper().removeprefix("SIG")
        if name and name not in SIGNALS:
            raise ValidationError(f"Choose one of {', '.join(SIGNALS)}.")
        return name or None

    def validate_command(self, command: str | None) -> str | None:
        return _as_on_unix(command, MAX_TEXT_BYTES)

    def validate_script(self, script: str | None) -> str | None:
        return _as_on_unix(script, MAX_SCRIPT_BYTES)

    def validate_args(self, args: list[str]) -> list[str]:
        _check_size("".join(args), MAX_TEXT_BYTES)
        return args

    def validate_env(self, env: dict[str, str]) -> dict[str, str]:
        if len(env) > MAX_ITEMS:
            raise ValidationError(f"There are {len(env):,} variables; the limit is {MAX_ITEMS:,}.")
        for name in env:
            if not VARIABLE.fullmatch(name):
                raise ValidationError(f"{name[:80]!r} is not the name of a variable.")
            if name in RESERVED_VARIABLES:
                raise ValidationError(f"{name} is set for each job when it starts. Leave it out.")
        _check_size("".join([*env, *env.values()]), MAX_TEXT_BYTES)
        return env

    def validate_workdir(self, workdir: str | None) -> str | None:
        if workdir and workdir != "~" and not workdir.startswith(("/", "~/")):
            raise ValidationError("Give an absolute path, or one that begins with ~/.")
        return workdir or None

    def validate_name(self, name: str | None) -> str:
        if re.search(r"[\x00-\x1f\x7f-\x9f]", name or ""):
            raise ValidationError("A name is one line, without control characters.")
        return name or ""

    def validate_gpu_types(self, names: list[str]) -> list[str]:
        return list(dict.fromkeys(name.lower() for name in names))

    def validate_min_gpu_memory_gib(self, gib: float | None) -> float | None:
        if gib != gib:
            raise ValidationError("A valid number is required.")
        return gib

    def validate(self, attrs: dict[str, Any]) -> dict[str, Any]:
        if bool(attrs.get("command")) == bool(attrs.get("script")):
            raise ValidationError({"command": ["Give a command or a script, and not both."]})
        if attrs.get("args") and not attrs.get("script"):
            raise ValidationError(
                {"args": ["Arguments go with a script. Add them to the command instead."]}
            )
        if longest := settings.MAX_TIME_LIMIT_S:
            limit = attrs.setdefault("time_limit_s", longest)
            if limit is None or limit > longest:
                raise ValidationError(
                    {"time_limit_s": [f"Jobs here may run for at most {longest:,} s."]}
                )
        if attrs.get("resumable"):
            attrs["interruptible"] = True
        _check_warning(attrs)
        return attrs


def _check_warning(attrs: dict[str, Any]) -> None:
    usual = Resources()
    lead_s, limit_s = attrs.get("signal_lead_s", usual.signal_lead_s), attrs.get("time_limit_s")
    if attrs.get("signal") and limit_s and lead_s >= limit_s:
        text = f"The signal would come {lead_s:,} s before a time limit of only {limit_s:,} s."
        raise ValidationError({"signal_lead_s": [text]})
    for name in () if attrs.get("signal") else ("signal_lead_s", "signal_target"):
        if attrs.get(name, getattr(usual, name)) != getattr(usual, name):
            raise ValidationError({"signal": [f"Name the signal that {name} is for."]})


def _as_on_unix(text: str | None, limit: int) -> str | None:
    """Editors add a byte order mark, and a browser's text area always sends CRLF."""
    text = (text or "").removeprefix("\ufeff")
    _check_size(text, limit)
    text = text.replace("\r\n", "\n") if "\n" in text else text.replace("\r", "\n")
    if directive := SBATCH.search(text):
        line = text.count("\n", 0, directive.start()) + 1
        raise ValidationError(
            f"Line {line}: #SBATCH lines are not supported. Remove them, and ask for resources "
            "with the job's fields or flags."
        )
    return text if text.strip() else None


def _check_size(text: str, limit: int) -> None:
    if (size := len(text.encode())) > limit:
        raise ValidationError(f"This is {size:,} bytes; the limit is {limit:,}.")


@dataclass(frozen=True)
class Checked:
    job: Job  # not saved
    warnings: list[str]


def check(user: User, data: object) -> Checked:
    """Raises ValidationError if it is malformed, or could never run."""
    serializer = SubmissionSerializer(data=data)
    serializer.is_valid(raise_exception=True)
    values = serializer.validated_data
    resources, payload = Resources(**_part(values, Resources)), Payload(**_part(values, Payload))
    job = Job(
        owner=user,
        team=_team(user, values.get("team")),
        given_name=values.get("name", ""),
        share_with_team=values.get("share_with_team", False),
        stored_resources=vars(resources),
        stored_payload=vars(payload),
        workload=payload.workload_key(user.pk),
    )
    return Checked(job, _admit(job))


def _part(values: dict[str, Any], kind: type[Resources | Payload]) -> dict[str, Any]:
    return {field.name: values[field.name] for field in fields(kind) if field.name in values}


def _team(user: User, name: str | None) -> Team:
    if not name and user.own_teams:
        return user.own_teams[0]
    for team in Team.objects.filter(name=name) if user.is_admin else user.own_teams:
        if team.name == name:
            return team
    mine = ", ".join(team.name for team in user.own_teams)
    text = (
        f"You are in no team named {name}. Yours: {mine}."
        if mine
        else "You are in no team. Ask an admin."
    )
    raise ValidationError({"team": [text]})


def _admit(job: Job) -> list[str]:
    """Warnings about GPU counts that could never run. If none could, that is an error."""
    owner, team = job.owner, job.team
    cluster = model.Snapshot(
        nodes=inventory.for_scheduler(inventory.current_nodes()),
        teams={team.name: model.Team(max_gpus=team.max_gpus)},
        user_caps={} if owner.max_gpus is None else {owner.username: owner.max_gpus},
    )
    wish = model.Job(0, team.name, owner.username, job.resources.request(owner.unix_account))
    counts = wish.request.gpu_counts
    refusals = {gpus: no for gpus in counts if (no := admission.refusal(wish, gpus, cluster))}
    if len(refusals) == len(counts):
        refusal: admission.Refusal | None = refusals[counts[0]]
    else:
        refusal = admission.unknown_types(wish.request, menu(index(cluster.nodes)).installed)
    if refusal:
        raise ValidationError({refusal.field or "non_field_errors": [refusal.text]})
    return [f"It cannot run with {gpus} GPUs. {no.text}" for gpus, no in refusals.items()]
