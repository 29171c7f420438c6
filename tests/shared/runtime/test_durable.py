"""Files that outlast a power cut."""

import os

from bidwire_shared.runtime.durable import write_whole


def test_the_contents_are_synced_before_the_name_changes_and_the_folder_after(tmp_path, monkeypatch):
    path, synced = tmp_path / "file", []
    path.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append((os.fstat(fd).st_ino, path.read_bytes())))
    write_whole(path, b"new")
    assert synced == [(path.stat().st_ino, b"old"), (tmp_path.stat().st_ino, b"new")]
