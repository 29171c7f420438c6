"""A node's or a client's end of file transfers, on a connection of its own."""

import asyncio
import hashlib
import math
import os
import random
import time
from collections.abc import Callable, Coroutine, Iterable, Sequence
from typing import Any

import anyio
import msgspec
from msgspec.structs import replace
from nats.errors import Error as NatsError
from nats.errors import NoRespondersError

from bidwire_shared.errors import ClusterError
from bidwire_shared.files.packing import Content, InMemory
from bidwire_shared.protocol.transfer import (
    CHUNK_BYTES,
    PASSING,
    Accepted,
    Answer,
    CheckSize,
    FileRequest,
    Get,
    ListAccepted,
    NotSaved,
    OfferParts,
    Put,
    Report,
    Result,
    Round,
    Saved,
    Upload,
    chunk_count,
)
from bidwire_shared.runtime.buffers import reuse_buffers
from bidwire_shared.runtime.threads import in_thread
from bidwire_shared.transport.address import Address
from bidwire_shared.transport.connection import Connection
from bidwire_shared.wire import MALFORMED, encode

# Chunks in flight, for one file and for all. A file's window grows while its rounds take under a second.
_WINDOW = 8
_REQUESTS = 16
_QUICK_S = 1.0
_SILENCE_S = 4.0
_LONGEST_SILENCE_S = 60.0
_PAUSE_S = 0.1
_LONGEST_PAUSE_S = 2.0
_RESTART_S = 120.0
_QUICKLY_HASHED_BYTES = 64 * 2**20
_decode = msgspec.msgpack.Decoder(Answer).decode


async def together(calls: Iterable[Coroutine[Any, Any, Any]]) -> list[Any]:
    """The first failure is raised by itself, once the others have stopped."""
    tasks = [asyncio.ensure_future(call) for call in calls]
    try:
        return await asyncio.gather(*tasks)
    except BaseException:
        for task in tasks:
            if not task.cancelling():
                task.cancel()
        with anyio.CancelScope(shield=True):
            await asyncio.wait(tasks)
        raise


class TransferLink:
    """Connects at first use. A request is repeated until the cluster has been away for `patience_s`.

    Once the cluster has answered, that is at least long enough for a restart or a failover.

    Failures are `ClusterError`, `OSError` for a local file, and `InputError` for a bad archive.
    """

    def __init__(self, address: Address, subject: str, inbox: str, patience_s: float = math.inf) -> None:
        self._connection = Connection(address, f"{inbox}.{os.urandom(8).hex()}")
        self._subject, self._patience_s = subject, patience_s
        self._opening = asyncio.Lock()
        self._open = False
        self._requests = asyncio.Semaphore(_REQUESTS)

    async def aclose(self) -> None:
        self._open = False
        await self._connection.close()

    async def check_size(self, size: int) -> None:
        """Fails if the cluster could never hold so much, which saves hashing it."""
        if size > _QUICKLY_HASHED_BYTES:
            await self._ask(CheckSize(size))

    async def put(self, content: Content, put: Put, advance: Callable[[int], None] = lambda _: None) -> bytes:
        """Store what `put` describes, or else give the `missing` parts. `advance` hears the bytes gained."""
        chunks = chunk_count(put.size)

        def read(numbers: range) -> list[Put]:
            return [replace(put, chunk=n, data=content.read(n * CHUNK_BYTES, CHUNK_BYTES)) for n in numbers]

        answers, window, done = [await self._ask(put) if chunks > 1 else Answer()], 1, 0
        ahead: list[Put] = []
        while not (missing := max(answer.missing for answer in answers)):
            stored = max(answer.stored for answer in answers)
            advance(min(stored * CHUNK_BYTES, put.size) - done)
            if (done := stored * CHUNK_BYTES) >= put.size:
                break
            if not (ahead and ahead[0].chunk == stored):
                numbers = range(stored, min(stored + window, chunks))
                ahead = read(numbers) if isinstance(content, InMemory) else await in_thread(read, numbers)
            puts, ahead = ahead[:window], []
            if later := range(after := stored + len(puts), min(after + 2 * window, after + _WINDOW, chunks)):
                (answers, window), ahead = await together([self._round(puts, window), in_thread(read, later)])
            else:
                answers, window = await self._round(puts, window)
        return missing

    async def check_stored(self, file: Upload | Result) -> None:
        """Fails with the code `expired` if the cluster no longer has it."""
        await self._ask(Get(file))

    async def report(self, result: Result) -> None:
        """Say that a result has been published after its attempt's end was reported."""
        await self._ask(Report(result))

    async def tell(self, news: Saved | NotSaved) -> None:
        await self._ask(news)

    async def offer(self, parts: OfferParts) -> Round:
        found = (await self._ask(parts)).round
        assert found
        return found

    async def accepted(self, request: ListAccepted) -> Accepted:
        found = (await self._ask(request)).accepted
        assert found
        return found

    async def get(self, get: Get, sha256: str, take: Callable[[bytes], object]) -> None:
        """Call `take` with each chunk, in a thread. Without `sha256`, the cluster's word for it counts."""
        answers = [first := await self._ask(get)]
        chunks, received, window = chunk_count(first.size), 1, 2
        digest = hashlib.sha256()

        def write(answers: list[Answer]) -> None:
            for answer in answers:
                digest.update(answer.data)
                take(answer.data)

        while received < chunks:
            numbers, position = range(received, min(received + window, chunks)), answers[-1].position
            gets = [replace(get, chunk=number, after=position + number - received) for number in numbers]
            writing = in_thread(write, answers)
            _, (answers, window) = await together([writing, self._round(gets, window)])
            received += len(gets)
        await in_thread(write, answers)
        if digest.hexdigest() != (sha256 or first.sha256):
            raise ClusterError("the cluster's copy is damaged: it does not match its hash", "wrong_hash")

    async def _round(self, requests: Sequence[FileRequest], window: int) -> tuple[list[Answer], int]:
        """The answers, and the next window."""
        began = time.monotonic()
        answers = await together(map(self._ask, requests)) if requests[1:] else [await self._ask(requests[0])]
        quick = time.monotonic() - began < _QUICK_S
        return answers, min(window * 2, _WINDOW) if quick else max(window // 2, 1)

    async def _ask(self, request: FileRequest) -> Answer:
        data, silence_s, pause_s = encode(request), _SILENCE_S, _PAUSE_S
        async with self._requests:
            heard_at = time.monotonic()
            while True:
                await self._connect()
                address = self._connection.address
                try:
                    answer = _decode((await self._connection.client.ask(self._subject, data, silence_s)).data)
                except TimeoutError:
                    trouble = f"the requester at {address} does not answer"
                    silence_s = min(silence_s * 2, _LONGEST_SILENCE_S)
                except NoRespondersError:
                    trouble = f"NATS at {address} has no requester; `bidwire requester` starts one"
                except (NatsError, OSError, *MALFORMED):
                    trouble = f"cannot reach the cluster at {address}"
                else:
                    if answer.code is None:
                        self._patience_s = max(self._patience_s, _RESTART_S)
                        return answer
                    if answer.code not in PASSING:
                        raise ClusterError(answer.message, answer.code)
                    trouble = f"the cluster at {address} is unavailable: {answer.message}"
                    if answer.code == "busy":
                        heard_at = time.monotonic()
                if self._connection.refusal and self._patience_s < math.inf:
                    raise self._connection.refusal
                if time.monotonic() - heard_at > self._patience_s:
                    raise ClusterError(trouble, "unreachable")
                await asyncio.sleep(pause_s * random.uniform(0.5, 1))
                pause_s = min(pause_s * 2, _LONGEST_PAUSE_S)

    async def _connect(self) -> None:
        async with self._opening:
            if not self._open:
                await self._connection.open(patient=self._patience_s == math.inf)
                self._open = True
                reuse_buffers()
