"""Looks after one attempt's checkpoint: restores it, saves it at intervals, and once more at the end."""

import contextlib
import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

import anyio
from msgspec.structs import replace

from bidwire_node.engines.as_task import as_task
from bidwire_node.engines.rights import AGENTS, Rights
from bidwire_node.keeper.end_marks import Mark, marked_at
from bidwire_node.keeper.protocol import Exited
from bidwire_node.programs import remove_path
from bidwire_node.staging.access_rules import AccessRules
from bidwire_node.staging.checkpoints import restore, watcher
from bidwire_node.staging.checkpoints.saves_folder import FILES, Plan, SavesFolder, Snapshot
from bidwire_node.staging.checkpoints.store import Store
from bidwire_node.staging.checkpoints.watcher import Seen
from bidwire_node.staging.transfers import FIRST_PAUSE_S, LONGEST_PAUSE_S, TaskFailure, cause_of, explain
from bidwire_shared.errors import BidwireError
from bidwire_shared.files.safe_paths import Listing
from bidwire_shared.model.units import quoted
from bidwire_shared.protocol.messages import Resume
from bidwire_shared.protocol.transfer import SUPERSEDED, Result
from bidwire_shared.runtime.daemon_log import log
from bidwire_shared.runtime.threads import in_thread

# For how long a store that is down or full is tried again for the last save, and for a restore on one node.
LAST_SAVE_S = 300.0
_RESTORE_S = 30.0
_LOOK_S = 0.5
# After these, nothing more of this attempt's will be taken.
FOR_GOOD = (SUPERSEDED, "removed", "forbidden")
CANNOT_SAVE = "cannot save the checkpoint"


class NotYet(Exception):
    """The save cannot be had now, so the task goes back to the queue."""


class Saver:
    """`current` is the task's save, as far as this attempt knows.

    It `lacks_last` if there is no snapshot of the state in which the task ended.
    """

    def __init__(self, rules: AccessRules, plan: Plan, saves: SavesFolder) -> None:
        self.plan, self.saves, self.store = plan, saves, Store(rules, plan)
        self.current: Result | None = None
        self.lacks_last = False
        self._rights = plan.reading(rules.rights)
        self._marks, self._name = str(saves.path), quoted(plan.name, 200)
        self._seen, self._watched = Seen(), anyio.Event()
        self._sending, self._intervals = anyio.Lock(), anyio.CancelScope()
        # The snapshot that the current save was made from, and the save that another is being sent as.
        self._committed: Path | None = None
        self._unfinished: tuple[Path, int] | None = None
        self._told, self._is_refused = "", False

    async def restore(self, resume: Resume | None) -> None:
        """Raises `NotYet` or `TaskFailure`. Without `resume`, the task has never run."""
        try:
            await as_task(restore.make_folder, self._rights_before_start, self.plan)
            if resume and resume.save:
                self.current = self.store.result(resume.save, resume.number)
                self.plan = replace(self.plan, save=resume.save)
            await self._put_back(resume)
        except (BidwireError, OSError) as error:
            step = "restore" if resume else "prepare"
            failure = TaskFailure(f"cannot {step} the checkpoint: {cause_of(error)}", error)
            raise NotYet(str(failure)) if failure.may_pass else failure from None

    @property
    def _rights_before_start(self) -> Rights:
        """No task has been in a fresh folder yet."""
        return AGENTS if self.plan.identity.fresh_folder else self._rights

    async def _put_back(self, resume: Resume | None) -> None:
        rights, fresh = self._rights_before_start, self.plan.identity.fresh_folder
        if self.current:
            await self._read(self.current, self._put)
        elif resume and not fresh:
            await self._put(None)
        elif not fresh:
            # What lies there is the task's start, and is about to be written over.
            await as_task(watcher.take_last, rights, self.plan, self.saves, Seen(), "ended")
            await _patiently(self._send_newest, _RESTORE_S)

    async def _put(self, save: Listing | None) -> None:
        await as_task(restore.put_in_place, self._rights_before_start, self.plan, save)

    async def _read(self, save: Result, take: Callable[[Listing], Awaitable[None]]) -> None:
        await _patiently(partial(self.store.read, save, take), _RESTORE_S)

    async def note_start(self) -> None:
        """Call last in preparing, since a change of owner or mode would pass for a write."""
        saved = await as_task(watcher.look_at, self._rights_before_start, self.plan)
        self.plan = replace(self.plan, saved=saved, saved_at=time.time())
        self.saves.write_plan(self.plan)

    def note_spawn(self) -> None:
        """The task starts now."""

    async def watch(self) -> None:
        try:
            while True:
                try:
                    self._seen = await as_task(watcher.watch, self._rights, self.plan, self.saves)
                    return
                except Exception as error:
                    self.saves.write_trouble(explain("watch the checkpoint", error))
                    if marked_at(self._marks, "ended"):
                        return
                    await anyio.sleep(FIRST_PAUSE_S)
        finally:
            self._watched.set()

    async def save_at_intervals(self) -> None:
        with self._intervals:
            await self._save_at_intervals()

    async def _save_at_intervals(self) -> None:
        pause_s = FIRST_PAUSE_S
        while not self._is_refused:
            every_s = self.plan.every_s
            # At most one interval, wherever the clock has been set meanwhile.
            await anyio.sleep(min(max(self.plan.saved_at + every_s - time.time(), 0), every_s))
            try:
                while not await self._send_newest():
                    await self._tell(self.saves.trouble())
                    await anyio.sleep(min(every_s / 4, _LOOK_S))
                pause_s = FIRST_PAUSE_S
            except Exception as error:
                await self._tell(why_not_saved(error))
                await anyio.sleep(pause_s)
                pause_s = min(pause_s * 2, max(every_s, LONGEST_PAUSE_S))

    async def _take_last(self, exited: Exited) -> tuple[Mark | None, str, bool]:
        """How the task ended, why its last state has no snapshot if so, and whether that may be torn."""
        await self._watched.wait()
        ending: Mark | None = "obeyed" if marked_at(self._marks, "obeyed") else None
        if (exited.how, exited.exit_code, exited.error) == ("exited", 0, None):
            ending = "ended"
        trouble, is_torn = "", False
        try:
            last = self._rights, self.plan, self.saves, self._seen, ending
            if is_torn := not await as_task(watcher.take_last, *last):
                trouble = (
                    f"the task may have ended while it wrote {self._name}, so its last changes are left out"
                )
        except Exception as error:
            trouble = why_not_saved(error)
        self.lacks_last = bool(trouble)
        return ending, trouble, is_torn

    async def save_last(self, exited: Exited, release: Callable[[], None]) -> tuple[str, bool]:
        """Once nothing of the task is left. Gives why its last state is not saved, if so.

        And whether a whole snapshot could not be sent. It calls `release` if the attempt's end must not wait.
        """
        (_, trouble, is_torn), is_unsent = await self._take_last(exited), False
        # The next attempt should not wait for an older snapshot to be sent. The newest goes on from there.
        self._intervals.cancel()
        try:
            await _patiently(self._send_newest, LAST_SAVE_S)
        except Exception as error:
            trouble, is_unsent = why_not_saved(error), not self._is_refused
        if is_torn and not (self.current or self.plan.saved.state or is_unsent):
            trouble = (
                f"the task may have ended while it wrote {self._name}, which was never seen whole, so a next"
                " attempt starts afresh: write it less often, or save on the stop signal and exit with 0"
            )
        await self._tell(trouble)
        return "" if self._is_refused else trouble, is_unsent

    async def keep_for_next_attempt(self) -> None:
        if self.current and self._committed and not Snapshot.read(self._committed).live_root:
            await self.store.keep(self.current, self._committed / FILES)

    async def _send_newest(self) -> bool:
        """False if there is nothing new."""
        async with self._sending:
            path = self.saves.take_over()
            if not path or path == self._committed or self._is_refused:
                return False
            snapshot, began = await in_thread(Snapshot.read, path), time.time()
            if snapshot.contents == self.plan.saved:
                self._committed = path
                return False
            for older in self.saves.snapshots("sent")[:-1]:
                self._committed = None
                await remove_path(older)
            save = self._number_for(path)
            try:
                await self.store.send(save, await in_thread(snapshot.listing, path))
                if snapshot.live_root:
                    await self._check_unchanged(snapshot, save)
                advanced = snapshot.contents.state != self.plan.saved.state
                await self.store.commit(save, snapshot.at, sum(e.size for e in snapshot.entries), advanced)
            except BidwireError as error:
                self._is_refused = error.code in FOR_GOOD
                raise
            self.current, self._committed, self._told = self.store.result(save), path, ""
            self.plan = replace(self.plan, saved=snapshot.contents, saved_at=began)
            with contextlib.suppress(OSError):
                self.saves.write_plan(self.plan)
            return True

    def _number_for(self, path: Path) -> int:
        """A second try of one snapshot goes on where the first stopped.

        It is the time, so that no two differ only in content, even if the agent restarts or the attempt is
        handed back and made again.
        """
        if not self._unfinished or self._unfinished[0] != path:
            self.plan = replace(self.plan, save=max(time.time_ns() // 10**6, self.plan.save + 1))
            self._unfinished = path, self.plan.save
        return self._unfinished[1]

    async def _check_unchanged(self, snapshot: Snapshot, save: int) -> None:
        if not await as_task(watcher.is_still, self._rights, self.plan, snapshot):
            await self.store.discard(save)
            raise TaskFailure(
                f"{self._name} changed while it was sent, and the node's disk has no room for a copy"
            )

    async def _tell(self, trouble: str) -> None:
        if trouble != self._told and not self._is_refused:
            if trouble:
                identity = self.plan.identity
                log.warning("a checkpoint is not saved", job=identity.job, task=identity.index, cause=trouble)
            await self.store.tell_trouble(trouble)
            self._told = trouble


def why_not_saved(error: Exception) -> str:
    if isinstance(error, BidwireError | OSError):
        return f"{CANNOT_SAVE}: {cause_of(error)}"
    return explain("save the checkpoint", error)


async def _patiently(act: Callable[[], Awaitable[object]], patience_s: float) -> None:
    """Try again for so long while the store is down or full."""
    until, pause_s = anyio.current_time() + patience_s, FIRST_PAUSE_S
    while True:
        try:
            await act()
            return
        except (BidwireError, OSError) as error:
            if not TaskFailure("", error).may_pass or anyio.current_time() + pause_s > until:
                raise
        await anyio.sleep(pause_s)
        pause_s = min(pause_s * 2, LONGEST_PAUSE_S)
