"""A change that an admin considers: its validation, its words, and making it real."""

from collections.abc import Iterator
from typing import Any

from django.db import transaction
from rest_framework import serializers
from rest_framework.serializers import ValidationError

from portal.accounts import services as accounts
from portal.accounts.models import MAX_GPUS, Team, User, validate_name
from portal.control import options
from portal.validation import StrictSerializer
from portal.whatif.models import Replay, SlurmRun, State
from scheduler import words
from scheduler.model import POLICIES

MAX_WAITING = 5
SLURM = "slurm"
LABELS = {
    "weight": "weight",
    "guaranteed_gpus": "guarantee",
    "guaranteed_by_type": "guarantees by type",
    "max_gpus": "cap",
    "max_by_type": "caps by type",
}


def _gpus(**more: Any) -> serializers.IntegerField:
    return serializers.IntegerField(min_value=0, max_value=MAX_GPUS, **more)


class UserChange(StrictSerializer):
    guaranteed_gpus = _gpus(required=False)
    max_gpus = _gpus(required=False, allow_null=True)
    max_by_type = serializers.DictField(child=_gpus(), required=False)


class TeamChange(UserChange):
    weight = serializers.FloatField(min_value=0.001, max_value=1e6, required=False)
    guaranteed_by_type = serializers.DictField(child=_gpus(), required=False)


class Purchase(StrictSerializer):
    count = serializers.IntegerField(min_value=1, max_value=500, default=1)
    gpu_type = serializers.CharField(max_length=64, validators=[validate_name])
    gpus = serializers.IntegerField(min_value=1, max_value=64, help_text="On each node.")
    gpu_memory_gib = serializers.IntegerField(min_value=1, max_value=10_000, default=80)


class WhatIfSerializer(StrictSerializer):
    teams = serializers.DictField(child=TeamChange(), default=dict, help_text="By name.")
    users = serializers.DictField(child=UserChange(), default=dict, help_text="By name.")
    policy = serializers.ChoiceField(list(POLICIES), default=None, allow_null=True)
    nodes = serializers.ListField(child=Purchase(), default=list, max_length=10, help_text="More.")
    history = serializers.ChoiceField(
        ["portal", SLURM],
        required=False,
        help_text="With slurm, imported jobs are replayed, and `before` is what really happened.",
    )

    def validate(self, attrs: dict[str, Any]) -> dict[str, Any]:
        known = {
            "teams": set(map(str, Team.objects.all())),
            "users": set(map(str, User.objects.all())),
        }
        for field, names in known.items():
            for name in sorted(attrs[field].keys() - names)[:1]:
                raise ValidationError({field: [f"There is no {field[:-1]} {name[:80]!r}."]})
        if attrs.get("history") == SLURM and not SlurmRun.objects.exists():
            raise ValidationError({"history": ["Import Slurm's history first."]})
        if not any(describe(attrs)):
            raise ValidationError("Change a quota or the policy, or add nodes.")
        return attrs


def start(admin: User, data: object) -> Replay:
    """Raises ValidationError."""
    change = WhatIfSerializer(data=data)
    change.is_valid(raise_exception=True)
    if Replay.objects.filter(state=State.QUEUED).count() >= MAX_WAITING:
        raise ValidationError({"detail": f"{MAX_WAITING} replays are waiting. Cancel one."})
    return Replay.objects.create(created_by=admin, change=change.validated_data)


def cancel(replay: Replay) -> None:
    unended = Replay.objects.filter(pk=replay.pk, state__in=(State.QUEUED, State.RUNNING))
    unended.update(state=State.CANCELLED)


def describe(change: dict[str, Any]) -> Iterator[str]:
    if change.get("history") == SLURM:
        yield "Slurm's jobs under our scheduler"
    for kind in ("team", "user"):
        for name, values in change.get(f"{kind}s", {}).items():
            for field, value in values.items():
                yield f"{kind.title()} {name}: {LABELS[field]} {_shown(value)}"
    if change.get("policy"):
        yield f"Policy {change['policy']}"
    for more in change.get("nodes", ()):
        gpus = words.count(more["gpus"], f"{more['gpu_type']} GPU")
        yield f"{words.count(more['count'], 'more node')} with {gpus}"


def _shown(value: object) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{gpus} {kind}" for kind, gpus in value.items()) or "none"
    return "none" if value is None else str(value)


@transaction.atomic
def apply(change: dict[str, Any]) -> None:
    """Its quotas and its policy. Nodes come by joining."""
    for team in Team.objects.filter(name__in=change["teams"]):
        vars(team).update(change["teams"][team.name])
        accounts.save_team(team)
    for user in User.objects.filter(username__in=change["users"]):
        vars(user).update(change["users"][user.username])
        accounts.save_user(user)
    if change["policy"]:
        options.choose({"policy": change["policy"]})
