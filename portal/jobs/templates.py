"""Saved submissions, for their owner or a team."""

from typing import Any

from django.db import IntegrityError, transaction
from django.db.models import Q, QuerySet
from rest_framework import serializers
from rest_framework.serializers import ValidationError

from portal.accounts.models import Team, User
from portal.jobs import services, submission
from portal.jobs.fields import Scalar, Text, check_variable
from portal.jobs.models import Job, Template
from portal.validation import NameField, StrictSerializer, refuse_unknown

MAX_PARAMETERS = 30
MAX_TEMPLATES = 500  # for each user
# These belong to one run, not to every run like it.
_NOT_SAVED = ("after", "after_mode", "begin", "origin", "team")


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

    owner = serializers.CharField(source="owner.username", read_only=True)
    team = NameField(
        "name", queryset=Team.objects.all(), required=False, allow_null=True, help_text="Shares it."
    )
    spec = serializers.DictField(help_text="A submission.")
    parameters = serializers.ListField(
        child=ParameterSerializer(), required=False, max_length=MAX_PARAMETERS
    )

    class Meta:
        model = Template
        fields = ("id", "name", "description", "owner", "team", "spec", "parameters")
        validators = ()

    def validate_team(self, team: Team | None) -> Team | None:
        if team and team not in self.context["user"].own_teams:
            raise ValidationError(f"You are not in team {team}.")
        return team

    def validate_spec(self, spec: dict[str, Any]) -> dict[str, Any]:
        spec = {name: value for name, value in spec.items() if name not in _NOT_SAVED}
        submission.check(self.context["user"], spec)
        return spec

    def validate_parameters(self, parameters: list[dict[str, Any]]) -> list[dict[str, Any]]:
        if len({parameter["name"] for parameter in parameters}) < len(parameters):
            raise ValidationError("Two parameters have the same name.")
        return parameters

    def save(self, **more: Any) -> Any:
        user = self.context["user"]
        if self.instance is None and user.templates.count() >= MAX_TEMPLATES:
            raise ValidationError({"name": [f"You have {MAX_TEMPLATES} templates. Delete one."]})
        try:
            with transaction.atomic():
                return super().save(owner=user)
        except IntegrityError:
            raise ValidationError({"name": ["You have a template of this name."]}) from None


def visible_to(user: User) -> QuerySet[Template]:
    mine = Q(owner=user) | Q(team__in=user.own_teams)
    return Template.objects.filter(mine).select_related("owner", "team")


def submit(
    user: User, template: Template, values: dict[str, str], changes: dict[str, Any], key: str = ""
) -> Job:
    """`changes` are fields that override the template's."""
    refuse_unknown(values, (each["name"] for each in template.parameters), "parameter")
    env = dict(template.spec.get("env") or {})
    for parameter in template.parameters:
        name, choices = parameter["name"], parameter["choices"]
        env[name] = values.get(name, parameter["default"])
        if env[name] is None:
            raise ValidationError({name: ["This parameter has no default. Give a value."]})
        if choices and env[name] not in choices:
            raise ValidationError({name: [f"Choose one of {', '.join(choices)}."]})
    team = {"team": str(template.team)} if template.team in user.own_teams else {}
    more = changes.get("env", {})
    data = {
        **template.spec,
        **team,
        **changes,
        "env": env | more if isinstance(more, dict) else more,
    }
    return services.submit(user, data, key)
