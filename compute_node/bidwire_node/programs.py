"""Runs the programs that help an attempt along, such as a container runtime's client."""

import os
import re
import signal
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import anyio
from anyio.abc import ByteReceiveStream

from bidwire_node.keeper.disk.folders import REMOVE_SCRIPT
from bidwire_node.keeper.processes.spawn import cause
from bidwire_node.keeper.processes.tree import send_signal
from bidwire_shared.runtime.daemon_log import get_logger
from bidwire_shared.text import printable

_KEPT_BYTES = 2**20
# Docker and Podman put such lines after the cause.
_HELP = re.compile(r"^(Usage: |(See|Run) '.* --help').*", re.MULTILINE)


class Answer(NamedTuple):
    """`complaint` is empty if the program succeeded, and else its last line of errors."""

    stdout: str
    complaint: str
    exit_code: int | None = None


async def ask(argv: Sequence[str], timeout_s: float | None = None) -> Answer:
    """Cancelling kills the program. It has its own session, so a Ctrl-C for the agent is not its failure."""
    name = os.path.basename(argv[0])
    try:
        # Cancelled halfway, this would kill the program but not its children.
        with anyio.CancelScope(shield=True):
            process = await anyio.open_process(
                argv, stdin=subprocess.DEVNULL, cwd="/", start_new_session=True
            )
    except (OSError, ValueError) as error:
        return Answer("", f"cannot run {name}: {cause(error)}")
    stdout, stderr = bytearray(), bytearray()
    try:
        with anyio.move_on_after(timeout_s) as deadline:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(_collect, process.stdout, stdout)
                tasks.start_soon(_collect, process.stderr, stderr)
                await process.wait()
    finally:
        if process.returncode is None:
            send_signal([-process.pid], signal.SIGKILL)
        with anyio.CancelScope(shield=True):
            await process.aclose()
    if deadline.cancelled_caught:
        return Answer("", f"{name} did not answer within {timeout_s:g}s")
    if process.returncode:
        last_line = _HELP.sub("", stderr.decode(errors="replace")).strip().rpartition("\n")[2]
        complaint = printable(last_line) or f"{name} exited with {process.returncode}"
        return Answer("", complaint, process.returncode)
    return Answer(stdout.decode(errors="replace"), "", 0)


async def _collect(pipe: ByteReceiveStream | None, into: bytearray) -> None:
    assert pipe
    async for data in pipe:
        into += data
        del into[:-_KEPT_BYTES]


async def remove_path(path: Path) -> None:
    for place in dict.fromkeys([path.resolve(), path]):
        if os.path.lexists(place) and (
            complaint := (await ask(["/bin/sh", "-c", REMOVE_SCRIPT, "sh", str(place)])).complaint
        ):
            get_logger().warning("cannot remove a task's folder", folder=str(place), error=complaint)
            break
