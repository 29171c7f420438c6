"""Passes what nats-server prints on to its log file, and notices when a write has failed.

After one failed write, a stream takes no more until the server restarts. The server says so only in its
output, and gives the writer no answer. The log file is on the disk that is full, so the output goes through
memory. Unlike a pipe, that can neither block the server nor kill it when its supervisor is gone.
"""

import contextlib
import fcntl
import os
import re
import sys

_KEPT_BYTES = 2**20
_FAILED_WRITE = re.compile(rb"no space left on device|disk quota exceeded|ritical write error")
# A line about a connection may quote whatever its client sent.
_ABOUT_A_CLIENT = re.compile(rb"\bcid:\d")


class ServerOutput:
    """`fd` is for the server to write to. Give one to take it over after an exec."""

    def __init__(self, log: str, fd: int | None = None) -> None:
        self.fd = _file_in_memory() if fd is None else fd
        self.has_failed = False
        self._log = log
        self._read_bytes = 0

    def pass_on(self) -> None:
        data = os.pread(self.fd, os.fstat(self.fd).st_size - self._read_bytes, self._read_bytes)
        self._read_bytes += len(data)
        if self._read_bytes > _KEPT_BYTES:
            # A line that is written just now is lost, but the server reports each write that fails.
            self.clear()
        if any(_FAILED_WRITE.search(line) and not _ABOUT_A_CLIENT.search(line) for line in data.split(b"\n")):
            self.has_failed = True
        if data:
            with contextlib.suppress(OSError), open(self._log, "ab", opener=_private) as log:
                log.write(data)

    def clear(self) -> None:
        os.ftruncate(self.fd, 0)
        self._read_bytes = 0


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _file_in_memory() -> int:
    if sys.platform == "linux":
        fd = os.memfd_create("nats-server-output")
    else:
        import tempfile

        with tempfile.TemporaryFile() as file:
            fd = os.dup(file.fileno())
    fcntl.fcntl(fd, fcntl.F_SETFL, os.O_APPEND)
    return fd
