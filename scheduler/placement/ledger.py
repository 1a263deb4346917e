"""The ledger: the free GPUs, CPUs and memory of each node while a plan is being made."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from scheduler.model import Gpu, Request, Run, Slots, Snapshot
from scheduler.placement.cluster import ANY, EVERYWHERE, Cluster, index
from scheduler.placement.room import Room as Room


class Ledger:
    def __init__(self, cluster: Cluster, rooms: dict[str, Room]) -> None:
        self.cluster, self.rooms = cluster, rooms
        self.free_gpus = dict.fromkeys(cluster.types, 0)
        # with_free[type][n] is the mask of the nodes with exactly n free GPUs of that type.
        self.with_free = {kind: [0] * (cluster.widest + 1) for kind in cluster.types}
        # By type, the nodes with a shared GPU that is not full. The two above count whole GPUs.
        self.with_part = dict.fromkeys(cluster.types, 0)
        for room in rooms.values():
            self._count(room, 1)

    @classmethod
    def installed(cls, cluster: Cluster) -> "Ledger":
        """The whole cluster, empty, as if everything worked."""
        rooms = {n.name: Room(n, list(n.gpus), n.cpus, n.memory_mib) for n in cluster.nodes}
        return cls(cluster, rooms)

    @classmethod
    def without(
        cls, cluster: Cluster, runs: Iterable[Run] = (), within: int = EVERYWHERE
    ) -> "Ledger":
        """The online nodes and their working GPUs, without what these runs hold."""
        nodes = cluster.nodes if within == EVERYWHERE else cluster.each(within)
        held = defaultdict(list)
        for run in runs:
            for slot in run.slots:
                held[slot.node].append(slot)
        rooms = {n.name: Room.beside(n, held.get(n.name, ())) for n in nodes if n.online}
        return cls(cluster, rooms)

    @classmethod
    def free(cls, snapshot: Snapshot) -> "Ledger":
        return cls.without(index(snapshot.nodes), snapshot.running)

    def copy(self) -> "Ledger":
        other = object.__new__(Ledger)
        other.cluster = self.cluster
        other.rooms, other.free_gpus = self.rooms.copy(), self.free_gpus.copy()
        other.with_free = {kind: masks[:] for kind, masks in self.with_free.items()}
        other.with_part = self.with_part.copy()
        return other

    def reset(self, name: str, runs: Iterable[Run]) -> None:
        """Make these the only runs on this node."""
        if room := self.rooms.get(name):
            held = [slot for run in runs for slot in run.slots if slot.node == name]
            self._replace(room, Room.beside(room.node, held))

    def each(self, mask: int) -> Iterator[Room]:
        return (room for node in self.cluster.each(mask) if (room := self.rooms.get(node.name)))

    def with_at_least(self, gpu_type: str, gpus: int) -> int:
        return sum(self.with_free[gpu_type][gpus:])

    def open_to(self, request: Request) -> int:
        """The nodes with a free GPU, or for a share a part of one, of a type that suits it."""
        nodes = 0
        for kind, mask in self.cluster.suitable(request).items():
            if kind and self.free_gpus[kind]:
                nodes |= sum(self.with_free[kind]) & mask
            if kind and self.with_part[kind] and request.is_shared:
                nodes |= self.with_part[kind] & mask
        return nodes

    def may_hold(self, request: Request, gpu_type: str, gpus: int) -> bool:
        """A quick test: if not, the request certainly finds too few GPUs of this type."""
        if gpus <= self.free_gpus[gpu_type]:
            return True
        return bool(self.with_part[gpu_type]) and request.is_shared

    def has_free_gpu(self) -> bool:
        """Whether any GPU, or any part of one, is free."""
        return any(self.free_gpus.values()) or any(self.with_part.values())

    def serving(self, request: Request) -> list[Room]:
        return list(self.each(self.cluster.suitable(request)[ANY]))

    def acceptable(self, request: Request) -> list[Gpu]:
        rooms = self.each(self.open_to(request))
        return [gpu for room in rooms for gpu in room.open_to(request)]

    def holds(self, slots: Slots) -> bool:
        """Whether all of these slots are free."""
        return all((room := self.rooms.get(slot.node)) and room.holds(slot) for slot in slots)

    def take(self, slots: Slots) -> None:
        for slot in slots:
            if room := self.rooms.get(slot.node):
                self._replace(room, room.taking(slot))

    def give(self, slots: Slots) -> None:
        for slot in slots:
            if room := self.rooms.get(slot.node):
                self._replace(room, room.giving(slot))

    def _replace(self, old: Room, new: Room) -> None:
        self.rooms[old.node.name] = new
        self._count(old, -1)
        self._count(new, 1)

    def _count(self, room: Room, sign: int) -> None:
        name, gpus = room.node.name, room.gpus
        if room.shared:
            for kind in {card.gpu.type for card in room.shared.values() if card.free}:
                self.with_part[kind] ^= self.cluster.bit[name]
        if not gpus:
            return
        counts: Iterable[tuple[str, int]] = [(gpus[0].type, len(gpus))]
        if name in self.cluster.mixed:
            counts = Counter([gpu.type for gpu in gpus]).items()
        for kind, number in counts:
            self.with_free[kind][number] ^= self.cluster.bit[name]
            self.free_gpus[kind] += sign * number
