from collections.abc import Iterable

from django.db.models import Prefetch, QuerySet
from rest_framework.serializers import ValidationError

from portal.inventory.models import Gpu, Node, NodeState
from scheduler import model


def with_gpus() -> QuerySet[Node]:
    return Node.objects.prefetch_related(Prefetch("gpus", Gpu.objects.filter(removed=False)))


def current_nodes() -> list[Node]:
    return list(with_gpus().filter(retired_at=None))


def gpu_types() -> dict[str, int | None]:
    """Each type that can be asked for, with the memory of its smallest card."""
    gpus = Gpu.objects.filter(removed=False, node__retired_at=None)
    return dict(gpus.values_list("type", "memory_mib").distinct().order_by("type", "-memory_mib"))


def known_types(names: Iterable[str], also: Iterable[str] = ()) -> list[str]:
    """In lower case. Raises ValidationError for one that this cluster has not."""
    known, wanted = sorted({*gpu_types(), *also}), [name.lower() for name in names]
    for name in wanted:
        if name not in known:
            have = ", ".join(known) or "no GPUs"
            raise ValidationError(f"There is no GPU type {name[:80]!r}. This cluster has {have}.")
    return wanted


def for_scheduler(nodes: list[Node]) -> tuple[model.Node, ...]:
    return tuple(
        model.Node(
            name=node.name,
            gpus=tuple(
                model.Gpu(
                    gpu.uuid,
                    gpu.type,
                    gpu.memory_mib,
                    gpu.link_group,
                    bool(gpu.parent_uuid),
                    gpu.in_service,
                )
                for gpu in node.gpus.all()
            ),
            cpus=node.cpus,
            memory_mib=node.memory_mib,
            rack=node.rack,
            online=node.state == NodeState.ONLINE and not (node.is_out or node.unknown_workers),
            needs_account=node.switches_accounts,
            only_account=node.only_account,
            features=frozenset(node.features),
        )
        for node in nodes
        if node.last_seen_at  # it has said what it has
    )
