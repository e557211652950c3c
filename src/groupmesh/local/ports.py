"""Loopback ports that two meshes starting at once cannot both pick."""

import socket
import sys


class Ports:
    """Each stays bound without listening. On Linux its server can still bind it, while the
    kernel offers it to nobody else. Other systems do not allow that, so there it is let go."""

    def __init__(self) -> None:
        self._held: list[socket.socket] = []

    def reserve(self) -> str:
        holder = socket.socket()
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{holder.getsockname()[1]}"
        self._held.append(holder)
        if sys.platform != "linux":
            holder.close()
        return address

    def release(self) -> None:
        for holder in self._held:
            holder.close()


def is_listening(address: str) -> bool:
    host, _, port = address.rpartition(":")
    with socket.socket() as probe:
        return probe.connect_ex((host, int(port))) == 0
