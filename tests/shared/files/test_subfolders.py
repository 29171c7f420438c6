"""Fetching one file or folder of a stored one."""

import random

import pytest

from bidwire_shared.errors import InputError
from bidwire_shared.files.archive import Place
from bidwire_shared.files.folder_transfer import receive_folder
from bidwire_shared.files.packing import pack_folder
from bidwire_shared.files.safe_paths import list_tree
from bidwire_shared.protocol.transfer import GetPart, Result
from tests.file_servers import read_files, write_files

pytestmark = pytest.mark.anyio


class Stored:
    """Stands in for the link to a cluster that has this one folder."""

    def __init__(self, folder, picks=("",)):
        self.packed, self.sent = pack_folder(list_tree(folder, {pick: pick for pick in picks})), 0
        self.parts = {part.sha256: content for part, content in self.packed.parts}

    async def get(self, get, sha256, take):
        content = self.parts[sha256] if isinstance(get, GetPart) else self.packed.top
        self.sent += content.size
        for start in range(0, content.size, 70_001):
            take(content.read(start, 70_001))

    async def part(self, only, target):
        await receive_folder(self, Result("job", 0, 1), Place.at(target), only=only)
        return read_files(target) if target.is_dir() else target.read_text()


async def test_each_part_of_a_large_folder_is_found_without_reading_the_rest(tmp_path):
    rng = random.Random(0)
    # As text, "a-b" and "a.b" come before "a/b".
    picks = "a/b", "a-b", "a.b", "a/c", "ab", "z"
    files = {f"{pick}/{n}": rng.randbytes(50_000).hex() for pick in picks for n in range(40)}
    files |= {"a/b/large": "l" * 5_000_000, "z/large": "z" * 5_000_000}
    stored = Stored(write_files(tmp_path / "in", files), picks)
    for number, only in enumerate(["a", *picks]):
        stored.sent = 0
        wanted = {name[len(only) + 1 :]: text for name, text in files.items() if name.startswith(f"{only}/")}
        assert await stored.part(only, tmp_path / str(number)) == wanted
        assert stored.sent < sum(map(len, wanted.values())) + stored.packed.size // 6
    for name in list(files)[::7]:
        assert await stored.part(name, tmp_path / "file") == files[name]
    for name in "0", "a/bb", "a/b/1/x", "zz":
        with pytest.raises(InputError, match="the result has no"):
            await stored.part(name, tmp_path / "none")


@pytest.mark.parametrize("size", [1, 600_000])
async def test_a_link_that_leads_out_of_the_part_becomes_a_copy(tmp_path, size):
    folder = write_files(tmp_path / "in", {"blobs/w": "w" * size, "run/9/own": "o", "x/f": "", "y/f": ""})
    links = {"run/9/w": "../../blobs/w", "run/9/all": "../../blobs", "run/9/same": "own", "last": "run/9"}
    for name, target in (links | {"x/y": "../y", "y/x": "../x"}).items():
        (folder / name).symlink_to(target)
    stored = Stored(folder)
    await stored.part("last", out := tmp_path / "out")
    assert [(out / name).read_text() for name in ("w", "all/w", "same")] == ["w" * size, "w" * size, "o"]
    assert [path.name for path in out.iterdir() if path.is_symlink()] == ["same"]
    assert await stored.part("last/all/w", tmp_path / "file") == "w" * size
    with pytest.raises(InputError, match="lead in a circle"):
        await stored.part("x", tmp_path / "circle")
