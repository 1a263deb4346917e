"""`--gres=shard` and `--gres=mps`, as a share of one GPU."""

from collections.abc import Sequence

from django.conf import settings

from portal.cluster.models import Node
from portal.jobs import shards
from portal.jobs.sbatch import shape, values
from portal.jobs.sbatch.directives import Directives
from portal.jobs.sbatch.models import Kind
from portal.jobs.sbatch.names import Names
from scheduler.gpu_shares import WHOLE_GPU, as_gpus

RESOURCES = ("shard", "mps")
MPS_PER_GPU = 100


def read(directives: Directives, names: Names, nodes: Sequence[Node]) -> None:
    """Afterwards --gres names one GPU, and has the share of it."""
    gres: values.Gres | None = directives.get("gres")
    parts = [n for n in gres.others if n in RESOURCES] if gres else []
    if not gres or not parts or names.row(Kind.RESOURCE, parts[0]):
        return
    name, directive = parts[0], directives.directive("gres")
    written = gres.written[gres.others.index(name)]
    if _only_slurm_can(name, directives, nodes):
        return
    try:
        if gres.gpus or parts[1:] or directives.among(shape.GPU_OPTIONS) != ["gres"]:
            raise ValueError(f"As in Slurm, a job with {name} can ask for no other GPUs.")
        asked = values.read_gpus(written.partition(":")[2] or "1", directive)
        per_gpu = _per_gpu(name, asked, nodes)
        if asked.number > per_gpu:
            raise ValueError(f"They must fit on one GPU, which has {name}:{per_gpu} here.")
    except ValueError as error:
        directives.refuse("gres", f"Cannot use {written[:80]}. {error}")
        return
    share = shards.as_share(asked.number, per_gpu) if asked.number else 0
    directive.value = values.Gres(
        values.Gpus(min(asked.number, 1), asked.type),
        [other for other in gres.others if other != name],
        [other for other in gres.written if other != written],
        share % WHOLE_GPU,
        asked.number * (name == "shard"),
    )
    meaning = f"A GPU has {name}:{per_gpu} here, so this is {as_gpus(share)} GPU."
    directive.warn(meaning + " No MPS server is started: compute time is shared." * (name == "mps"))


def _only_slurm_can(name: str, directives: Directives, nodes: Sequence[Node]) -> bool:
    """Then it is passed on as it is: real MPS, unequal GPUs, or shards on several nodes."""
    theirs = [node for node in nodes if name in node.pool_state.get("gpu_parts", ())]
    is_wide = shape.node_count(directives) > 1
    return bool(theirs) and (name == "mps" or is_wide or not any(map(shards.on, theirs)))


def _per_gpu(name: str, asked: values.Gpus, nodes: Sequence[Node]) -> int:
    """A real Slurm's number stands. Of several, the one that gives the job most."""
    if name == "mps":
        return MPS_PER_GPU
    typed = (n for n in nodes if not asked.type or any(g.type == asked.type for g in n.cards))
    counts = {count for node in typed if (count := shards.on(node))}
    enough = {count for count in counts if count >= asked.number}
    return min(enough) if enough else max(counts, default=settings.SHARDS_PER_GPU)
