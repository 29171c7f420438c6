"""What the agent reads and writes for a task whose rights are fewer than its own."""

import asyncio
import itertools
import os
import pwd
import shutil
import tempfile
import threading
from collections import defaultdict
from pathlib import Path

import psutil
import pytest

from bidwire_node.check_result import CheckResult
from bidwire_node.engines import as_task as children
from bidwire_node.engines.as_task import as_task
from bidwire_node.engines.mount_rules import find_source, find_sources
from bidwire_node.engines.rights import Rights
from bidwire_node.keeper.view import View
from bidwire_node.settings import NodeSettings
from bidwire_node.staging import local_files
from bidwire_node.staging.transfers import Files
from bidwire_shared.errors import InputError
from bidwire_shared.files import safe_paths
from bidwire_shared.model.job import Input, JobSpec, Mount
from bidwire_shared.transport.address import Address
from tests.nats_cluster import until

pytestmark = pytest.mark.anyio
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="another user takes root")


@pytest.fixture
def data():
    """An opened folder with the node's state in it. Unlike pytest's, another user can reach it."""
    folder = Path(tempfile.mkdtemp(dir="/tmp")).resolve()
    for name in "state/key", "set/a", "set/deep/b", "code/lib.py":
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)
    for path in folder, *folder.rglob("*"):
        path.chmod(0o755 if path.is_dir() else 0o644)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture
def confined(data):
    """As on a node of an ordinary user, where only the view keeps a task from the agent's files."""
    return Rights(view=View(open=(str(data),), read_only=(f"{data}/code",), hidden=(f"{data}/state",)))


def names(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


async def fetch(rights, data, source, folder):
    await as_task(local_files.copy_input, rights, [data], f"file://{data}/{source}", folder, "in", "in")


async def test_an_input_lacks_what_is_hidden_below_it(confined, data, tmp_path):
    await fetch(confined, data, "", tmp_path)
    assert names(tmp_path) == ["in/code/lib.py", "in/set/a", "in/set/deep/b"]


@pytest.mark.parametrize("source", ["state/key", "state/absent", "set/../state", "link/key", "set"])
async def test_no_path_or_link_makes_a_hidden_file_an_input(confined, data, tmp_path, source):
    (data / "link").symlink_to("state")
    (data / "set/key").symlink_to("../state/key")
    with pytest.raises(InputError, match="its link 'key'" if source == "set" else "is hidden from"):
        await fetch(confined, data, source, tmp_path)
    assert not names(tmp_path)


def test_a_folder_that_is_swapped_after_the_check_is_not_read(confined, data, monkeypatch):
    monkeypatch.chdir("/")
    (data / "state/a").write_text("the agent's")
    listing = confined.list_tree(data / "set", {"a": "a"})
    (data / "set").rename(data / "moved")
    (data / "set").symlink_to("state")
    assert b"".join(safe_paths.blocks(listing.root, listing.entries[0])) == b"set/a"
    with pytest.raises(OSError, match="replaced by a link"):
        confined.list_tree(data / "set", {"a": "a"})


async def test_outputs_in_a_workdir_hold_nothing_that_is_hidden(confined, data, tmp_path):
    (data / "set/key").symlink_to("../state/key")
    (data / "out").symlink_to("state/key")
    outputs = "set", "out", "state/key"
    fault, note = await as_task(local_files.copy_outputs, confined, str(data), outputs, b"", tmp_path)
    assert names(tmp_path) == ["set/a", "set/deep/b"]
    assert (fault.count("is hidden from the task"), "'set/key'" in note) == (2, True)
    (data / "workdir").symlink_to("state")
    with pytest.raises(InputError, match="is hidden from"):
        await as_task(local_files.copy_outputs, confined, f"{data}/workdir", ("key",), b"", tmp_path)


async def test_a_result_goes_only_where_its_task_could_write(confined, data, tmp_path):
    (tmp_path / "model").write_text("weights")
    (data / "link").symlink_to("state")
    listing = safe_paths.list_tree(tmp_path, {"model": "model"})
    for place, words in ("link", "is hidden from"), ("code", "is read-only for"):
        with pytest.raises(InputError, match=words):
            await as_task(local_files.copy_result, confined, [data], f"{data}/{place}/j/0/1", listing)
    await as_task(local_files.copy_result, confined, [data], f"{data}/set/j/0/1", listing)
    assert [name for name in names(data) if "model" in name] == ["set/j/0/1/model"]


def test_a_bid_does_not_tell_whether_a_hidden_file_exists(data):
    settings = NodeSettings(name="a", state_dir=data / "state", allow_paths=(data,))
    files = Files(settings, Address("nats://127.0.0.1:1"))
    (data / "state/lnk").symlink_to("/etc")

    def answer(name, confined=True):
        spec = JobSpec(inputs=(Input(f"file://{data}/{name}", "in"),))
        return repr(files.check_job(spec, "ada", confined)).replace(name, "")

    assert answer("state/key") == answer("state/not") == answer("state/lnk")
    assert "is hidden from" in answer("state/key")
    assert answer("set/a") == answer("state/key", confined=False) == repr(CheckResult())


@needs_root
def test_a_bid_does_not_tell_what_is_in_a_folder_that_is_closed_to_the_user(data):
    settings = NodeSettings(name="a", state_dir=data / "state", allow_paths=(data,), run_as="nobody")
    files = Files(settings, Address("nats://127.0.0.1:1"))
    (data / "set/link").symlink_to("/etc")
    (data / "set").chmod(0o700)
    inputs = (Input(f"file://{data}/set/{name}", "in") for name in ("a", "absent", "link"))
    assert len({files.check_job(JobSpec(inputs=(item,))) for item in inputs}) == 1


@needs_root
async def test_a_hard_link_gives_the_user_nothing_more(data, tmp_path):
    (data / "state/key").chmod(0o600)
    (data / "set/key").hardlink_to(data / "state/key")
    with pytest.raises(PermissionError):
        await fetch(Rights("nobody"), data, "set/key", tmp_path)
    with pytest.raises(PermissionError):
        await as_task(local_files.copy_outputs, Rights("nobody"), str(data), ("set/key",), b"", tmp_path)
    assert not names(tmp_path)


@pytest.mark.parametrize(
    ("source", "read_only", "words"),
    [
        ("state", True, "state' is hidden from"),
        ("", True, "state' is hidden from"),
        ("code", False, "code' is read-only for"),
        ("loop", True, "too many links"),
    ],
)
def test_a_mount_gives_no_more_than_the_view(confined, data, source, read_only, words):
    (data / "loop").symlink_to("loop")
    assert words in find_source(confined, Mount(f"{data}/{source}", "/in", read_only), [data]).decline


@needs_root
async def test_a_mount_takes_a_way_that_the_user_can_pass(confined, data):
    rights, mounts = confined._replace(user="nobody"), [Mount(f"{data}/set/deep", "/in")]
    assert await as_task(find_sources, rights, mounts, [data]) == [data / "set/deep"]
    (data / "set").chmod(0o700)
    with pytest.raises(InputError, match="nobody, cannot pass through"):
        await as_task(find_sources, Rights("nobody"), mounts, [data])
    os.chown(data / "set", pwd.getpwnam("nobody").pw_uid, -1)
    assert await as_task(find_sources, rights, mounts, [data]) == [data / "set/deep"]


@needs_root
async def test_a_confined_user_has_an_opened_folder_whatever_the_modes_above_it(data, tmp_path):
    rights, opened = Rights("nobody", View(open=(f"{data}/set",))), data / "set"
    data.chmod(0o700)
    opened.chmod(0o777)
    (opened / "deep/link").symlink_to(opened / "a")
    await fetch(rights, opened, "deep", tmp_path)
    assert (names(tmp_path), (tmp_path / "in/link").read_text()) == (["in/b", "in/link"], "set/a")
    assert await as_task(local_files.copy_outputs, rights, str(opened), ("a",), b"", tmp_path) == (None, None)
    await as_task(local_files.check_result_place, rights, [opened], f"{opened}/j")
    listing = safe_paths.list_tree(tmp_path, {"a": "a"})
    await as_task(local_files.copy_result, rights, [opened], f"{opened}/j/0/1", listing)
    assert (opened / "j/0/1/a").stat().st_uid == pwd.getpwnam("nobody").pw_uid
    assert await as_task(find_sources, rights, [Mount(str(opened), "/in")], [opened]) == [opened]
    (opened / "deep").chmod(0o700)
    with pytest.raises(PermissionError):
        await fetch(rights, opened, "deep/b", tmp_path)


def where(rights, folder=None):
    found = os.getpid(), os.geteuid(), Path.cwd()
    if folder:
        rights.enter(folder)
    return found


def wait_for_ever(rights, mark):
    mark.write_text(str(os.getpid()))
    threading.Event().wait()


@pytest.fixture
def own_children(monkeypatch):
    """They can import this module."""
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[3]))
    monkeypatch.setattr(children, "_idle", defaultdict(list))
    yield
    for child in itertools.chain(*children._idle.values()):
        child.timer.cancel()
        child.end()


@needs_root
async def test_a_child_works_again_only_as_the_same_user_and_from_no_tasks_folder(
    confined, data, own_children
):
    nobody = confined._replace(user="nobody")
    first = await as_task(where, nobody, data / "set")
    assert first[1:] == (nobody.uid, Path("/"))
    assert await as_task(where, nobody) == first
    pid, uid, _ = await as_task(where, confined)
    assert (pid == first[0], uid) == (False, 0)


async def test_cancelled_work_ends_with_its_child_and_a_dead_child_is_replaced(
    confined, tmp_path, own_children
):
    working = asyncio.create_task(as_task(wait_for_ever, confined, mark := tmp_path / "pid"))
    await until(lambda: mark.exists() and mark.read_text())
    working.cancel()
    await asyncio.wait([working])
    assert not psutil.pid_exists(int(mark.read_text()))
    idle = psutil.Process((await as_task(where, confined))[0])
    idle.kill()
    await until(children._idle[None][0].process.poll)
    assert (await as_task(where, confined))[0] != idle.pid
