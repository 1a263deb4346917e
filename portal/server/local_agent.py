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
from rest_framework.serializers import ValidationError

from agents.devices.real import has_gpus
from agents.local import LocalBridge, LocalCluster, LocalNode, Simulation
from portal.inventory import bridges
from portal.inventory import services as inventory
from portal.inventory.models import Bridge, Gpu, Node
from portal.jobs.models import Worker
from portal.validation import messages
from scheduler import cluster_file, words
from scheduler.cluster_file import NodeSpec

DEFAULT_CLUSTER = Path(__file__).with_name("default-cluster.toml")
MAX_LOCAL_NODES = 250
BRIDGE = "slurm"


def choose_nodes(path: Path | None) -> list[NodeSpec] | None:
    """The simulated nodes to serve, or None for this machine's real GPUs."""
    if path is None and has_gpus():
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
    specs: list[NodeSpec] | None, url: str, slurm: bool = False, confirm_s: float = 0
) -> LocalCluster:
    """With new tokens at every start. Local nodes that are no longer wanted are retired."""
    try:
        nodes = [_real()] if specs is None else [_simulated(spec) for spec in specs]
        token = bridges.enrol(BRIDGE, trusted=True, local=True) if slurm else ""
    except ValidationError as error:
        raise CommandError(" ".join(messages(error.detail))) from None
    busy = Worker.objects.filter(released_at=None).values("node")
    dropped = Node.objects.filter(local=True, retired_at=None, bridge=None)
    dropped = dropped.exclude(name__in=[node.name for node in nodes])
    dropped.update(connected_at=None)
    for node in dropped.exclude(pk__in=busy):
        inventory.retire(node)
    for unwanted in () if slurm else Bridge.objects.filter(local=True, retired_at=None):
        unwanted.nodes.update(connected_at=None)
        if not unwanted.nodes.filter(pk__in=busy).exists():
            bridges.retire(unwanted)
    bridge = LocalBridge(name=BRIDGE, token=token, confirm_s=confirm_s) if slurm else None
    folder = settings.DATA_DIR / "agents"
    return LocalCluster(url=url, state_dir=folder, nodes=tuple(nodes), bridge=bridge)


def _real() -> LocalNode:
    name = re.sub(r"[^A-Za-z0-9_-]", "-", socket.gethostname().partition(".")[0]) or "local"
    return LocalNode(
        name=name, token=inventory.enrol(name, "", trusted=True, local=True), simulation=None
    )


def _simulated(spec: NodeSpec) -> LocalNode:
    token = inventory.enrol(spec.name, spec.rack, trusted=True, local=True)
    # The file is the truth: GPUs that it no longer lists are gone, not missing.
    Gpu.objects.filter(node__name=spec.name).exclude(
        type=spec.gpu_type, index__lt=spec.gpus
    ).update(removed=True)
    return LocalNode(name=spec.name, token=token, simulation=Simulation(**asdict(spec)))


def keep_running(cluster: LocalCluster) -> None:
    """The agent leaves when its standard input closes, so it never outlives the server."""
    while True:
        command = [sys.executable, "-P", "-m", "agents.local"]
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, bufsize=0, start_new_session=True
        ) as agent:
            assert agent.stdin
            with suppress(BrokenPipeError):
                agent.stdin.write(cluster.model_dump_json().encode() + b"\n")
            agent.wait()
        time.sleep(1)


def about_slurm() -> str:
    bridge = Bridge.objects.get(name=BRIDGE)
    nodes = words.count(bridge.nodes.filter(retired_at=None).count(), "node")
    serving = [f"Serving {nodes} of Slurm {bridge.version}."] if not bridge.problem else []
    return "\n".join([*serving, *bridge.cautions])


def all_connected(cluster: LocalCluster) -> bool:
    if cluster.bridge and Bridge.objects.filter(name=BRIDGE, connected_at=None).exists():
        return False
    return not Node.objects.filter(
        name__in=[node.name for node in cluster.nodes], connected_at=None
    ).exists()
