"""Where the workers of an attempt find each other."""

from agents.protocol import RENDEZVOUS_PORTS
from portal.inventory.models import Node
from portal.jobs.models import Attempt, Worker


def address_of(node: Node, hosts: list[Node]) -> str:
    # An agent on the portal's own machine may know only its loopback address.
    unreachable = _is_loopback(node) and not all(map(_is_loopback, hosts))
    return node.hostname if unreachable else node.address


def lease(node: Node, seed: int) -> int:
    """A port there that no other attempt or program has. It is taken once it is stored."""
    leased = Attempt.objects.filter(ended_at=None, master_address__in=[node.address, node.hostname])
    listening = Worker.objects.filter(released_at=None, node__address=node.address)
    taken = {*node.busy_ports, *leased.values_list("master_port", flat=True)}
    taken.update(listening.exclude(step_port=None).values_list("step_port", flat=True))
    low, high = node.ephemeral_ports
    # Starting from the seed keeps successive jobs off a port that is still closing.
    turn = seed % len(RENDEZVOUS_PORTS)
    for avoid in (range(low, high + 1), range(0)):  # some sites make every port ephemeral
        for part in (RENDEZVOUS_PORTS[turn:], RENDEZVOUS_PORTS[:turn]):
            if port := next(
                (port for port in part if port not in taken and port not in avoid), None
            ):
                return port
    raise LookupError(f"no free rendezvous port on {node}")


def _is_loopback(node: Node) -> bool:
    return node.address.startswith("127.") or node.address == "::1"
