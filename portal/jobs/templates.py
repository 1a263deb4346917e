"""Saved submissions, for their owner or a team."""

from collections.abc import Mapping
from math import prod
from typing import Any

from django.db import IntegrityError, transaction
from rest_framework import serializers
from rest_framework.serializers import ValidationError

from portal.core.validation import NameField, StrictSerializer, refuse_unknown, validate_one_line
from portal.jobs import copies, gpu_shares, services, submission, variables
from portal.jobs.field_types import MAX_ITEMS, Scalar, Text, check_variable
from portal.jobs.fields import FIELDS
from portal.jobs.models import Job, Template
from portal.people.models import Team, User

MAX_PARAMETERS = 30
MAX_TEMPLATES = 500  # for each user
FOR_ONE_RUN = [name for name, field in FIELDS.items() if field.is_for_one_run]


class ParameterSerializer(StrictSerializer):
    name = serializers.CharField(max_length=64, validators=[check_variable])
    default = Scalar(required=False, allow_null=True, max_length=2000, help_text="Null: required.")
    choices = serializers.ListField(child=Scalar(max_length=200), required=False, max_length=100)
    help = Text(required=False, max_length=300)

    def validate(self, attrs: dict[str, Any]) -> dict[str, Any]:
        attrs = {"default": None, "choices": [], "help": "", **attrs}
        if attrs["choices"] and attrs["default"] not in (None, *attrs["choices"]):
            raise ValidationError(f"The default of {attrs['name']} is not among its choices.")
        return attrs


class TemplateSerializer(StrictSerializer, serializers.ModelSerializer[Template]):
    """Needs the `user` in its context."""

    name = serializers.CharField(max_length=100, validators=[validate_one_line])
    owner = serializers.CharField(source="owner.username", read_only=True)
    team = NameField(
        "name", queryset=Team.objects.all(), required=False, allow_null=True, help_text="Shares it."
    )
    spec = serializers.DictField(help_text="A submission.")
    parameters = serializers.ListField(
        child=ParameterSerializer(), required=False, max_length=MAX_PARAMETERS
    )
    shared_env = serializers.ListField(
        child=Text(),
        required=False,
        max_length=MAX_ITEMS,
        help_text="The variables whose values the team gets. Default: all but likely credentials.",
    )

    class Meta:
        model = Template
        fields = ("id", "name", "description", "owner", "team", "spec", "parameters", "shared_env")
        validators = ()

    def to_representation(self, template: Template) -> dict[str, Any]:
        spec = variables.without_inherited(spec_for(self.context["user"], template))
        shown = {"spec": spec, "shared_env": shared_env(template)}
        return {**super().to_representation(template), **shown}

    def validate_team(self, team: Team | None) -> Team | None:
        if team and team not in self.context["user"].own_teams:
            raise ValidationError(f"You are not in team {team}.")
        return team

    def validate_spec(self, spec: dict[str, Any]) -> dict[str, Any]:
        spec = {name: value for name, value in spec.items() if name not in FOR_ONE_RUN}
        submission.check(self.context["user"], spec)
        return spec

    def validate_parameters(self, parameters: list[dict[str, Any]]) -> list[dict[str, Any]]:
        if len({parameter["name"] for parameter in parameters}) < len(parameters):
            raise ValidationError("Two parameters have the same name.")
        return parameters

    def validate(self, attrs: dict[str, Any]) -> dict[str, Any]:
        names = variables.of_submission(attrs.get("spec") or getattr(self.instance, "spec", {}))
        for name in attrs.get("shared_env", ()):
            if name not in names:
                raise ValidationError({"shared_env": [f"It sets no variable {name[:80]!r}."]})
        return attrs

    def save(self, **more: Any) -> Any:
        user = self.context["user"]
        if self.instance is None and user.templates.count() >= MAX_TEMPLATES:
            raise ValidationError({"name": [f"You have {MAX_TEMPLATES} templates. Delete one."]})
        try:
            with transaction.atomic():
                return super().save(owner=user)
        except IntegrityError:
            raise ValidationError({"name": ["You have a template of this name."]}) from None


def shared_env(template: Template) -> list[str]:
    env, chosen = variables.of_submission(template.spec), template.shared_env
    return variables.look_harmless(env) if chosen is None else [n for n in chosen if n in env]


def spec_for(user: User, template: Template) -> dict[str, Any]:
    """Pages, answers and jobs get a template's submission only through this."""
    if template.owner_id == user.pk:
        return dict(template.spec)
    return copies.for_another(template.spec, user, keep=shared_env(template))


def to_run(user: User, template: Template) -> dict[str, Any]:
    """The submission that its parameters are added to. Each replaces what else would set it."""
    spec = spec_for(user, template)
    names = {parameter["name"] for parameter in template.parameters}
    if env := spec.get("env"):
        spec["env"] = {name: value for name, value in env.items() if name not in names}
    if names.intersection(spec.get("grid") or ()):
        spec = _without_axes(spec, names)
    if template.team in user.own_teams and not spec.get("team"):
        account = copies.script_alone(user, spec).get("team")
        if account not in [team.name for team in user.own_teams]:
            spec["team"] = str(template.team)
    return spec


def _without_axes(spec: dict[str, Any], names: set[str]) -> dict[str, Any]:
    """If only some of the grid's points were chosen, those that they become are."""
    grid, array = spec.pop("grid"), dict(spec.pop("array", None) or {})
    if not (left := {name: values for name, values in grid.items() if name not in names}):
        return spec
    sizes = [len(values) for values in grid.values()]

    def moved(index: int) -> int:
        new = 0
        for axis, name in enumerate(grid):
            if name in left:
                new = new * sizes[axis] + index // prod(sizes[axis + 1 :]) % sizes[axis]
        return new

    if "indices" in array:
        array["indices"] = sorted({moved(index) for index in array["indices"]})
    return spec | {"grid": left} | ({"array": array} if array else {})


def filled_in(template: Template, values: Mapping[str, str]) -> dict[str, str]:
    """Each parameter's value. An empty one takes its default."""
    found: dict[str, Any] = {}
    for parameter in template.parameters:
        name, default, choices = parameter["name"], parameter["default"], parameter["choices"]
        found[name] = values.get(name) or (values.get(name) if default is None else default)
        if found[name] is None:
            raise ValidationError({name: ["This parameter has no default. Give a value."]})
        if choices and found[name] not in choices:
            raise ValidationError({name: [f"Choose one of {', '.join(choices)}."]})
    return found


def submit(
    user: User, template: Template, values: dict[str, str], changes: dict[str, Any], key: str = ""
) -> Job:
    """`changes` are fields that override the template's. `values` may fill a withheld variable."""
    spec = gpu_shares.without_replaced(to_run(user, template), changes)
    env = spec.get("env") or {}
    withheld = [name for name, value in env.items() if value is None]
    refuse_unknown(
        values, [*(each["name"] for each in template.parameters), *withheld], "parameter"
    )
    if isinstance(more := changes.get("env", {}), dict):
        more = env | values | filled_in(template, values) | more
    if isinstance(shell := changes.get("origin"), dict):
        changes = changes | {"origin": _origin(spec.get("origin", {}), shell)}
    return services.submit(user, {**spec, **changes, "env": more}, key)


def _origin(saved: dict[str, Any], shell: dict[str, Any]) -> dict[str, Any]:
    """A template keeps the tools that it was saved with. One without gets those of this shell."""
    return saved if saved.get("env") and shell.get("only_tools") else saved | shell
