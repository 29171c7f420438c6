"""The savers of a node's attempts, from their preparing until they are forgotten, and across restarts."""

import contextlib
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import anyio
from anyio.abc import TaskGroup

from bidwire_node.events import Launch
from bidwire_node.keeper.end_marks import mark, marked_at
from bidwire_node.keeper.protocol import Exited, Forget, Identity, Inventory, Kill, Order
from bidwire_node.programs import remove_path
from bidwire_node.staging.area import StagingArea
from bidwire_node.staging.attempt_folder import checkpoint_name
from bidwire_node.staging.checkpoints.member_saver import MemberSaver
from bidwire_node.staging.checkpoints.open_files import ticks_since_boot
from bidwire_node.staging.checkpoints.saver import CANNOT_SAVE, Saver
from bidwire_node.staging.checkpoints.saves_folder import FILES, Plan, SavesFolder, Snapshot
from bidwire_node.staging.transfers import Files
from bidwire_shared.errors import BidwireError
from bidwire_shared.files import safe_paths
from bidwire_shared.pricing.holdings import checkpoint_key
from bidwire_shared.runtime.host_id import boot_id

_REMEMBERED = 256
# At most how long a stop waits for the task to be between two saves, unless its grace is short.
_STOP_WAITS_S, _SHORT_GRACE_S, _STEP_S = 12.0, 30.0, 0.005


@dataclass(slots=True)
class _Attempt:
    """`last` is set once the last save has been stored or given up, and `note` then says what it lacks.

    The attempt's end is reported once it is `released`, which across nodes may be earlier. If its folder has
    the only copy of finished work, `refuge` is where that is to stay.
    """

    saver: Saver
    scope: anyio.CancelScope = field(default_factory=anyio.CancelScope)
    last: anyio.Event | None = None
    released: anyio.Event = field(default_factory=anyio.Event)
    note: str = ""
    refuge: Path | None = None
    is_stopping: bool = False
    may_stop: bool = False


class Savers:
    """`changed` is called when `holds` may have."""

    def __init__(
        self, state_dir: Path, area: StagingArea, files: Files, tasks: TaskGroup, changed: Callable[[], None]
    ) -> None:
        self._root, self._area = state_dir.resolve() / "checkpoints-1", area
        self._files, self._tasks, self._changed = files, tasks, changed
        self._attempts: dict[int, _Attempt] = {}
        # For each task whose attempt ended here: that attempt's key, and its save's name in the cache.
        self._cached: dict[tuple[str, int], tuple[str, str]] = {}

    @property
    def holds(self) -> tuple[str, ...]:
        """The checkpoints that this node could restore from its own disk, the newest first."""
        return tuple(key for key, name in reversed(self._cached.values()) if self._files.has_cached(name))

    def folder(self, seq: int) -> str:
        return str(self._root / str(seq))

    def resume(self, inventory: Inventory) -> None:
        """Go on with what earlier agents left. After a reboot, a snapshot may not be on the disk."""
        for kept in inventory.attempts:
            saves = SavesFolder(Path(self.folder(kept.seq)))
            staged = kept.identity.staged
            if staged and staged.saves and staged.boot == boot_id() and (plan := saves.plan()):
                if kept.exited:
                    mark(staged.saves, "ended")
                self._add(kept.seq, plan, saves)
                self._run(self._attempts[kept.seq])
        with contextlib.suppress(FileNotFoundError):
            for path in self._root.iterdir():
                if not (path.name.isdecimal() and int(path.name) in self._attempts):
                    self._tasks.start_soon(remove_path, path.rename(self._root / f"gone-{time.time_ns()}"))

    def _add(self, seq: int, plan: Plan, saves: SavesFolder) -> Saver:
        saver = (MemberSaver if plan.nodes > 1 else Saver)(
            self._files.rules_for(plan.owner, plan.staged), plan, saves
        )
        self._attempts[seq] = _Attempt(saver)
        return saver

    async def restore(self, launch: Launch, identity: Identity) -> None:
        """Raises `NotYet`, `TaskFailure` or `OSError`."""
        spec, saves = launch.spec, SavesFolder(Path(self.folder(launch.seq)))
        self._root.mkdir(0o700, exist_ok=True)
        saves.path.mkdir(0o700)
        name = safe_paths.plain_name(spec.checkpoint)
        plan = Plan(
            identity, launch.owner, name, spec.checkpoint_every_s, ticks_since_boot(), nodes=spec.nodes
        )
        await self._add(launch.seq, plan, saves).restore(launch.resume)

    def borrowed(self, seq: int) -> frozenset[bytes]:
        return self._attempts[seq].saver.plan.borrowed if seq in self._attempts else frozenset()

    async def note_start(self, seq: int) -> None:
        await self._attempts[seq].saver.note_start()

    def start(self, seq: int) -> None:
        if attempt := self._attempts.get(seq):
            attempt.saver.note_spawn()
            self._run(attempt)

    def _run(self, attempt: _Attempt) -> None:
        async def run() -> None:
            with attempt.scope:
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(attempt.saver.watch)
                    tasks.start_soon(attempt.saver.save_at_intervals)

        self._tasks.start_soon(run)

    def delays_stop(self, kill: Kill, send: Callable[[list[Order]], None]) -> bool:
        """Whether it will `send` the stop itself. A task with no handler would die wherever that found it."""
        attempt = self._attempts.get(kill.seq)
        if not attempt or attempt.may_stop or (kill.grace_s is not None and kill.grace_s < _SHORT_GRACE_S):
            return False

        async def stop() -> None:
            mark(marks := self.folder(kill.seq), "wanted")
            with anyio.move_on_after(_STOP_WAITS_S):
                while not marked_at(marks, "ready"):  # noqa: ASYNC110  # It may come from another process.
                    await anyio.sleep(_STEP_S)
            attempt.may_stop = True
            send([kill])

        if not attempt.is_stopping:
            attempt.is_stopping = True
            self._tasks.start_soon(stop)
        return True

    def delays_forgetting(self, seq: int, send: Callable[[list[Order]], None]) -> bool:
        """Whether it will `send` the `Forget` itself. A new agent takes up only what the keeper still has."""
        attempt = self._attempts.get(seq)
        if not (attempt and (last := attempt.last) and not last.is_set()):
            return False

        async def forget() -> None:
            await last.wait()
            send([Forget([seq])])

        self._tasks.start_soon(forget)
        return True

    async def finish(self, exited: Exited) -> str:
        """Make the last save, and say what it lacks, if anything. It goes on if this is cancelled."""
        if not (attempt := self._begin_last(exited)):
            return ""
        await attempt.released.wait()
        return attempt.note

    def finish_reported(self, exited: Exited) -> None:
        """An earlier agent has dealt with the end. A member's last save may have been under way still."""
        if (attempt := self._attempts.get(exited.seq)) and attempt.saver.plan.nodes > 1:
            attempt.released.set()
            self._begin_last(exited)

    def _begin_last(self, exited: Exited) -> _Attempt | None:
        if not (attempt := self._attempts.get(exited.seq)) or exited.started_at is None:
            return None
        if not attempt.last:
            attempt.last = anyio.Event()
            self._tasks.start_soon(self._finish, attempt, exited, attempt.last)
        return attempt

    async def _finish(self, attempt: _Attempt, exited: Exited, done: anyio.Event) -> None:
        saver, identity = attempt.saver, attempt.saver.plan.identity
        attempt.note, is_unsent = await saver.save_last(exited, attempt.released.set)
        attempt.scope.cancel()
        kept = self._area.unpublished / checkpoint_name(identity)
        has_finished = (exited.how, exited.exit_code) == ("exited", 0)
        # A rank whose end is reported already may have made the task succeed.
        is_unsaved = attempt.note.startswith(CANNOT_SAVE) or (attempt.released.is_set() and attempt.note)
        with contextlib.suppress(OSError, BidwireError):
            if is_unsent and not (has_finished and saver.lacks_last) and (copy := _newest_copy(saver.saves)):
                kept.mkdir(0o700)
                attempt.note += f" (it stays on the node, in {shutil.move(copy, kept / 'task')})"
            elif has_finished and identity.fresh_folder and is_unsaved:
                attempt.refuge = kept
                self._area.folder(exited.seq).pin(kept.name)
                attempt.note += f" (it stays on the node, in {kept / 'task'})"
                await saver.store.tell_trouble(attempt.note)
            elif saver.current and not has_finished:
                await saver.keep_for_next_attempt()
                self._remember(identity, saver.store.cached_as(saver.current))
        done.set()
        attempt.released.set()

    def _remember(self, identity: Identity, name: str) -> None:
        task = identity.job, identity.index
        self._cached.pop(task, None)
        self._cached[task] = checkpoint_key(*task, identity.number), name
        if len(self._cached) > _REMEMBERED:
            del self._cached[next(iter(self._cached))]
        self._changed()

    async def forget(self, seq: int) -> Path | None:
        """Gives the attempt's `refuge`."""
        if not (attempt := self._attempts.get(seq)):
            return None
        if attempt.last:
            await attempt.last.wait()
        self._attempts.pop(seq, None)
        attempt.scope.cancel()
        await remove_path(attempt.saver.saves.path)
        return attempt.refuge


def _newest_copy(saves: SavesFolder) -> Path | None:
    """The newest snapshot's files, unless it has only its manifest, or the disk had no room for them."""
    if not (path := saves.take_over()) or Snapshot.read(path).live_root:
        return None
    return path / FILES if len(list((path / FILES).iterdir())) > 1 else None
