"""The types that a job's fields have. Each checks one value, without regard to the others."""

import json
import math
import re
import shlex
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any

from django import forms
from django.conf import settings
from drf_spectacular.utils import extend_schema_field
from rest_framework import serializers
from rest_framework.fields import empty
from rest_framework.serializers import ValidationError

from agents.protocol.slurm_syntax import hostlist
from agents.protocol.worker import RESERVED_VARIABLES
from gpuyard import units
from gpuyard.environment import LIMITS
from portal.core.validation import StrictSerializer, refuse_unknown, validate_one_line
from portal.jobs import field_text
from portal.jobs.declaration import Declared, FieldType, Input, RestField, Section
from portal.jobs.sbatch.script import SBATCH
from portal.jobs.sbatch.values import parse_array
from portal.people.models import MAX_GPUS
from scheduler.gpu_shares import WHOLE_GPU, as_gpus

MAX_SCRIPT_BYTES = 1 << 20
MAX_TEXT_BYTES = 100 << 10  # Linux passes at most 128 KiB in one argument
MAX_ITEMS = 1000
MAX_SECRETS = 32  # for one job; Linux passes a program about 2 MiB of variables
SIGNALS = ("USR1", "USR2", "TERM", "INT", "HUP", "QUIT", "URG", "XCPU")
MAX_INHERITED_BYTES = 512 << 10
WHEN = ("succeeded", "failed", "ended", "started", "task_succeeded")
_IMAGE = re.compile(r"~?/[^\x00-\x1f]+|[A-Za-z0-9][A-Za-z0-9_.:/@+-]*")
_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


class Text(serializers.CharField):
    """A string exactly as given: a number is not one, and no space is trimmed."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**{"trim_whitespace": False, "allow_blank": True, **options})

    def to_internal_value(self, data: Any) -> str:
        if not isinstance(data, str):
            self.fail("invalid")
        return super().to_internal_value(data)


_COUNT = {"type": "integer", "minimum": 0, "maximum": MAX_GPUS}
_SHARE = {"type": "number", "minimum": 0.001, "maximum": 0.999}


@extend_schema_field({"oneOf": [_COUNT, _SHARE, {"type": "array", "items": _COUNT, "minItems": 1}]})
class GpuCounts(RestField):
    """Only a share is stored as a float."""

    def to_internal_value(self, data: Any) -> Any:
        given = data if isinstance(data, list) else [data]
        if not 0 < len(given) <= 16 or not all(
            type(n) in (int, float) and 0 <= n <= MAX_GPUS for n in given
        ):
            raise ValidationError(
                f"Give a whole number from 0 to {MAX_GPUS:,}, a list of up to 16 of them, "
                "or a share of one GPU such as 0.25."
            )
        counts = [int(n) for n in given]
        if counts == given:
            return counts if isinstance(data, list) else counts[0]
        if isinstance(data, list):
            raise ValidationError("A list is of whole numbers. Give a share alone, as 0.25.")
        return _clean_share(data)

    def to_representation(self, value: Any) -> Any:
        return value


def _clean_share(gpus: float) -> float:
    if gpus > 1:
        whole = int(gpus)
        raise ValidationError(
            f"A share is less than one GPU, so {gpus} cannot be. Ask for {whole} or {whole + 1}."
        )
    thousandths = round(gpus * WHOLE_GPU)
    # A program's own arithmetic may be off in the last digit, as in 0.1 + 0.2.
    if not math.isclose(thousandths, gpus * WHOLE_GPU):
        raise ValidationError("Give a share in thousandths, from 0.001 to 0.999, such as 0.333.")
    return as_gpus(thousandths)


@extend_schema_field({"oneOf": [{"type": "string"}, {"type": "number"}, {"type": "boolean"}]})
class Scalar(Text):
    """The value of a variable, which JSON may give as a number."""

    def to_internal_value(self, data: Any) -> str:
        return super().to_internal_value(
            json.dumps(data) if isinstance(data, int | float) else data
        )


@extend_schema_field({"type": "array", "items": {"type": "integer", "minimum": 0}, "minItems": 1})
class Indices(RestField):
    def to_internal_value(self, data: Any) -> list[int]:
        if not (isinstance(data, list) and data and all(type(n) is int for n in data)):
            raise ValidationError("Give a list of whole numbers.")
        indices = sorted(set(data))
        if indices[0] < 0 or indices[-1] >= 2**31:
            raise ValidationError(f"An index is from 0 to {2**31 - 1:,}.")
        if len(indices) > settings.MAX_SWEEP_TASKS:
            raise ValidationError(f"A sweep has at most {settings.MAX_SWEEP_TASKS:,} tasks.")
        return indices

    def to_representation(self, value: Any) -> Any:
        return value


def whole_number(low: int, high: int) -> FieldType:
    rest = partial(serializers.IntegerField, min_value=low, max_value=high)
    return FieldType(rest, control=forms.IntegerField)


def number(low: float, high: float) -> FieldType:
    rest = partial(serializers.FloatField, min_value=low, max_value=high)
    return FieldType(rest, _clean_number, control=forms.FloatField)


def seconds(low: int, high: int) -> FieldType:
    rest = whole_number(low, high).rest
    return FieldType(rest, read=units.parse_duration, write=units.format_duration)


def mebibytes(low: int, high: int) -> FieldType:
    return FieldType(whole_number(low, high).rest, read=units.parse_memory, write="{}M".format)


def text(max_length: int) -> FieldType:
    return FieldType(partial(Text, max_length=max_length, trim_whitespace=True))


def one_of(labels: Mapping[str, str]) -> FieldType:
    """The first is the default, which the form sends as empty."""
    default, *others = labels
    choices = [("", labels[default]), *((name, labels[name]) for name in others)]
    return FieldType(
        partial(serializers.ChoiceField, list(labels)),
        write=lambda name: "" if name == default else name,
        control=partial(forms.ChoiceField, choices=choices),
    )


def several_of(labels: Mapping[str, str]) -> FieldType:
    return FieldType(
        _list_of(partial(serializers.ChoiceField, list(labels)), 16),
        lambda names: list(dict.fromkeys(names)),
        control=partial(_TICKS, choices=list(labels.items())),
    )


def _list_of(item: Callable[[], RestField], most: int) -> Callable[..., RestField]:
    return lambda **options: serializers.ListField(child=item(), max_length=most, **options)


def _names(most: int, max_length: int) -> Callable[..., RestField]:
    item = partial(Text, max_length=max_length, allow_blank=False, trim_whitespace=True)
    return _list_of(item, most)


# A part of the field `array`, with an input of its own.
MAX_PARALLEL = Declared(
    "max_parallel",
    default=None,
    allow_null=True,
    type=whole_number(1, 10**9),
    help="The most tasks that run at once.",
    input=Input(Section.SWEEP, 2, "At most at once", "no limit", hint=""),
)


class ArraySerializer(StrictSerializer):
    indices = Indices(required=False, help_text="With a grid: which of its points. Default: all.")
    max_parallel = MAX_PARALLEL.rest_field()


class AfterSerializer(StrictSerializer):
    job = serializers.IntegerField(min_value=0, max_value=2**62)
    when = serializers.ChoiceField(WHEN, default="succeeded")
    delay_s = serializers.IntegerField(min_value=0, max_value=10**8, required=False)


class OriginSerializer(StrictSerializer):
    dir = serializers.RegexField("^/", required=False, max_length=1024, trim_whitespace=False)
    host = Text(required=False, max_length=255)
    file = Text(required=False, max_length=200, help_text="The job's name, if it has no other.")
    path = Text(required=False, max_length=4096, help_text="The script's, for scontrol.")
    env = serializers.DictField(
        child=Text(), required=False, help_text="The job inherits them. Never shown."
    )
    only_tools = serializers.BooleanField(
        required=False, help_text="`env` has only what selects tools and caches."
    )
    umask = serializers.IntegerField(required=False, min_value=0, max_value=0o777)
    limits = serializers.DictField(
        child=serializers.IntegerField(min_value=-1, max_value=2**63 - 1),
        required=False,
        help_text="Soft limits such as NOFILE, for --propagate. -1 is unlimited.",
    )
    commands = serializers.ListField(
        child=Text(max_length=64),
        required=False,
        max_length=64,
        help_text="Programs such as mpirun that are on its PATH.",
    )

    def run_validation(self, data: Any = empty) -> Any:
        """It takes longer to check than all other fields, and a shell sends the same each time."""
        if not isinstance(data, dict):
            return super().run_validation(data)
        return json.loads(_checked_origin(json.dumps(data)))

    def validate_limits(self, limits: dict[str, int]) -> dict[str, int]:
        refuse_unknown(limits, LIMITS, "limit")
        return limits

    def validate_env(self, env: dict[str, str]) -> dict[str, str]:
        _check_size("".join([*env, *env.values()]), MAX_INHERITED_BYTES)
        return {name: value for name, value in env.items() if re.fullmatch(r"[^=\0]+", name)}


@lru_cache(maxsize=16)
def _checked_origin(given: str) -> str:
    """As JSON, so that each caller gets a copy of its own."""
    return json.dumps(OriginSerializer().to_internal_value(json.loads(given)))


def _clean_number(value: float | None) -> float | None:
    if value != value:
        raise ValidationError("A valid number is required.")
    return value


def _clean_shared_memory(gib: float | None) -> float | None:
    if _clean_number(gib) is not None and (gib or 0) * 1024 < 1:
        raise ValidationError("Ask for at least 1 MiB, or leave this out.")
    return gib


def _clean_signal(name: str | None) -> str | None:
    name = (name or "").strip().upper().removeprefix("SIG")
    if name and name not in SIGNALS:
        raise ValidationError(f"Choose one of {', '.join(SIGNALS)}.")
    return name or None


def _clean_command(command: str | None) -> str | None:
    command = _as_on_unix(command, MAX_TEXT_BYTES)
    if command and (directive := SBATCH.search(command)):
        line = command.count("\n", 0, directive.start()) + 1
        raise ValidationError(f"Line {line}: #SBATCH lines are read in a script. Send it as one.")
    return command


def _clean_setup(line: str | None) -> str | None:
    if re.search(r"[\r\n]", line or ""):
        raise ValidationError("Give one line. Join commands with &&, or source a file.")
    return line


def _clean_words(words: list[str] | None) -> list[str] | None:
    _check_size("".join(words or ()), MAX_TEXT_BYTES)
    return words


def _clean_variables(env: dict[str, Any]) -> dict[str, Any]:
    if len(env) > MAX_ITEMS:
        raise ValidationError(f"There are {len(env):,} variables; the limit is {MAX_ITEMS:,}.")
    for name in env:
        check_variable(name)
    _check_size("".join([*env, *filter(None, env.values())]), MAX_TEXT_BYTES)
    return env


def _clean_grid(grid: dict[str, list[str]] | None) -> dict[str, list[str]] | None:
    if grid:
        _clean_variables({name: "".join(values) for name, values in grid.items()})
    return grid or None


def _clean_folder(folder: str | None) -> str | None:
    if folder and folder != "~" and not folder.startswith(("/", "~/")):
        raise ValidationError("Give an absolute path, or one that begins with ~/.")
    return folder or None


def _clean_image(image: str | None) -> str | None:
    if image and not _IMAGE.fullmatch(image):
        raise ValidationError("Name an image, as docker.io/library/ubuntu:24.04 or /data/a.sif.")
    if image and image.endswith(".sif") and not re.match(r"~?/|.*://", image):
        raise ValidationError("Give an absolute path, or one that begins with ~/.")
    return image or None


def _clean_name(name: str | None) -> str:
    validate_one_line(name or "")
    return name or ""


def _clean_outputs(patterns: list[str]) -> list[str]:
    for pattern in patterns:
        if pattern.startswith(("/", "~")) or ".." in pattern.split("/"):
            raise ValidationError(f"{pattern[:80]!r} is not inside the working folder.")
    return patterns


def check_variable(name: str) -> None:
    if not _VARIABLE.fullmatch(name):
        raise ValidationError(f"{name[:80]!r} is not the name of a variable.")
    if name in RESERVED_VARIABLES:
        raise ValidationError(f"{name} is set for each job when it starts. Leave it out.")


def check_secret_name(name: str) -> None:
    """The refusal does not quote it, since it may be a value that was given by mistake."""
    if not _VARIABLE.fullmatch(name):
        raise ValidationError(
            "Give only the secret's name, such as HF_TOKEN: letters, digits and _, no digit first."
        )
    if name in (*RESERVED_VARIABLES, "HOME", "PATH"):
        raise ValidationError(f"{name} is set for each job when it starts. Choose another name.")


def _clean_secrets(names: list[str]) -> list[str]:
    for name in names:
        check_secret_name(name)
    return list(dict.fromkeys(names))


def _as_on_unix(text: str | None, limit: int) -> str | None:
    """Editors add a byte order mark, and a browser's text area always sends CRLF."""
    text = (text or "").removeprefix("\ufeff")
    _check_size(text, limit)
    text = text.replace("\r\n", "\n") if "\n" in text else text.replace("\r", "\n")
    return text if text.strip() else None


def _check_size(text: str, limit: int) -> None:
    if (size := len(text.encode())) > limit:
        raise ValidationError(f"This is {size:,} bytes; the limit is {limit:,}.")


_TICKS = partial(forms.MultipleChoiceField, widget=forms.CheckboxSelectMultiple)

YES_OR_NO = FieldType(serializers.BooleanField, control=forms.BooleanField)
NAME = FieldType(text(200).rest, _clean_name)
TEAM = FieldType(text(64).rest, control=forms.ChoiceField)
COMMAND = FieldType(Text, _clean_command, control=partial(forms.CharField, strip=False))
SETUP = FieldType(text(8000).rest, _clean_setup)
SCRIPT = FieldType(Text, lambda script: _as_on_unix(script, MAX_SCRIPT_BYTES))
WORDS = FieldType(_list_of(Text, MAX_ITEMS), _clean_words, shlex.split, shlex.join)
FOLDER = FieldType(partial(Text, max_length=1024), _clean_folder)
IMAGE = FieldType(text(1024).rest, _clean_image)
SNAPSHOT = FieldType(
    partial(Text, max_length=32), control=partial(forms.CharField, widget=forms.HiddenInput)
)
OUTPUTS = FieldType(
    _names(100, 1024), _clean_outputs, field_text.read_paths, field_text.write_paths
)
VARIABLES = FieldType(
    lambda **options: serializers.DictField(child=Text(allow_null=True), **options),
    _clean_variables,
    field_text.read_variables,
    field_text.write_variables,
)
SECRET_NAMES = FieldType(
    _names(MAX_SECRETS, 100), _clean_secrets, lambda text: text.replace(",", " ").split(), ", ".join
)
GPU_COUNTS = FieldType(GpuCounts, read=units.parse_counts, write=field_text.write_counts)
SHARED_MEMORY = FieldType(
    number(0, 100_000).rest, _clean_shared_memory, field_text.read_gibibytes, "{:.15g}".format
)
GPU_TYPES = FieldType(
    _names(64, 128), lambda names: list(dict.fromkeys(map(str.lower, names))), control=_TICKS
)
NODE_NAMES = FieldType(_names(MAX_ITEMS, 64), read=hostlist.expand, write=",".join)
SIGNAL = FieldType(
    Text,
    _clean_signal,
    write=_clean_signal,
    control=one_of({"": "none"} | {name: name for name in SIGNALS}).control,
)
MOMENT = FieldType(serializers.DateTimeField, lambda moment: moment and moment.isoformat())
TOOL_NAME = FieldType(
    partial(
        serializers.RegexField,
        r"^[\w .+-]*\Z",
        allow_blank=True,
        max_length=40,
        error_messages={"invalid": "Use letters, digits, spaces and . + - _ only."},
    )
)
ARRAY = FieldType(
    ArraySerializer,
    read=parse_array,
    write=lambda array: field_text.write_indices(array.get("indices", ())),
)
GRID = FieldType(
    lambda **options: serializers.DictField(
        child=serializers.ListField(child=Scalar(), min_length=1, max_length=100_000), **options
    ),
    _clean_grid,
    field_text.read_grid,
    field_text.write_grid,
)
DEPENDENCIES = FieldType(_list_of(AfterSerializer, MAX_ITEMS), read=field_text.read_dependencies)
ORIGIN = FieldType(partial(OriginSerializer, write_only=True))
