"""How far one output stream of an attempt has been shipped, and the reading of its next piece."""

import contextlib
import os
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from bidwire_node.keeper.output.log_file import FREEING_STEP_BYTES, read_shipped, shipped_note
from bidwire_node.keeper.protocol import Identity
from bidwire_shared.runtime.daemon_log import log

# How long a log that exists but cannot be read is tried.
PATIENCE_S = 10.0

# The block that holds the note is never freed.
_NOTE_BLOCK_BYTES = 4096
# FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE
_PUNCH_HOLE = 0x03


@dataclass(slots=True, eq=False)
class LogCursor:
    """`size` is what the keeper has told of the file, and `sent` what the cluster has stored.

    `freed` is what the file's own note says has been stored, and None until that has been read.
    """

    identity: Identity
    stream: Literal["stdout", "stderr"]
    path: Path
    size: int = 0
    sent: int = 0
    freed: int | None = None
    failing_since: float | None = None

    def read(self, size: int, most: int, final: bool) -> tuple[bytes, bool] | None:
        """Up to `most` bytes from `sent` on, and whether the file has less than its told `size`. Blocks.

        None means that the file cannot be read just now.
        """
        try:
            with open(self.path, "rb") as file:
                if self.freed is None:
                    self.sent = self.freed = read_shipped(file.fileno())
                file.seek(self.sent)
                data = file.read(max(min(most, size - self.sent), 0))
        except FileNotFoundError:
            data = b""
        except OSError:
            self.failing_since = self.failing_since or time.monotonic()
            if time.monotonic() - self.failing_since < PATIENCE_S:
                return None
            data = b""
        else:
            self.failing_since = None
        short = len(data) < min(most, size - self.sent)
        if short and final:
            log.warning("a task's log is missing, cut short or unreadable", path=str(self.path))
        return data, short

    @property
    def can_free(self) -> bool:
        return self.freed is not None and self.sent - self.freed >= FREEING_STEP_BYTES

    def free(self) -> None:
        """Give the disk back what the cluster has stored. Blocks. After a failure it can be tried again."""
        # The note is on disk first, or a restarted agent would ship the hole as output.
        with contextlib.suppress(OSError), open(os.open(self.path, os.O_WRONLY | os.O_DSYNC), "wb") as file:
            os.pwrite(file.fileno(), shipped_note(self.sent), 0)
            punch_hole(file.fileno(), _NOTE_BLOCK_BYTES, self.sent - _NOTE_BLOCK_BYTES)
            self.freed = self.sent


def punch_hole(file: int, start: int, length: int) -> None:
    """Where the file system cannot, the log keeps its room until the attempt ends."""
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).fallocate(file, _PUNCH_HOLE, ctypes.c_int64(start), ctypes.c_int64(length))
