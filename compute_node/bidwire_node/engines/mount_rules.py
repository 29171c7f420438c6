"""Which of the node's files and folders a job's container may mount."""

import os
from collections.abc import Sequence
from pathlib import Path

from bidwire_node.check_result import CheckResult
from bidwire_node.engines.rights import Rights, as_agent
from bidwire_shared.errors import InputError
from bidwire_shared.model.job import Mount
from bidwire_shared.model.units import quoted
from bidwire_shared.wire import clip


def find_source(rights: Rights, mount: Mount, allowed: Sequence[Path]) -> Path | CheckResult:
    """Where a mount leads on this node, or why the node declines it. `allowed` are real paths.

    Of a path that the user seems unable to reach, it says nothing more: `find_sources` refuses that.
    """
    try:
        return _find_source(rights, mount, allowed)
    except (InputError, OSError) as error:
        cause = error.strerror if isinstance(error, OSError) else error.message
        return CheckResult(clip(f"cannot mount {quoted(mount.source, 200)}: {cause}"))


def _find_source(rights: Rights, mount: Mount, allowed: Sequence[Path]) -> Path | CheckResult:
    source, name = rights.resolve(mount.source), quoted(mount.source, 200)
    if not any(map(source.is_relative_to, allowed)):
        is_link = source != Path(mount.source)
        where = ", or a link on its way leads out" if is_link else ""
        reason = f"the node's --allow-path does not cover the mount {name}{where}"
        return CheckResult(clip(reason), for_good=not is_link)
    _require_whole(rights, source, write=not mount.read_only)
    if not rights.reaches(source):
        return source
    # A socket would give the task whatever listens there, such as Docker's daemon.
    with as_agent():
        is_there = os.path.isdir(source) or os.path.isfile(source)
    if not is_there:
        return CheckResult(clip(f"the node has no file or folder {name} to mount"))
    return source


def find_sources(rights: Rights, mounts: Sequence[Mount], allowed: Sequence[Path]) -> list[Path]:
    """For `as_task`. Raises `InputError`."""
    sources = []
    for mount in mounts:
        if isinstance(source := find_source(rights, mount, allowed), CheckResult):
            raise InputError(str(source.decline))
        # The runtime opens it as root, so the container would skip the folders above it.
        if not rights.reaches(source):
            raise InputError(
                f"cannot mount {quoted(mount.source, 200)}: the task's user, {rights.user},"
                " cannot pass through a folder above it"
            )
        sources.append(source)
    return sources


def _require_whole(rights: Rights, source: Path, write: bool) -> None:
    """A mount shows all that is below it."""
    rights.require(source, write)
    for path in map(Path, rights.view.rules() if rights.view else ()):
        if path.is_relative_to(source):
            rights.require(path, write)
