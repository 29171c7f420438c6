"""Ranks' files in one folder."""

from bidwire_shared.files.rank_merge import merge_rank, rank_folder
from tests.package_index import write_files


def test_nothing_is_replaced_or_written_through_a_link(tmp_path):
    write_files(tmp_path / "all", {"same": "x", "other": "0", "kind": "file", "rank-1/own": "0"})
    write_files(
        tmp_path / "new", {"same": "x", "other": "1", "kind/a": "1", "linked/a": "1", "deep/new": "1"}
    )
    (tmp_path / "outside").mkdir()
    (tmp_path / "all/linked").symlink_to("../outside")
    merge_rank(tmp_path, "new", "all", rank_folder("all", 1))
    found = {
        str(path.relative_to(tmp_path)): path.read_text() for path in tmp_path.rglob("*") if path.is_file()
    }
    kept = {"same": "x", "other": "0", "kind": "file", "rank-1/own": "0", "deep/new": "1"}
    aside = {f"rank-1_/{name}": "1" for name in ("other", "kind/a", "linked/a")}
    assert found == {f"all/{name}": text for name, text in (kept | aside).items()}
