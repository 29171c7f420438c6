"""Files that outlast a power cut."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from bidwire_shared.runtime.durable import write_once, write_whole


def test_the_contents_are_synced_before_the_name_changes_and_the_folder_after(tmp_path, monkeypatch):
    path, synced = tmp_path / "file", []
    path.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append((os.fstat(fd).st_ino, path.read_bytes())))
    write_whole(path, b"new")
    assert synced == [(path.stat().st_ino, b"old"), (tmp_path.stat().st_ino, b"new")]


@pytest.mark.parametrize("write", [write_whole, write_once])
def test_writers_at_one_moment_all_succeed_and_the_first_of_write_once_stays(tmp_path, monkeypatch, write):
    path, all_have_a_draft = tmp_path / "key", threading.Barrier(4, timeout=30)
    monkeypatch.setattr(os, "fsync", lambda _: all_have_a_draft.wait())

    def write_and_read(data):
        write(path, data)
        return path.read_bytes()

    with ThreadPoolExecutor(4) as pool:
        found = set(pool.map(write_and_read, offered := [b"a", b"b", b"c", b"d"]))
    assert found <= set(offered) and (write is write_whole or len(found) == 1)
    assert list(tmp_path.iterdir()) == [path]
