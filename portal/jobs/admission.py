"""What a job needs of its nodes, and whether this cluster could ever give that."""

from collections.abc import Mapping
from typing import Any

from rest_framework.serializers import ValidationError

from agents.protocol import messages as protocol
from portal.cluster import queries as inventory
from portal.cluster.models import Node
from portal.jobs import backend_admission, gpu_shares, srun_lines, unsafe_toolkit
from portal.jobs.models import Job
from portal.jobs.sbatch.real_slurm import ForSlurm
from portal.jobs.sbatch.translate import Translation
from scheduler import model
from scheduler.explanations import admission
from scheduler.placement.cluster import index
from scheduler.placement.options import option_finder


def features_needed(
    values: Mapping[str, Any], script: Translation | None, nodes: list[Node]
) -> list[str]:
    """A node lists what it can do. One that is reached without an agent lacks most of these."""
    is_needed = {
        protocol.SLURM_SCRIPTS: script,
        protocol.FILES: values.get("snapshot") or values.get("outputs"),
        protocol.EARLIER_FILES: values.get("snapshot") and values.get("resumable"),
        protocol.CONTINUATIONS: values.get("continuations"),
        protocol.STREAMS: values.get("interactive"),
        protocol.PRELUDES: values.get("setup") or (script and script.needs_prelude),
        protocol.LEASES: values.get("lease_s"),
        protocol.SECRETS: values.get("secrets"),
        protocol.GPU_SHARES: gpu_shares.is_asked(values),
    }
    for_slurm = script.for_slurm if script else ForSlurm()
    return [
        *filter(is_needed.get, is_needed),
        *for_slurm.needs,
        *(srun_lines.features_needed(values, nodes) if script else ()),
        *backend_admission.features_needed(values, for_slurm.passed, nodes),
        *(_runtime_for(values["image"], bool(script)) if values.get("image") else ()),
    ]


def _runtime_for(image: str, is_slurm_script: bool) -> list[str]:
    if is_slurm_script:
        text = "A Slurm script cannot have one. Give --container-image to #SBATCH or srun."
        raise ValidationError({"image": [text]})
    is_apptainers = protocol.needs_apptainer(image)
    needed = protocol.APPTAINER if is_apptainers else protocol.CONTAINERS
    nodes = Node.objects.filter(retired_at=None)
    if not any(needed in node.features for node in nodes):
        text = (
            "An image like this needs Apptainer, which no node has. An admin installs it."
            if is_apptainers
            else unsafe_toolkit.refusal(nodes)
            or "No node has a container runtime. An admin sets up Apptainer, Podman or Docker."
        )
        raise ValidationError({"image": [text]})
    return [needed]


def check_fits(job: Job, nodes: list[Node]) -> list[str]:
    """Warnings about GPU counts that could never run. If none could, that is an error."""
    owner, team = job.owner, job.team
    cluster = model.Snapshot(
        nodes=inventory.for_scheduler(nodes),
        teams={team.name: model.Team(max_gpus=team.max_gpus, max_by_type=team.max_by_type)},
        users={owner.username: model.User(max_by_type=owner.max_by_type)},
        user_caps={} if owner.max_gpus is None else {owner.username: owner.max_gpus},
    )
    request = job.resources.request(owner.unix_account, owner.is_admin)
    asked = model.Job(0, team.name, owner.username, request)
    known = {node.name for node in cluster.nodes}
    for name in ("only_nodes", "excluded_nodes"):
        for node in sorted(getattr(asked.request, name) - known)[:1]:
            raise ValidationError({name: [f"There is no node {node}."]})
    counts = asked.request.gpu_counts
    refusals = {gpus: why for gpus in counts if (why := admission.refusal(asked, gpus, cluster))}
    if len(refusals) == len(counts):
        refusal: admission.Refusal | None = refusals[counts[0]]
    else:
        refusal = admission.unknown_types(
            asked.request, option_finder(index(cluster.nodes)).installed
        )
    if refusal:
        raise ValidationError({refusal.field or "non_field_errors": [refusal.text]})
    return [f"It cannot run with {gpus} GPUs. {why.text}" for gpus, why in refusals.items()]
