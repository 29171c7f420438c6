"""Write log lines from a thread, so that a stuck, full or closed log never holds up a daemon."""

import os
import select
import threading
import time
from collections.abc import Callable

_MAX_WAITING_CHARS = 4 * 2**20
_USUAL_CHARS = 200
_GATHER_S = 0.02


class LogWriter:
    """Lines that cannot be written are dropped, and `dropped_line` words the notice of how many."""

    def __init__(self, fd: int, dropped_line: Callable[[int], str]) -> None:
        self._fd = fd
        self._dropped_line = dropped_line
        self._lock = threading.Lock()
        self._lines: list[str | Callable[[], str]] = []
        self._chars = 0
        self._dropped = 0
        self._wanted = threading.Event()
        self._closing = False
        self._thread = threading.Thread(target=self._keep_writing, name="log", daemon=True)
        self._thread.start()

    def write(self, line: str | Callable[[], str]) -> None:
        """A function is called in the thread, so that its caller does not wait for the wording."""
        with self._lock:
            if self._chars > _MAX_WAITING_CHARS:
                self._dropped += 1
                return
            if not self._lines:
                self._wanted.set()
            self._lines.append(line)
            self._chars += len(line) if isinstance(line, str) else _USUAL_CHARS

    def close(self, timeout_s: float = 2.0) -> None:
        """Write what is waiting, unless the log is stuck."""
        self._closing = True
        self._wanted.set()
        self._thread.join(timeout_s)

    def _keep_writing(self) -> None:
        failed = 0
        while True:
            self._wanted.wait()
            if not self._closing:
                time.sleep(_GATHER_S)
            with self._lock:
                self._wanted.clear()
                closing, lines, dropped = self._closing, self._lines, self._dropped + failed
                self._lines, self._chars, self._dropped = [], 0, 0
            notice = [self._dropped_line(dropped)] if dropped else []
            texts = [line if isinstance(line, str) else line() for line in lines]
            try:
                self._send("\n".join([*texts, *notice, ""]).encode(errors="backslashreplace"))
                failed = 0
            except OSError:
                failed = dropped + len(lines)
            if closing:
                return

    def _send(self, data: bytes) -> None:
        start = 0
        while start < len(data):
            # A pipe keeps a write this small in one piece, so daemons that share one never mix lines.
            end = data.rfind(b"\n", start, start + select.PIPE_BUF) + 1 or data.index(b"\n", start) + 1
            try:
                start += os.write(self._fd, data[start:end])
            except BlockingIOError:
                select.select([], [self._fd], [])
