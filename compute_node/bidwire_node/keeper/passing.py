"""Messages with descriptors, on a Unix socket that blocks."""

import os
import socket
from collections.abc import Sequence

from bidwire_shared.wire import Wire, encode

_MOST_FDS = 4


def send(link: socket.socket, message: Wire, fds: Sequence[int] = ()) -> None:
    body = encode(message)
    data = len(body).to_bytes(4) + body
    if rest := data[socket.send_fds(link, [data], fds) :]:
        link.sendall(rest)


def receive(link: socket.socket) -> tuple[bytes, list[int]]:
    """One message's body. Raises EOFError once the other end is closed."""
    head, fds, _, _ = socket.recv_fds(link, 4, _MOST_FDS)
    for fd in fds:
        os.set_inheritable(fd, False)
    body, size = b"", int.from_bytes(head)
    while len(body) < size and (part := link.recv(size - len(body))):
        body += part
    if not head or len(body) < size:
        raise EOFError
    return body, fds
