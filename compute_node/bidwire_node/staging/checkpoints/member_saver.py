"""Looks after one member's part of a checkpoint across nodes.

A restore gives it the files of every rank. Its part is those that it has written, and the rest is borrowed.
It offers its snapshots to the requester, which says which of them goes with the other ranks' into a save.
"""

import contextlib
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import anyio
from anyio.abc import TaskGroup
from msgspec.structs import replace

from bidwire_node.engines.as_task import as_task
from bidwire_node.engines.rights import AGENTS
from bidwire_node.keeper.end_marks import mark
from bidwire_node.keeper.protocol import Exited
from bidwire_node.programs import remove_path
from bidwire_node.staging.access_rules import AccessRules
from bidwire_node.staging.checkpoints import restore, watcher
from bidwire_node.staging.checkpoints.saver import FOR_GOOD, LAST_SAVE_S, Saver, why_not_saved
from bidwire_node.staging.checkpoints.saves_folder import Plan, SavesFolder, Snapshot, number_of
from bidwire_node.staging.checkpoints.source import Source, write_stamps
from bidwire_node.staging.checkpoints.spans import Span, Spans, read_spans
from bidwire_node.staging.transfers import FIRST_PAUSE_S, LONGEST_PAUSE_S
from bidwire_shared.errors import BidwireError
from bidwire_shared.protocol.messages import Resume
from bidwire_shared.protocol.transfer import OfferParts, PartEnding, PartState, Round
from bidwire_shared.runtime.threads import in_thread

# The newest may be of a step that another rank has not finished.
_KEPT = 2


class _Left(NamedTuple):
    """The `state` in which the task left its part, and how. `span` is for one that was never seen running."""

    state: str
    ending: PartEnding
    span: Span


class MemberSaver(Saver):
    def __init__(self, rules: AccessRules, plan: Plan, saves: SavesFolder) -> None:
        super().__init__(rules, plan, saves)
        self._snapshots: dict[int, tuple[Path, Snapshot]] = {}
        # The saves that this member has sent or is sending, each with its snapshot.
        self._sent: dict[int, Snapshot] = {}
        self._upload = anyio.CancelScope()
        self._stored = self._known = 0
        self._failure, self._failing_since = "", time.monotonic()
        self._left: _Left | None = None
        self._release: Callable[[], None] = lambda: None
        self._news, self._over = anyio.Event(), anyio.Event()

    async def _put_back(self, resume: Resume | None) -> None:
        rank, plan = self.plan.identity.rank, self.plan
        source = partial(Source, AGENTS, plan.staged.folder, plan.name, True)
        # What an input has put there is rank 0's, or a stale copy would outlive its changes.
        own = await in_thread(lambda: source().list()) if not rank else None
        if self.current:
            await self._read(self.current, self._put)
            own = await in_thread(lambda: source().list())
            for other in (other for other in range(plan.nodes) if other != rank):
                part = replace(self.current, rank=other)
                await self._read(part, lambda save: as_task(restore.add_part, AGENTS, plan, save))
        everything = await in_thread(lambda: source().list())
        self.plan = replace(plan, borrowed=write_stamps(everything) - (write_stamps(own) if own else set()))

    async def note_start(self) -> None:
        """A part that never changes goes into every save, so it needs a snapshot too."""
        await as_task(watcher.take_first, AGENTS, self.plan, self.saves)
        await super().note_start()

    def note_spawn(self) -> None:
        Spans.from_start(self.plan.saved.state, time.monotonic()).write(self.saves.path)

    async def _save_at_intervals(self) -> None:
        try:
            async with anyio.create_task_group() as uploads:
                await self._take_part(uploads)
                uploads.cancel_scope.cancel()
        finally:
            self._over.set()

    async def _take_part(self, uploads: TaskGroup) -> None:
        while not self._is_refused:
            self._news, left, wait_s = anyio.Event(), self._left, FIRST_PAUSE_S
            try:
                answer = await self.store.offer(await self._offer(left))
                await self._follow(answer, uploads)
                if left and answer.is_over:
                    return
                if left and answer.others_run:
                    self._release()
                wait_s = answer.wait_s
            except Exception as error:
                self._note_failure(error)
            if left and self._failure and time.monotonic() > self._failing_since + LAST_SAVE_S:
                return
            await self._tell(self._failure or ("" if left else self.saves.trouble()))
            with anyio.move_on_after(wait_s):
                await self._news.wait()

    def _note_failure(self, error: Exception) -> None:
        self._is_refused |= isinstance(error, BidwireError) and error.code in FOR_GOOD
        self._failing_since = self._failing_since if self._failure else time.monotonic()
        self._failure = why_not_saved(error)

    async def _offer(self, left: _Left | None) -> OfferParts:
        for path in self.saves.take_over_all():
            if (number := number_of(path.name)) not in self._snapshots:
                self._snapshots[number] = path, await in_thread(Snapshot.read, path)
        spans, saved, states = read_spans(self.saves.path), self.plan.saved, []
        for number, (_, snapshot) in sorted(self._snapshots.items()):
            state = snapshot.contents.state
            ended = left if left and left.state == state else None
            if span := ended.span if ended else spans.whole.get(state):
                size = sum(entry.size for entry in snapshot.entries)
                facts = bool(state), snapshot.contents == saved, state != saved.state
                ending, is_early = ended.ending if ended else "", span.before == spans.started
                states.append(PartState(number, snapshot.at, *span, size, *facts, ending, is_early))
        result, now = self.store.result(0), time.monotonic()
        return OfferParts(result, now, states, self._known, self._stored, left is not None)

    async def _follow(self, answer: Round, uploads: TaskGroup) -> None:
        if answer.is_due:
            mark(self._marks, "due")
        else:
            (self.saves.path / "due").unlink(missing_ok=True)
        if answer.current != self._known:
            await self._note_current(answer.current)
        if answer.save not in self._sent:
            self._upload.cancel()
            self._failure = ""
            if answer.save and (chosen := self._snapshots.get(answer.state)):
                self._sent[answer.save], self._upload = chosen[1], anyio.CancelScope()
                uploads.start_soon(self._send, answer.save, *chosen, self._upload)
        for number in sorted(self._snapshots)[:-_KEPT]:
            if number != answer.state:
                await remove_path(self._snapshots.pop(number)[0])

    async def _note_current(self, save: int) -> None:
        self._known, self._told = save, ""
        if snapshot := self._sent.get(save):
            self.current = self.store.result(save)
            self.plan = replace(self.plan, saved=snapshot.contents)
            with contextlib.suppress(OSError):
                self.saves.write_plan(self.plan)
            # A save never goes back behind the last.
            for number in [number for number, (_, it) in self._snapshots.items() if it.at < snapshot.at]:
                await remove_path(self._snapshots.pop(number)[0])
            await self.store.note_current(save)
        self._sent.clear()

    async def _send(self, save: int, path: Path, snapshot: Snapshot, scope: anyio.CancelScope) -> None:
        pause_s = FIRST_PAUSE_S
        with scope:
            while not self._is_refused:
                try:
                    await self.store.send(save, await in_thread(snapshot.listing, path))
                    if snapshot.live_root:
                        await self._check_unchanged(snapshot, save)
                    self._stored, self._failure = save, ""
                    self._news.set()
                    return
                except Exception as error:
                    self._note_failure(error)
                await anyio.sleep(pause_s)
                pause_s = min(pause_s * 2, LONGEST_PAUSE_S)

    async def save_last(self, exited: Exited, release: Callable[[], None]) -> tuple[str, bool]:
        """A member's end waits for the save, unless that end is what stops the others."""
        ending, trouble, _ = await self._take_last(exited)
        spans, state = read_spans(self.saves.path), None
        with contextlib.suppress(BidwireError, OSError):
            state = None if trouble else (await as_task(watcher.look_at, self._rights, self.plan)).state
        is_new = state != spans.state
        how: PartEnding = (
            "finished" if ending == "ended" else "left" if not ending else "saved" if is_new else "obeyed"
        )
        span = spans.beginning(time.monotonic()) if is_new else spans.span
        self._left, self._release = _Left("torn" if state is None else state, how, span), release
        self._failing_since = time.monotonic()
        self._news.set()
        await self._over.wait()
        if self._is_refused:
            return "", False
        if not (trouble := self._failure or trouble) and state != self.plan.saved.state:
            trouble = f"the ranks' last changes to {self._name} may be of different steps, and are left out"
        await self._tell(trouble)
        return trouble, bool(self._failure)
