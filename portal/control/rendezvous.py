"""Where the workers of an attempt find each other."""

from agents.protocol import RENDEZVOUS_PORTS
from portal.inventory.models import Node
from portal.jobs.models import Attempt


def lease(hosts: list[Node], seed: int) -> tuple[str, int]:
    """The first node's address, and a port there that no other attempt or program has."""
    first = hosts[0]
    # An agent on the portal's own machine may know only its loopback address.
    unreachable = _is_loopback(first) and not all(map(_is_loopback, hosts))
    address = first.hostname if unreachable else first.address
    leased = Attempt.objects.filter(
        ended_at=None, master_address__in=[first.address, first.hostname]
    )
    taken = {*first.busy_ports, *leased.values_list("master_port", flat=True)}
    low, high = first.ephemeral_ports
    # Starting from the seed keeps successive jobs off a port that is still closing.
    turn = seed % len(RENDEZVOUS_PORTS)
    for avoid in (range(low, high + 1), range(0)):  # some sites make every port ephemeral
        for part in (RENDEZVOUS_PORTS[turn:], RENDEZVOUS_PORTS[:turn]):
            if port := next(
                (port for port in part if port not in taken and port not in avoid), None
            ):
                return address, port
    raise LookupError(f"no free rendezvous port on {first}")


def _is_loopback(node: Node) -> bool:
    return node.address.startswith("127.") or node.address == "::1"
