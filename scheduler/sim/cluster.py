"""Turn a cluster file's nodes into the scheduler's."""

from collections.abc import Iterable

from scheduler.cluster_file import NodeSpec
from scheduler.model import Gpu, Node


def nodes(specs: Iterable[NodeSpec]) -> tuple[Node, ...]:
    return tuple(
        Node(
            name=spec.name,
            gpus=tuple(
                Gpu(f"{spec.name}/{index}", spec.gpu_type, spec.gpu_memory_mib)
                for index in range(spec.gpus)
            ),
            cpus=spec.cpus,
            memory_mib=spec.memory_mib,
            rack=spec.rack,
            speed=spec.speed,
            sharing=spec.sharing or "team",
        )
        for spec in specs
    )


def gpu_types(cluster: Iterable[Node]) -> frozenset[str]:
    return frozenset(gpu.type for node in cluster for gpu in node.gpus)
