"""Measures how much the logs and files may still grow: by the store's disk, else by the server's limit."""

import math
import shutil
import time
from typing import NamedTuple

import anyio

from bidwire_requester.config.settings import Config
from bidwire_requester.store.jetstream import NO_STREAM, JetStreamError, Stream, request, unless
from bidwire_requester.store.provision import patiently
from bidwire_shared.errors import ClusterError
from bidwire_shared.protocol.subjects import Subjects
from bidwire_shared.runtime.disk import reserve_bytes
from bidwire_shared.transport.connection import Connection

# The search for a server's limit ends within one part in this many.
_PRECISION = 16
_LEAST_BYTES, _MOST_BYTES = 2**20, 2**52
# Nodes try again far more often than this.
_FAILURE_HOLDS_S = 5.0
_PROBE_AGAIN_S = 60.0


class Room(NamedTuple):
    """`spare_bytes` is what is free, less what is left to the journal and to the machine's other work."""

    total_bytes: int
    spare_bytes: int


class Space:
    def __init__(self, connection: Connection, subjects: Subjects, config: Config) -> None:
        self._connection, self._config = connection, config
        self._probe = Stream(connection, subjects.stream("probe"), subjects.store("probe"))
        self._probing = anyio.Lock()
        self._limit: int | None = None
        self._probe_at = -math.inf
        self._failure, self._failed_at = "", -math.inf

    def note_failure(self, error: ClusterError) -> None:
        if isinstance(error, JetStreamError):
            self._failure, self._failed_at = self.explain(error), time.monotonic()

    @property
    def failure(self) -> str | None:
        """Why the server takes no writes, if one has just failed."""
        return self._failure if time.monotonic() - self._failed_at < _FAILURE_HOLDS_S else None

    def is_to_blame(self, error: JetStreamError) -> bool:
        return error.is_lack_of_space or self._disk_is_full()

    def explain(self, error: JetStreamError) -> str:
        if self._disk_is_full():
            return f"the head's disk is full: free some space for {self._config.store_folder}"
        if error.is_lack_of_space:
            return "its NATS server is at its limit of storage: raise its max_file_store"
        return (
            f"its NATS server takes no writes ({error.cause}): if its disk has been full, it needs space and"
            " then a restart, which `bidwire up` does by itself"
        )

    def _disk_is_full(self) -> bool:
        disk = shutil.disk_usage(folder) if (folder := self._config.store_folder) else None
        return disk is not None and disk.free < reserve_bytes(disk.total)

    async def measure(self) -> Room:
        """Raises `ClusterError` if it has to ask JetStream, and that fails."""
        if folder := self._config.store_folder:
            disk = shutil.disk_usage(folder)
            return Room(disk.total, max(disk.free - 2 * reserve_bytes(disk.total), 0))
        if not (limit := await self._known_limit()):
            # The server itself still refuses what does not fit.
            return Room(_MOST_BYTES, _MOST_BYTES)
        account = await request(self._connection, "$JS.API.INFO")
        # Other users of the server's disk cannot be seen from here, so more is left free.
        return Room(limit, max(limit * 3 // 4 - account.storage // self._config.replicas, 0))

    async def _known_limit(self) -> int | None:
        """A cluster may give the probe to a server that is down, and no file must wait for that one."""
        if self._config.replicas == 1:
            async with self._probing:
                self._limit = self._limit or await patiently(self._find_limit)
        elif not (self._limit or self._probing.locked() or time.monotonic() < self._probe_at):
            async with self._probing:
                try:
                    self._limit = await self._find_limit()
                except JetStreamError:
                    self._probe_at = time.monotonic() + _PROBE_AGAIN_S
        return self._limit

    async def _find_limit(self) -> int:
        """A client cannot ask a server how much storage it has, only whether it would reserve an amount."""
        low, high = _LEAST_BYTES, _MOST_BYTES
        while high - low > low // _PRECISION:
            middle = int((low * high) ** 0.5)
            low, high = (middle, high) if await self._would_reserve(middle) else (low, middle)
        return low + (await request(self._connection, "$JS.API.INFO")).reserved_storage

    async def _would_reserve(self, size: int) -> bool:
        probe = self._probe
        config = {"name": probe.name, "subjects": [probe.subject], "storage": "file", "max_bytes": size}
        await unless(probe.call("DELETE", {}), NO_STREAM)
        try:
            await probe.call("CREATE", config)
        except JetStreamError as error:
            if error.is_lack_of_space:
                return False
            raise
        await unless(probe.call("DELETE", {}), NO_STREAM)
        return True
