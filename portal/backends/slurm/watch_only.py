"""The session of a watch-only agent: its samples go to the GPUs that Slurm has on its node."""

import time

from django.db.models import F
from django.utils import timezone

from agents.protocol.messages import Desired, Device, Inventory, Report, Sample
from portal.backends.base import Session, SupersededError
from portal.cluster.models import ClusterOptions, Gpu, Node
from portal.jobs.models import GpuClaim
from portal.monitoring.health.gpu_inspector import Inspector
from portal.monitoring.telemetry import live, own_use
from portal.monitoring.telemetry.claim_meter import Meter

REREAD_AFTER_S = 10.0


class WatchOnlySession(Session):
    """It is given no jobs, and does not keep its node online: only Slurm's word does."""

    node_id: int

    def __init__(self, node: Node) -> None:
        self.node_id = node.pk
        Node.objects.filter(pk=node.pk).update(epoch=F("epoch") + 1)
        self._node = Node.objects.filter(pk=node.pk, token_digest=node.token_digest)
        self._node = self._node.filter(epoch=Node.objects.get(pk=node.pk).epoch)
        self._gpus: dict[str, Gpu] = {}  # by their real UUIDs
        self._claims: dict[str, list[own_use.Held]] = {}
        self._options = ClusterOptions()
        self._meter, self._inspector = Meter(node.pk), Inspector()
        self._read_at = float("-inf")

    def receive(self, report: Report) -> Desired:
        if time.monotonic() - self._read_at > REREAD_AFTER_S:
            self.refresh()
        if report.inventory:
            self._match(report.inventory, report.slurm_minors)
        known = (report.samples or {}).items()
        self._take({self._gpus[uuid].uuid: sample for uuid, sample in known if uuid in self._gpus})
        return Desired(acknowledged=report.sequence)

    def refresh(self) -> None:
        if not self._node.exists():
            raise SupersededError
        claims = GpuClaim.objects.filter(gpu__node=self.node_id, ended_at=None)
        rows = claims.values_list("gpu__uuid", "pk", "started_at", "share", "worker__key")
        self._claims = {}
        for row in rows:
            self._claims.setdefault(row[0], []).append(own_use.Held(*row[1:]))
        self._options, self._read_at = ClusterOptions.current(), time.monotonic()

    def close(self) -> None:
        self._meter.store()

    def _match(self, inventory: Inventory, slurm_minors: tuple[int, ...]) -> None:
        """Where the counts differ, nothing is guessed."""
        gpus = list(Gpu.objects.filter(node=self.node_id, removed=False))
        devices = _in_slurms_order(inventory, slurm_minors)
        problem, self._gpus = inventory.problem, {}
        if len(devices) == len(gpus):
            self._gpus = {device.uuid: gpu for device, gpu in zip(devices, gpus, strict=True)}
        else:
            problem += (
                f" Its agent sees {len(devices)} GPUs and Slurm {len(gpus)}, so no load is shown."
            )
        for device in devices if self._gpus else ():
            facts = device.model_dump(include={"model", "memory_mib", "link_group"})
            Gpu.objects.filter(pk=self._gpus[device.uuid].pk).update(**facts)
        self._node.update(
            problem=problem.strip(),
            driver=inventory.driver,
            agent_version=inventory.agent_version,
            simulated=inventory.simulated,
        )

    def _take(self, samples: dict[str, Sample]) -> None:
        now = timezone.now()
        live.record(self.node_id, samples, time.time())
        # It cannot tell whose processes are on a shared GPU, so a share's use stays unknown.
        self._meter.add(own_use.by_claim(self._claims, samples, {}), now, self._options)
        # Slurm's other jobs are no intruders.
        quiet = {
            uuid: sample.model_copy(update={"processes": None}) for uuid, sample in samples.items()
        }
        self._inspector.inspect(self._gpus.values(), quiet, self._claims, now, self._options)


def _in_slurms_order(inventory: Inventory, minors: tuple[int, ...]) -> list[Device]:
    """As slurmd lists them, which may leave cards out. Else by PCI address, as it detects them."""
    devices = sorted(inventory.devices, key=lambda device: (device.pci_bus_id, device.index))
    listed = [each for minor in minors for each in devices if each.minor == minor]
    return listed or devices
