"""Slurm's nodes as the portal is told of them, with the jobs that did not come from it."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress

from agents.protocol import messages
from agents.protocol.slurm import UNTYPED, Holder, SlurmNode, share_held
from agents.protocol.slurm_syntax.hostlist import expand
from agents.slurm_bridge import versions
from agents.slurm_bridge.listing import JobRow, NodeRow
from agents.slurm_bridge.poller import Poll

AMPLE_MIB = 1 << 20  # for a node whose memory Slurm does not count
FEATURES = (messages.SECRETS, messages.FOLDERS, messages.CONTINUATIONS, messages.PRELUDES)


class NodeStates:
    """It keeps the last poll's unexplained use, to find jobs that Slurm hides."""

    def __init__(self) -> None:
        self.nodes: dict[str, SlurmNode] = {}
        self._unexplained: dict[str, Holder] = {}
        self._hidden: dict[str, Holder] = {}
        self._nodes_began = float("-inf")

    def update(self, poll: Poll, is_ours: Callable[[JobRow], bool]) -> None:
        outside: dict[str, list[Holder]] = defaultdict(list)
        everyone: dict[str, list[Holder]] = defaultdict(list)
        for row, node, holder in _holders(poll):
            everyone[node].append(holder)
            if not is_ours(row):
                outside[node].append(holder)
        if poll.nodes_began != self._nodes_began:
            self._nodes_began = poll.nodes_began
            self._find_hidden(
                {n.name: _unexplained_use(n, everyone[n.name]) for n in poll.nodes.values()}
            )
        self.nodes = {
            name: _node(row, [*outside[name], *filter(None, [self._hidden.get(name)])])
            for name, row in poll.nodes.items()
        }

    def _find_hidden(self, unexplained: dict[str, Holder]) -> None:
        """What is in use with no job in sight. Seen once, it may be a job that has just begun."""
        self._hidden = {}
        for name, now in unexplained.items():
            before = self._unexplained.get(name, Holder())
            gpus = tuple(index for index in now.gpus if index in before.gpus)
            cpus, memory_mib = min(now.cpus, before.cpus), min(now.memory_mib, before.memory_mib)
            if gpus or cpus:
                self._hidden[name] = Holder(gpus=gpus, cpus=cpus, memory_mib=memory_mib)
        self._unexplained = unexplained


def counts_memory(node: NodeRow) -> bool:
    return node.memory_mib > 1  # Slurm's default for RealMemory


def _holders(poll: Poll) -> Iterator[tuple[JobRow, str, Holder]]:
    is_private = "jobs" in poll.settings.get("PrivateData", "")
    for row in poll.jobs:
        with suppress(ValueError):
            shares = poll.shares_of(row)
            for node in expand(row.nodes) if row.holds and shares else ():
                if share := shares.get(node):
                    who = {"id": row.shown_id, "name": row.name, "account": row.account}
                    named = {} if is_private else {k: _word(text) for k, text in who.items()}
                    held = {"gpus": share.gpus, "cpus": share.cpus, "memory_mib": share.memory_mib}
                    parts = poll.nodes[node].gpu_parts.values() if node in poll.nodes else ()
                    held["share"] = share_held(share.parts, len(share.gpus), parts)
                    yield row, node, Holder.model_validate(named | held)


def _unexplained_use(node: NodeRow, holders: list[Holder]) -> Holder:
    known = {index for holder in holders for index in holder.gpus}
    gpus = tuple(index for index in node.used_gpus if index not in known)
    # With hyperthreads, Slurm counts more CPUs for a node than its jobs' lists show.
    if holders and not gpus:
        return Holder()
    return Holder(
        gpus=gpus,
        cpus=max(node.used_cpus - sum(holder.cpus for holder in holders), 0),
        memory_mib=max(node.used_memory_mib - sum(holder.memory_mib for holder in holders), 0),
    )


def _node(row: NodeRow, holders: list[Holder]) -> SlurmNode:
    flags = {flag.rstrip("*~#!%$@^-") for flag in row.state.split("+")}
    is_silent = "*" in row.state or "not_responding" in flags
    is_down = flags & versions.NODE_DOWN or (is_silent and not flags & versions.NODE_ASLEEP)
    types = [
        kind.type.lower() or UNTYPED for kind in row.gpus for _ in range(min(kind.number, 256))
    ]
    return SlurmNode(
        name=_word(row.name),
        address=_word(row.address),
        cpus=row.cpus,
        memory_mib=row.memory_mib if counts_memory(row) else AMPLE_MIB,
        gpu_types=tuple(map(_word, types[:256])),
        state=_word(row.state),
        condition="down" if is_down else "drained" if flags & versions.NODE_DRAINED else "",
        reason=_word(row.reason),
        partitions=tuple(map(_word, sorted(row.partitions))),
        features=tuple(map(_word, row.features)),
        holders=tuple(sorted(holders, key=lambda holder: (holder.gpus, holder.id))),
        gpu_parts=row.gpu_parts,
        bridge_features=(*FEATURES, *[messages.GPU_SHARES] * bool(row.gpu_parts.get("shard"))),
    )


def _word(text: str) -> str:
    return "".join(letter if letter.isprintable() else " " for letter in text[:128])
