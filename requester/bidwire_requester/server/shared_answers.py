"""Answers that are dear and the same for everyone. Each takes a bounded part of the requester's time."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator

import anyio
import anyio.lowlevel
import msgspec

from bidwire_shared.wire import encode

# An answer is given again for so many times as long as it took to make.
_REUSE = 100
_SLICE_S = 0.005


class SharedAnswers:
    def __init__(self) -> None:
        self._kept: dict[Hashable, tuple[float, msgspec.Raw]] = {}
        self._making: defaultdict[Hashable, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def answer(self, key: Hashable, make: Callable[[], Iterator[object]]) -> msgspec.Raw:
        """`make` gives the answer last. Wherever it gives something before, other work may have a turn."""
        async with self._making[key]:
            if key not in self._kept or self._kept[key][0] <= time.monotonic():
                spent_s, began, pause_at = 0.0, time.thread_time(), time.monotonic() + _SLICE_S
                for answer in make():
                    if answer is None and time.monotonic() > pause_at:
                        spent_s += time.thread_time() - began
                        await anyio.lowlevel.checkpoint()
                        began, pause_at = time.thread_time(), time.monotonic() + _SLICE_S
                data = msgspec.Raw(encode(answer))
                self._kept[key] = time.monotonic() + _REUSE * (spent_s + time.thread_time() - began), data
            return self._kept[key][1]
