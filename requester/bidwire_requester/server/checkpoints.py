"""Makes a node's save the current one of its task, and removes the saves that it replaces."""

import math
import time
from typing import NoReturn

import anyio
from msgspec.structs import replace

from bidwire_requester.attempts.save_rounds import Chosen, SaveRounds
from bidwire_requester.state.entities import Attempt, Job, Task
from bidwire_requester.state.records import CheckpointNotSaved, CheckpointSaved
from bidwire_requester.store.context import StoreContext
from bidwire_requester.store.files.file_retention import Retention
from bidwire_requester.store.files.file_store import FileStore, result_key
from bidwire_shared.errors import ClusterError
from bidwire_shared.protocol.transfer import SUPERSEDED, NotSaved, OfferParts, Result, Round, Saved
from bidwire_shared.runtime.daemon_log import log
from bidwire_shared.wire import MAX_AMOUNT

# A replaced save stays for so long after it was last read, so that a `get` of it can finish.
_READING_S = 10.0
# Removing looks at every stored file, so it rests this many times as long as it took, and at least so long.
_REST, _LEAST_REST_S = 10, 0.5
_ENDED_ROUNDS_S = 600.0


class Checkpoints:
    def __init__(self, context: StoreContext, store: FileStore, retention: Retention) -> None:
        self._context, self._store, self._retention = context, store, retention
        self._read_at: dict[Result, float] = {}
        self._replaced = anyio.Event()
        # For tasks across nodes, by job and index: the last attempt, and its rounds.
        self._rounds: dict[tuple[str, int], tuple[Attempt, SaveRounds]] = {}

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
            reason = f"rank {result.rank}: {news.reason}" if result.rank and news.reason else news.reason
            await journal(CheckpointNotSaved(result.job, result.index, result.number, reason))
            return
        await self.check(result)
        spec = self._context.state.jobs[result.job].spec
        is_ours = spec.publish == "cluster"
        for rank in range(spec.nodes):
            key = result_key(replace(result, rank=rank))
            if not result.save or (is_ours and not await self._store.find(key)):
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

    async def hear(self, offer: OfferParts) -> Round:
        """From a member of a task across nodes. Raises `ClusterError`."""
        result = replace(offer.result, save=MAX_AMOUNT)
        await self.check(result)
        job = self._context.state.jobs[result.job]
        task = job.tasks[result.index]
        if not (members := task.attempts[-1].members):
            raise ClusterError("the task does not run across nodes", "forbidden")
        rounds = self._rounds_of(job, task)
        if chosen := rounds.hear(offer, members, time.monotonic(), time.time()):
            await self._commit(rounds, replace(result, save=chosen.save, rank=0), chosen)
        if (trouble := rounds.trouble(time.monotonic())) and not task.not_saved:
            await self.note(NotSaved(replace(result, rank=0), trouble))
        answer = rounds.answer(result.rank, members, time.monotonic())
        if answer.is_over:
            # The member gives up its part on this word, and a successor may still be collecting them.
            await self._context.confirm()
        return answer

    async def _commit(self, rounds: SaveRounds, result: Result, chosen: Chosen) -> None:
        parts = chosen.parts
        at, size_bytes = (
            max(part.at for part in parts),
            min(sum(part.size_bytes for part in parts), MAX_AMOUNT),
        )
        try:
            await self.note(Saved(result, at, size_bytes, any(part.advanced for part in parts)))
        except BaseException:
            rounds.abandon()
            raise
        rounds.commit(chosen)

    def _rounds_of(self, job: Job, task: Task) -> SaveRounds:
        attempt = task.attempts[-1]
        known = self._rounds.get((job.id, attempt.index))
        if known and known[0] is attempt:
            return known[1]
        # Those of an attempt that has ended answer its members' last offers, so they stay for a while.
        long_ago = time.time() - _ENDED_ROUNDS_S
        self._rounds = {
            key: it for key, it in self._rounds.items() if (it[0].ended_at or math.inf) > long_ago
        }
        saved = task.checkpoint if task.checkpoint and task.checkpoint.number == attempt.number else None
        every_s, now = job.spec.checkpoint_every_s, time.monotonic()
        passed_s = time.time() - (saved.at if saved else attempt.started_at or time.time())
        due_at = now + min(every_s - passed_s, every_s)
        rounds = SaveRounds(job.spec, saved.save if saved else 0, now, due_at)
        self._rounds[job.id, attempt.index] = attempt, rounds
        return rounds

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
