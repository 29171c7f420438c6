"""How a folder is cut into parts, and which files are read for that."""

import contextlib
import hashlib
import mmap
import os
import random
import subprocess

import pytest

from bidwire_shared.files import hash_cache, safe_paths
from bidwire_shared.files.archive import LargeEntry, Place, Unpacker
from bidwire_shared.files.hash_cache import HashCache
from bidwire_shared.files.index import Index, Part, decode_index
from bidwire_shared.files.packing import LARGE_BYTES, _groups, pack_folder
from bidwire_shared.files.safe_paths import Entry, list_tree
from bidwire_shared.protocol.transfer import CHUNK_BYTES
from tests.file_servers import read_files, write_files

LARGE = bytes(CHUNK_BYTES)
HASH = hashlib.sha256(LARGE).digest()
# The stored formats. They must never change.
PACK_1 = b"bidwire packing 1\nd\0\0\0\0\0\0\0\0\0\0f\0\1\0\0\0\0\0\0\0\2ahiF\0\1\0\0\0\0\0\x08\0\0b" + HASH
INDEX_1 = (
    b"bidwire index 1\n\0\0\0\1"
    + hashlib.sha256(PACK_1).digest()
    + b"\0\0\0\0\0\0\0\x57"
    + HASH
    + b"\0\0\0\0\0\x08\0\0"
)


def test_format_1_is_read_and_written(tmp_path):
    packed = pack_folder(list_tree(write_files(tmp_path / "in", {"a": "hi", "b": LARGE}), {"": ""}))
    assert [content.read(0, 2**20) for _, content in packed.parts] == [PACK_1, LARGE]
    assert packed.top.read(0, 2**20) == INDEX_1
    large = Part(HASH.hex(), len(LARGE))
    assert decode_index(INDEX_1) == Index([packed.parts[0][0]], [large])
    with contextlib.closing(Unpacker(Place.at(tmp_path / "out"))) as unpacker:
        unpacker.feed(PACK_1)
    assert (read_files(tmp_path / "out"), unpacker.large) == (
        {"a": "hi"},
        [LargeEntry("out/b", False, large)],
    )


def test_a_small_folder_is_one_message(tmp_path):
    packed = pack_folder(list_tree(write_files(tmp_path, {"a": bytes(LARGE_BYTES)}), {"": ""}))
    assert not packed.parts and packed.size <= CHUNK_BYTES


def test_many_files_make_few_packs_and_one_more_file_changes_few_of_them():
    entries = [Entry(f"data/{n // 1000}/{n}.jpg", "file", 10_000) for n in range(20_000)]
    packs = set(map(tuple, _groups(entries)))
    assert 400 < len(packs) < 1000 and max(map(len, packs)) * 10_000 < CHUNK_BYTES
    for at in random.Random(0).sample(range(20_000), 10):
        changed = set(map(tuple, _groups([*entries[:at], Entry("new", "file", 100), *entries[at:]]))) - packs
        assert len(changed) <= 2


class Packer:
    """Packs a folder again and again, and tells which files that opened."""

    def __init__(self, folder, monkeypatch):
        self.folder, self.hashes, self.opened = write_files(folder, {"code": "a", "data": LARGE}), {}, set()
        real = safe_paths.open_file
        monkeypatch.setattr(
            safe_paths, "open_file", lambda root, name: self.opened.add(name) or real(root, name)
        )

    def pack(self, listing=None):
        self.opened.clear()
        packed = pack_folder(listing or list_tree(self.folder, {"": ""}), cache := HashCache(self.hashes))
        self.hashes = cache.hashes
        return packed.sha256


@pytest.fixture
def packer(tmp_path, monkeypatch):
    return Packer(tmp_path, monkeypatch)


def test_only_what_changed_is_read_even_if_it_keeps_its_size_and_time(packer, monkeypatch):
    monkeypatch.setattr(hash_cache, "_tick_s", lambda _: 0)
    first = packer.pack()
    assert (packer.pack(), packer.opened) == (first, set())
    (packer.folder / "code").write_text("ab")
    assert (second := packer.pack()) != first and packer.opened == {"code"}
    before = (data := packer.folder / "data").stat()
    while data.stat().st_ctime_ns == before.st_ctime_ns:
        data.write_bytes(b"x" * len(LARGE))
        os.utime(data, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert packer.pack() != second


def test_an_edit_within_the_clocks_tick_is_seen(packer, monkeypatch):
    monkeypatch.setattr(hash_cache, "_FINE_TICK_S", 600)
    monkeypatch.setattr(hash_cache, "_COARSE_TICK_S", 600)
    # The same listing twice is what a clock that has not moved would give.
    listing = list_tree(packer.folder, {"": ""})
    first = packer.pack(listing)
    (packer.folder / "data").write_bytes(b"x" * len(LARGE))
    assert packer.pack(listing) != first


def test_a_write_through_a_memory_map_is_seen(packer, monkeypatch):
    if subprocess.check_output(["stat", "-fc", "%T", packer.folder]) == b"tmpfs\n":
        pytest.skip("tmpfs keeps no times of such writes")
    monkeypatch.setattr(hash_cache, "_tick_s", lambda _: 1e-9)
    with (packer.folder / "data").open("r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
        mapped[0] = 1
        written, first = os.fstat(file.fileno()).st_ctime_ns, packer.pack()
        while (packer.folder / "code").stat().st_ctime_ns <= written:
            (packer.folder / "code").touch()
        mapped[0] = 2
    assert packer.pack() != first


@pytest.mark.parametrize("size", [100, 3 * 2**20 + 1])
def test_a_copy_is_its_own_and_as_long_as_the_file_was_when_listed(tmp_path, size):
    content = random.Random(0).randbytes(size)
    listing = list_tree(write_files(tmp_path / "in", {"a": content}), {"": ""})
    (tmp_path / "in/a").write_bytes(content + b"more")
    safe_paths.copy_tree(listing, tmp_path, "out")
    assert (tmp_path / "out/a").read_bytes() == content
    with (tmp_path / "out/a").open("r+b") as file:
        file.write(b"spoilt")
    assert (tmp_path / "in/a").read_bytes() == content + b"more"
    (tmp_path / "in/a").write_bytes(content[:-1])
    with pytest.raises(OSError, match="shrank"):
        safe_paths.copy_tree(listing, tmp_path, "out")
