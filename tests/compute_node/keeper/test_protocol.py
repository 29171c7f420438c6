"""A keeper outlives an upgrade of its agent, so each must go on understanding the first release's words."""

import msgspec
import pytest

from bidwire_node.keeper.protocol import Inventory, Notice, Order, frame, take_frames

STAGED = {"engine": "container", "folder": "/f", "outputs": ["o"], "publish": "s3://b", "hashed": True}
STAGED |= {"user": "u", "container": {"client": "/c", "name": "n", "memory_bytes": 1}, "boot": "b"}
IDENTITY = {"job": "j", "index": 0, "number": 1, "cpu_milli": 1, "memory_bytes": 2, "disk_bytes": 3}
IDENTITY |= {"shares": [[0, 500]], "fresh_folder": True, "staged": STAGED}
SPAWN = {"type": "spawn", "seq": 1, "identity": IDENTITY, "argv": ["a"], "env": {"K": "v"}, "cwd": "/"}
SPAWN |= {"max_log_bytes": 1, "user": "u", "timeout_s": 1.0, "kill_grace_s": 2.0, "memory_bytes": 2}
SPAWN |= {"hash_stdout": True, "kill_with": ["k"]}
SIZES = {"seq": 1, "stdout_bytes": 1, "stderr_bytes": 2}
EXITED = {"type": "exited", "at": 2.0, "how": "stopped", "exit_code": 1, "error": "e", "started_at": 1.0}
EXITED |= SIZES | {"stdout_sha256": "s"}
KEPT = {"identity": IDENTITY, "started_at": 1.0, "exited": EXITED} | SIZES


@pytest.mark.parametrize(
    ("kind", "first"),
    [
        (list[Order], [SPAWN, {"type": "kill", "seq": 1}, {"type": "forget", "seqs": [1]}]),
        (list[Notice], [{"type": "running", "seq": 1, "at": 1.0}, {"type": "output"} | SIZES, EXITED]),
        (Inventory, {"attempts": [KEPT], "refusal": "r"}),
    ],
)
def test_no_field_of_the_first_release_is_lost_or_changed(kind, first):
    [body] = take_frames(bytearray(frame(msgspec.convert(first, kind))))
    assert msgspec.msgpack.decode(body) == first
