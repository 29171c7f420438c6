"""Which parts of a task's folder, and of the node's, a container sees, and where."""

import contextlib
import os
import stat
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from bidwire_node.engines.container.init import FOLDER
from bidwire_node.engines.task_paths import names_a_file, within
from bidwire_node.keeper.protocol import NODE_FAILED, StartError, TaskVolume
from bidwire_shared.model.job import JobSpec
from bidwire_shared.model.units import quoted
from bidwire_shared.runtime.threads import checkpoint

WORKING_FOLDER = "/bidwire"
_UNTOUCHED_NS = 10**9


def make_mounts(spec: JobSpec, folder: Path) -> tuple[str, dict[str, Path]]:
    """Where the task starts ("" leaves that to the image), and the source of each mount, which now exists."""
    paths = {PurePosixPath(path) for path in (*(item.target for item in spec.inputs), *spec.outputs)}
    files = {PurePosixPath(output) for output in spec.outputs if names_a_file(output)}
    workdir = spec.workdir
    if not workdir and not all(path.is_absolute() for path in paths):
        workdir = WORKING_FOLDER
        # Only this folder is known to hide nothing of the image. In a workdir, each path has its own mount.
        paths.add(PurePosixPath("."))
    mounts = {}
    for path in sorted(paths):
        source, outermost = within(folder, str(path)), paths.isdisjoint(path.parents)
        if not source.exists() and (outermost or path.is_absolute()):
            (source.parent if path in files else source).mkdir(parents=True, exist_ok=True)
            if path in files and outermost:
                source.touch()
                os.utime(source, ns=(_UNTOUCHED_NS, _UNTOUCHED_NS))
        if outermost:
            mounts[str(workdir / path)] = source
    return workdir, mounts


def with_volumes(own: dict[str, Path], volumes: Sequence[TaskVolume]) -> dict[str, Path]:
    """An input or an output may lie inside a volume, and keeps its own mount there. Blocks."""
    added = {str(PurePosixPath(volume.request.mount_point)): Path(volume.folder) for volume in volumes}
    if taken := added.keys() & own.keys():
        problem = f"a volume's target {quoted(min(taken), 200)} is where the task's own files go"
        raise StartError(NODE_FAILED, f"{problem}: choose another target, or another workdir")
    mounts = own | added
    for target, source in mounts.items() if added else ():
        _make_mount_point(PurePosixPath(target), source, mounts)
    return mounts


def _make_mount_point(target: PurePosixPath, source: Path, own: dict[str, Path]) -> None:
    """The runtime would make it as root, and the agent might then be unable to remove it."""
    for above in filter(own.__contains__, map(str, target.parents)):
        point = within(own[above], str(target.relative_to(above)))
        (point if source.is_dir() else point.parent).mkdir(parents=True, exist_ok=True)


def volume_flags(spec: JobSpec, own: dict[str, Path], sources: Sequence[Path]) -> list[str]:
    """For the attempt's `own` folders by their targets, and for the job's mounts from `sources`. Blocks."""
    # The scripts that start a task are mounted even where the container's user is root.
    flags = [_volume(source, target, "ro,Z" if target == FOLDER else "Z") for target, source in own.items()]
    for mount, source in zip(spec.mounts, sources, strict=True):
        target = PurePosixPath(mount.target)
        if str(target) in own:
            raise StartError(
                NODE_FAILED,
                f"the mount's target {quoted(mount.target, 200)} is where the task's own files go:"
                " choose another target, or another workdir",
            )
        _make_mount_point(target, source, own)
        # No Z: that would relabel every file of a data set, and lock out its other users.
        flags.append(_volume(source, str(target), "ro" if mount.read_only else "rw"))
    return flags


def _volume(source: Path, target: str, options: str) -> str:
    if ":" in target + str(source):
        raise StartError(
            NODE_FAILED, f"cannot mount {quoted(target, 200)}: its path has a colon. Choose another"
        )
    return f"--volume={source}:{target}:{options}"


def drop_unwritten(folder: Path, outputs: tuple[str, ...]) -> None:
    """A file that was made only to be mounted must not pass for an output. Follows no link of the task's."""
    for output in filter(names_a_file, outputs):
        *above, name = PurePosixPath(output.lstrip("/")).parts
        with contextlib.suppress(OSError), contextlib.ExitStack() as opened:
            parent = None
            for part in str(folder), *above:
                parent = os.open(part, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
                opened.callback(os.close, parent)
            found = os.lstat(name, dir_fd=parent)
            if (found.st_size, found.st_mtime_ns) == (0, _UNTOUCHED_NS):
                os.unlink(name, dir_fd=parent)


def open_to_all(folder: Path) -> None:
    """The image may run as any user. On the node, the folder above keeps them all out."""
    for parent, _, files in os.walk(folder):
        checkpoint()
        os.chmod(parent, 0o777)
        for path in (os.path.join(parent, name) for name in files):
            if stat.S_ISREG(mode := os.lstat(path).st_mode):
                os.chmod(path, 0o777 if mode & 0o100 else 0o666)
