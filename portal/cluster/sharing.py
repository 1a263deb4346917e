"""Admins choose, for many nodes at once, whose jobs may share a GPU."""

from dataclasses import dataclass
from typing import Any

from django.db import transaction
from rest_framework import serializers
from rest_framework.serializers import ValidationError

from agents.protocol.slurm_syntax import hostlist
from portal.cluster import queries
from portal.cluster.models import Node, Sharing
from portal.core.audit.services import record
from portal.core.validation import StrictSerializer
from portal.core.wakeups import wake_scheduler

NOT_ISOLATED = (
    "Jobs on one GPU are not isolated from each other. They take turns at computing, so each can "
    "slow the others, and a GPU error that one causes can end them all. One that passes its share "
    "of memory may be stopped only after a neighbour has run out. A change stops no running job."
)


@dataclass(frozen=True)
class Result:
    sharing: str
    nodes: list[str]
    changed: list[str]


class NodeSharingSerializer(StrictSerializer):
    sharing = serializers.ChoiceField(Sharing.choices)
    nodes = serializers.ListField(
        child=serializers.CharField(max_length=1000),
        default=list,
        max_length=hostlist.MAX_HOSTS,
        help_text="Names, or ranges such as gpu[01-08].",
    )
    rack = serializers.CharField(default="", allow_blank=True, help_text="Only those in it.")
    gpu_type = serializers.CharField(default="", allow_blank=True, help_text="Only those with it.")
    all = serializers.BooleanField(default=False, help_text="In place of the three before.")

    def validate_nodes(self, names: list[str]) -> list[str]:
        try:
            return hostlist.expand(",".join(names))
        except ValueError as error:
            raise ValidationError(f"This is no list of nodes: {error}.") from None

    def validate_gpu_type(self, name: str) -> str:
        return name and queries.known_types([name])[0]

    def validate(self, attrs: dict[str, Any]) -> dict[str, Any]:
        if attrs["all"] == bool(attrs["nodes"] or attrs["rack"] or attrs["gpu_type"]):
            raise ValidationError(
                {"nodes": ["Choose either all nodes, or some by name, rack or GPU type."]}
            )
        return attrs


def choose(data: object) -> Result:
    """Raises ValidationError, and then changes none."""
    given = NodeSharingSerializer(data=data)
    given.is_valid(raise_exception=True)
    asked = given.validated_data
    nodes, changed = _meant(asked["nodes"], asked["rack"], asked["gpu_type"]), []
    for node in nodes:
        # One at a time: agents' heartbeats write many of these rows at once, in any order.
        if node.sharing != asked["sharing"] and _set(node.pk, asked["sharing"]):
            changed.append(node.name)
    wake_scheduler()
    return Result(asked["sharing"], [node.name for node in nodes], changed)


def _meant(names: list[str], rack: str, gpu_type: str) -> list[Node]:
    known = {node.name: node for node in queries.current_nodes()}
    for name in sorted(set(names) - known.keys())[:1]:
        raise ValidationError({"nodes": [f"There is no node {name[:64]}."]})
    nodes = [known[name] for name in names or known]
    nodes = [node for node in nodes if rack in ("", node.rack)]
    nodes = [n for n in nodes if not gpu_type or any(gpu.type == gpu_type for gpu in n.cards)]
    if not nodes:
        raise ValidationError({"nodes": ["No node matches."]})
    return nodes


@transaction.atomic
def _set(pk: int, sharing: str) -> bool:
    row = Node.objects.filter(pk=pk)
    name, before = row.select_for_update(no_key=True).values_list("name", "sharing").get()
    row.update(sharing=sharing)
    record("node", name, {"sharing": before}, {"sharing": sharing})
    return before != sharing
