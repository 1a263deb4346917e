"""The nodes that `up` serves itself, and the process that serves them."""

import re
import shutil
import socket
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from django.conf import settings
from django.core.management import CommandError
from django.db import transaction
from rest_framework.serializers import ValidationError

from agents.protocol.local import LocalBridge, LocalCluster, LocalNode, Simulation
from portal.backends.slurm import local as local_bridge
from portal.cluster import queries
from portal.cluster import services as inventory
from portal.cluster.models import Gpu, Node
from portal.core.audit.services import changing
from portal.core.validation import messages
from portal.jobs.models import Worker
from scheduler import cluster_file
from scheduler.cluster_file import NodeSpec

DEFAULT_CLUSTER = Path(__file__).with_name("default-cluster.toml")
MAX_LOCAL_NODES = 250
AGENT = (sys.executable, "-P", "-m", "agents.local")


def choose_nodes(path: Path | None) -> list[NodeSpec] | None:
    """The simulated nodes to serve, or None for this machine's real GPUs."""
    if path is None and subprocess.call([*AGENT, "--has-gpus"]) == 0:
        return None
    path = path or DEFAULT_CLUSTER
    try:
        with path.open("rb") as file:
            nodes = cluster_file.parse(file.read(cluster_file.MAX_BYTES + 1))
    except OSError as error:
        raise CommandError(f"{path}: {error.strerror}") from None
    except cluster_file.ClusterFileError as error:
        raise CommandError(f"{path}: {error}") from None
    if len(nodes) > MAX_LOCAL_NODES:
        raise CommandError(
            f"{path}: {len(nodes):,} nodes; `up` simulates at most {MAX_LOCAL_NODES}"
        )
    return nodes


def check_slurm() -> None:
    for name in ("sbatch", "scancel", "scontrol", "sinfo", "squeue"):
        if not shutil.which(name):
            raise CommandError(f"--slurm needs Slurm's commands, and {name} is not on the PATH.")


def enrol(
    specs: list[NodeSpec] | None,
    url: str,
    slurm: bool = False,
    confirm_s: float = 0,
    trust_members: bool = False,
) -> LocalCluster:
    """With new tokens at every start. Local nodes that are no longer wanted are retired."""
    wanted = {_own_name(): None} if specs is None else {spec.name: spec for spec in specs}
    retired = retired_by_admins()
    try:
        nodes = [_node(n, spec, trust_members) for n, spec in wanted.items() if n not in retired]
        token = local_bridge.enrol(trust_members) if slurm else ""
    except ValidationError as error:
        raise CommandError(" ".join(messages(error.detail))) from None
    Node.objects.filter(local=True).update(trusted=trust_members)  # Slurm's nodes too
    _retire_unwanted([node.name for node in nodes], slurm)
    bridge = (
        LocalBridge(name=local_bridge.NAME, token=token, confirm_s=confirm_s) if slurm else None
    )
    folder = settings.DATA_DIR / "agents"
    return LocalCluster(url=url, state_dir=folder, nodes=tuple(nodes), bridge=bridge)


def retired_by_admins() -> list[str]:
    """Those that `up` retires itself are no longer `local`, so they return when wanted again."""
    return list(queries.local_nodes_retired_by_admins().values_list("name", flat=True))


def bring_back(names: list[str]) -> None:
    nodes = Node.objects.filter(name__in=names)
    for name in sorted(set(names) - {node.name for node in nodes})[:1]:
        raise CommandError(f"--bring-back: there is no node named {name}.")
    for node in nodes.filter(name__in=retired_by_admins()):
        with changing("node", node, "local"):
            inventory.disown(node)


@transaction.atomic
def _retire_unwanted(wanted: list[str], slurm: bool) -> None:
    busy = Worker.objects.filter(released_at=None).values("node")
    dropped = queries.local_nodes().exclude(name__in=wanted)
    dropped.update(connected_at=None)
    for node in dropped.exclude(pk__in=busy):
        inventory.retire(node)
        inventory.disown(node)
    if not slurm:
        local_bridge.retire_if_idle()


def _own_name() -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "-", socket.gethostname().partition(".")[0]) or "local"


def _node(name: str, spec: NodeSpec | None, trusted: bool) -> LocalNode:
    token = inventory.enrol(name, spec.rack if spec else "", trusted=trusted, local=True)
    if spec is None:
        return LocalNode(name=name, token=token, simulation=None)
    # The file is the truth: GPUs that it no longer lists are gone, not missing.
    listed = {"type": spec.gpu_type, "index__lt": spec.gpus}
    Gpu.objects.filter(node__name=name).exclude(**listed).update(removed=True)
    hardware = asdict(spec)
    if sharing := hardware.pop("sharing"):  # else it is as an admin has set it
        Node.objects.filter(name=name).update(sharing=sharing)
    return LocalNode(name=name, token=token, simulation=Simulation(**hardware))


def keep_running(cluster: LocalCluster) -> None:
    """The agent leaves when its standard input closes, so it never outlives the server."""
    while True:
        with subprocess.Popen(
            AGENT, stdin=subprocess.PIPE, bufsize=0, start_new_session=True
        ) as agent:
            assert agent.stdin
            with suppress(BrokenPipeError):
                agent.stdin.write(cluster.model_dump_json().encode() + b"\n")
            agent.wait()
        time.sleep(1)


def all_connected(cluster: LocalCluster) -> bool:
    if cluster.bridge and not local_bridge.is_connected():
        return False
    return not Node.objects.filter(
        name__in=[node.name for node in cluster.nodes], connected_at=None
    ).exists()
