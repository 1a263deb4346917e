"""GPUs that do not exist. A held one shows a made-up load, the same for the same worker.

Trouble is rehearsed with a file in the agent's state folder: see docs/admins/nodes.md.
"""

from __future__ import annotations

import math
import random
import sys
import time
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from agents.node.devices.base import Reading
from agents.protocol.messages import Count, Device, GpuProcess, Message, Sample, Word, Xid

if sys.version_info >= (3, 11):
    import tomllib  # noqa: TID251
else:
    import tomli as tomllib

IDLE_W, FULL_W = 45, 300
TROUBLE_FILE = "trouble.toml"
MADE_UP_PID = 2**22  # no real process has it


class Trouble(Message):
    model_config = ConfigDict(extra="forbid")

    idle: bool = False
    outsider: Word = ""  # the account of a process that no job started
    xid: Count | None = None
    ecc_errors: Count = 0
    throttled: bool = False
    missing: bool = False


_TROUBLES, _NO_TROUBLE = TypeAdapter(dict[int, Trouble]), Trouble()


class SimulatedBackend:
    simulated = True

    def __init__(
        self, node: str, gpu_type: str, gpus: int, memory_mib: int, state_dir: Path | None = None
    ) -> None:
        self._trouble_file = state_dir / TROUBLE_FILE if state_dir else None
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

    async def refresh(self) -> None:
        pass

    def let_go(self, is_wanted: bool) -> None:
        pass

    def read(self, busy: Mapping[str, str]) -> Reading:
        troubles, since, problem = self._troubles()
        present = {
            d: t for d in self._devices if not (t := troubles.get(d.index, _NO_TROUBLE)).missing
        }
        samples = {d.uuid: _sample(d, busy.get(d.uuid), t, since) for d, t in present.items()}
        return Reading(devices=tuple(present), samples=samples, driver="simulated", problem=problem)

    def _troubles(self) -> tuple[dict[int, Trouble], float, str]:
        """By GPU index; when they were written; and what is wrong with the file."""
        if (path := self._trouble_file) is None or not path.exists():
            return {}, 0.0, ""
        try:
            found = _TROUBLES.validate_python(tomllib.loads(path.read_text("utf-8-sig")))
            return found, path.stat().st_mtime, ""
        except ValidationError as error:
            first = error.errors()[0]
            why = f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
        except (OSError, ValueError) as error:
            why = str(error)
        return {}, 0.0, f"{TROUBLE_FILE} is ignored: {why[:200]!r}."


def at_load(load: float, memory_mib: float) -> dict[str, Any]:
    """The figures of a sample, for a load from 0 to 1."""
    return {
        "utilization": round(100 * load),
        "memory_used_mib": round(memory_mib),
        "temperature_c": round(32 + 44 * load),
        "power_w": round(IDLE_W + (FULL_W - IDLE_W) * load),
    }


def _sample(device: Device, worker: str | None, trouble: Trouble, since: float) -> Sample:
    load = filled = 0.0
    outsider = GpuProcess(pid=MADE_UP_PID, account=trouble.outsider, name="python", is_outside=True)
    if worker and not trouble.idle:
        character = random.Random(worker)
        level, filled = character.uniform(0.55, 0.92), character.uniform(0.3, 0.9)
        load = level + 0.07 * math.sin(time.time() / character.uniform(3, 9) + device.index)
    return Sample(
        **at_load(load, filled * (device.memory_mib or 0)),
        processes=(outsider,) if trouble.outsider else (),
        xids=() if trouble.xid is None else (Xid(code=trouble.xid, at=since),),
        ecc_errors=trouble.ecc_errors,
        throttled=trouble.throttled,
    )
