"""A TCP relay on loopback that can fail as a network does."""

import select
import socket
import threading
from collections.abc import Sequence
from contextlib import suppress
from itertools import count
from typing import Literal

Mode = Literal["open", "drop", "black hole"]
POLL_S = 0.2


class Relay:
    """It takes its targets in turn and skips the dead, as a load balancer does.

    `drop` closes every connection. `black hole` swallows bytes and tells neither side, so a
    connection that lost some stays deaf for good, as one through a rebooted firewall does.
    """

    def __init__(self, ports: Sequence[int]) -> None:
        self.mode: Mode = "open"
        self.ports, self._turns = list(ports), count()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port: int = self._listener.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self) -> None:
        self.mode = "drop"
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def cuts(self, server: socket.socket, request: bytes) -> bool:
        """Whether to close this one connection, in place of passing the request on."""
        return False

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                threading.Thread(target=self._serve, args=[near], daemon=True).start()

    def _serve(self, near: socket.socket) -> None:
        with near, suppress(OSError), self._dial() as far:
            other, is_deaf = {near: far, far: near}, False
            for end in other:
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while other and self.mode != "drop":
                for end in select.select(list(other), [], [], POLL_S)[0]:
                    data = end.recv(1 << 18)
                    is_deaf |= self.mode == "black hole"
                    if not is_deaf and (not data or (end is near and self.cuts(far, data))):
                        return
                    if not is_deaf:
                        other[end].sendall(data)
                    elif not data:
                        del other[end]

    def _dial(self) -> socket.socket:
        first = next(self._turns) % len(self.ports)
        for port in self.ports[first:] + self.ports[:first]:
            with suppress(ConnectionError):
                return socket.create_connection(("127.0.0.1", port))
        raise ConnectionRefusedError
