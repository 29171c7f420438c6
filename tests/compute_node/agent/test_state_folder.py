import shutil
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from bidwire_node.agent.state_folder import open_state_folder
from bidwire_shared.errors import ClusterError

FORMAT_1 = Path(__file__).parent / "fixtures" / "node-record-1"


def test_identity_and_progress_last_and_starts_are_counted(tmp_path):
    with open_state_folder(tmp_path / "a") as first:
        assert (first.incarnation, first.applied) == (1, 0)
        size = (tmp_path / "a" / "node").stat().st_size
        first.save_applied(2**56)
    with open_state_folder(tmp_path / "a") as second, open_state_folder(tmp_path / "b") as other:
        assert (second.node_id, second.incarnation, second.applied) == (first.node_id, 2, 2**56)
        assert other.node_id != first.node_id
    assert (tmp_path / "a" / "node").stat().st_size == size


def test_the_first_format_still_reads(tmp_path):
    shutil.copy(FORMAT_1, tmp_path / "node")
    with open_state_folder(tmp_path) as state:
        assert (state.node_id, state.incarnation, state.applied) == ("0123456789abcdef" * 2, 4, 42)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda data: data.replace(b"node 1", b"node 2"), "newer Bidwire"),
        (lambda data: data.replace(b"042 ", b"041 "), "damaged"),
        (lambda data: data[:40], "damaged"),
        (lambda data: b"", "damaged"),
    ],
)
def test_a_newer_or_damaged_record_is_refused_and_untouched(tmp_path, change, words):
    data = change(FORMAT_1.read_bytes())
    (tmp_path / "node").write_bytes(data)
    for _ in range(2):
        with pytest.raises(ClusterError, match=words), open_state_folder(tmp_path):
            pass
    assert (tmp_path / "node").read_bytes() == data


def test_a_second_agent_is_refused_and_counts_no_start(tmp_path):
    with (
        open_state_folder(tmp_path),
        pytest.raises(ClusterError, match="already running"),
        open_state_folder(tmp_path),
    ):
        pass
    with open_state_folder(tmp_path) as state:
        assert state.incarnation == 2


def test_a_killed_agents_child_does_not_hold_the_lock(tmp_path):
    code = """
import os, pathlib, subprocess, sys
from bidwire_node.agent.state_folder import open_state_folder
with open_state_folder(pathlib.Path(sys.argv[1])) as state:
    state.save_applied(7)
    subprocess.Popen(["cat"], close_fds=False)
    os.kill(os.getpid(), 9)
"""
    with subprocess.Popen([sys.executable, "-P", "-c", code, tmp_path], stdin=subprocess.PIPE) as agent:
        agent.wait()
        with open_state_folder(tmp_path) as state:
            assert state.applied == 7


def test_others_may_pass_through_a_new_folder_but_read_nothing(tmp_path):
    before = tmp_path.stat().st_mode
    with open_state_folder(tmp_path / "nodes" / "a"), open_state_folder(tmp_path):
        modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in (tmp_path / "nodes").rglob("*")}
    assert modes == {"a": 0o711, "lock": 0o600, "node": 0o600}
    assert tmp_path.stat().st_mode == before


def test_a_file_in_the_folders_place_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ClusterError, match="--state-dir"), open_state_folder(tmp_path / "file" / "a"):
        pass
