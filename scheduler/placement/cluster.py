"""The nodes, indexed for fast search. A set of nodes is a mask: an integer with a bit for each."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator

from scheduler.model import Node, Request, Slots
from scheduler.speeds import Speeds, Tier, price

ANY = ""  # in place of a GPU type
EVERYWHERE = -1


class Cluster:
    def __init__(self, nodes: Iterable[Node]) -> None:
        # Ties go to the first node, so large cards are kept for those who need them.
        self.nodes = sorted(
            nodes,
            key=lambda n: (max((gpu.memory_mib or 0 for gpu in n.gpus), default=0), n.rack, n.name),
        )
        self.by_name = {node.name: node for node in self.nodes}
        self.bit = {node.name: 1 << index for index, node in enumerate(self.nodes)}
        self.type_of = {gpu.uuid: gpu.type for node in self.nodes for gpu in node.gpus}
        self._bit_of = {gpu.uuid: self.bit[node.name] for node in self.nodes for gpu in node.gpus}
        self.types = sorted(set(self.type_of.values()))
        self.widest = max((len(node.gpus) for node in self.nodes), default=0)
        self.without_gpus = self.mask(node.name for node in self.nodes if not node.gpus)
        self.online = self.mask(node.name for node in self.nodes if node.online)
        self.working = Counter(
            gpu.type for node in self.nodes if node.online for gpu in node.gpus if gpu.in_service
        )
        self.gpus = self.working.total()
        self.mean_price = sum(price(t) * n for t, n in self.working.items()) / (self.gpus or 1) or 1
        racks: dict[str, int] = defaultdict(int)
        pools: dict[str, int] = defaultdict(int)
        # Nodes that differ in nothing that a request can ask for, but their names.
        self._alike: dict[tuple[object, ...], int] = defaultdict(int)
        self.mixed: set[str] = set()  # nodes whose GPUs are not all alike
        for node in self.nodes:
            racks[node.rack] |= self.bit[node.name]
            cards = frozenset((gpu.type, gpu.memory_mib, gpu.is_mig) for gpu in node.gpus)
            if len(cards) > 1:
                self.mixed.add(node.name)
            serves = (
                node.needs_account,
                node.only_account,
                node.admins_only,
                node.features,
                node.pool,
                node.sharing,
            )
            self._alike[cards, serves] |= self.bit[node.name]
            pools[node.pool] |= self.bit[node.name]
        self.racks, self.pools = list(racks.values()), list(pools.values())
        self.kinds = list(self._alike.values())
        self.kind_of = {
            node.name: n for n, kind in enumerate(self.kinds) for node in self.each(kind)
        }
        self.twins: dict[str, int] = {}  # the nodes of its kind and size, itself included
        for kind in self.kinds:
            sizes = defaultdict(list)
            for node in self.each(kind):
                sizes[len(node.gpus), node.cpus, node.memory_mib].append(node.name)
            for names in sizes.values():
                self.twins.update(dict.fromkeys(names, self.mask(names)))
        self._suitable: dict[object, dict[str, int]] = {}

    def mask(self, names: Iterable[str]) -> int:
        return sum({self.bit.get(name, 0) for name in names})

    def nodes_of(self, gpus: Iterable[str]) -> int:
        return sum({self._bit_of.get(uuid, 0) for uuid in gpus})

    def each(self, mask: int) -> Iterator[Node]:
        while mask:
            lowest = mask & -mask
            yield self.nodes[lowest.bit_length() - 1]
            mask ^= lowest

    def suitable(self, request: Request) -> dict[str, int]:
        """By GPU type, the nodes with a GPU that the request accepts. Under ANY, all it may use."""
        if (found := self._suitable.get(request.suitability)) is None:
            found = {ANY: 0}
            named = self.mask(request.only_nodes) if request.only_nodes else EVERYWHERE
            named &= ~self.mask(request.excluded_nodes)
            for mask in filter(None, (alike & named for alike in self._alike.values())):
                node = next(self.each(mask))
                if request.may_use(node):
                    for kind in {ANY, *(gpu.type for gpu in node.gpus if request.accepts(gpu))}:
                        found[kind] = found.get(kind, 0) | mask
            self._suitable[request.suitability] = found = dict(sorted(found.items()))
        return found

    def tier(self, slots: Slots) -> Tier:
        if len(slots) == 1:
            return Tier.MACHINE
        racks = {node.rack for slot in slots if (node := self.by_name.get(slot.node))}
        return Tier.RACK if len(racks) == 1 else Tier.NETWORK

    def types_in(self, slots: Slots) -> list[str]:
        """The type of each GPU in these slots."""
        return [self.type_of.get(uuid, ANY) for slot in slots for uuid in slot.gpus]

    def rate(self, speeds: Speeds, slots: Slots) -> float:
        """A job's speed on these slots, which is that of its slowest GPU and node."""
        types, tier = self.types_in(slots), self.tier(slots)
        gpus = len(types)
        slowest = min(
            (node.speed for slot in slots if (node := self.by_name.get(slot.node))), default=1.0
        )
        if tier is Tier.MACHINE:
            return min(
                speeds.rate_on(slots[0].node, slowest, kind, gpus) for kind in types or [ANY]
            )
        return slowest * min(speeds.rate(kind, gpus, tier) for kind in types or [ANY])


_recent: deque[tuple[tuple[Node, ...], Cluster]] = deque(maxlen=3)


def index(nodes: tuple[Node, ...]) -> Cluster:
    """The `Cluster` of these nodes. It is cached, since they seldom change between rounds."""
    for known, cluster in tuple(_recent):
        if known == nodes:
            return cluster
    cluster = Cluster(nodes)
    _recent.appendleft((nodes, cluster))
    return cluster
