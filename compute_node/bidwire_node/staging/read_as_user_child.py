"""The child that reads a task's outputs with its user's rights: `USER FOLDER COPY BEFORE OUTPUT...`.

The agent is root, and the task's user can swap any path for a link at any moment. So the agent publishes
this copy, which only root can change, and which holds nothing that the user could not read. It prints
the outputs' fault and note, as JSON. The file BEFORE has the stamps of what is not to be copied. With
an empty COPY, the child writes that file instead. An empty USER is the agent's own.
"""

import contextlib
import errno
import json
import os
import pwd
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from bidwire_node.staging.find_outputs import find_outputs, stamp_outputs
from bidwire_shared.errors import InputError
from bidwire_shared.files import safe_paths
from bidwire_shared.files.safe_paths import Listing

# A copy that filled the disk would fail the node's other tasks.
_MOST_OF_FREE_SPACE = 0.9


def main(name: str, folder: str, copy: str, before: str, *outputs: str) -> None:
    try:
        with open(before, "rb" if copy else "wb") as stamps:
            if name:
                user = pwd.getpwnam(name)
                os.initgroups(user.pw_name, user.pw_gid)
                os.setegid(user.pw_gid)
                os.seteuid(user.pw_uid)
            if not copy:
                stamps.write(stamp_outputs(Path(folder), outputs))
                return
            listing, fault, note = find_outputs(Path(folder), outputs, stamps.read())
        _copy(listing, Path(copy))
    except OSError as error:
        sys.exit(safe_paths.describe(error))
    except InputError as error:
        sys.exit(error.message)
    print(json.dumps([fault, note]))


def _copy(listing: Listing, copy: Path) -> None:
    with _as_agent():
        if sum(entry.size for entry in listing.entries) > shutil.disk_usage(copy).free * _MOST_OF_FREE_SPACE:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    for entry in listing.entries:
        if entry.kind in ("folder", "link"):
            with _as_agent():
                safe_paths.copy_tree(listing._replace(entries=[entry]), copy, "")
        else:
            with (
                safe_paths.open_file(listing.root, entry.source) as file,
                _as_agent(),
                safe_paths.create_file(copy, entry.name, entry.kind == "program") as written,
            ):
                shutil.copyfileobj(file, written, safe_paths.BLOCK_BYTES)


@contextlib.contextmanager
def _as_agent() -> Iterator[None]:
    uid = os.geteuid()
    os.seteuid(os.getuid())
    try:
        yield
    finally:
        os.seteuid(uid)


if __name__ == "__main__":
    main(*sys.argv[1:])
