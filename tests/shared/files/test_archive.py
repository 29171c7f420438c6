import contextlib
import hashlib
import os
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bidwire_shared.errors import InputError
from bidwire_shared.files import safe_paths
from bidwire_shared.files.archive import MAGIC, Archive, Place, Unpacker, content_digest
from tests.file_servers import read_files, write_files

FILES = {
    "a b/$(x) 'é'\n.txt": "one",
    "a b/up": ("link", "../run.sh"),
    "empty": None,
    "nothing": "",
    "run.sh": "#!/bin/sh\n",
}
# The stored format. It must never change.
FORMAT_1 = (
    b"bidwire archive 1\n"
    b"d\0\0\0\0\0\0\0\0\0\0"
    b"f\0\1\0\0\0\0\0\0\0\2ahi"
    b"l\0\1\0\0\0\0\0\0\0\1ba"
    b"x\0\1\0\0\0\0\0\0\0\0c"
)


def packed(folder):
    archive = Archive(safe_paths.list_tree(folder, {"": ""}))
    return archive.read(0, archive.size)


def unpack(data, target, step=2**20):
    with contextlib.closing(Unpacker(Place.at(target))) as unpacker:
        for start in range(0, len(data), step):
            unpacker.feed(data[start : start + step])
        unpacker.finish()


def entry(kind, name, content=""):
    return struct.pack(">cHQ", kind.encode(), len(name), len(content)) + name.encode() + content.encode()


def test_format_1_is_read_and_written(tmp_path):
    unpack(FORMAT_1, tmp_path / "out")
    assert read_files(tmp_path / "out") == {"a": "hi", "b": ("link", "a"), "c": ""}
    assert [os.access(tmp_path / "out" / name, os.X_OK) for name in "ac"] == [False, True]
    assert packed(tmp_path / "out") == FORMAT_1


@pytest.mark.parametrize("step", [1, 7, 4096])
def test_a_folder_comes_back_from_pieces_of_any_size(tmp_path, step):
    source = write_files(tmp_path / "in", FILES)
    archive = Archive(safe_paths.list_tree(source, {"": ""}))
    data = b"".join(archive.read(start, step) for start in range(0, archive.size, step))
    assert hashlib.sha256(data).hexdigest() == archive.sha256()
    unpack(data, tmp_path / "out", step)
    assert read_files(tmp_path / "out") == FILES


def test_the_digest_follows_names_and_contents_alone(tmp_path):
    def digest(name, files):
        return content_digest(safe_paths.list_tree(write_files(tmp_path / name, files), {"": ""}))

    first = digest("1", {"a": "x", "b": "y"})
    assert digest("2", {"b": "y", "a": "x"}) == first
    (tmp_path / "2" / "a").chmod(0o700)
    assert digest("2", {}) == first
    assert len({first, digest("3", {"a": "xy", "b": ""}), digest("4", {"a": "x", "c": "y"})}) == 3


@pytest.mark.parametrize(
    "entries",
    [
        [entry("f", "../escaped", "x")],
        [entry("f", "/escaped", "x")],
        [entry("d", "a/../../escaped")],
        [entry("l", "a", "..")],
        [entry("l", "a", "/")],
        [entry("l", "", "a")],
        [entry("l", "a", "."), entry("l", "b", "a/..")],
        [entry("l", "a", "."), entry("l", "a/b", "..")],
        [entry("d", "a"), entry("l", "b", "a"), entry("f", "b/through", "x")],
    ],
)
def test_an_entry_that_could_lead_out_is_refused(tmp_path, entries):
    with pytest.raises((InputError, OSError)):
        unpack(MAGIC + b"".join(entries), tmp_path / "out")
    assert set(os.listdir(tmp_path)) <= {"out"}


PATHS = st.lists(st.sampled_from(["a", "b", "..", ".", ""]), min_size=1, max_size=3).map("/".join)
NAMES = st.lists(st.sampled_from("ab"), min_size=1, max_size=3).map("/".join)


@given(st.lists(st.tuples(st.sampled_from("fll"), NAMES | PATHS, PATHS), max_size=5))
def test_no_archive_leaves_a_file_or_a_link_outside(tmp_path_factory, entries):
    base = tmp_path_factory.mktemp("fuzz").resolve()
    with contextlib.suppress(InputError, OSError):
        unpack(MAGIC + entry("d", "") + b"".join(entry(*fields) for fields in entries), base / "out")
    assert os.listdir(base) == ["out"]
    for name in read_files(base / "out"):
        assert safe_paths.resolved_name(base / "out", name) is not None


@pytest.mark.parametrize(
    ("data", "words"),
    [(FORMAT_1[:41], "cut short"), (MAGIC, "cut short"), (b"bidwire archive 2\n", "this version")],
)
def test_a_short_or_newer_archive_is_refused(tmp_path, data, words):
    with pytest.raises(InputError, match=words):
        unpack(data, tmp_path / "out")


def test_a_folder_swapped_for_a_link_after_listing_is_not_read(tmp_path):
    write_files(tmp_path, {"in/sub/file": "mine", "other/file": "else"})
    archive = Archive(safe_paths.list_tree(tmp_path / "in", {"": ""}))
    (tmp_path / "in/sub").rename(tmp_path / "moved")
    (tmp_path / "in/sub").symlink_to(tmp_path / "other")
    with pytest.raises(OSError, match="sub/file"):
        archive.sha256()


def test_moving_merges_folders_and_replaces_links_without_passing_through_them(tmp_path):
    old = {"0/notes": "mine", "0/out/a": "old", "0/out/b": ("link", "../../kept"), "0/sub": ("link", "..")}
    write_files(tmp_path, old | {"kept": "kept", "new/out/a": "1", "new/out/b": "2", "new/sub/kept": "3"})
    safe_paths.move_tree(tmp_path, "new", "0")
    assert read_files(tmp_path / "0") == {"notes": "mine", "out/a": "1", "out/b": "2", "sub/kept": "3"}
    assert (tmp_path / "kept").read_text() == "kept"
