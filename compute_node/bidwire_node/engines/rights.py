"""A task's rights to the node's files, for whatever the agent reads or writes on its behalf.

The kernel holds the work to the task's user, in the child of `as_task.py`. A confined task's view is checked
here, on real paths. Files are then opened below an entered folder and through no link, so a link that is
swapped in after the check gives an error.
"""

import contextlib
import errno
import os
import pwd
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from bidwire_node.keeper.view import View
from bidwire_shared.errors import InputError
from bidwire_shared.files import safe_paths
from bidwire_shared.files.safe_paths import Listing
from bidwire_shared.model.units import quoted

_MOST_LINKS = 40


class Rights(NamedTuple):
    """`user` is the task's, unless that is the agent's. Only a confined task has a `view`."""

    user: str | None = None
    view: View | None = None

    @property
    def are_the_agents(self) -> bool:
        return not (self.user or self.view)

    @property
    def uid(self) -> int:
        return pwd.getpwnam(self.user).pw_uid if self.user else os.geteuid()

    def sees(self, real: Path) -> bool:
        return not self.view or self.view.access(real) != "hidden"

    def require(self, real: Path, write: bool = False) -> None:
        """Raises `InputError` unless the view allows it. The words are the same whether or not it exists."""
        access = self.view.access(real) if self.view else "open"
        if access == "hidden" or (write and access == "read_only"):
            how = "hidden from" if access == "hidden" else "read-only for"
            raise InputError(
                f"{quoted(str(real), 200)} is {how} the tasks of invited clients: use another folder"
            )

    def may(self, folder: Path, mode: int) -> bool:
        """As `os.access` for the user, whatever lies above. In the agent it is a guess, for a bid."""
        if not self.user:
            return os.access(folder, mode)
        try:
            with as_agent():
                opened = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        except OSError:
            return False
        try:
            if (user := pwd.getpwnam(self.user)).pw_uid == os.geteuid():
                return os.access(".", mode, dir_fd=opened, effective_ids=True)
            found = os.fstat(opened)
        finally:
            os.close(opened)
        in_group = found.st_gid in os.getgrouplist(user.pw_name, user.pw_gid)
        return found.st_mode >> (6 if found.st_uid == user.pw_uid else 3 if in_group else 0) & mode == mode

    def top(self, real: Path) -> Path:
        """Where the task's way to it begins. A sandbox shows a folder whatever the modes above it."""
        return [real, *takewhile(self.sees, real.parents)][-1]

    def reaches(self, real: Path) -> bool:
        """Whether the user can pass through each folder on that way, as far as those exist."""
        if not self.user:
            return True
        with as_agent():
            way = list(filter(os.path.isdir, takewhile(self.sees, real.parents)))
        return all(self.may(folder, os.X_OK) for folder in way)

    def resolve(self, path: str | Path) -> Path:
        """As `os.path.realpath`, but it looks at nothing that the task could not. Raises `InputError`."""
        if self.are_the_agents:
            return Path(os.path.realpath(path))
        known = dict(self.view.links) if self.view else {}
        real, ahead, links_left = Path("/"), os.fspath(path).split("/")[::-1], _MOST_LINKS
        while ahead:
            step = real.parent if (part := ahead.pop()) == ".." else real / part
            if not (target := known.get(str(step)) or self._link_at(step)):
                real = step
            elif not links_left:
                raise InputError(f"{quoted(str(path), 200)} leads through too many links")
            else:
                real, links_left = Path("/") if target.startswith("/") else real, links_left - 1
                ahead += target.split("/")[::-1]
        return real

    def _link_at(self, path: Path) -> str | None:
        try:
            with as_agent():
                target = os.readlink(path) if self.sees(path) else None
        except (OSError, ValueError):
            return None
        return target if target and self.reaches(path) else None

    def enter(self, real: Path) -> Path:
        """A name for the folder that no task can redirect. With a view, it is only for the child."""
        if not self.view:
            return real
        with as_agent():
            os.chdir(top := self.top(real))
        os.chdir(real.relative_to(top))
        if Path.cwd() != real:
            raise OSError(errno.ESTALE, "a folder on the way was replaced by a link")
        return Path()

    def list_tree(self, root: Path, picks: dict[str, str], skipped: str = "") -> Listing:
        """As `safe_paths.list_tree`, without what is hidden or named `skipped`. The picks are checked."""

        def ignored(name: str, _: bool) -> bool:
            return name.rpartition("/")[2] == skipped or bool(self.view and not self.sees(root / name))

        def resolve(_: Path, link: str) -> str | None:
            with contextlib.suppress(InputError):
                if (real := self.resolve(root / link)).is_relative_to(root) and self.sees(real):
                    return "/".join(real.relative_to(root).parts)
            return None

        return safe_paths.list_tree(self.enter(root), picks, ignored, resolve)


AGENTS = Rights()


@contextlib.contextmanager
def as_agent() -> Iterator[None]:
    """Within `as_task`, for what the agent does itself."""
    if (uid := os.geteuid()) == os.getuid():
        yield
        return
    os.seteuid(os.getuid())
    try:
        yield
    finally:
        os.seteuid(uid)
