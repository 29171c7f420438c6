"""Sends what a pipe, a terminal or a socket gives."""

import asyncio
from typing import Any

from bidwire_shared.protocol.streams import CHUNK_BYTES, Data
from bidwire_shared.runtime.descriptors import read_now, readable
from bidwire_shared.transport.stream_link import StreamLink

# More than a pipe or a socket holds. The bound is for a process that is left behind, and goes on writing.
_LAST_BYTES = 16 * 2**20


async def send_output(
    link: StreamLink, fd: int, over: asyncio.Future[Any], stderr: bool = False, size: int = CHUNK_BYTES
) -> bool:
    """Until its end, which gives True. Once its writer is `over`, only what is still there."""
    left = _LAST_BYTES
    while left > 0:
        was_over, data = over.done(), read_now(fd, size)
        if data:
            await link.send(Data(data, stderr))
            left -= len(data) * was_over
        elif data is not None or was_over:
            return data is not None
        else:
            await readable(fd, over)
    return False
