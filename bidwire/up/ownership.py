"""Which process runs the cluster of a BIDWIRE_HOME, and what an earlier one left running."""

import contextlib
import os
import time
from pathlib import Path

import psutil

from bidwire.up.plan import MARK, Plan
from bidwire.up.supervisor import STOP_S
from bidwire_shared.runtime.locks import try_lock
from bidwire_shared.transport.server_proof import serves_from


class Lock:
    """Held by `up` for as long as it lives, and so never stale. The file names the holder."""

    def __init__(self, folder: Path, name: str = "lock") -> None:
        self.fd = os.open(folder / name, os.O_RDWR | os.O_CREAT, 0o600)

    def close(self) -> None:
        os.close(self.fd)

    def take(self) -> bool:
        if taken := try_lock(self.fd):
            os.ftruncate(self.fd, 0)
        return taken

    def sign(self) -> None:
        os.pwrite(self.fd, b"%d\n" % os.getpid(), 0)

    def holder(self) -> int | None:
        """Meaningful only after `take` has failed."""
        signed = os.pread(self.fd, 32, 0).strip()
        return int(signed) if signed.isdigit() else None


def leftovers(folder: Path, plan: Plan) -> list[psutil.Process]:
    """The plan's children that still run, in the order in which to stop them.

    A stored pid could be another process's by now, so they are known by their arguments and their mark.
    """
    # The server's command may start with programs that have since replaced themselves with it.
    commands = (child.command for child in plan.children)
    arguments = [each[-2:] if serves_from(folder / "nats", each) else each[1:] for each in commands]
    found: list[tuple[int, psutil.Process]] = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            words = process.cmdline()
            for place, wanted in enumerate(arguments):
                if words[-len(wanted) :] == wanted and process.environ().get(MARK) == str(folder):
                    found.append((place, process))
    return [process for _, process in sorted(found, key=lambda pair: -pair[0])]


def end_servers(folder: Path) -> None:
    """A backup or a restore that was killed leaves its server, and two on one store would damage it."""
    for process in psutil.process_iter(["cmdline"]):
        if serves_from(folder / "nats", process.info["cmdline"] or []):
            end_process(process)


def end_process(process: psutil.Process, grace_s: float = STOP_S) -> None:
    """SIGTERM, then SIGKILL, for a process that is not our child."""
    deadline = time.monotonic() + grace_s
    with contextlib.suppress(psutil.NoSuchProcess):
        process.terminate()
        process.resume()
        # A zombie's other threads may still hold its sockets.
        while process.is_running() and (
            process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
        ):
            if time.monotonic() > deadline:
                process.kill()
            time.sleep(0.005)
