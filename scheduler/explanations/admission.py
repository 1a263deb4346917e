"""Refuse a request that could never run, with the cause and what would fit."""

from collections import Counter
from dataclasses import dataclass, replace
from difflib import get_close_matches

from scheduler import wording
from scheduler.fairness.amounts import thousandths
from scheduler.fairness.quota import Quotas
from scheduler.gpu_shares import WHOLE_GPU, memory_of
from scheduler.model import Job, Request, Snapshot
from scheduler.placement.cluster import index
from scheduler.placement.fit import on_each_type, shape_for
from scheduler.placement.ledger import Ledger
from scheduler.placement.options import option_finder

_NONE: frozenset[str] = frozenset()


@dataclass(frozen=True, slots=True)
class Refusal:
    field: str  # the field of the submission to change, or "" for none
    text: str


ADMINS_ONLY = Refusal(
    "",
    "It would have to run on the portal's own machine, which runs only admins' jobs: a job there "
    "can read the portal's database and everyone's logs. An admin can add a node on the Nodes "
    'page, or restart with "gpuyard-server up --trust-members". If you are an admin, use a '
    "token with the admin scope.",
)


def refusal(job: Job, gpus: int, snapshot: Snapshot) -> Refusal | None:
    """Why the job could not run with this GPU count even on the empty cluster."""
    offered = option_finder(index(snapshot.nodes))
    if offered.shape_for(job.request, gpus) is None:
        return misfit(job.request, gpus, offered.installed)
    return over_cap(job, gpus, snapshot)


def over_cap(job: Job, gpus: int, snapshot: Snapshot) -> Refusal | None:
    """The cap that the job would break even alone. A spent budget can be waited out."""
    caps = Quotas(replace(snapshot, running=()))
    cluster = index(snapshot.nodes)
    cap = caps.refusal(job, thousandths(cluster, job.request, gpus))
    if caps.by_type and not cap:
        installed = option_finder(cluster).installed
        if shape := shape_for(job.request, gpus, installed):
            cap = caps.refusal_on_every(job, on_each_type(job.request, shape, installed))
    return Refusal("gpus", cap.text) if cap and cap.code != "budget_spent" else None


def misfit(request: Request, gpus: int, installed: Ledger) -> Refusal:
    """Why a request fits nowhere, even on the empty cluster."""
    if request.by_member:
        as_admin = replace(request, by_member=False)
        is_shut_out = installed.serving(as_admin) and not installed.serving(request)
        if is_shut_out or shape_for(as_admin, gpus, installed):
            return ADMINS_ONLY
    return (
        (_no_share if request.is_shared else _no_node)(request, installed)
        or (_no_such_gpu(request, installed) if gpus else None)
        or _too_many(request, gpus, installed)
        or _short_of_host(request, gpus, installed)
    )


def unknown_types(request: Request, installed: Ledger) -> Refusal | None:
    known = sorted({gpu.type for room in installed.rooms.values() for gpu in room.gpus})
    for name in sorted(request.gpu_types.difference(known)):
        guess = "".join(f" Did you mean {close}?" for close in get_close_matches(name, known, 1))
        have = ", ".join(known) or "no GPUs"
        return Refusal(
            "gpu_types", f"There is no GPU type '{name}'. This cluster has {have}.{guess}"
        )
    return None


def _no_share(request: Request, installed: Ledger) -> Refusal | None:
    """Why it cannot have a share of the GPUs that would suit it whole."""
    whole = replace(request, share=0, share_memory_mib=0)
    if installed.acceptable(request):
        return None
    if not (suitable := installed.acceptable(whole)):
        return _no_node(whole, installed) or _no_such_gpu(whole, installed)
    if shared := installed.acceptable(replace(whole, share=1)):
        largest = max(shared, key=lambda gpu: gpu.memory_mib or 0)
        most_mib = memory_of(WHOLE_GPU, largest.memory_mib or 0)
        return Refusal(
            "shared_gpu_memory_gib",
            f"No share of a GPU has {wording.memory(request.share_memory_mib)}. The largest is of "
            f"the {largest.type}, with {wording.memory(most_mib)} ({most_mib} MiB). "
            "Ask for less, or for whole GPUs.",
        )
    return Refusal(
        "shared_gpu_memory_gib" if request.share_memory_mib else "gpus",
        f"The job needs {wording.gpus(request, 1)}, and no node allows sharing the "
        f"{wording.count(len(suitable), 'GPU')} that would suit it. Ask for 1 GPU, or ask an admin "
        "to allow sharing on the Nodes page.",
    )


def _no_node(request: Request, installed: Ledger) -> Refusal | None:
    if not installed.rooms:
        return Refusal("", "This cluster has 0 nodes. An admin adds one on the Nodes page.")
    if installed.serving(request):
        return None
    if not installed.serving(replace(request, only_nodes=_NONE, excluded_nodes=_NONE)):
        return _no_node_at_all(request, installed)
    field = "only_nodes" if request.only_nodes else "excluded_nodes"
    return Refusal(field, "None of the nodes that the job allows can run it.")


def _no_node_at_all(request: Request, installed: Ledger) -> Refusal:
    if installed.serving(Request(account=request.account)):
        lacking = ", ".join(sorted(request.features))
        return Refusal("", f"No node supports all that the job needs: {lacking}. Ask an admin.")
    if not request.account:
        return Refusal(
            "",
            "Jobs here run under their owner's Unix account, and the owner has none. "
            "An admin sets it on the People page.",
        )
    return Refusal("", f"No node runs jobs for the Unix account {request.account}.")


def _no_such_gpu(request: Request, installed: Ledger) -> Refusal | None:
    if installed.acceptable(request):
        return None
    if of_type := installed.acceptable(replace(request, min_gpu_memory_mib=0)):
        largest = max(of_type, key=lambda gpu: gpu.memory_mib or 0)
        return Refusal(
            "min_gpu_memory_gib",
            f"No acceptable GPU has {wording.memory(request.min_gpu_memory_mib)}. "
            f"The largest is the {largest.type}, with {wording.memory(largest.memory_mib or 0)}.",
        )
    elsewhere = (gpu for room in installed.rooms.values() for gpu in room.gpus)
    if any(map(request.accepts, elsewhere)):
        if request.only_nodes or request.excluded_nodes or request.features:
            return Refusal("gpu_types", "Those GPUs are on nodes that the job cannot use.")
        return Refusal(
            "gpu_types",
            "Those GPUs are on nodes that do not run jobs for the owner's Unix account "
            f"({request.account or 'none is set'}). An admin sets it on the People page.",
        )
    return unknown_types(request, installed)


def _too_many(request: Request, gpus: int, installed: Ledger) -> Refusal | None:
    if shape_for(replace(request, cpus=0, memory_mib=0), gpus, installed):
        return None
    sizes = [sum(map(request.accepts, room.gpus)) for room in installed.serving(request)]
    sizes = sorted((size for size in sizes if size or not gpus), reverse=True)
    if gpus > sum(sizes):
        types = Counter(gpu.type for gpu in installed.acceptable(request))
        have = ", ".join(f"{number} {name}" for name, number in sorted(types.items()))
        advice = f" ({have}). Ask for {sum(sizes)} or fewer." if sizes else ". Ask for 0 GPUs."
        return Refusal(
            "gpus",
            f"The job needs {wording.gpus(request, gpus)}, "
            f"and the cluster has {sum(sizes)}{advice}",
        )
    nodes = request.nodes or 1
    if nodes > len(sizes):
        return Refusal(
            "nodes",
            f"The job needs {nodes} nodes, and {wording.are(len(sizes))} suitable. "
            f"Ask for {len(sizes)} or fewer.",
        )
    if gpus < nodes:
        return Refusal(
            "gpus",
            f"The GPU count is the job's total, so {nodes} nodes need at least {nodes} GPUs, or 0.",
        )
    most = sum(sizes[:nodes])
    return Refusal(
        "gpus",
        f"The job needs {wording.gpus(request, gpus)} {wording.on_nodes(nodes)}, "
        f"and at most {most} fit. Ask for {most} or fewer, or for more nodes.",
    )


def _short_of_host(request: Request, gpus: int, installed: Ledger) -> Refusal:
    """Refuse its CPUs or memory, and name the most that would fit."""
    rooms = installed.rooms.values()

    def fits(cpus: int | None, memory_mib: int | None) -> bool:
        return (
            shape_for(replace(request, cpus=cpus, memory_mib=memory_mib), gpus, installed)
            is not None
        )

    if request.cpus and not fits(request.cpus, 0):
        most = max((n for n in {room.cpus for room in rooms} if fits(n, 0)), default=0)
        return Refusal(
            "cpus", f"The job needs {request.cpus:,} CPUs on each node, and at most {most:,} fit."
        )
    sizes = {room.memory_mib for room in rooms}
    most = max((mib for mib in sizes if fits(request.cpus, mib)), default=0)
    wanted = wording.memory(request.memory_mib) if request.memory_mib else "more"
    return Refusal(
        "memory_mib",
        f"The job needs {wanted} of memory on each node, and at most "
        f"{wording.memory(most)} ({most} MiB) fits.",
    )
