"""Reads an attempt's outputs with the rights of its user: to stamp them, to publish them or to save them."""

import json
import os
import sys
from collections.abc import Callable
from pathlib import Path

from bidwire_node.keeper.protocol import Identity, Staged
from bidwire_node.programs import ask, remove_path
from bidwire_node.staging.attempt_folder import AttemptFolder
from bidwire_node.staging.find_outputs import stamp_outputs
from bidwire_node.staging.transfers import Files, Published, TaskFailure
from bidwire_shared.protocol.transfer import Result
from bidwire_shared.runtime.threads import in_thread

_CHILD = (sys.executable, "-P", "-m", "bidwire_node.staging.read_as_user_child")


async def stamp(folder: AttemptFolder, staged: Staged, fresh: bool) -> None:
    """Note what lies at the outputs, just before the task starts."""
    if staged.user and not fresh:
        await _run_child(staged, staged.folder, "", folder.before)
    elif stamps := await in_thread(stamp_outputs, Path(staged.folder), staged.outputs):
        folder.before.write_bytes(stamps)


async def publish(
    files: Files,
    folder: AttemptFolder,
    identity: Identity,
    patience_s: float | None = None,
    stalled: Callable[[], None] = lambda: None,
) -> Published:
    """Raises `TaskFailure` or `OSError`. See `Files.publish` for the last two arguments."""
    staged, fault, note = identity.staged, None, None
    assert staged
    source, before = folder.task if identity.fresh_folder else Path(staged.folder), b""
    if folder.saved.exists():
        source = folder.saved
    elif staged.user:
        folder.let_in(staged.user)
        source, fault, note = await _copy(folder, staged, source)
    else:
        before = folder.stamps()
    result = Result(identity.job, identity.index, identity.number)
    published = await files.publish(
        result, staged.outputs, staged.publish, source, staged.hashed, before, patience_s, stalled
    )
    return published._replace(error=fault or published.error, note=note or published.note)


async def save(folder: AttemptFolder, staged: Staged) -> None:
    """Copy the outputs from a caller's folder or a workdir, where the next task may overwrite them."""
    copy, _, _ = await _copy(folder, staged, Path(staged.folder))
    copy.rename(folder.saved)


async def drop_copies(folder: AttemptFolder) -> None:
    for copy in list(folder.private.glob("copy-*")):
        await remove_path(copy)


async def _copy(folder: AttemptFolder, staged: Staged, source: Path) -> tuple[Path, str | None, str | None]:
    """The copy, and the outputs' fault and note."""
    # An earlier agent's copy takes the room, and its child may still be writing it.
    await drop_copies(folder)
    copy = folder.private / f"copy-{os.urandom(4).hex()}"
    copy.mkdir()
    before = folder.before if folder.before.exists() else Path(os.devnull)
    fault, note = json.loads(await _run_child(staged, str(source), str(copy), before))
    return copy, fault, note


async def _run_child(staged: Staged, source: str, copy: str, before: Path) -> str:
    answer = await ask((*_CHILD, staged.user or "", source, copy, str(before), *staged.outputs))
    if answer.complaint:
        whom = f" as {staged.user}" if staged.user else ""
        raise TaskFailure(f"cannot {'copy' if copy else 'read'} the outputs{whom}: {answer.complaint}")
    return answer.stdout
