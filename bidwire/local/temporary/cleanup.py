"""Remove a temporary cluster, also after the command that made it was killed."""

import contextlib
import logging
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from bidwire_node.keeper.link import stop_keeper


@contextlib.contextmanager
def removed_if_killed(folder: Path) -> Iterator[None]:
    """A shell waits on a pipe that only this process holds, and runs `abandoned` if the pipe closes.

    Waiting costs a shell next to nothing, where a second interpreter would slow every start.
    """
    remove = [sys.executable, "-P", "-m", f"{__package__}.abandoned", str(folder)]
    with subprocess.Popen(
        ["/bin/sh", "-c", 'read -r done || exec "$@"', "bidwire-cleanup", *remove],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ) as waiter:
        try:
            yield
        finally:
            if not folder.exists():
                waiter.kill()


def remove_cluster(folder: Path) -> None:
    """Kill the nodes' tasks and keepers, and remove all but unpublished work. The server must be dead."""
    from bidwire_node.staging.area import rescue

    for state_dir in folder.glob("nodes/*"):
        stop_keeper(state_dir)
        if rescue(state_dir, target := folder.with_name(f"bidwire-unpublished-{os.urandom(6).hex()}")):
            logging.getLogger("bidwire").warning("bidwire: the unpublished files are now in %s", target)
    shutil.rmtree(folder, ignore_errors=True)
    if folder.exists():
        # A task may leave folders that even their owner cannot write to, as Go's module cache does.
        subprocess.run(["chmod", "-R", "u+rwX", folder], stderr=subprocess.DEVNULL, check=False)
        shutil.rmtree(folder, ignore_errors=True)
