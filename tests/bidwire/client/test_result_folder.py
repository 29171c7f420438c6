import os

from bidwire.client.result_folder import ResultRecord, put_in_place


def test_a_fetched_result_is_on_the_disk_before_the_cluster_may_let_it_go(tmp_path, monkeypatch):
    draft = tmp_path / ".partial" / "0"
    (draft / "out").mkdir(parents=True)
    (draft / "out" / "weights").write_text("1")
    synced, fsync = set(), os.fsync
    monkeypatch.setattr(
        os, "fsync", lambda file: synced.add(os.stat(f"/dev/fd/{_fd(file)}").st_ino) or fsync(file)
    )

    put_in_place(tmp_path, draft, ResultRecord(1, "job", "", 0, {}, 1, "succeeded", True, None, True))

    fetched = [tmp_path, tmp_path / "0", *(tmp_path / "0").rglob("*")]
    assert len(fetched) == 5 and {path.stat().st_ino for path in fetched} <= synced


def _fd(file):
    return file if isinstance(file, int) else file.fileno()
