"""Publishes the outputs that the node had to keep, whenever that becomes possible."""

import contextlib
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, NoReturn

import anyio

from bidwire_node.keeper.protocol import Identity
from bidwire_node.staging import read_as_user
from bidwire_node.staging.area import StagingArea
from bidwire_node.staging.attempt_folder import AttemptFolder, result_of
from bidwire_node.staging.transfers import FIRST_PAUSE_S, LONGEST_PAUSE_S, Files, TaskFailure, explain
from bidwire_shared.runtime.daemon_log import log
from bidwire_shared.runtime.threads import checkpoint, in_thread

# For a failure that someone has to mend, such as a missing bucket.
_LONGEST_LASTING_PAUSE_S = 600.0


class _Try(NamedTuple):
    at: float = 0.0
    pause_s: float = FIRST_PAUSE_S
    last_failure: str = ""


class LateDelivery:
    """`changed` is called when `pending` may have."""

    def __init__(self, area: StagingArea, files: Files, changed: Callable[[], None]) -> None:
        self._area, self._files, self._changed = area, files, changed
        self._tries = {folder.path: _Try() for folder in area.kept() if folder.identity()}
        self._added = anyio.Event()

    @property
    def pending(self) -> bool:
        return bool(self._tries)

    def add(self, folder: AttemptFolder) -> None:
        if folder.identity():
            self._tries[folder.path] = _Try()
            self._added.set()

    async def run(self) -> NoReturn:
        while True:
            self._added = anyio.Event()
            for path in [path for path, each in self._tries.items() if each.at <= anyio.current_time()]:
                await self._try(AttemptFolder(path))
            with anyio.CancelScope(
                deadline=min((each.at for each in self._tries.values()), default=math.inf)
            ):
                await self._added.wait()

    async def _try(self, folder: AttemptFolder) -> None:
        try:
            await self._deliver(folder)
        except Exception as error:
            last, failure = self._tries[folder.path], explain("publish the outputs", error)
            if failure != last.last_failure:
                log.warning("keeping a task's outputs for later", folder=str(folder.path), cause=failure)
            passing = isinstance(error, TaskFailure) and error.may_pass
            pause_s = min(last.pause_s, LONGEST_PAUSE_S if passing else _LONGEST_LASTING_PAUSE_S)
            await read_as_user.drop_copies(folder)
            self._tries[folder.path] = _Try(anyio.current_time() + pause_s, pause_s * 2, failure)
        else:
            del self._tries[folder.path]
            self._changed()

    async def _deliver(self, folder: AttemptFolder) -> None:
        identity, receipt = folder.identity(), folder.receipt()
        if not (identity and identity.staged):
            return  # Someone has removed the folder.
        if identity.fresh_folder:
            await in_thread(_mend_links, folder.task, Path(identity.staged.folder))
        elif not folder.saved.exists():
            return
        try:
            fault = receipt.error if receipt and receipt.result else await self._publish(folder, identity)
        except TaskFailure as failure:
            if not failure.job_removed:
                raise
            fault = None
        if folder.pinned_name() or (fault and identity.fresh_folder and receipt and receipt.ran_well):
            await read_as_user.drop_copies(folder)
            folder.stop_publishing()
        else:
            self._area.discard(folder)
            await self._area.remove_discarded()

    async def _publish(self, folder: AttemptFolder, identity: Identity) -> str | None:
        """Returns what is wrong with the outputs."""
        published = await read_as_user.publish(self._files, folder, identity)
        if published.result:
            await self._files.report(result_of(identity))
            log.info("published a kept result", job=identity.job, task=identity.index)
        return published.error


def _mend_links(folder: Path, was_at: Path) -> None:
    """Absolute links within the task's folder broke when it moved."""
    for parent, folders, files, below in os.fwalk(folder):
        checkpoint()
        for name in *folders, *files:
            with contextlib.suppress(OSError, ValueError):  # It is no link, or leads elsewhere.
                target = folder / Path(os.readlink(name, dir_fd=below)).relative_to(was_at)
                mended = f".{os.urandom(8).hex()}"
                os.symlink(os.path.relpath(target, parent), mended, dir_fd=below)
                os.rename(mended, name, src_dir_fd=below, dst_dir_fd=below)
