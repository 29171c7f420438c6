"""Does the I/O around an attempt's run: its inputs and engine before, and its results after."""

import contextlib
import hashlib
import math
import os
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import anyio
from anyio.abc import TaskGroup
from msgspec.structs import replace

from bidwire_node.engines import Site
from bidwire_node.engines.across_nodes.files import as_member, with_launcher, write_files
from bidwire_node.engines.engine_set import EngineSet
from bidwire_node.engines.launch import Launcher
from bidwire_node.events import (
    Cleared,
    Commands,
    Delivered,
    Event,
    Finish,
    Launch,
    Listening,
    Postponed,
    Prepared,
    Stalled,
    Unprepared,
)
from bidwire_node.keeper import end_marks
from bidwire_node.keeper.link import log_path
from bidwire_node.keeper.protocol import (
    NODE_FAILED,
    TIMED_OUT,
    Exited,
    Identity,
    Inventory,
    Spawn,
    Staged,
    StartError,
)
from bidwire_node.settings import NodeSettings
from bidwire_node.staging import read_as_user
from bidwire_node.staging.area import StagingArea, is_wanted
from bidwire_node.staging.attempt_folder import AttemptFolder, Receipt, checkpoint_name
from bidwire_node.staging.checkpoints.saver import NotYet
from bidwire_node.staging.checkpoints.savers import Savers
from bidwire_node.staging.environments.store import Environments
from bidwire_node.staging.find_outputs import without_missing
from bidwire_node.staging.late_delivery import LateDelivery
from bidwire_node.staging.output_locks import Claimed, Claims
from bidwire_node.staging.ports import Ports
from bidwire_node.staging.transfers import Files, Published, TaskFailure, explain
from bidwire_node.staging.volumes import Unusable, Volumes
from bidwire_shared.files.safe_paths import plain_name
from bidwire_shared.model.job import LEAST_PREPARING_S
from bidwire_shared.model.units import format_duration
from bidwire_shared.runtime.daemon_log import log
from bidwire_shared.runtime.host_id import boot_id
from bidwire_shared.runtime.threads import in_thread

_TIDY_ON_LEAVING_S = 3.0
# S3 or a folder that is down or full is tried for as long as the task ran, up to this.
_MAX_PATIENCE_S = 3600.0
_LONG_RUN_S = 60.0
_REBOOTED = "the machine restarted before the outputs were published, so they may be incomplete"
_REBOOTED_UNSAVED = "the machine restarted before the last checkpoint was saved"
_OVERTAKEN = "its node was away for so long that another task was let write the same outputs"


class _Preparing:
    """The time limit of an attempt's preparing, which follows its job's timeout."""

    def __init__(self, timeout_s: float | None) -> None:
        self._scope, self._began = anyio.CancelScope(), math.inf
        self.set_timeout(timeout_s)

    def begin(self) -> anyio.CancelScope:
        self._began = anyio.current_time()
        self._scope.deadline = self._began + self.limit_s
        return self._scope

    def set_timeout(self, timeout_s: float | None) -> None:
        self.limit_s = max(timeout_s, LEAST_PREPARING_S) if timeout_s else math.inf
        self._scope.deadline = self._began + self.limit_s


@dataclass(slots=True)
class _Work:
    """`keep` is the attempt from its task's end until its outputs are known to be published."""

    scope: anyio.CancelScope = field(default_factory=anyio.CancelScope)
    done: anyio.Event = field(default_factory=anyio.Event)
    abandoned: bool = False
    keep: Identity | None = None
    preparing: _Preparing | None = None


class Stager:
    """Carries out the machine's commands for staged attempts, and reports their `Progress` to `put`.

    `changed` is called when `keeps_results` or `holds` may have.
    """

    def __init__(
        self,
        settings: NodeSettings,
        launcher: Launcher,
        engines: EngineSet,
        files: Files,
        volumes: Volumes,
        tasks: TaskGroup,
        put: Callable[[Event], None],
        changed: Callable[[], None] = lambda: None,
    ) -> None:
        self._launcher, self._engines, self._files, self._volumes = launcher, engines, files, volumes
        self._state_dir, self._tasks, self._put, self._boot = settings.state_dir, tasks, put, boot_id()
        self._area = StagingArea(settings.state_dir)
        self._claims = Claims(settings.state_dir, settings.shared_paths)
        self._late, self._changed = LateDelivery(self._area, files, changed), changed
        self.deliver_late, self.obstacle = self._late.run, self._claims.obstacle
        self.environments = Environments(settings, launcher, files, self._area, tasks, changed)
        self.savers = Savers(settings.state_dir, self._area, files, tasks, changed)
        self.ports = Ports(settings.address)
        # The latest work on each attempt that may have a folder.
        self._work: dict[int, _Work] = {}
        # The folders that are on their way to `unpublished`.
        self._to_keep: set[Path] = set()

    @property
    def keeps_results(self) -> bool:
        return self._late.pending or bool(self._to_keep)

    @property
    def holds(self) -> tuple[str, ...]:
        """What the node bids lower for, the most useful first."""
        return *self.savers.holds, *self.environments.holds

    def unpublished(self) -> list[Path]:
        """The folders, not yet in `unpublished`, that may hold outputs."""
        return [folder.path for folder in self._area.folders() if is_wanted(folder)]

    def sweep(self, inventory: Inventory) -> None:
        """Deal with what earlier agents left."""
        folders, held = self._area.folders(), {str(kept.seq) for kept in inventory.attempts}
        self.savers.resume(inventory)
        left = [folder for folder in folders if folder.path.name not in held]
        self._to_keep.update(folder.path for folder in left if is_wanted(folder))

        async def sweep() -> None:
            await self._claims.resume(folder.private for folder in folders)
            for folder in left:
                await self._dispose(folder, folder.identity())
                await self._area.remove_discarded()

        self._tasks.start_soon(sweep)

    def carry_out(self, commands: Commands) -> None:
        for launch in commands.listens:
            self._begin(launch.seq, partial(self._listen, launch))
        for launch in commands.prepares:
            preparing = _Preparing(launch.spec.timeout_s)
            self._begin(launch.seq, partial(self._prepare, launch, preparing))
            self._work[launch.seq].preparing = preparing
        for new in commands.timeouts:
            if (work := self._work.get(new.seq)) and work.preparing:
                work.preparing.set_timeout(new.timeout_s)
        for finish in commands.finishes:
            self._begin(finish.exited.seq, partial(self._finish, finish), _keepable(finish))
        for seq in commands.abandons:
            abandoned = self._work[seq]
            abandoned.abandoned = True
            abandoned.scope.cancel()
            self.ports.close(seq)
            if abandoned.keep:
                self._plan_to_keep(seq)
        for seq in commands.forgets if self._work else ():
            if work := self._work.pop(seq, None):
                self._tasks.start_soon(self._forget_and_remove, seq, work)

    def make_way(self, seq: int) -> None:
        """Call just before a prepared task starts."""
        self.ports.close(seq)
        self.savers.start(seq)

    async def leave(self) -> None:
        """Stop all work, and remove the folders that the next agent will have no use for."""
        for work in self._work.values():
            work.scope.cancel()
        with anyio.move_on_after(_TIDY_ON_LEAVING_S):
            for seq, work in self._work.items():
                await (self._forget(seq, work) if work.abandoned and not work.keep else work.done.wait())
            await self._area.remove_discarded()

    def _begin(self, seq: int, act: Callable[[], Awaitable[None]], keep: Identity | None = None) -> None:
        work = self._work[seq] = _Work(keep=keep)

        async def run() -> None:
            try:
                with work.scope:
                    await act()
            finally:
                work.done.set()

        self._tasks.start_soon(run)

    def _plan_to_keep(self, seq: int) -> None:
        """Before the attempt's end is reported, so that the node never looks idle meanwhile."""
        self._to_keep.add(self._area.folder(seq).path)
        self._changed()

    async def _forget_and_remove(self, seq: int, work: _Work) -> None:
        await self._forget(seq, work)
        await self._area.remove_discarded_soon()

    async def _forget(self, seq: int, work: _Work) -> None:
        await work.done.wait()
        self.ports.close(seq)
        folder, refuge = self._area.folder(seq), await self.savers.forget(seq)
        await self._volumes.empty(seq)
        if refuge and folder.path not in self._to_keep:
            try:
                self._area.keep(folder, refuge.name)
            except OSError as error:
                log.warning(
                    "a task's folder stays where it is", folder=str(folder.path), error=error.strerror
                )
            return
        await self._dispose(folder, work.keep)

    async def _dispose(self, folder: AttemptFolder, identity: Identity | None) -> None:
        """Keep the folder if it is among `_to_keep`, and else discard it."""
        path = folder.path
        keep = path in self._to_keep and os.path.exists(path)
        if keep:
            await read_as_user.drop_copies(folder)
        if keep and identity and identity.staged and not identity.fresh_folder:
            keep = await self._save(folder, identity.staged)
        await self._claims.release(folder.private)
        if keep:
            try:
                folder = self._area.keep(folder, folder.unpublished_name(identity))
            except OSError as error:
                log.warning("a task's folder stays where it is", folder=str(path), error=error.strerror)
            if identity:
                with contextlib.suppress(OSError):
                    folder.expect_outputs(identity)
            self._late.add(folder)
        if path in self._to_keep:
            self._to_keep.remove(path)
            self._changed()
        if not keep:
            self._area.discard(folder)

    async def _save(self, folder: AttemptFolder, staged: Staged) -> bool:
        """Whether the folder now has a copy of the outputs."""
        try:
            if not folder.saved.exists() and not await self._claims.was_taken(folder.private):
                await read_as_user.save(self._files, folder, staged)
        except Exception as error:
            cause = explain("copy the outputs", error)
            log.warning("a task's outputs stay only in its folder", folder=staged.folder, cause=cause)
        return folder.saved.exists()

    async def _listen(self, launch: Launch) -> None:
        try:
            self._put(Listening(launch.seq, await self.ports.open(launch)))
        except OSError as error:
            cause = explain("open a port for the task's other nodes", error)
            self._put(Unprepared(launch.seq, time.time(), NODE_FAILED, cause))

    async def _prepare(self, launch: Launch, preparing: _Preparing) -> None:
        try:
            if launch.peers:
                # First, so that nothing large is fetched in vain.
                launch = launch._replace(route=await self.ports.route(launch))
            async with self.environments.use(launch) as activate:
                with preparing.begin():
                    order = activate(await self._order(launch))
                    return self._put(Prepared(launch.seq, with_launcher(order, launch)))
            limit = format_duration(preparing.limit_s)
            raise StartError(TIMED_OUT, f"timed out after {limit} of fetching its inputs or its image")
        except (Claimed, NotYet, Unusable) as obstacle:
            await self._claims.release(self._area.folder(launch.seq).private)
            self._put(Postponed(launch.seq, str(obstacle)))
        except Exception as error:
            await self._claims.release(self._area.folder(launch.seq).private)
            code = error.exit_code if isinstance(error, StartError) else NODE_FAILED
            self._put(Unprepared(launch.seq, time.time(), code, explain("prepare the task", error)))

    async def _order(self, launch: Launch) -> Spawn:
        spec, launcher, area = launch.spec, self._launcher, self._area
        user, confined = launcher.user_of(launch), launcher.is_confined(launch)
        engine = await self._engines.working(spec.engine)
        folder = area.make(launch.seq, user)
        site = Site(folder.task, folder.private, user, launcher.devices(launch.grant))
        if spec.resources.volumes:
            launch = launch._replace(volumes=await self._volumes.make(launch, user, confined))
        if launch.peers:
            write_files(launch, site.folder, user)
            spec = (launch := as_member(launch, site.folder)).spec
        order = launcher.spawn_order(launch, str(site.folder))
        # Claimed and mounted as an output is. The slash says that it is a folder.
        written = (*spec.outputs, f"{spec.checkpoint.rstrip('/')}/") if spec.checkpoint else spec.outputs
        if order.cwd and written:
            await self._claims.take(folder.private, order.identity, order.cwd, written)
        if spec.inputs:
            await self._files.stage(launch.job, spec, site.folder, launch.owner, confined)
        cwd, hashed = order.cwd or str(site.folder), spec.verify is not None
        staged = Staged(
            spec.engine,
            cwd,
            spec.outputs,
            spec.publish,
            hashed,
            order.user,
            boot=self._boot,
            confined=confined,
            saves=self.savers.folder(launch.seq) if spec.checkpoint else "",
        )
        order = replace(order, identity=replace(order.identity, staged=staged), cwd=cwd, hash_stdout=hashed)
        if written:
            await self._files.check_place(staged)
        if spec.checkpoint:
            await self.savers.restore(launch, order.identity)
        order = await engine.prepare(replace(spec, outputs=written), order, site)
        if site.user:
            await in_thread(area.hand_over, folder, site.user)
        if spec.outputs:
            # Last, since a change of a file's owner or mode would pass for a write.
            restored = plain_name(spec.checkpoint) if launch.resume and launch.resume.save else ""
            fresh, borrowed = order.identity.fresh_folder, self.savers.borrowed(launch.seq)
            await read_as_user.stamp(self._files, folder, staged, fresh, restored, borrowed)
            folder.expect_outputs(order.identity)
        if spec.checkpoint:
            await self.savers.note_start(launch.seq)
        # An engine that opens the folder as root keeps it closed, so that no other task can swap a mount.
        if order.user:
            folder.let_in(order.user)
        return order

    async def _finish(self, finish: Finish) -> None:
        identity, exited = finish
        seq, staged = exited.seq, identity.staged
        assert staged
        folder, work, trouble = self._area.folder(seq), self._work[seq], None
        end_marks.mark(staged.saves, "ended")
        try:
            trouble = await self._engines[staged.engine].clear(staged, exited, folder.private)
        except Exception as error:
            trouble = explain("clean up after the task", error)
        await self._volumes.empty(seq)
        receipt = folder.receipt()
        # The exit was synced to disk, but the task's files were not.
        rebooted = (
            bool(staged.outputs or staged.saves) and staged.boot != self._boot and exited.how == "exited"
        )
        lost = receipt.lost if receipt else rebooted
        if lost:
            trouble = _REBOOTED if staged.outputs else _REBOOTED_UNSAVED
        if rebooted and staged.saves and identity.fresh_folder and exited.exit_code == 0:
            # Its checkpoint may be the only copy of finished work. A rank's end may even be reported already.
            folder.pin(checkpoint_name(identity))
        self._put(Cleared(seq, trouble, lost))
        if receipt:
            kept = folder.must_stay()
            self.savers.finish_reported(exited)
        else:
            ran_s = exited.at - (exited.started_at or exited.at)
            ran_well = exited.exit_code == 0 and ran_s >= _LONG_RUN_S
            published, kept, unsaved = Published(), False, ""
            if staged.saves and not await self._claims.was_taken(folder.private):
                unsaved = await self.savers.finish(exited)
            if work.keep:
                published, kept = await self._deliver(seq, identity, min(ran_s, _MAX_PATIENCE_S), ran_well)
            if staged.saves and exited.error and published.error:
                # A long run that is cut short has not got to its outputs yet, which is no second fault.
                published = published._replace(error=without_missing(published.error))
            digest = None
            own_end = exited.how == "exited" and not (lost or exited.error or trouble)
            if own_end and exited.stdout_sha256 and (published.digest or not staged.outputs):
                parts = f"{exited.exit_code} {exited.stdout_sha256} {published.digest}"
                digest = hashlib.sha256(parts.encode()).hexdigest()
            note = "; ".join(filter(None, (unsaved, published.note)))
            stderr_bytes = self._add_to_stderr(exited, note) if note else 0
            receipt = Receipt(published.result, digest, published.error, stderr_bytes, kept, ran_well, lost)
            folder.write_receipt(receipt)
        if kept or (rebooted and folder.pinned_name()):
            self._plan_to_keep(seq)
        else:
            work.keep = None
            await self._claims.release(folder.private)
        self._put(Delivered(seq, receipt.result, receipt.digest, receipt.error, receipt.stderr_bytes))

    async def _deliver(
        self, seq: int, identity: Identity, patience_s: float, ran_well: bool
    ) -> tuple[Published, bool]:
        """Publish the outputs, and say whether the attempt's folder must stay."""
        assert identity.staged
        folder, fresh = self._area.folder(seq), identity.fresh_folder
        if not os.path.isdir(folder.private):
            return Published(error="the node lost the task's folder before its outputs were published"), False
        if await self._claims.was_taken(folder.private):
            return Published(error=_OVERTAKEN), False
        kept = self._area.unpublished / folder.unpublished_name(identity)
        where = kept / "task" if fresh else identity.staged.folder
        try:
            published = await self._publish(seq, identity, patience_s)
        except Exception as error:
            if isinstance(error, TaskFailure) and error.job_removed:
                return Published(error=str(error)), False
            cause = explain("publish the outputs", error)
            return Published(error=f"{cause} (the node will try again, and its files stay in {where})"), True
        if not (published.error and ran_well):
            return published, False
        return published._replace(error=f"{published.error} (its files stay on the node, in {where})"), fresh

    async def _publish(self, seq: int, identity: Identity, patience_s: float) -> Published:
        assert identity.staged
        folder, stalled = self._area.folder(seq), partial(self._put, Stalled(seq))
        if not identity.fresh_folder:
            try:
                return await read_as_user.publish(self._files, folder, identity)
            except TaskFailure as failure:
                if not failure.may_pass:
                    raise
            # The wait may take days, in which the folder's owner will go on working there.
            stalled()
            if await self._save(folder, identity.staged):
                await self._claims.release(folder.private)
        return await read_as_user.publish(self._files, folder, identity, patience_s, stalled)

    def _add_to_stderr(self, exited: Exited, note: str) -> int:
        """Returns the log's new size. A restarted agent writes the same bytes to the same place."""
        line = f"\n[bidwire: {note}]\n".encode(errors="replace")
        try:
            with open(log_path(self._state_dir, exited.seq, "stderr"), "ab") as file:
                file.truncate(exited.stderr_bytes)
                file.write(line)
        except OSError:
            return 0
        return exited.stderr_bytes + len(line)


def _keepable(finish: Finish) -> Identity | None:
    """The attempt, if its task ran and may have written outputs."""
    identity, exited = finish
    return identity if identity.staged and identity.staged.outputs and exited.started_at is not None else None
