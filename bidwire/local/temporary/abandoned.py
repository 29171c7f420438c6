"""`python -P -m bidwire.local.temporary.abandoned FOLDER` ends a temporary cluster whose command was killed.

Its results and unpublished outputs are left in TMPDIR.
"""

import contextlib
import sys
from pathlib import Path

import anyio
import psutil

from bidwire.local.temporary.cleanup import remove_cluster
from bidwire.local.temporary.cluster import reopened
from bidwire.local.temporary.results import save_all
from bidwire_node.keeper.link import stop_keeper
from bidwire_shared.transport.server_proof import serves_from


async def _save_results(folder: Path) -> None:
    async with reopened(folder) as address:
        await save_all(address)


def _end(folder: Path) -> None:
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            # A process that has ended has no command line, even if nobody collects it.
            while serves_from(folder / "nats", process.cmdline()):
                process.kill()
    for state_dir in folder.glob("nodes/*"):
        stop_keeper(state_dir)
    # Only a node that has staged a task can have published a result.
    if any(folder.glob("nodes/*/staged")):
        anyio.run(_save_results, folder)
    remove_cluster(folder)


if __name__ == "__main__":
    _end(Path(sys.argv[1]))
