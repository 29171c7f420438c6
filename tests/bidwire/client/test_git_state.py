import os
import subprocess

import pytest
from msgspec.structs import replace

from bidwire import GitState
from bidwire.client import git_state
from bidwire.client.git_state import with_git
from bidwire.jobfile import make_job
from tests.repository import commit, git, repository

pytestmark = pytest.mark.anyio


@pytest.fixture
def repo(tmp_path, monkeypatch):
    folder = repository(tmp_path / "repo", {"train.py": "1", "sub/a": "1", ".gitignore": "*.log"})
    monkeypatch.chdir(folder / "sub")
    return folder


@pytest.fixture
def calls(monkeypatch):
    made, run = [], git_state._git
    monkeypatch.setattr(git_state, "_git", lambda *a, **k: made.append(a) or run(*a, **k))
    return made


@pytest.fixture(autouse=True)
def no_deadlines(monkeypatch):
    monkeypatch.setattr(git_state, "_STATUS_S", 60)
    monkeypatch.setattr(git_state, "_SHARED_S", 600)


async def state_of(content="a", **fields):
    spec = make_job(command=["true"], **fields)
    sent = replace(spec, inputs=tuple(replace(item, sha256=content * 64) for item in spec.inputs))
    return (await with_git([spec], [sent]))[0].git


@pytest.mark.parametrize(
    ("name", "dirty"), [("train.py", True), ("new.py", True), ("sub/new.py", True), ("out.log", False)]
)
async def test_an_edit_or_a_new_file_makes_the_tree_dirty(repo, name, dirty):
    (repo / name).write_text("changed")
    assert await state_of() == GitState(git(repo, "rev-parse", "HEAD"), dirty)


async def test_the_commit_is_that_of_the_code(repo, tmp_path):
    other = repository(tmp_path / "other", {"b": "2"})
    (tmp_path / "data").mkdir()
    assert (await state_of(upload=[tmp_path / "data", other / "b"])).commit == git(other, "rev-parse", "HEAD")
    assert (await state_of(upload=[other, "."])).commit == git(repo, "rev-parse", "HEAD")
    assert await state_of(upload=tmp_path / "data") is None
    assert await state_of(image="busybox") is None
    git(repo, "worktree", "add", tmp_path / "tree")
    assert await state_of(workdir=tmp_path / "tree") == await state_of()


async def test_a_loop_runs_git_once_and_again_after_a_commit_or_for_another_upload(repo, calls):
    first = await state_of()
    calls.clear()
    assert [await state_of() for _ in range(20)] == [first] * 20 and not calls
    second = commit(repo, {"train.py": "2"})
    assert await state_of() == await state_of(upload=".") == GitState(second)
    (repo / "sub/a").write_text("edited")
    assert await state_of("b", upload=".") == GitState(second, True)


async def test_no_commit_and_no_git_are_no_error_and_a_slow_git_is_not_waited_for(
    repo, tmp_path, monkeypatch
):
    git(tmp_path, "init", "empty")
    assert await state_of(workdir=tmp_path / "empty") is None
    monkeypatch.setattr(git_state, "_STATUS_S", 0)
    assert await state_of() == GitState(git(repo, "rev-parse", "HEAD"), None)
    monkeypatch.setenv("PATH", "")
    assert await state_of(workdir=repo) is None


async def test_no_program_of_the_repository_or_its_submodule_runs(repo, tmp_path):
    git(
        repo, "-c", "protocol.file.allow=always", "submodule", "add", repository(tmp_path / "lib", {"a": "1"})
    )
    head, program = commit(repo, {}), tmp_path / "hooks" / "post-index-change"
    program.parent.mkdir()
    program.write_text(f"#!/bin/sh\ntouch {tmp_path}/ran; cat\n")
    program.chmod(0o755)
    for folder, file in (repo, "train.py"), (repo / "lib", "a"):
        (tmp_path / "attributes").write_text("* filter=x=y")
        git(folder, "config", "core.attributesFile", tmp_path / "attributes")
        git(folder, "config", "core.hooksPath", program.parent)
        git(folder, "config", "core.fsmonitor", program)
        git(folder, "config", "filter.x=y.clean", program)
        git(folder, "config", "filter.x=y.required", "true")
        os.utime(folder / file, (1, 1))
    assert await state_of() == GitState(head, False)
    (repo / "lib/a").write_text("2")
    assert await state_of(workdir=repo) == GitState(head, True)
    assert not (tmp_path / "ran").exists()
    subprocess.run(["git", "status"], cwd=repo, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    assert (tmp_path / "ran").exists()
