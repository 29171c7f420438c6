"""Lays the files of a task's ranks into one folder, as if they had shared it."""

import contextlib
import os
import stat
from functools import partial
from itertools import zip_longest
from pathlib import Path

from bidwire_shared.files import safe_paths
from bidwire_shared.files.safe_paths import BLOCK_BYTES, joined
from bidwire_shared.runtime.threads import checkpoint


def rank_folder(folder: str, rank: int) -> str:
    """For those of a rank's files whose names a lower rank has taken."""
    return joined(folder, f"rank-{rank}")


def merge_rank(root: Path, source: str, target: str, aside: str | None) -> None:
    """Move what the folder `source` holds into `target`, and remove it. Nothing there is replaced. Blocks.

    What differs from the entry of its name goes below `aside`, or is dropped if that is None.
    """
    waiting, differing = [""], []
    while waiting:
        checkpoint()
        name = waiting.pop()
        ours, theirs = joined(source, name), joined(target, name)
        mode = safe_paths.status_of(root, ours).st_mode
        try:
            other_mode = safe_paths.status_of(root, theirs).st_mode
        except FileNotFoundError:
            safe_paths.move_tree(root, ours, theirs)
            continue
        if stat.S_ISDIR(mode) and stat.S_ISDIR(other_mode):
            with safe_paths.open_folder(root, ours) as folder:
                waiting += (joined(name, child) for child in os.listdir(folder))
        elif aside and not (stat.S_IFMT(mode) == stat.S_IFMT(other_mode) and _same(root, ours, theirs, mode)):
            differing.append(name)
    if aside and differing:
        # The task may have a folder of that name itself.
        with contextlib.suppress(FileNotFoundError):
            while safe_paths.status_of(root, aside):
                aside += "_"
        for name in differing:
            safe_paths.make_folder(root, joined(aside, name).rpartition("/")[0])
            safe_paths.move_tree(root, joined(source, name), joined(aside, name))
    with safe_paths.open_folder(root, "") as folder:
        safe_paths.remove_tree(source, folder)


def _same(root: Path, one: str, other: str, mode: int) -> bool:
    if stat.S_ISLNK(mode):
        return os.readlink(root / one) == os.readlink(root / other)
    with safe_paths.open_file(root, one) as first, safe_paths.open_file(root, other) as second:
        blocks = (iter(partial(file.read, BLOCK_BYTES), b"") for file in (first, second))
        return all(ours == theirs for ours, theirs in zip_longest(*blocks))
