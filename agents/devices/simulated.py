"""GPUs that do not exist. A held one shows a made-up load, the same for the same worker."""

import math
import random
import time
import uuid
from collections.abc import Mapping

from agents.devices.base import Reading
from agents.protocol import Device, Sample

IDLE_W, FULL_W = 45, 300


class SimulatedBackend:
    simulated = True

    def __init__(self, node: str, gpu_type: str, gpus: int, memory_mib: int) -> None:
        self._devices = tuple(
            Device(
                uuid=f"GPU-{uuid.uuid5(uuid.NAMESPACE_OID, f'gpuyard/{node}/{gpu_type}/{index}')}",
                type=gpu_type,
                model=f"Simulated {gpu_type}",
                index=index,
                memory_mib=memory_mib,
                pci_bus_id=f"00000000:{index + 1:02X}:00.0",
            )
            for index in range(gpus)
        )

    async def start(self) -> None:
        pass

    def read(self, busy: Mapping[str, str]) -> Reading:
        samples = {device.uuid: _sample(device, busy.get(device.uuid)) for device in self._devices}
        return Reading(devices=self._devices, samples=samples, driver="simulated")


def _sample(device: Device, worker: str | None) -> Sample:
    load = filled = 0.0
    if worker:
        character = random.Random(worker)
        level, filled = character.uniform(0.55, 0.92), character.uniform(0.3, 0.9)
        load = level + 0.07 * math.sin(time.time() / character.uniform(3, 9) + device.index)
    return Sample(
        utilization=round(100 * load),
        memory_used_mib=round(filled * (device.memory_mib or 0)),
        temperature_c=round(32 + 44 * load),
        power_w=round(IDLE_W + (FULL_W - IDLE_W) * load),
        processes=None if worker else (),
    )
