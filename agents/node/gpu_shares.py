"""How a job with a share of a GPU is started, so that it stays within the share."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping

from agents.protocol.messages import Device
from agents.supervisor import cgroups

# By default JAX takes 75% of a card at its first operation, and TensorFlow nearly all of it.
# Their fractions, and PyTorch's, are left alone: some versions refuse to start with them.
FRAMEWORK_DEFAULTS = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}
LIMIT_PROGRAM = (sys.executable, "-I", "-m", "agents.node.devices.memory_limit")
TRIAL_MIB = 256


def limit_command(device: Device, memory_mib: int, cgroup_parents: Mapping[str, str]) -> list[str]:
    """What sets the driver's limit, given a cgroup's folder. Empty where that cannot work."""
    if device.parent_uuid or os.geteuid() != 0 or "processes" not in cgroup_parents:
        return []
    return [*LIMIT_PROGRAM, device.uuid, str(memory_mib)]


def driver_can_limit(device: Device, cgroup_parents: Mapping[str, str]) -> bool:
    """Found by trying it on an empty cgroup, whose limit goes with it."""
    if not (command := limit_command(device, TRIAL_MIB, cgroup_parents)):
        return False
    try:
        with cgroups.empty(cgroup_parents["processes"]) as trial:
            return trial.limit_gpu_memory(command)
    except OSError:
        return False
