"""Records the order in which a task's two streams grew, so that the agent can ship them in that order.

The file has both streams' sizes at each moment when the other one began to grow.
"""

import contextlib
import struct

# The store keeps a stream's later output apart from the other's, so a finer order would not survive there.
ORDERED_BYTES = 16 * 1024
_SWITCH = struct.Struct("<HH")


def note_switch(path: str, stdout_bytes: int, stderr_bytes: int) -> None:
    if 0 < max(stdout_bytes, stderr_bytes) < ORDERED_BYTES:
        with contextlib.suppress(OSError), open(path, "ab", buffering=0) as file:
            file.write(_SWITCH.pack(stdout_bytes, stderr_bytes))


def read_switches(path: str) -> list[tuple[int, int]]:
    try:
        with open(path, "rb") as file:
            data = file.read()
    except OSError:
        return []
    return list(_SWITCH.iter_unpack(data[: len(data) - len(data) % _SWITCH.size]))
