from collections.abc import Mapping
from typing import Protocol

from pydantic import Field

from agents.node.devices.outcomes import Outcome
from agents.protocol.messages import Device, Message, Sample, ShareUse


class Reading(Message):
    devices: tuple[Device, ...] = ()
    samples: dict[str, Sample] = Field(default_factory=dict)  # by UUID
    shares: dict[str, ShareUse] = Field(default_factory=dict)  # by worker; the watchdog adds them
    driver: str = ""
    problem: str = ""
    unsure_because: str = ""  # as in the inventory
    every_card_whole: bool = True  # none is unreadable or in MIG mode
    is_cuda_pending: bool = False  # there are GPUs, and CUDA has not answered yet
    start: Outcome = Outcome()  # of the last try to start NVML and CUDA


class Backend(Protocol):
    simulated: bool

    async def start(self) -> None:
        """Return once `read` has something to say."""

    def read(self, busy: Mapping[str, str]) -> Reading:
        """The latest reading, without blocking. `busy` names a worker on each GPU."""

    def let_go(self, is_wanted: bool) -> None:
        """Keep the driver closed, so that an admin can reset a GPU or change MIG."""

    async def refresh(self) -> None:
        """Return once CUDA has been tried again, or that has taken too long."""
