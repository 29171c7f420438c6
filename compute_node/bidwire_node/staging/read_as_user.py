"""Reads an attempt's outputs with its task's rights: to stamp them, to publish them or to save them.

A task can swap any path for a link at any moment. So where it has fewer rights than the agent, the agent
publishes a copy, which no task can change, and which holds nothing that the task could not read.
"""

import os
from collections.abc import Callable
from pathlib import Path

from bidwire_node.engines.as_task import as_task
from bidwire_node.engines.rights import AGENTS, Rights
from bidwire_node.keeper.protocol import Identity, Staged
from bidwire_node.programs import remove_path
from bidwire_node.staging import local_files
from bidwire_node.staging.attempt_folder import AttemptFolder, result_of
from bidwire_node.staging.find_outputs import without_missing
from bidwire_node.staging.transfers import Files, Published, TaskFailure, cause_of
from bidwire_shared.errors import BidwireError
from bidwire_shared.files.safe_paths import plain_name


async def stamp(
    files: Files,
    folder: AttemptFolder,
    staged: Staged,
    fresh: bool,
    restored: str = "",
    borrowed: frozenset[bytes] = frozenset(),
) -> None:
    """Note what lies at the outputs, just before the task starts. Raises `TaskFailure` or `OSError`."""
    if fresh and not any(os.path.lexists(f"{staged.folder}/{plain_name(it)}") for it in staged.outputs):
        return
    # No task has been in a fresh folder yet.
    rights = AGENTS if fresh else files.rights.of_attempt(staged)
    try:
        stamps = await as_task(local_files.stamp, rights, staged.folder, staged.outputs, restored, borrowed)
    except (BidwireError, OSError) as error:
        raise _failure("read", rights, error) from None
    if stamps:
        folder.before.write_bytes(stamps)


async def publish(
    files: Files,
    folder: AttemptFolder,
    identity: Identity,
    patience_s: float | None = None,
    stalled: Callable[[], None] = lambda: None,
) -> Published:
    """Raises `TaskFailure` or `OSError`. See `Files.publish` for the last two arguments."""
    staged, fault, note, before = identity.staged, None, None, b""
    assert staged
    rights = files.rights.of_attempt(staged)
    # A fresh folder is the task's own, though it lies in the hidden state folder.
    reading = Rights(rights.user) if identity.fresh_folder else rights
    source = folder.task if identity.fresh_folder else Path(staged.folder)
    if folder.saved.exists():
        source = folder.saved.resolve()
    elif reading.are_the_agents:
        # A confined task's fresh folder must not be followed as a link.
        source, before = source if identity.fresh_folder else source.resolve(), folder.stamps()
    else:
        if staged.user:
            folder.let_in(staged.user)
        source, fault, note = await _copy(folder, reading, str(source), staged.outputs)
    result = result_of(identity)
    published = await files.publish(
        result, staged.outputs, staged.publish, source, staged.hashed, before, patience_s, stalled, rights
    )
    if (fault := fault or published.error) and identity.rank:
        # Mostly rank 0 alone writes the outputs.
        fault = without_missing(fault)
    return published._replace(error=fault, note=note or published.note)


async def save(files: Files, folder: AttemptFolder, staged: Staged) -> None:
    """Copy the outputs from a caller's folder or a workdir, where the next task may overwrite them."""
    copy, _, _ = await _copy(folder, files.rights.of_attempt(staged), staged.folder, staged.outputs)
    copy.rename(folder.saved)


async def drop_copies(folder: AttemptFolder) -> None:
    for copy in list(folder.private.glob("copy-*")):
        await remove_path(copy)


async def _copy(
    folder: AttemptFolder, rights: Rights, source: str, outputs: tuple[str, ...]
) -> tuple[Path, str | None, str | None]:
    """The copy, and the outputs' fault and note."""
    # An earlier agent's copy takes the room, and its child may still be writing it.
    await drop_copies(folder)
    copy = folder.private.resolve() / f"copy-{os.urandom(4).hex()}"
    copy.mkdir()
    try:
        fault, note = await as_task(local_files.copy_outputs, rights, source, outputs, folder.stamps(), copy)
    except (BidwireError, OSError) as error:
        raise _failure("copy", rights, error) from None
    return copy, fault, note


def _failure(verb: str, rights: Rights, error: BidwireError | OSError) -> TaskFailure:
    whom = f" as {rights.user}" if rights.user else ""
    return TaskFailure(f"cannot {verb} the outputs{whom}: {cause_of(error)}")
