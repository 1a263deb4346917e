"""What is left on each node while a plan is being made."""

from collections.abc import Iterable
from dataclasses import dataclass

from scheduler.model import Gpu, Node, Placement, Request, Slot, Snapshot

LEAST_CPUS = 1
LEAST_MEMORY_MIB = 1024
SET_ASIDE = 16  # one part in this many goes with no GPU, so that a full node still takes CPU jobs


@dataclass(slots=True)
class Room:
    """The free part of one node."""

    node: Node
    gpus: list[Gpu]
    cpus: int
    memory_mib: int

    def share(self, gpus: int) -> tuple[int, int]:
        """The CPUs and memory that go with this many of the node's GPUs."""
        node, total = self.node, len(self.node.gpus) or 1
        cpus = node.cpus - node.cpus // SET_ASIDE
        memory_mib = node.memory_mib - node.memory_mib // SET_ASIDE // 1024 * 1024
        return (
            max(LEAST_CPUS, cpus * gpus // total),
            max(LEAST_MEMORY_MIB, memory_mib * gpus // total),
        )

    def least(self, request: Request, gpus: int) -> tuple[int, int]:
        """The CPUs and memory without which the request cannot start here.

        A default may shrink to half its share, or one small CPU job would strand a GPU.
        """
        cpus, memory_mib = self.share(gpus)
        return (
            max(LEAST_CPUS, cpus // 2) if request.cpus is None else request.cpus,
            max(LEAST_MEMORY_MIB, memory_mib // 2)
            if request.memory_mib is None
            else request.memory_mib,
        )

    def grant(self, request: Request, gpus: int) -> tuple[int, int]:
        """The CPUs and memory that the request gets here."""
        cpus, memory_mib = self.share(gpus)
        return (
            min(cpus, self.cpus) if request.cpus is None else request.cpus,
            min(memory_mib, self.memory_mib) if request.memory_mib is None else request.memory_mib,
        )

    def can_feed(self, request: Request, gpus: int) -> bool:
        cpus, memory_mib = self.least(request, gpus)
        return cpus <= self.cpus and memory_mib <= self.memory_mib

    def most_fed(self, request: Request, gpus: int) -> int:
        """How many of `gpus` the free CPUs and memory are enough for."""
        return next((n for n in range(gpus, 0, -1) if self.can_feed(request, n)), 0)


class Ledger:
    def __init__(self, rooms: Iterable[Room]) -> None:
        self.rooms = {room.node.name: room for room in sorted(rooms, key=lambda r: r.node.name)}

    @classmethod
    def installed(cls, nodes: Iterable[Node]) -> "Ledger":
        """The whole cluster, empty, as if everything worked."""
        return cls(Room(node, list(node.gpus), node.cpus, node.memory_mib) for node in nodes)

    @classmethod
    def working(cls, nodes: Iterable[Node]) -> "Ledger":
        """The part of the cluster that takes jobs, empty."""
        return cls(
            Room(node, [gpu for gpu in node.gpus if gpu.in_service], node.cpus, node.memory_mib)
            for node in nodes
            if node.online
        )

    @classmethod
    def free(cls, snapshot: Snapshot) -> "Ledger":
        ledger = cls.working(snapshot.nodes)
        for placement in snapshot.running:
            ledger.take(placement)
        return ledger

    def serving(self, request: Request) -> list[Room]:
        return [room for room in self.rooms.values() if room.node.serves(request.account)]

    def acceptable(self, request: Request) -> list[Gpu]:
        return [gpu for room in self.serving(request) for gpu in room.gpus if request.accepts(gpu)]

    def take(self, placement: Placement) -> None:
        for slot in placement.slots:
            self._take(slot)

    def _take(self, slot: Slot) -> None:
        if room := self.rooms.get(slot.node):
            room.gpus = [gpu for gpu in room.gpus if gpu.uuid not in slot.gpus]
            room.cpus -= slot.cpus
            room.memory_mib -= slot.memory_mib
