"""The folders of the attempts that are prepared and published by the agent.

Each has `staged/SEQ` in the state folder, with the task's fresh folder and a private one inside. Where the
tasks' user could not reach that, it is a link to a folder elsewhere. It ends up removed, or in `unpublished`.
"""

import contextlib
import os
import pwd
import shutil
from pathlib import Path

from bidwire_node.keeper.disk.folders import closed_folder, outside_name
from bidwire_node.programs import remove_path
from bidwire_node.staging.attempt_folder import AttemptFolder
from bidwire_node.staging.claims import drop_claim
from bidwire_node.staging.outputs import find_outputs
from bidwire_node.staging.unpublished import Unpublished
from bidwire_shared.errors import InputError
from bidwire_shared.runtime.threads import checkpoint


class StagingArea:
    def __init__(self, state_dir: Path, user: pwd.struct_passwd | None) -> None:
        self._root = state_dir.resolve() / "staged"
        self._user = user
        self.unpublished = Unpublished(state_dir)

    def folder(self, seq: int) -> AttemptFolder:
        return AttemptFolder(self._root / str(seq))

    def folders(self) -> list[AttemptFolder]:
        """With those that an earlier agent was removing."""
        try:
            return [AttemptFolder(path) for path in self._root.iterdir()]
        except FileNotFoundError:
            return []

    def make(self, seq: int) -> AttemptFolder:
        self._root.mkdir(exist_ok=True)
        self._root.chmod(0o711)
        self.unpublished.make()
        folder = self.folder(seq)
        place = folder.path
        if self._user and closed_folder(self._root, self._user):
            # The link comes first, so that the folder never exists without a sweep finding it.
            outside = Path(outside_name())
            place.symlink_to(outside)
            place = outside
        place.mkdir(0o700)
        folder.make()
        return folder

    def hand_over(self, folder: AttemptFolder) -> None:
        """Give the task's folder to its user, who cannot reach it by its path before `let_in`. Blocks."""
        if user := self._user:
            for parent, folders, files in os.walk(folder.task):
                checkpoint()
                for name in ".", *folders, *files:
                    os.lchown(os.path.join(parent, name), user.pw_uid, user.pw_gid)

    async def remove(self, folder: AttemptFolder) -> None:
        """It is taken out of use in one step. What cannot be removed now is swept by the next agent."""
        path = folder.path
        # It had none, or the disk is so full that even this fails.
        with contextlib.suppress(OSError):
            path = path.rename(self._root / f"gone-{os.urandom(8).hex()}")
        await remove_path(path)


def is_wanted(folder: AttemptFolder) -> bool:
    """Whether a folder of the area, left by an earlier agent, may hold outputs that were not published."""
    return folder.path.name.isdecimal() and folder.must_stay()


def rescue(state_dir: Path, target: Path) -> bool:
    """Move the unpublished work out of a state folder that is about to go, whose agent has stopped.

    False if there was none.
    """
    area = StagingArea(state_dir, None)
    for folder in area.folders():
        drop_claim(folder.private)
    named = [(folder, folder.unpublished_name()) for folder in area.folders() if is_wanted(folder)]
    named += [(folder, folder.path.name) for folder in area.unpublished.folders()]
    named = [(folder, name) for folder, name in named if _holds_work(folder)]
    for folder, name in named:
        target.mkdir(0o700, parents=True, exist_ok=True)
        shutil.move(folder.path.resolve(), target / name)
    return bool(named)


def _holds_work(folder: AttemptFolder) -> bool:
    identity, receipt = folder.identity(), folder.receipt()
    if not (identity and identity.staged):
        return True
    if not identity.fresh_folder:
        return folder.saved.exists()
    try:
        found = find_outputs(folder.task, identity.staged.outputs, folder.stamps())
    except (OSError, InputError):
        return True
    return bool(found.listing.entries or (receipt and receipt.ran_well))
