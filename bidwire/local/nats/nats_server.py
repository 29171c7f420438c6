"""Run nats-server, with JetStream."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

from bidwire.local.nats.accounts import quoted
from bidwire.local.nats.programs import find_server
from bidwire_shared.errors import ClusterError
from bidwire_shared.transport.server_proof import listener, serves_from

HOST = "127.0.0.1"
START_S = 60.0
# While a write is synced, Go's runtime wakes every 20 µs. Letting its timers be a millisecond late saves over
# a third of the server's CPU. Only a process itself may ask for that, and exec keeps it.
_WITH_TIMER_SLACK = ("/bin/sh", "-c", '{ echo 1000000 >/proc/self/timerslack_ns; } 2>&-; exec "$@"', "sh")


def server_command(
    program: str, folder: Path, port: int, sync: bool, access: Path | None, host: str = HOST
) -> list[str]:
    """Prepare `folder`, and give the command that serves from it. Port 0 takes a free port.

    `access` is a file of further settings, which say who may connect.
    """
    folder.mkdir(parents=True, exist_ok=True)
    for stale in folder.glob("*.ports"):
        stale.unlink()
    # With the default, a share of the free disk, the server refuses to reopen its streams once the disk
    # has filled a little. The disk's size does not change, and the requester fits logs and bids to it.
    settings = [
        f"store_dir: {quoted(str(folder))}",  # As a flag, it would be lost at a reload.
        f"max_file_store: {shutil.disk_usage(folder).total}",
        *(["sync_interval: always"] if sync else []),
    ]
    config = folder / "server.conf"
    included = f'include "{os.path.relpath(access, folder)}"\n' if access else ""
    config.write_bytes(os.fsencode(f"jetstream {{ {', '.join(settings)} }}\n{included}"))
    ipv4_only = [sys.executable, "-IS", str(Path(__file__).with_name("ipv4_only.py"))]
    return [
        *(_WITH_TIMER_SLACK if sync else ()),
        *(ipv4_only if host == "0.0.0.0" else []),
        program,
        *("--config", str(config)),
        *("--addr", host),
        *("--port", str(port or -1)),
        *("--ports_file_dir", str(folder)),
    ]


def listening_port(folder: Path) -> int | None:
    """The port of the server last started from `folder`, once it takes clients."""
    for path in folder.glob("*.ports"):
        try:
            return int(json.loads(path.read_bytes())["nats"][0].rpartition(":")[2])
        except (OSError, ValueError):
            pass  # It is being written, or the server is leaving.
    return None


def is_running(folder: Path) -> bool:
    """Also while it starts, when it may have read its settings but takes no clients yet."""
    import psutil

    if listener(folder):
        return True
    return any(serves_from(folder, one.info["cmdline"] or []) for one in psutil.process_iter(["cmdline"]))


def reload(folder: Path) -> bool:
    """Have the server read its settings again. False until it listens, since the signal could kill it."""
    if found := listener(folder):
        with contextlib.suppress(ProcessLookupError):
            os.kill(found[0], signal.SIGHUP)
    return found is not None


def url_of(port: int) -> str:
    return f"nats://{HOST}:{port}"


class NatsServer:
    """A temporary cluster's server, as a child of this process. `access` says who may connect."""

    def __init__(self, folder: Path, access: Path | None) -> None:
        self.folder, self.access, self.port = folder, access, 0
        self.log_path = folder / "server.log"
        self.process: subprocess.Popen[bytes] | None = None
        self.program = find_server()

    @property
    def url(self) -> str:
        return url_of(self.port)

    def start(self) -> None:
        self.launch()
        self.wait_ready()

    def launch(self, sync: bool = False) -> None:
        """Return at once, so that the caller can do other work before `wait_ready`."""
        command = server_command(self.program, self.folder, self.port, sync, self.access)
        try:
            with self.log_path.open("ab") as log:
                # In its own session, Ctrl-C does not take it away from those who are still stopping.
                self.process = subprocess.Popen(
                    command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
                )
        except OSError as error:
            raise ClusterError(f"cannot run {self.program}: {error}", "no_nats_server") from None

    def wait_ready(self) -> None:
        deadline = time.monotonic() + START_S
        while (port := listening_port(self.folder)) is None:
            if self.process is None or self.process.poll() is not None or time.monotonic() > deadline:
                self.kill()
                said = self.log_path.read_text(errors="replace").strip().rpartition("\n")[2]
                raise ClusterError(f"{self.program} did not start: {said or 'it said nothing'}")
            time.sleep(0.002)
        self.port = port

    def kill(self) -> None:
        if self.process:
            self.process.kill()
            self.process.wait()
