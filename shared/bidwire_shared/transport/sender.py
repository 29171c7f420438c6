"""Lets synchronous code publish, in order."""

import asyncio
from collections import deque
from typing import NoReturn

from bidwire_shared.transport.connection import Connection


class Sender:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._messages: deque[tuple[str, bytes]] = deque()
        self._added = asyncio.Event()

    def send(self, subject: str, data: bytes) -> None:
        self._messages.append((subject, data))
        self._added.set()

    async def run(self) -> NoReturn:
        while True:
            await self._added.wait()
            self._added.clear()
            await self.flush()

    async def flush(self) -> None:
        while self._messages:
            await self._connection.publish(*self._messages.popleft())
