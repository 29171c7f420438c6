"""Each attempt's use and metrics over time: one message for each, which a newer one replaces.

The stream drops its oldest by itself, since the journal has every attempt's totals and last values.
"""

import math

import anyio

from bidwire_requester.config.settings import Config
from bidwire_requester.state.entities import Attempt
from bidwire_requester.store.envelopes import FORMAT, StoredHistory, unpack
from bidwire_requester.store.jetstream import NO_STREAM, Stream, concurrently, unless
from bidwire_requester.store.provision import provide, provide_bounded
from bidwire_shared.model.usage import History
from bidwire_shared.protocol.messages import AttemptHistory
from bidwire_shared.protocol.subjects import Subjects, subject_id
from bidwire_shared.transport.connection import Connection
from bidwire_shared.wire import encode


class SeriesStore:
    """The first write makes the stream. Every method raises `ClusterError` if JetStream fails it."""

    def __init__(self, connection: Connection, subjects: Subjects, config: Config) -> None:
        self._root, self._config = subjects.store("series"), config
        self._stream = Stream(connection, subjects.stream("series"), f"{self._root}.>")
        self._providing, self._is_provided = anyio.Lock(), False
        # The subject ids of the jobs that have any, which spares the others a purge.
        self._jobs: set[str] = set()
        self._is_listed = False

    async def put(self, histories: list[AttemptHistory]) -> None:
        if histories:
            await self._provide()
            await concurrently(self._put, histories)

    async def get(self, part: Attempt) -> History:
        stored = await unless(self._stream.last_on(self._subject(part)), NO_STREAM)
        return (
            unpack(StoredHistory, stored.data, self._stream.name, stored.seq).history if stored else History()
        )

    async def forget(self, jobs: list[str]) -> None:
        if not self._is_listed:
            found = await self._stream.subjects(self._stream.subject)
            self._jobs.update(subject.split(".")[-4] for subject in found)
            self._is_listed = True
        for job in self._jobs.intersection(map(subject_id, jobs)):
            await self._stream.purge(f"{self._root}.{job}.>", is_large=True)
            self._jobs.discard(job)

    async def _provide(self) -> None:
        async with self._providing:
            if not self._is_provided:
                replicas = self._config.replicas
                await provide_bounded(self._stream, replicas, math.inf, self._config.keep_series_bytes)
                await provide(self._stream, replicas, max_msgs_per_subject=1)
                self._is_provided = True

    async def _put(self, its: AttemptHistory) -> None:
        self._jobs.add(subject_id(its.job))
        await self._stream.publish(self._subject(its), encode(StoredHistory(FORMAT, its.history)))

    def _subject(self, of: Attempt | AttemptHistory) -> str:
        return f"{self._root}.{subject_id(of.job)}.{of.index}.{of.number}.{of.rank}"
