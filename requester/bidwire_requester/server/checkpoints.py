"""Makes a node's save the current one of its task, and removes the saves that it replaces."""

import time
from typing import NoReturn

import anyio

from bidwire_requester.state.records import CheckpointNotSaved, CheckpointSaved
from bidwire_requester.store.context import StoreContext
from bidwire_requester.store.files.file_retention import Retention
from bidwire_requester.store.files.file_store import FileStore, result_key
from bidwire_shared.errors import ClusterError
from bidwire_shared.protocol.transfer import SUPERSEDED, NotSaved, Result, Saved
from bidwire_shared.runtime.daemon_log import log

# A replaced save stays for so long after it was last read, so that a `get` of it can finish.
_READING_S = 10.0
# Removing looks at every stored file, so it rests this many times as long as it took, and at least so long.
_REST, _LEAST_REST_S = 10, 0.5


class Checkpoints:
    def __init__(self, context: StoreContext, store: FileStore, retention: Retention) -> None:
        self._context, self._store, self._retention = context, store, retention
        self._read_at: dict[Result, float] = {}
        self._replaced = anyio.Event()

    async def check(self, result: Result) -> None:
        """Raises `ClusterError` unless this save is its task's current one, or may become that."""
        job = self._context.state.jobs.get(result.job)
        task, which = job.tasks.get(result.index) if job else None, (result.number, result.save)
        if not (job and job.spec.checkpoint and task and (task.may_save(*which) or task.is_current(*which))):
            # Its node removes the save on this answer, so only the leader may give it.
            await self._context.confirm()
            raise ClusterError("the task has gone on in a later attempt", SUPERSEDED)

    async def note(self, news: Saved | NotSaved) -> None:
        """Returns once the journal has it."""
        result, journal = news.result, self._context.journal
        if isinstance(news, NotSaved):
            await journal(CheckpointNotSaved(result.job, result.index, result.number, news.reason))
            return
        await self.check(result)
        is_ours = self._context.state.jobs[result.job].spec.publish == "cluster"
        if not result.save or (is_ours and not await self._store.find(result_key(result))):
            raise ClusterError("the cluster does not have that save", "not_found")
        which = result.job, result.index, result.number, result.save
        # By this machine's clock at the latest, so that no age is below zero.
        await journal(CheckpointSaved(*which, min(news.at, time.time()), news.size_bytes, news.advanced))
        if is_ours:
            self._replaced.set()
        job = self._context.state.jobs.get(result.job)
        # An award may have come first.
        if not (job and result.index in job.tasks and job.tasks[result.index].is_current(*which[2:])):
            raise ClusterError("the task has gone on in a later attempt", SUPERSEDED)

    def note_read(self, result: Result) -> None:
        self._read_at[result] = time.monotonic()
        self._replaced.set()

    async def remove_replaced(self) -> NoReturn:
        if any(job.holds_checkpoints for job in self._context.state.jobs.values()):
            self._replaced.set()  # The last leader may have left some.
        while True:
            await self._replaced.wait()
            self._replaced, began = anyio.Event(), time.monotonic()
            self._read_at = {result: at for result, at in self._read_at.items() if at > began - _READING_S}
            if self._read_at:
                self._replaced.set()
            try:
                await self._retention.drop_replaced_saves(self._read_at)
            except ClusterError as error:
                log.warning("cannot remove replaced checkpoints yet", cause=error.message)
            await anyio.sleep(max((time.monotonic() - began) * _REST, _LEAST_REST_S))
