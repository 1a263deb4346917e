"""Turn the portal's launch into a supervisor's order: account, environment and limits."""

from __future__ import annotations

import os
import re
import secrets
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from agents.node import (
    container_orders,
    gpu_shares,
    listeners,
    network,
    portal_access,
    simulated_use,
)
from agents.node.container_gpus import Toolkit
from agents.node.devices.base import Reading
from agents.protocol import (
    curve_file,
    masking,
    messages,
    node_variables,
    nvidia_toolkit,
    progress,
    training,
)
from agents.protocol.messages import Launch
from agents.protocol.worker import GPU_MEMORY_VARIABLE, JOB_FOLDER_VARIABLE, WORKER_VARIABLE
from agents.supervisor.journal import LaunchError, Order
from agents.supervisor.launch import CODE

STANDARD_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
LASTING_TMP = "/var/tmp"
# Open MPI names its shared memory by the host, so simulated nodes would overwrite each other's.
_ON_ONE_MACHINE = {"OMPI_MCA_btl": "self,tcp", "OMPI_MCA_btl_tcp_if_include": "lo"}
# Simulated nodes offer more CPUs than the machine has, so a thread that spins starves the others.
_ON_SHARED_CPUS = {"OMP_WAIT_POLICY": "passive"}


@dataclass(frozen=True)
class Rules:
    """How one agent runs jobs."""

    node: str
    cgroup_parents: Mapping[str, str] = field(default_factory=dict)
    # Only the local agent of `gpuyard-server up`: even root runs jobs as itself.
    as_own_account: bool = False
    env: Mapping[str, str] = field(default_factory=dict)
    runtimes: Mapping[str, str] = field(default_factory=dict)  # for containers, with their programs
    docker_socket: str = ""
    toolkit: Toolkit = field(default_factory=Toolkit)
    image_caches: Path = container_orders.IMAGE_CACHES
    simulated: bool = False
    portal: Mapping[str, str] = field(default_factory=dict)  # how its jobs reach the portal

    @property
    def features(self) -> tuple[str, ...]:
        runtimes = container_orders.offered(self)
        has = {messages.CONTAINERS: runtimes, messages.APPTAINER: "apptainer" in runtimes}
        has[messages.STEP_CONTAINERS] = bool(runtimes.keys() - {"docker"})
        features = tuple(feature for feature in messages.FEATURES if has.get(feature, True))
        return features + (nvidia_toolkit.IS_UNSAFE,) * self.toolkit.access.is_unsafe


def order_for(
    key: str,
    launch: Launch,
    rules: Rules,
    reading: Reading,
    snapshot: Path | None = None,
    earlier_files: Mapping[str, bool] | None = None,
) -> Order:
    if launch.refusal:
        raise LaunchError(launch.refusal)
    hidden = hidden_minors(launch.gpus, reading) if "gpus" in rules.cgroup_parents else None
    scratch = f"{_scratch_parent(launch)}/gpuyard-job-{launch.job_id}-{secrets.token_hex(8)}"
    account = _account(launch, rules)
    container = container_orders.for_job(launch, rules, account, STANDARD_PATH)
    if container.get("runtime") == "docker":  # root mounts it, so its owner must not swap it
        container["holder"], scratch = scratch, f"{scratch}/job"
    # These put only the job's own GPUs into the container, where they count from 0.
    isolates = container.get("runtime") in ("podman", "docker") and not rules.simulated
    is_alone = hidden is not None or isolates
    visible = visible_devices(launch.gpus, reading, is_alone)
    paths = {name: launch.env[name] for name in launch.expanded}
    of_network = network.variables(launch.addresses, launch.rank)
    of_node = [name for name in of_network if name not in launch.env]
    env = {
        **_defaults(launch),
        **of_network,
        **(_ON_SHARED_CPUS if rules.simulated else {}),
        **rules.env,
        **{name: value for name, value in launch.env.items() if name not in paths},
        **node_variables.listing([*node_variables.names_in(launch.env), *of_node]),
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
        "CUDA_VISIBLE_DEVICES": visible,
        "GPUYARD_ATTEMPT": str(launch.attempt),
        "GPUYARD_CPUS": str(launch.cpus),
        "GPUYARD_CURVES_FILE": f"{scratch}/{curve_file.NAME}",
        "GPUYARD_GPU_UUIDS": ",".join(_in_pci_order(launch.gpus, reading)),
        "GPUYARD_JOB_ID": str(launch.job_id),
        "GPUYARD_NODE": rules.node,
        "GPUYARD_NODES": ",".join(launch.nodes),
        "GPUYARD_PROGRESS_FILE": f"{scratch}/{progress.FILE_NAME}",
        JOB_FOLDER_VARIABLE: scratch,
        WORKER_VARIABLE: key,
        **({masking.NAMES_VARIABLE: ",".join(launch.secrets)} if launch.secrets else {}),
    }
    if container and ("PATH" in paths or "PATH" not in launch.env):  # the image's own
        del env["PATH"]
    if launch.saving:
        workdir = f"{scratch}/{CODE}" if launch.snapshot else launch.workdir
        env |= training.variables(launch.saving.name, workdir, launch.signal)
    if launch.gpu_memory_mib is not None:
        env[GPU_MEMORY_VARIABLE] = str(launch.gpu_memory_mib)
    if rules.simulated and launch.gpus:
        env[simulated_use.FILE_VARIABLE] = f"{scratch}/{simulated_use.FILE_NAME}"
    if launch.web_tool:
        env["GPUYARD_WEB_SOCKET"] = f"{scratch}/{listeners.WEB_SOCKET}"
    if launch.batch or portal_access.names_a_command(launch):
        last_word = paths if "PATH" in paths else env
        last_word["PATH"] = f"{scratch}/bin:{last_word['PATH']}"
    if launch.batch:
        env |= dict.fromkeys(("SLURM_JOB_GPUS", "GPU_DEVICE_ORDINAL") if visible else (), visible)
    for_steps = container_orders.for_steps(rules, account) if launch.batch else {}
    return Order(
        command=launch.command,
        script=launch.script,
        args=list(launch.args),
        env=env,
        path_variables=paths,
        prelude=launch.prelude,
        umask=launch.umask,
        workdir=launch.workdir,
        account=account,
        cpus=launch.cpus,
        memory_mib=launch.memory_mib,
        time_limit_s=launch.time_limit_s,
        grace_s=launch.grace_s,
        log_cap_bytes=launch.log_cap_bytes,
        scratch=scratch,
        gpus=list(launch.gpus),
        gpu_memory_mib=launch.gpu_memory_mib,
        gpu_limit_command=_gpu_limit_command(launch, rules, reading, container.get("runtime")),
        hidden_minors=hidden or [],
        cgroup_parents=dict(rules.cgroup_parents),
        signal=launch.signal,
        signal_lead_s=launch.signal_lead_s,
        signal_target=launch.signal_target,
        is_resumable=bool(launch.saving),
        save_s=launch.saving.save_s if launch.saving else 0,
        longest_save_s=launch.saving.longest_save_s if launch.saving else 0,
        batch=launch.batch.model_dump() | for_steps if launch.batch else {},
        snapshot=str(snapshot or ""),
        outputs=list(launch.outputs),
        outputs_cap_bytes=launch.outputs_cap_bytes,
        own_files_since=launch.own_files_since,
        earlier_files=dict(earlier_files or {}),
        earlier_folder=launch.earlier_folder,
        container=container,
        portal=portal_access.for_job(launch, rules.portal, env),
        is_leased=launch.is_leased,
        meters_cpu=launch.meters_cpu,
    )


def _gpu_limit_command(
    launch: Launch, rules: Rules, reading: Reading, runtime: str | None
) -> list[str]:
    """Docker's containers are not in the job's cgroup."""
    if not launch.gpu_memory_mib or rules.simulated or runtime == "docker":
        return []
    device = next(device for device in reading.devices if device.uuid in launch.gpus)
    return gpu_shares.limit_command(device, launch.gpu_memory_mib, rules.cgroup_parents)


def _scratch_parent(launch: Launch) -> str:
    """A snapshot's folder holds results. /tmp may be in memory, and is emptied at a reboot."""
    must_last = launch.snapshot and not os.getenv("TMPDIR")
    return LASTING_TMP if must_last and os.access(LASTING_TMP, os.W_OK) else tempfile.gettempdir()


def _account(launch: Launch, rules: Rules) -> str:
    if rules.as_own_account or os.geteuid() != 0:
        return ""
    if not launch.account:
        raise LaunchError("The job's owner has no Unix account, and jobs never run as root.")
    return launch.account


def _defaults(launch: Launch) -> dict[str, str]:
    """What a submission may override. torchrun reads its options from PET_*."""
    processes = max(len(launch.gpus), 1)
    peers = {
        "MASTER_ADDR": launch.master_address,
        "MASTER_PORT": str(launch.master_port),
        "NNODES": str(len(launch.nodes)),
        "NODE_RANK": str(launch.rank),
        "NPROC_PER_NODE": str(processes),
    }
    for_torchrun = {f"PET_{name}": value for name, value in peers.items()}
    if launch.batch:  # the script runs on one node, and srun tells each task its own place
        peers = {name: peers[name] for name in ("MASTER_ADDR", "MASTER_PORT")}
        for_torchrun |= {"PET_NNODES": "1", "PET_NODE_RANK": "0"}
    return {
        "PATH": STANDARD_PATH,
        "LANG": "C.UTF-8",
        "PYTHONUNBUFFERED": "1",
        "OMP_NUM_THREADS": str(max(min(launch.cpus, os.cpu_count() or 1) // processes, 1)),
        **peers,
        **for_torchrun,
        **(gpu_shares.FRAMEWORK_DEFAULTS if launch.gpu_memory_mib else {}),
        **(_ON_ONE_MACHINE if _share_a_machine(launch) else {}),
    }


def _share_a_machine(launch: Launch) -> bool:
    addresses = [peer.address for peer in launch.batch.peers] if launch.batch else []
    return len(set(addresses)) < len(addresses)


def visible_devices(uuids: tuple[str, ...], reading: Reading, confined: bool) -> str:
    """Integers wherever they are sure to be right, since some libraries crash on UUIDs."""
    mine = _in_pci_order(uuids, reading)
    if any(device.parent_uuid for device in reading.devices if device.uuid in mine):
        return ",".join(mine)
    if confined:
        return ",".join(map(str, range(len(mine))))
    if not reading.every_card_whole:  # how CUDA would count past the others is unknown
        return ",".join(mine)
    cards = _in_pci_order(tuple(device.uuid for device in reading.devices), reading)
    return ",".join(str(cards.index(uuid)) for uuid in mine)


def _in_pci_order(uuids: tuple[str, ...], reading: Reading) -> list[str]:
    places = {device.uuid: (device.pci_bus_id, device.index) for device in reading.devices}
    for uuid in uuids:
        if uuid not in places:
            raise LaunchError(f"The GPU {uuid} does not answer.")
    return sorted(uuids, key=places.__getitem__)


def hidden_minors(uuids: tuple[str, ...], reading: Reading, dev: Path = Path("/dev")) -> list[int]:
    """Every card's device file but the job's own, those of unreadable cards included."""
    mine = {device.minor for device in reading.devices if device.uuid in uuids}
    if None in mine:
        raise LaunchError("The driver does not say which device file belongs to the job's GPU.")
    files = (re.fullmatch(r"nvidia(\d+)", path.name) for path in dev.iterdir())
    known = {device.minor for device in reading.devices if device.minor is not None}
    return sorted((known | {int(file[1]) for file in files if file}) - mine)
