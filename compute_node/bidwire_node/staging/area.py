"""The folders of the attempts that are prepared and published by the agent.

Each has `staged/SEQ` in the state folder, with the task's fresh folder and a private one inside. Where the
tasks' user could not reach that, it is a link to a folder elsewhere. It ends up removed, or in `unpublished`.
It is moved there and never copied, because the disk may have no room for a second checkpoint, and nothing
leaves there for its age or its size.
"""

import contextlib
import functools
import math
import os
import pwd
import shutil
import stat
from pathlib import Path

import anyio

from bidwire_node.keeper.disk.folders import closed_folder, outside_name
from bidwire_node.programs import remove_path
from bidwire_node.staging.attempt_folder import AttemptFolder
from bidwire_node.staging.find_outputs import find_outputs
from bidwire_node.staging.output_locks import drop_claim
from bidwire_shared.errors import InputError
from bidwire_shared.runtime.threads import checkpoint

# Each removal starts a program, so the folders of short tasks gather for this long and share one.
_GATHER_S = 0.2
_AT_ONCE = 500
_ROOT_MODE = 0o711


class StagingArea:
    def __init__(self, state_dir: Path) -> None:
        self._root = state_dir.resolve() / "staged"
        self.unpublished = self._root.with_name("unpublished")
        self._discarded: list[Path] = []
        self._is_gathering = False
        self._removed_at = -math.inf

    def folder(self, seq: int) -> AttemptFolder:
        return _folder(self._root, seq)

    def folders(self) -> list[AttemptFolder]:
        """With those that an earlier agent was removing."""
        return _folders_in(self._root)

    def kept(self) -> list[AttemptFolder]:
        return _folders_in(self.unpublished)

    def make(self, seq: int, user: pwd.struct_passwd | None = None) -> AttemptFolder:
        self._make_roots()
        folder = self.folder(seq)
        place = folder.path
        if user and closed_folder(self._root, user):
            # The link comes first, so that the folder never exists without a sweep finding it.
            outside = Path(outside_name())
            place.symlink_to(outside)
            place = outside
        place.mkdir(0o700)
        folder.make()
        return folder

    def _make_roots(self) -> None:
        """`unpublished` ahead of need, while the disk has room. The tasks' user passes through both."""
        for root in self._root, self.unpublished:
            with contextlib.suppress(FileNotFoundError):
                if stat.S_IMODE(os.stat(root).st_mode) == _ROOT_MODE:
                    continue
            root.mkdir(exist_ok=True)
            root.chmod(_ROOT_MODE)

    def keep(self, folder: AttemptFolder, name: str) -> AttemptFolder:
        """Move it to `unpublished`."""
        self._make_roots()
        folder.path.chmod(0o700)
        if os.path.lexists(self.unpublished / name):
            name += f"-{os.urandom(4).hex()}"
        return AttemptFolder(folder.path.rename(self.unpublished / name))

    def hand_over(self, folder: AttemptFolder, user: pwd.struct_passwd) -> None:
        """Give the task's folder to its user, who cannot reach it by its path before `let_in`. Blocks."""
        for parent, folders, files in os.walk(folder.task):
            checkpoint()
            for name in ".", *folders, *files:
                os.lchown(os.path.join(parent, name), user.pw_uid, user.pw_gid)

    def discard(self, folder: AttemptFolder) -> None:
        """Take it out of use in one step. Then call one of the two ways to remove it."""
        path = folder.path
        # It had none, or the disk is so full that even this fails.
        with contextlib.suppress(OSError):
            path = path.rename(self._root / f"gone-{os.urandom(8).hex()}")
        self._discarded.append(path)

    async def remove_discarded(self) -> None:
        """What cannot be removed now is swept by the next agent."""
        paths, self._discarded, self._removed_at = self._discarded, [], anyio.current_time()
        for start in range(0, len(paths), _AT_ONCE):
            await remove_path(*paths[start : start + _AT_ONCE])

    async def remove_discarded_soon(self) -> None:
        if self._discarded and not self._is_gathering:
            self._is_gathering = True
            try:
                await anyio.sleep_until(self._removed_at + _GATHER_S)
            finally:
                self._is_gathering = False
            await self.remove_discarded()


@functools.lru_cache(maxsize=256)
def _folder(root: Path, seq: int) -> AttemptFolder:
    """Each step of a task asks for it, and making its paths again is a good part of a short task's cost."""
    return AttemptFolder(root / str(seq))


def _folders_in(root: Path) -> list[AttemptFolder]:
    try:
        return [AttemptFolder(path) for path in sorted(root.iterdir())]
    except FileNotFoundError:
        return []


def is_wanted(folder: AttemptFolder) -> bool:
    """Whether a folder of the area, left by an earlier agent, may hold outputs that were not published."""
    return folder.path.name.isdecimal() and folder.must_stay()


def rescue(state_dir: Path, target: Path) -> bool:
    """Move the unpublished work out of a state folder that is about to go, whose agent has stopped.

    False if there was none.
    """
    area = StagingArea(state_dir)
    for folder in area.folders():
        drop_claim(folder.private)
    named = [(folder, folder.unpublished_name()) for folder in area.folders() if is_wanted(folder)]
    named += [(folder, folder.path.name) for folder in area.kept()]
    named = [(folder, name) for folder, name in named if _holds_work(folder)]
    for folder, name in named:
        target.mkdir(0o700, parents=True, exist_ok=True)
        shutil.move(folder.path.resolve(), target / name)
    return bool(named)


def _holds_work(folder: AttemptFolder) -> bool:
    identity, receipt = folder.identity(), folder.receipt()
    if folder.pinned_name() or not (identity and identity.staged):
        return True
    if not identity.fresh_folder:
        return folder.saved.exists()
    try:
        found = find_outputs(folder.task, identity.staged.outputs, folder.stamps())
    except (OSError, InputError):
        return True
    return bool(found.listing.entries or (receipt and receipt.ran_well))
