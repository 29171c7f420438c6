"""Sends the requester the latest measurements. Newer ones replace those that still wait."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from typing import NoReturn, TypeVar

import anyio

from bidwire_shared.model.usage import GpuUse
from bidwire_shared.protocol.messages import AttemptHistory, Measured, UseReport
from bidwire_shared.wire import MAX_MESSAGE_BYTES, encode

_T = TypeVar("_T")

_RETRY_S = 1.0
# Through a long outage, the oldest histories go.
_MAX_WAITING = 1024
_BATCH_BYTES = MAX_MESSAGE_BYTES // 4


class Outgoing:
    def __init__(self, send: Callable[[UseReport], Awaitable[bool]]) -> None:
        self._send = send
        self._running: list[Measured] = []
        self._devices: list[GpuUse] = []
        self._histories: dict[tuple[str, int, int], tuple[AttemptHistory, anyio.Event]] = {}
        self._added = asyncio.Event()
        # Whether the last report arrived.
        self.is_flowing = True

    def set_running(self, running: list[Measured], devices: list[GpuUse]) -> None:
        self._running, self._devices = running, devices
        self._added.set()

    def add(self, history: AttemptHistory) -> anyio.Event:
        """The event is set once the cluster has stored it."""
        self._histories[_key(history)] = history, (stored := anyio.Event())
        if len(self._histories) > _MAX_WAITING:
            del self._histories[next(iter(self._histories))]
        self._added.set()
        return stored

    async def run(self) -> NoReturn:
        while True:
            await self._added.wait()
            self._added.clear()
            self.is_flowing = await self._flush()
            if not self.is_flowing and self._histories:
                await anyio.sleep(_RETRY_S)
                self._added.set()

    async def _flush(self) -> bool:
        running, self._running = self._running, []
        for some in _batches(running):
            if not await self._send(UseReport(some, self._devices)):
                return False
        waiting = dict(self._histories)
        for histories in _batches([history for history, _ in waiting.values()]):
            if not await self._send(UseReport(histories=histories)):
                return False
            for key in map(_key, histories):
                waiting[key][1].set()
                if self._histories.get(key) is waiting[key]:
                    del self._histories[key]
        return True


def _key(history: AttemptHistory) -> tuple[str, int, int]:
    return history.job, history.index, history.number


def _batches(items: list[_T]) -> Iterator[list[_T]]:
    batch: list[_T] = []
    size = 0
    for item in items:
        batch.append(item)
        if (size := size + len(encode(item))) >= _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
