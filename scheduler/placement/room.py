"""The free part of one node: its GPUs, what is left of its shared GPUs, its CPUs and memory."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from scheduler.gpu_shares import WHOLE_GPU
from scheduler.model import ALL_CPUS, Gpu, Node, Request, Slot

LEAST_CPUS = 1
LEAST_MEMORY_MIB = 1024
SET_ASIDE = 16  # 1/16 of CPUs and memory goes with no GPU, so a full node still takes CPU jobs

Holder = tuple[str, int]  # a team, and its job's thousandths of one GPU
_CLOSED: Holder = "", WHOLE_GPU  # the GPU is out of service, or kept for a job that needs all of it


@lru_cache(maxsize=4096)
def _in_proportion(cpus: int, memory_mib: int, gpus: int, thousandths: int) -> tuple[int, int]:
    cpus -= cpus // SET_ASIDE
    memory_mib -= memory_mib // SET_ASIDE // 1024 * 1024
    of = gpus * WHOLE_GPU
    return (
        max(LEAST_CPUS, cpus * thousandths // of),
        max(LEAST_MEMORY_MIB, memory_mib * thousandths // of),
    )


class SharedGpu(NamedTuple):
    """A GPU on which at least one share is held."""

    gpu: Gpu
    holders: tuple[Holder, ...]
    free: int  # thousandths


@dataclass(slots=True)
class Room:
    """Ledgers share rooms, so one is replaced and never changed."""

    node: Node
    gpus: list[Gpu]  # those that are wholly free
    cpus: int
    memory_mib: int
    shared: Mapping[str, SharedGpu] = field(default_factory=dict)  # by UUID

    @classmethod
    def beside(cls, node: Node, held: Iterable[Slot]) -> "Room":
        """What these slots, and the jobs of the node's own scheduler, leave of its working GPUs."""
        cpus, memory_mib, taken, shares = node.cpus, node.memory_mib, set[str](), []
        if outside := node.outside:
            taken.update(outside.gpus)
            cpus, memory_mib = cpus - outside.cpus, memory_mib - outside.memory_mib
        for slot in held:
            if slot.share < WHOLE_GPU:
                shares.append(slot)
            else:
                taken.update(slot.gpus)
                cpus, memory_mib = cpus - slot.cpus, memory_mib - slot.memory_mib
        gpus = [gpu for gpu in node.gpus if gpu.uuid not in taken and gpu.in_service]
        room = cls(node, gpus, cpus, memory_mib)
        for slot in shares:
            room = room.taking(slot)
        return room

    def share(self, gpus: int, of_each: int = WHOLE_GPU) -> tuple[int, int]:
        """The CPUs and memory that go with this many of the node's GPUs."""
        node = self.node
        return _in_proportion(node.cpus, node.memory_mib, len(node.gpus) or 1, gpus * of_each)

    def _default(self, request: Request, gpus: int) -> tuple[int, int]:
        if request.share_memory_mib:
            shares = (request.share_of(gpu) for gpu in self.node.gpus if request.accepts(gpu))
            return self.share(gpus, min(shares, default=WHOLE_GPU))
        return self.share(gpus, request.share or WHOLE_GPU)

    def least(self, request: Request, gpus: int) -> tuple[int, int]:
        """The CPUs and memory without which the request cannot start here.

        A default may shrink to half its share, or one small CPU job would strand a GPU.
        """
        if request.cpus == ALL_CPUS:
            return self._whole(request)
        if request.cpus is not None and request.memory_mib is not None:
            return request.cpus, request.memory_mib
        cpus, memory_mib = self._default(request, gpus)
        return (
            max(LEAST_CPUS, cpus // 2) if request.cpus is None else request.cpus,
            max(LEAST_MEMORY_MIB, memory_mib // 2)
            if request.memory_mib is None
            else request.memory_mib,
        )

    def grant(self, request: Request, gpus: int) -> tuple[int, int]:
        """The CPUs and memory that the request gets here."""
        if request.cpus == ALL_CPUS:
            return self._whole(request)
        if request.cpus is not None and request.memory_mib is not None:
            return request.cpus, request.memory_mib
        cpus, memory_mib = self._default(request, gpus)
        return (
            min(cpus, self.cpus) if request.cpus is None else request.cpus,
            min(memory_mib, self.memory_mib) if request.memory_mib is None else request.memory_mib,
        )

    def _whole(self, request: Request) -> tuple[int, int]:
        return self.node.cpus, max(self.node.memory_mib, request.memory_mib or 0)

    def has_cpus_and_memory(self, request: Request, gpus: int) -> bool:
        cpus, memory_mib = self.least(request, gpus)
        return cpus <= self.cpus and memory_mib <= self.memory_mib

    def usable_gpus(self, request: Request, gpus: int) -> int:
        """For how many of `gpus` the free CPUs and memory are enough."""
        while gpus and not self.has_cpus_and_memory(request, gpus):
            gpus -= 1
        return gpus

    def left_of(self, uuid: str) -> int:
        """The thousandths of this GPU that are free."""
        if card := self.shared.get(uuid):
            return card.free
        return WHOLE_GPU if any(gpu.uuid == uuid for gpu in self.gpus) else 0

    def free_of(self, uuid: str, team: str) -> int:
        """The thousandths of this GPU that a job of this team could get."""
        card = self.shared.get(uuid) if self.node.sharing != "anyone" else None
        return 0 if card and any(other != team for other, _ in card.holders) else self.left_of(uuid)

    def joinable(self, request: Request) -> list[Gpu]:
        """The shared GPUs that have room for this share."""
        return [
            gpu
            for gpu in self.node.gpus
            if (card := self.shared.get(gpu.uuid))
            and card.free >= request.share_of(gpu)
            and self.free_of(gpu.uuid, request.team)
            and request.accepts(gpu)
        ]

    def open_to(self, request: Request) -> list[Gpu]:
        """The GPUs that the request accepts and finds room on. Those already shared come first."""
        begun = self.joinable(request) if request.is_shared else []
        return begun + [gpu for gpu in self.gpus if request.accepts(gpu)]

    def holds(self, slot: Slot) -> bool:
        """Whether all of the slot is free."""
        if slot.cpus > self.cpus or slot.memory_mib > self.memory_mib:
            return False
        if slot.share < WHOLE_GPU:
            return all(self.free_of(uuid, slot.team) >= slot.share for uuid in slot.gpus)
        return sum([gpu.uuid in slot.gpus for gpu in self.gpus]) == len(slot.gpus)

    def part_of(self, slot: Slot) -> Slot:
        """As much of the slot as is free. Taking it keeps new shares off the slot's shared GPUs."""
        gpus, share = [gpu.uuid for gpu in self.gpus if gpu.uuid in slot.gpus], slot.share
        for uuid, card in self.shared.items():
            if uuid in slot.gpus and card.free:
                gpus.append(uuid)
                share = share if share == WHOLE_GPU else min(share, card.free)
        host = min(slot.cpus, self.cpus), min(slot.memory_mib, self.memory_mib)
        return Slot(slot.node, tuple(gpus), max(host[0], 0), max(host[1], 0), share, slot.team)

    def without(self, uuids: Collection[str]) -> "Room":
        """With nothing free on these GPUs."""
        gpus = tuple([gpu.uuid for gpu in self.node.gpus if gpu.uuid in uuids])
        return self.taking(Slot(self.node.name, gpus, 0, 0)) if gpus else self

    def taking(self, slot: Slot) -> "Room":
        shared = self.shared
        if shared or slot.share < WHOLE_GPU:
            shared = dict(shared)
            for gpu in (gpu for gpu in self.node.gpus if gpu.uuid in slot.gpus):
                if card := shared.get(gpu.uuid):
                    shared[gpu.uuid] = _held_by(gpu, [*card.holders, _holder(slot)])
                elif slot.share < WHOLE_GPU:
                    before = [] if gpu in self.gpus else [_CLOSED]
                    shared[gpu.uuid] = _held_by(gpu, [*before, _holder(slot)])
        gpus = [gpu for gpu in self.gpus if gpu.uuid not in slot.gpus]
        host = self.cpus - slot.cpus, self.memory_mib - slot.memory_mib
        return Room(self.node, gpus, *host, shared)

    def giving(self, slot: Slot) -> "Room":
        free, shared = {gpu.uuid for gpu in self.gpus}.union(slot.gpus), self.shared
        if shared:
            shared = dict(shared)
            for card in [shared.pop(uuid) for uuid in slot.gpus if uuid in shared]:
                holders = list(card.holders)
                holders.remove(_holder(slot))
                if holders:
                    free.remove(card.gpu.uuid)
                if holders not in ([], [_CLOSED]):
                    shared[card.gpu.uuid] = _held_by(card.gpu, holders)
        gpus = [gpu for gpu in self.node.gpus if gpu.uuid in free and gpu.in_service]
        host = self.cpus + slot.cpus, self.memory_mib + slot.memory_mib
        return Room(self.node, gpus, *host, shared)


def _holder(slot: Slot) -> Holder:
    return (slot.team, slot.share) if slot.share < WHOLE_GPU else _CLOSED


def _held_by(gpu: Gpu, holders: list[Holder]) -> SharedGpu:
    free = WHOLE_GPU - sum([share for _, share in holders])
    return SharedGpu(gpu, tuple(sorted(holders)), max(free, 0))
