import os
import shutil
import subprocess

import pytest

from bidwire.client.uploads import list_upload
from bidwire_shared.files.archive import Archive, Place, Unpacker
from tests.file_servers import read_files, write_files

RULES = {
    ".gitignore": "*.log\n!keep.log\n/top\nbuild/\ndocs/**/*.pdf\n\\#hash\n# a comment\nspace \n!\nbad\\\n",
    "sub/.gitignore": "!debug.log\nlocal\n",
    "only/.gitignore": "*\n!*/\n!*.py\n",
    "data/.gitignore": "raw/**\n!raw/**/\n!raw/**/*.md\n/*.bin\n**/cache/\n",
    "back/.gitignore": "!build/\n",
}
NAMES = (
    "a.log keep.log top sub/top build/x build/keep.log sub/build/x other/build docs/a/b.pdf docs/b.txt #hash"
    " space sub/debug.log sub/a.log sub/local local only/a.py only/a.txt only/d/b.py only/d/b.txt"
    " data/raw/a/b.md data/raw/a/b.csv data/a.bin data/b/a.bin data/b/cache/x data/cache back/build/x"
)


def uploaded(path, tmp_path):
    archive = Archive(list_upload(str(path)))
    unpacker = Unpacker(Place.at(tmp_path / "unpacked"))
    unpacker.feed(archive.read(0, archive.size))
    return {name for name, content in read_files(tmp_path / "unpacked").items() if content is not None}


@pytest.mark.skipif(not shutil.which("git"), reason="it compares with git")
@pytest.mark.parametrize("below", ["", "sub"])
def test_an_upload_has_the_files_that_git_would_add(tmp_path, below):
    repo = write_files(tmp_path / "repo", RULES | dict.fromkeys(NAMES.split(), "x"))
    env = os.environ | {"GIT_CONFIG_GLOBAL": os.devnull, "XDG_CONFIG_HOME": str(tmp_path)}
    subprocess.run(["git", "init", "-q"], cwd=repo, env=env, check=True)
    write_files(repo, {".git/info/exclude": "private\n", "sub/private": "x"})
    listed = subprocess.check_output(
        ["git", "ls-files", "-oz", "--exclude-standard"], cwd=repo / below, env=env
    )
    assert uploaded(repo / below, tmp_path) == set(listed.decode().split("\0")[:-1])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_gitignore_saved_on_windows_counts(tmp_path, encoding):
    files = {".gitignore": ".env\r\nsecrets/\r\n".encode(encoding), ".env": "", "secrets/a": "", "b": ""}
    assert uploaded(write_files(tmp_path / "in", files), tmp_path) == {".gitignore", "b"}


def test_an_ignored_folder_that_is_asked_for_is_uploaded(tmp_path):
    repo = write_files(tmp_path / "repo", {".git": None, ".gitignore": "data/\n*.csv\n", "data/a.csv": ""})
    assert uploaded(repo / "data", tmp_path) == {"a.csv"}


def test_an_upload_that_gitignore_empties_says_so(tmp_path, caplog):
    repo = write_files(tmp_path / "repo", {".git": None, ".gitignore": "data/*\n", "data/a.csv": ""})
    assert uploaded(repo / "data", tmp_path) == set()
    assert "leaves out 'a.csv' (named by .gitignore)" in caplog.text


def test_links_to_outside_and_pipes_are_left_out(tmp_path, caplog):
    write_files(tmp_path, {"secret": "x", "in/a": "", "in/b": ("link", "a"), "in/out": ("link", "../secret")})
    os.mkfifo(tmp_path / "in/pipe")
    assert uploaded(tmp_path / "in", tmp_path) == {"a", "b"}
    assert "'out' (linked to outside it)" in caplog.text


@pytest.mark.skipif(not shutil.which("git"), reason="it needs git")
def test_what_git_tracks_is_uploaded_although_gitignore_names_it(tmp_path, caplog):
    files = ["conf/a.json", "conf/local.json", "data/small/a.csv", "data/small/b.csv", "data/big/a.csv"]
    repo = write_files(tmp_path / "repo", {".gitignore": "*.json\ndata/\n"} | dict.fromkeys(files, "x"))
    subprocess.run("git init -q && git add -f conf/a.json data/small/a.csv", shell=True, cwd=repo, check=True)
    assert uploaded(repo, tmp_path) == {".gitignore", "conf/a.json", "data/small/a.csv"}
    (line,) = caplog.messages
    assert "'conf/local.json', 'data/big/', 'data/small/b.csv' (named by .gitignore)" in line
