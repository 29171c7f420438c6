"""Lets synchronous code publish, in order."""

import asyncio
from typing import NoReturn

from bidwire_shared.transport.connection import Connection


class Sender:
    def __init__(self, connection: Connection, reply: str = "") -> None:
        self._connection, self._reply = connection, reply
        self._messages: asyncio.Queue[tuple[str, bytes]] = asyncio.Queue()

    def send(self, subject: str, data: bytes) -> None:
        self._messages.put_nowait((subject, data))

    async def run(self) -> NoReturn:
        while True:
            await self._connection.publish(*await self._messages.get(), self._reply)

    async def flush(self) -> None:
        while not self._messages.empty():
            await self._connection.publish(*self._messages.get_nowait(), self._reply)
