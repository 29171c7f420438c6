"""Writes a copy of a running task's file or folder. Nothing is replaced before all of it has come."""

import contextlib
import os
import posixpath
import stat
import tarfile
import tempfile
from collections.abc import AsyncIterator, Callable
from functools import partial
from pathlib import Path

from bidwire.client.streams import AsyncStream
from bidwire_shared.errors import ClusterError, InputError
from bidwire_shared.files import safe_paths
from bidwire_shared.files.transfer_link import together
from bidwire_shared.model.units import plural, quoted
from bidwire_shared.runtime.descriptors import write
from bidwire_shared.runtime.threads import in_thread
from bidwire_shared.wire import MAX_REASON, clip

_NEW = "new"
_CONTENT_AT = len("f-rw-r--r--")
# GNU tar exits with 1 for these, which are usual in a task that runs.
_MERE_CHANGES = ("file changed as we read it", "File removed before we read it", "socket ignored")


def place_for(path: str, dest: Path) -> Path:
    """As with `cp -r`."""
    name = posixpath.basename(path.rstrip("/"))
    place = dest / name if dest.is_dir() and name not in ("", ".", "..") else dest
    if place.exists() and not (place.is_file() or place.is_dir()):
        raise InputError(f"{quoted(str(place))} is not a file or a folder: `exec JOB -- cat PATH` prints one")
    if not place.resolve().parent.is_dir():
        raise InputError(f"there is no folder {quoted(str(place.parent))} to copy into: make it first")
    return place


async def receive_copy(stream: AsyncStream, path: str, place: Path, warn: Callable[[str], None]) -> None:
    place, chunks = place.resolve(), _chunks(stream, path, warn)
    first = await anext(chunks, b"")
    if not first.startswith((b"f", b"d")):
        raise ClusterError(f"cannot copy {quoted(path)}: the task's shell gave something else", "bad_answer")
    is_folder = first.startswith(b"d")
    if place.exists() and place.is_dir() != is_folder:
        kinds = "a folder, and {} is a file" if is_folder else "a file, and {} is a folder"
        raise InputError(f"{quoted(path)} is {kinds.format(quoted(str(place)))}: choose another name")
    root, name = (place, ".") if place.is_dir() else (place.parent, place.name)
    with tempfile.TemporaryDirectory(prefix=".bidwire-cp-", dir=root) as temporary:
        if is_folder:
            await _unpack(first[1:], chunks, Path(temporary), warn)
        else:
            mode = _mode_of(first[1:_CONTENT_AT])
            with safe_paths.create_file(Path(temporary), _NEW, bool(mode & stat.S_IXUSR)) as file:
                _narrow(file.fileno(), mode)
                file.write(first[_CONTENT_AT:])
                async for chunk in chunks:
                    await in_thread(file.write, chunk)
        await in_thread(safe_paths.move_tree, root, f"{Path(temporary).name}/{_NEW}", name)


def _mode_of(listed: bytes) -> int:
    letters = listed.strip()[1:] or b"rw-rw-rw-"
    return sum(0o400 >> at for at, letter in enumerate(letters) if letter not in b"-ST")


def _narrow(fd: int, mode: int) -> None:
    """Nobody gets a right to the copy that they lacked in the task. Its owner keeps all."""
    os.fchmod(fd, stat.S_IMODE(os.fstat(fd).st_mode) & (mode | stat.S_IRWXU | stat.S_ISGID))


async def _chunks(stream: AsyncStream, path: str, warn: Callable[[str], None]) -> AsyncIterator[bytes]:
    errors = b""
    while piece := await stream.read():
        if piece.stream == "stdout":
            yield piece.data
        else:
            errors = (errors + piece.data)[: 100 * MAX_REASON]
    lines = errors.decode(errors="replace").splitlines()
    faults = [line for line in lines if not line.endswith(_MERE_CHANGES)]
    if stream.exit_code == 1 and lines and not faults:
        warn(f"the task changed {quoted(path)} while it was being copied")
    elif stream.exit_code:
        why = clip("; ".join(faults)) or f"exit code {stream.exit_code}"
        raise ClusterError(f"cannot copy {quoted(path)} from job {stream.route.job}: {why}", "cannot_copy")


async def _unpack(
    first: bytes, chunks: AsyncIterator[bytes], root: Path, warn: Callable[[str], None]
) -> None:
    reader, writer = os.pipe()
    os.set_blocking(writer, False)

    async def feed() -> None:
        try:
            chunk: bytes | None = first
            while chunk is not None:
                with contextlib.suppress(BrokenPipeError):  # Padding follows the archive's end.
                    await write(writer, chunk)
                chunk = await anext(chunks, None)
        finally:
            os.close(writer)

    _, left_out = await together([feed(), in_thread(_extract, reader, root)])
    if left_out:
        which = f"{plural(len(left_out), 'file')}, such as {quoted(left_out[0], 200)}"
        warn(f"left out {which}: devices, pipes and links that lead out of the folder are not copied")


def _extract(fd: int, root: Path) -> list[str]:
    """Gives the names of what it left out. The task made the archive, so nothing in it is trusted."""
    left_out = []
    try:
        with open(fd, "rb") as pipe, tarfile.open(fileobj=pipe, mode="r|") as archive:
            safe_paths.make_folder(root, _NEW)
            for member in archive:
                if not _extract_one(archive, member, root / _NEW):
                    left_out.append(member.name)
    except tarfile.TarError as error:
        raise ClusterError(f"the task's folder came as a damaged archive: {error}", "cannot_copy") from None
    return left_out


def _extract_one(archive: tarfile.TarFile, member: tarfile.TarInfo, root: Path) -> bool:
    name, is_program = safe_paths.plain_name(member.name), bool(member.mode & 0o100)
    if member.isdir():
        safe_paths.make_folder(root, name)
        with safe_paths.open_folder(root, name) as folder:
            _narrow(folder, member.mode)
    elif member.issym():
        try:
            safe_paths.create_link(root, name, member.linkname)
        except InputError:
            return False
    elif member.isfile() or member.islnk():
        is_own = member.isfile()
        source = archive.extractfile(member) if is_own else None
        with source or safe_paths.open_file(root, safe_paths.plain_name(member.linkname)) as content:
            blocks = iter(partial(content.read, safe_paths.BLOCK_BYTES), b"")
            safe_paths.write_file(root, name, blocks, is_program)
        with safe_paths.open_file(root, name) as written:
            _narrow(written.fileno(), member.mode)
    else:
        return False
    return True
