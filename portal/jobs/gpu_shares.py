"""Whether a share of one GPU goes with a job's other fields, and whether any node could give it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn

from rest_framework.serializers import ValidationError

from agents.protocol.messages import GPU_SHARES
from portal.cluster import queries as inventory
from portal.cluster.models import Gpu, Node, Sharing
from portal.jobs import shards
from portal.jobs.fields import Resources
from scheduler import model
from scheduler.gpu_shares import WHOLE_GPU, as_gpus

_BY_MEMORY = "shared_gpu_memory_gib"


def fill_in(values: dict[str, Any]) -> None:
    """An amount of memory means one GPU, whatever a script or a web tool would ask for."""
    if values.get(_BY_MEMORY):
        values.setdefault("gpus", 1)


def without_replaced(spec: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """A new number of GPUs takes the place of an amount of memory, and the other way round."""
    gone = "gpus" if changes.get(_BY_MEMORY) else _BY_MEMORY * (changes.get("gpus") is not None)
    return {name: value for name, value in spec.items() if name != gone}


def is_asked(values: Mapping[str, Any]) -> bool:
    return isinstance(values.get("gpus"), float) or bool(values.get(_BY_MEMORY))


def checked(asked: Resources, nodes: Sequence[Node]) -> Resources:
    """With the size that it has in whole shards, where it can run only on those."""
    if not asked.is_shared:
        return asked
    _check_fields(asked)
    usable = _nodes_that_share(asked, nodes)
    if asked.share_memory_mib:
        if usable and not any(gpu.memory_mib for node in usable for gpu in _cards(node, asked)):
            _refuse(_BY_MEMORY, "The GPUs' memory is not known here. Ask for a share such as 0.25.")
        return asked
    least = min((shards.rounded_up(asked.share, shards.on(node)) for node in usable), default=0)
    return replace(asked, rounded_share=min(least, WHOLE_GPU - 1)) if least > asked.share else asked


def warnings(asked: Resources) -> list[str]:
    text = f"Slurm gives whole shards, so this share counts as {as_gpus(asked.rounded_share)} GPU."
    return [text] if asked.rounded_share else []


def kinds_of_card() -> set[model.Gpu]:
    """One for each type and size that may be shared."""
    nodes = (node for node in inventory.recent_nodes() if node.sharing != Sharing.NEVER)
    kinds = {(gpu.type, gpu.memory_mib) for node in nodes for gpu in node.cards}
    return {model.Gpu("", kind, memory_mib) for kind, memory_mib in kinds}


def sizes(asked: Resources, kinds: Callable[[], set[model.Gpu]] = kinds_of_card) -> list[int]:
    """The thousandths of GPUs that it may come to hold. An amount of memory depends on the card."""
    if not asked.share_memory_mib:
        return [asked.rounded_share or asked.share or n * WHOLE_GPU for n in asked.gpu_counts]
    request = asked.request("")
    return sorted({request.share_of(gpu) for gpu in kinds() if request.accepts(gpu)}) or [WHOLE_GPU]


def most_held(asked: Resources) -> int:
    return sizes(asked)[-1]


def _check_fields(asked: Resources) -> None:
    if asked.share_memory_mib and asked.share:
        _refuse(_BY_MEMORY, f"Ask for {asked.gpus} GPU or for an amount of memory, not for both.")
    if asked.gpu_counts != (1,):
        _refuse(_BY_MEMORY, "This is a part of one GPU. Leave out the number of GPUs, or this.")
    if (count := asked.nodes or 1) > 1:
        _refuse("nodes", f"A share is of one GPU on one node. For {count} nodes, use whole GPUs.")
    if asked.exclusive:
        _refuse("exclusive", "Nobody could use the rest of its GPU. Ask for a whole one instead.")


def _nodes_that_share(asked: Resources, nodes: Sequence[Node]) -> list[Node]:
    """Empty if it could not have a whole GPU either, for which the scheduler names the cause."""
    suitable = [
        node
        for node in nodes
        if node.name in (asked.only_nodes or [node.name])
        and node.name not in asked.excluded_nodes
        and _cards(node, asked)
    ]
    allowed = [node for node in suitable if node.sharing != Sharing.NEVER]
    able = [node for node in allowed if GPU_SHARES in node.features]
    if able or not suitable:
        return able
    causes = {
        "an admin has turned sharing off": len(allowed) < len(suitable),
        "the agent is too old, and needs an upgrade": any(not node.pool for node in allowed),
        "Slurm has no shards, or not equally many on each GPU": any(n.pool for n in allowed),
    }
    why = "; or ".join(cause for cause, applies in causes.items() if applies)
    _refuse(
        _BY_MEMORY if asked.share_memory_mib else "gpus",
        f"No node that this job could use shares its GPUs: {why}. Ask for a whole GPU.",
    )


def _cards(node: Node, asked: Resources) -> list[Gpu]:
    return [gpu for gpu in node.cards if not asked.gpu_types or gpu.type in asked.gpu_types]


def _refuse(field: str, why: str) -> NoReturn:
    raise ValidationError({field: [why]})
