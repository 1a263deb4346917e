"""The ledger: the free GPUs, CPUs and memory of each node while a plan is being made."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import zip_longest

from scheduler.model import Gpu, Request, Run, Slots, Snapshot
from scheduler.placement.cluster import ANY, EVERYWHERE, Cluster, index
from scheduler.placement.room import Room as Room

GAP_STEP = 50  # thousandths


class Ledger:
    def __init__(self, cluster: Cluster, rooms: dict[str, Room]) -> None:
        self.cluster, self.rooms = cluster, rooms
        self.free_gpus = dict.fromkeys(cluster.types, 0)
        # with_free[type][n] is the mask of the nodes with exactly n free GPUs of that type.
        self.with_free = {kind: [0] * (cluster.widest + 1) for kind in cluster.types}
        # By type, the nodes with a shared GPU that is not full. The two above count whole GPUs.
        self.with_part = dict.fromkeys(cluster.types, 0)
        # The same by type and the team that may join ("" for any): a mask for each size of gap,
        # up to the largest that there is.
        self._with_gap: dict[tuple[str, str], tuple[int, ...]] = {}
        # Searches for a share that found nothing, with the smallest share that was tried. They
        # stay futile, for larger shares too, until something is given back.
        self.futile: dict[object, int] = {}
        self._idle = 0  # the nodes on which nothing is taken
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
        other._with_gap, other._idle = self._with_gap.copy(), self._idle
        other.futile = {}
        return other

    def reset(self, name: str, runs: Iterable[Run]) -> None:
        """Make these the only runs on this node."""
        if room := self.rooms.get(name):
            held = [slot for run in runs for slot in run.slots if slot.node == name]
            self._replace(room, Room.beside(room.node, held))
            self.futile.clear()

    def each(self, mask: int) -> Iterator[Room]:
        return (room for node in self.cluster.each(mask) if (room := self.rooms.get(node.name)))

    def each_unlike(self, mask: int) -> Iterator[Room]:
        """As `each`, but of idle nodes that are alike, only the first."""
        nodes, twins = self.cluster.nodes, self.cluster.twins
        while mask:
            lowest = mask & -mask
            name = nodes[lowest.bit_length() - 1].name
            mask &= ~(twins[name] & self._idle) if lowest & self._idle else ~lowest
            if room := self.rooms.get(name):
                yield room

    def with_gaps_for(self, request: Request, gpu_type: str) -> Iterator[int]:
        """The nodes where the share may find room on a shared GPU, the smallest gaps first."""
        seen, least = 0, request.share // GAP_STEP
        anyones = self._with_gap.get((gpu_type, ""), ())[least:]
        teams = self._with_gap.get((gpu_type, request.team), ())[least:]
        for ours, others in zip_longest(teams, anyones, fillvalue=0):
            if nodes := (ours | others) & ~seen:
                yield nodes
                seen |= nodes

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
        if not (self.with_part[gpu_type] and request.is_shared):
            return False
        gaps, least = self._with_gap, request.share // GAP_STEP
        if len(gaps.get((gpu_type, request.team), ())) > least:
            return True
        return len(gaps.get((gpu_type, ""), ())) > least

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
        self.futile.clear()
        for slot in slots:
            if room := self.rooms.get(slot.node):
                self._replace(room, room.giving(slot))

    def _replace(self, old: Room, new: Room) -> None:
        self.rooms[old.node.name] = new
        self._count(old, -1)
        self._count(new, 1)

    def _count(self, room: Room, sign: int) -> None:
        node, gpus = room.node, room.gpus
        bit = self.cluster.bit[node.name]
        if room.shared:
            self._count_gaps(room, bit)
        if not gpus:
            return
        if (len(gpus), room.cpus, room.memory_mib) == (len(node.gpus), node.cpus, node.memory_mib):
            self._idle ^= bit
        counts: Iterable[tuple[str, int]] = [(gpus[0].type, len(gpus))]
        if node.name in self.cluster.mixed:
            counts = Counter([gpu.type for gpu in gpus]).items()
        for kind, number in counts:
            self.with_free[kind][number] ^= bit
            self.free_gpus[kind] += sign * number

    def _count_gaps(self, room: Room, bit: int) -> None:
        for_anyone = room.node.sharing == "anyone"
        gaps = {
            (card.gpu.type, "" if for_anyone else card.holders[0][0], card.free // GAP_STEP)
            for card in room.shared.values()
            if card.free
        }
        for kind, team, size in gaps:
            masks = list(self._with_gap.get((kind, team), ()))
            masks += [0] * (size + 1 - len(masks))
            masks[size] ^= bit
            while masks and not masks[-1]:
                masks.pop()
            self._with_gap[kind, team] = tuple(masks)
        for kind in {kind for kind, _, _ in gaps}:
            self.with_part[kind] ^= bit
