"""Reads and writes pipes, terminals and sockets alike, without blocking the event loop."""

import asyncio
import contextlib
import errno
import fcntl
import os
import socket
import struct
import termios
from collections.abc import Callable
from typing import Any


async def readable(fd: int, or_done: asyncio.Future[Any] | None = None) -> None:
    loop = asyncio.get_running_loop()
    await _ready(fd, loop.add_reader, loop.remove_reader, or_done)


def read_now(fd: int, size: int) -> bytes | None:
    """From a descriptor that does not block. Empty at its end, and None if there is nothing yet."""
    try:
        return os.read(fd, size)
    except BlockingIOError:
        return None
    except OSError as error:
        # That is how a terminal says that its other side is closed.
        if error.errno == errno.EIO:
            return b""
        raise


async def write(fd: int, data: bytes) -> None:
    """All of it, to a descriptor that does not block."""
    loop, rest = asyncio.get_running_loop(), memoryview(data)
    while rest:
        try:
            rest = rest[os.write(fd, rest) :]
        except BlockingIOError:
            await _ready(fd, loop.add_writer, loop.remove_writer)


def waiting_bytes(fd: int) -> int:
    """How much a pipe, a socket or a file has to be read."""
    count: int = struct.unpack("i", fcntl.ioctl(fd, termios.FIONREAD, bytes(4)))[0]
    return count


def reset_on_close(peer: socket.socket, resets: bool) -> None:
    """A reset tells the other end that what it has read was cut short. It drops what is not yet sent."""
    with contextlib.suppress(OSError):
        peer.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", resets, 0))


async def _ready(
    fd: int,
    watch: Callable[[int, Callable[[], None]], object],
    unwatch: Callable[[int], object],
    or_done: asyncio.Future[Any] | None = None,
) -> None:
    ready = asyncio.Event()

    def wake(*_: object) -> None:
        ready.set()

    watch(fd, wake)
    if or_done:
        or_done.add_done_callback(wake)
    try:
        await ready.wait()
    finally:
        unwatch(fd)
        if or_done:
            or_done.remove_done_callback(wake)
