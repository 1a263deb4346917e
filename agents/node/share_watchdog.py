"""Stop a job that uses more of a GPU's memory than its share. It needs no portal for that."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Mapping
from pathlib import Path

from agents.node import gpu_shares, simulated_use
from agents.node.devices.base import Backend, Reading
from agents.node.gpu_use import Owners, Use
from agents.protocol import messages
from agents.protocol.messages import Sample
from agents.supervisor.journal import JournalError, Order, Record

logger = logging.getLogger(__name__)

LOOK_EVERY_S = 1.0


class ShareWatchdog:
    def __init__(
        self,
        backend: Backend,
        folder: Path,
        live_orders: Callable[[], Mapping[str, Order]],
        cgroup_parents: Mapping[str, str],
    ) -> None:
        self._backend, self._folder, self._live_orders = backend, folder, live_orders
        self._cgroup_parents = cgroup_parents
        self._trial: asyncio.Future[bool] | None = None  # of the driver's limit
        self._lists_processes = self._tells_their_memory = True  # the driver, as last seen
        self.has_shares = False

    @property
    def enforced(self) -> tuple[str, ...]:
        by_driver = bool(self._trial and self._trial.done() and self._trial.result())
        means = {
            messages.SHARES_BY_DRIVER: by_driver,
            messages.SHARES_BY_WATCHDOG: self._lists_processes and self._tells_their_memory,
        }
        return tuple(filter(means.get, means))

    async def run(self) -> None:
        """Heartbeats read too, but only while the portal answers."""
        while True:
            try:
                if any(order.gpu_memory_mib for order in self._live_orders().values()):
                    self.read()
            except (OSError, JournalError) as error:
                logger.error("Could not check the shares of GPUs; trying again: %s", error)
            await asyncio.sleep(LOOK_EVERY_S if self.has_shares else messages.HEARTBEAT_S)

    def read(self) -> Reading:
        """The latest reading, with its outsiders and its shares. It stops those that are over."""
        orders = self._live_orders()
        limits = {key: mib for key, order in orders.items() if (mib := order.gpu_memory_mib)}
        self.has_shares = bool(limits)
        reading = self._backend.read({u: key for key, its in orders.items() for u in its.gpus})
        if self._backend.simulated:
            samples, uses = _simulated(reading, orders)
        else:
            samples, uses = self._measured(reading, orders)
            self._note_the_means(reading)
        uses = {key: use for key, use in uses.items() if key in limits}
        for key, use in uses.items():
            if use.least_mib > limits[key]:
                self._stop(key, use.least_mib)
        shares = {key: use.shown for key, use in uses.items()}
        return reading.model_copy(update={"samples": samples, "shares": shares})

    def _measured(
        self, reading: Reading, orders: Mapping[str, Order]
    ) -> tuple[dict[str, Sample], dict[str, Use]]:
        owners = Owners(self._folder, orders)
        sizes = {device.uuid: device.memory_mib for device in reading.devices}
        uses = {
            key: owners.use_of(key, reading.samples[uuid], sizes.get(uuid))
            for key, order in orders.items()
            for uuid in order.gpus
            if order.gpu_memory_mib and uuid in reading.samples
        }
        return {uuid: owners.with_outsiders_marked(s) for uuid, s in reading.samples.items()}, uses

    def _stop(self, key: str, used_mib: int) -> None:
        try:
            Record(self._folder / key).request_stop_over_share(used_mib)
        except OSError as error:
            logger.error("Could not stop worker %s; trying again: %s", key, error)

    def _note_the_means(self, reading: Reading) -> None:
        if reading.is_cuda_pending:  # its lists of processes are withheld
            return
        lists = [sample.processes for sample in reading.samples.values()]
        sizes = [process.memory_mib for listed in lists for process in listed or ()]
        if lists:
            self._lists_processes = any(listed is not None for listed in lists)
        if sizes:
            self._tells_their_memory = any(size is not None for size in sizes)
        cards = [d for d in reading.devices if not (d.parent_uuid or d.not_ready)]
        if cards and self._trial is None:
            self._trial = asyncio.ensure_future(
                asyncio.to_thread(gpu_shares.driver_can_limit, cards[0], self._cgroup_parents)
            )


def _simulated(
    reading: Reading, orders: Mapping[str, Order]
) -> tuple[dict[str, Sample], dict[str, Use]]:
    samples, uses = dict(reading.samples), {}
    for device in reading.devices:
        if on_it := {key: order for key, order in orders.items() if device.uuid in order.gpus}:
            samples[device.uuid], its = simulated_use.on_card(device, samples[device.uuid], on_it)
            uses.update(its)
    return samples, uses


def offered(features: tuple[str, ...], reading: Reading) -> tuple[str, ...]:
    """Without shares, if a card takes one process at a time or does not tell its size."""
    if all(device.memory_mib and not device.is_exclusive for device in reading.devices):
        return features
    return tuple(feature for feature in features if feature != messages.GPU_SHARES)
