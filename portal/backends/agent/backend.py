"""The back end of nodes that run our own agent. An attempt gets exactly what was planned."""

from collections.abc import Iterator, Sequence
from typing import ClassVar

from agents.protocol.messages import SIGNALS
from portal.backends.agent import rendezvous
from portal.backends.agent.session import Session
from portal.backends.base import Action, Backend, Start, Started
from portal.cluster import services as inventory
from portal.cluster.models import AGENT_BACKEND, Node, NodeState
from portal.jobs.models import Worker
from scheduler import wording
from scheduler.gpu_shares import as_gpus
from scheduler.model import Reason, Snapshot, gpu_thousandths


class AgentBackend(Backend):
    roles: ClassVar = {"node": inventory.enrol_invited}

    def start(self, starts: Sequence[Start], state: Snapshot) -> Iterator[Started]:
        ports = rendezvous.Ports(worker.node for start in starts for worker in start.workers)
        for start in starts:
            ports.assign(start.attempt, start.workers)
            where = ", ".join(worker.node.name for worker in start.workers)
            held = as_gpus(gpu_thousandths(start.placement.slots))
            gpus = wording.count(held, "GPU") if isinstance(held, int) else f"{held} of a GPU"
            yield Started(Reason("starting", f"Placed on {where} with {gpus}."), [*start.claims()])

    def connect(self, token: str) -> Session | None:
        node = inventory.node_for(token)
        return Session(node) if node and node.backend == AGENT_BACKEND else None

    def peer_for(self, token: str) -> str:
        node = inventory.node_for(token)
        return self.peer_of(node) if node and node.backend == AGENT_BACKEND else ""

    def forget_connections(self) -> None:
        Node.objects.filter(backend=AGENT_BACKEND).update(connected_at=None, unknown_workers=0)

    def refusal(self, action: Action, worker: Worker) -> str:
        if action == "signal" and SIGNALS not in worker.node.features:
            return f"The agent on {worker.node} is too old for this. An admin can upgrade it."
        if action == "browse" and (node := worker.node).state != NodeState.ONLINE:
            why = "is retired" if node.retired_at else "does not answer. Try again once it is back"
            return f"Its folder is read on the node {node}, which {why}."
        return ""
