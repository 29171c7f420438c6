"""Finds a task's outputs in its folder, and tells what the task wrote from what was there before it."""

import hashlib
import os
import posixpath
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from bidwire_node.engines.rights import AGENTS, Rights
from bidwire_node.staging.output_locks import SHARED_CLAIMS
from bidwire_shared.files import safe_paths
from bidwire_shared.files.safe_paths import Entry, Listing
from bidwire_shared.model.units import plural, quoted
from bidwire_shared.runtime.threads import checkpoint

_STAMP_BYTES = 16
# The steps in which file times advance: on FAT and some network file systems, and on the others.
_COARSE_TICK_S = 2.0
_FINE_TICK_S = 0.02
# A file server's clock may be this far behind the node's.
_SKEW_S = 60.0


class Found(NamedTuple):
    """`fault` is what is wrong with the outputs, and fails the task. A `note` is for its stderr."""

    listing: Listing
    fault: str | None
    note: str | None


def stamp_outputs(
    folder: Path,
    outputs: Sequence[str],
    rights: Rights = AGENTS,
    restored: str = "",
    borrowed: frozenset[bytes] = frozenset(),
) -> bytes:
    """What lies at the outputs before the task starts, for `find_outputs`. Blocks.

    It returns once a write would change a file's times, however lately the file was written. What is in
    the `restored` checkpoint is the work of the task's earlier attempts, and so counts as written, unless
    it is `borrowed` from another rank.
    """
    listing, _ = _list(folder, outputs, rights)
    others = (
        entry
        for entry in listing.entries
        if not (restored and restored in _upward(entry.name))
        or (entry.stamp and safe_paths.write_stamp(entry) in borrowed)
    )
    stamps = [_stamp(listing.root, entry) for entry in others]
    newest_ns = max((changed_ns for _, changed_ns in stamps), default=0)
    if time.time() - newest_ns / 1e9 < _SKEW_S:
        time.sleep(_FINE_TICK_S if newest_ns % 10**9 else _COARSE_TICK_S)
    return b"".join(stamp for stamp, _ in stamps)


def find_outputs(folder: Path, outputs: Sequence[str], before: bytes = b"", rights: Rights = AGENTS) -> Found:
    """The outputs, less whatever is still as `stamp_outputs` found it. `folder` is a real path. Blocks."""
    listing, faults = _list(folder, outputs, rights)
    notes = []
    if before:
        written = _written(listing, before)
        old = {entry.name: entry for entry in listing.entries if entry.name not in written}
        missing = [output for output in outputs if safe_paths.plain_name(output) in old]
        faults += (
            f"missing output: {quoted(output, 200)} was there before the task, which did not write it"
            for output in missing
        )
        listing = listing._replace(entries=[entry for entry in listing.entries if entry.name in written])
        if not missing and (files := [name for name, entry in old.items() if entry.kind != "folder"]):
            notes.append(f"{plural(len(files), 'file')} that the task did not write: {_some(files)}")
    # No fault, since many tools leave such links beside their real outputs.
    if listing.strays:
        notes.append(f"{plural(len(listing.strays), 'link')} to outside the outputs: {_some(listing.strays)}")
    note = f"the result lacks {'; and '.join(notes)}" if notes else None
    return Found(listing, "; ".join(faults) or None, note)


def without_missing(fault: str) -> str | None:
    """What is wrong with the outputs, apart from those that are missing."""
    return "; ".join(each for each in fault.split("; ") if not each.startswith("missing output:")) or None


def _list(root: Path, outputs: Iterable[str], rights: Rights) -> tuple[Listing, list[str]]:
    """The outputs that are there, and what is wrong with the others."""
    picks, faults = {}, []
    try:
        entered = rights.enter(root)
    except FileNotFoundError:
        return Listing(root, [], []), ["missing output: the task's folder is gone"]
    for output in outputs:
        name = safe_paths.plain_name(output)
        if not (real := rights.resolve(root / name)).is_relative_to(root):
            faults.append(f"the output {quoted(output, 200)} is a link that leads out of the task's folder")
        elif not rights.sees(real):
            faults.append(f"the output {quoted(output, 200)} is hidden from the task")
        elif os.path.isfile(found := entered / real.relative_to(root)) or os.path.isdir(found):
            picks[name] = "/".join(real.relative_to(root).parts)
        else:
            faults.append(f"missing output: the task left no file or folder {quoted(output, 200)}")
    paths = set(map(PurePosixPath, picks))
    outermost = {
        name: source for name, source in picks.items() if paths.isdisjoint(PurePosixPath(name).parents)
    }
    return rights.list_tree(root, outermost, SHARED_CLAIMS), faults


def _stamp(root: Path, entry: Entry) -> tuple[bytes, int]:
    """A hash of the entry's name and times, and when it last changed.

    No program can set the change time, so it shows a copy that keeps the content and modification time too.
    """
    checkpoint()
    names = [entry.name] if entry.kind == "link" or entry.source == entry.name else [entry.name, entry.source]
    found = [os.lstat(f"{root}/{name}") for name in names]
    facts = entry.name, [(each.st_ino, each.st_size, each.st_mtime_ns, each.st_ctime_ns) for each in found]
    stamp = hashlib.blake2b(ascii(facts).encode(), digest_size=_STAMP_BYTES).digest()
    return stamp, max(each.st_ctime_ns for each in found)


def _written(listing: Listing, before: bytes) -> set[str]:
    """The names that are new or changed, and the folders above them. A link and its target go together."""
    stamps = {before[at : at + _STAMP_BYTES] for at in range(0, len(before), _STAMP_BYTES)}
    names = {entry.name for entry in listing.entries if _stamp(listing.root, entry)[0] not in stamps}
    links = {
        entry.name: posixpath.normpath(posixpath.join("/", posixpath.dirname(entry.name), entry.source))[1:]
        for entry in listing.entries
        if entry.kind == "link"
    }
    if targets := {target for name, target in links.items() if name in names}:
        names.update(entry.name for entry in listing.entries if not targets.isdisjoint(_upward(entry.name)))
    names.update([name for name, target in links.items() if target in names])
    return {above for name in names for above in _upward(name)}


def _upward(name: str) -> Iterator[str]:
    """The name, and those of the folders above it."""
    yield name
    while name:
        yield (name := name.rpartition("/")[0])


def _some(names: list[str]) -> str:
    return ", ".join(quoted(name, 200) for name in names[:5])
