"""Disk limits, tasks that fill a disk, disks that others fill, and memory pressure."""

import os
import sys
from pathlib import Path

import pytest

from bidwire_node.keeper.link import make_room
from bidwire_node.keeper.processes import oom
from bidwire_node.keeper.protocol import Exited, Forget, Running
from tests.small_disk import fill, free_bytes, mounted_tmpfs

pytestmark = [pytest.mark.anyio, pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")]

MIB = 2**20
ENV = {"PATH": os.defpath, "TMPDIR": "/tmp"}


def write(path, mib):
    return f"head -c {mib}M /dev/zero >> {path}"


def held(gate):
    return f"until [ -e {gate} ]; do sleep 0.02; done"


@pytest.fixture
def disk(tmp_path):
    with mounted_tmpfs(tmp_path / "disk", "size=64m,nr_inodes=2000") as folder:
        yield folder


@pytest.fixture
async def small(disk, new_agent):
    agent = new_agent(disk / "state")
    await agent.link.open()
    return agent


PAST_THE_LIMIT = {
    "its folder": f"mkdir a; {write('a/b', 8)}; sleep 60",
    "and ends at once": write("a", 8),
    "many files": "for n in $(seq 80); do head -c 100K /dev/zero > $n; done; sleep 60",
    "TMPDIR": f"{write('$TMPDIR/a', 8)}; sleep 60",
    "a deleted file": "exec 3> a; rm a; head -c 8M /dev/zero >&3; sleep 60",
    "an open file elsewhere": 'exec 3> "$ELSEWHERE"; head -c 8M /dev/zero >&3; sleep 60',
    "in two places": f"{write('a', 3)}; {write('$TMPDIR/a', 3)}; sleep 60",
}


@pytest.mark.parametrize("shared", [False, True], ids=["fresh", "callers"])
async def test_a_task_that_writes_past_its_limit_is_stopped(agent, tmp_path, shared):
    for name, script in PAST_THE_LIMIT.items():
        (folder := tmp_path / name).mkdir()
        env = ENV | {"ELSEWHERE": f"{folder}.file"}
        ended = await agent.run(script, disk_bytes=4 * MIB, env=env, cwd=str(folder) if shared else None)
        assert ended.exit_code == 137, name
        assert ended.error.endswith("its limit is 4MiB; raise it with --disk"), name


async def test_holes_links_printing_and_removed_files_do_not_count(agent):
    script = (
        f"truncate -s 1G holes; {write('a', 3)}; ln a b; ln -s /usr c; head -c 9M /dev/zero; rm a b;"
        f" for n in $(seq 30); do {write('$n', 3)}; sleep 0.02; rm $n; done; echo $TMPDIR >&2"
    )
    ended = await agent.run(script, disk_bytes=4 * MIB, env=ENV)
    assert (ended.exit_code, ended.error) == (0, None)
    temp = Path(agent.output(ended.seq, "stderr").strip())
    assert temp.parent == Path("/tmp") and not temp.exists()


async def test_in_a_callers_folder_only_what_the_task_added_counts(agent, tmp_path):
    (folder := tmp_path / "project").mkdir()
    (folder / "old").write_bytes(bytes(9 * MIB))
    await agent.until(lambda: (tmp_path / "t").touch() or _age(folder / "old", tmp_path / "t") > 0.05)
    rewrites = "for n in $(seq 9); do head -c 1M /dev/zero > mine; sync mine; done"
    script = f"exec 3>> old; echo >&3; {held(tmp_path / 'gate')}; {rewrites}"
    seq = agent.start(script, disk_bytes=4 * MIB, cwd=str(folder))
    await agent.notice(Running, seq)
    assert (await agent.run(write("neighbours", 9), cwd=str(folder))).exit_code == 0
    (tmp_path / "gate").touch()
    ended = await agent.exit_of(seq)
    assert (ended.exit_code, ended.error) == (0, None)


def _age(older, newer):
    return newer.stat().st_mtime - older.stat().st_mtime


@pytest.mark.parametrize(
    "filler",
    [
        "dd if=/dev/zero of=big bs=1M",
        "cat /dev/zero > big; sleep 60",
        "exec 3> big; rm big; cat /dev/zero >&3; sleep 60",
        "n=0; while :; do : > $((n += 1)); done",
    ],
)
async def test_the_task_that_fills_the_disk_is_stopped_and_not_its_larger_neighbour(
    disk, small, tmp_path, filler
):
    gate = tmp_path / "gate"
    neighbour = small.start(
        f"{write('data', 36)}; echo $$; until [ -e {gate} ]; do echo >> data; sleep 0.01; done; :"
    )
    await small.processes(neighbour, 1)
    # A limited task is measured after its end, and by then the neighbour is too.
    await small.run("sleep 0.3", disk_bytes=MIB)
    ended = await small.run(filler)
    assert (ended.exit_code, "was filling the disk" in ended.error) == (137, True)
    await small.until(lambda: free_bytes(disk) > 20 * MIB and os.statvfs(disk).f_favail > 1000)
    gate.touch()
    ended = await small.exit_of(neighbour)
    assert (ended.exit_code, ended.error) == (0, None)


@pytest.mark.parametrize("place", ["folder", "TMPDIR"])
async def test_a_steady_writer_is_stopped_before_the_disk_is_full_and_its_files_stay(disk, small, place):
    (folder := disk / "project").mkdir()
    (disk / "old").write_bytes(bytes(40 * MIB))
    script = f"n=0; while head -c 128K /dev/zero > {folder}/$((n += 1)); do sleep 0.02; done"
    where = {"cwd": str(folder)} if place == "folder" else {"env": ENV | {"TMPDIR": str(folder)}}
    ended = await small.run(script, **where)
    assert "--disk" in ended.error
    assert small.output(ended.seq, "stderr") == ""
    assert len(list(folder.iterdir())) > 100
    assert free_bytes(disk) > 0


async def test_the_disk_of_the_clusters_store_is_watched_too(disk, new_agent, monkeypatch):
    (disk / "up/nats").mkdir(parents=True)
    monkeypatch.setenv("BIDWIRE_HOME", str(disk))
    agent = new_agent()
    await agent.link.open()
    ended = await agent.run("cat /dev/zero > big; sleep 60", cwd=str(disk))
    assert f"filling the disk of {disk}/up/nats" in ended.error


async def test_a_task_outlives_a_disk_that_someone_else_fills_and_loses_no_output(disk, small, tmp_path):
    script = f"{write('data', 40)}; echo $$; {held(tmp_path / 'gate')}; seq 5000; touch {tmp_path}/printed"
    seq = small.start(script)
    (process,) = await small.processes(seq, 1)
    await small.run("sleep 0.3", disk_bytes=MIB)
    fill(disk / "other")
    await small.until(lambda: not (disk / "state/keeper/ballast").exists())
    fill(disk / "other")
    (tmp_path / "gate").touch()
    await small.until(lambda: not small.alive([process]))
    (disk / "other").unlink()
    ended = await small.exit_of(seq)
    assert (ended.exit_code, ended.error) == (0, None)
    assert small.output(seq).split()[1:] == [str(n) for n in range(1, 5001)]


async def test_a_keeper_starts_on_a_full_disk_frees_scratch_unasked_and_recovers(disk, small):
    ended = await small.run(write("scratch", 30))
    await small.link.close()
    (disk / "state/lock").touch()
    (disk / "state/cache-1").mkdir()
    (disk / "state/cache-1/input").write_bytes(bytes(9 * MIB))
    fill(disk / "other")
    make_room(disk / "state")
    assert free_bytes(disk) >= 39 * MIB
    fill(disk / "other")
    assert [kept.exited for kept in (await small.link.open()).attempts] == [ended]
    fill(disk / "other")
    refused = await small.run(["true"])
    assert (refused.exit_code, "the node's disk is full" in refused.error) == (125, True)
    (disk / "other").unlink()
    small.link.send([Forget([ended.seq, refused.seq])])
    assert (await small.run("echo again")).exit_code == 0
    assert sum(isinstance(notice, Exited) for notice in small.notices) == 3


@pytest.mark.parametrize("memory_bytes", [0, 2**30])
async def test_the_kernel_is_told_to_kill_a_tasks_processes_before_the_keeper(agent, memory_bytes):
    ended = await agent.run("cat /proc/self/oom_score_adj; :", memory_bytes=memory_bytes)
    assert agent.output(ended.seq) == f"{oom.TASK_SCORE}\n"
    own = Path("/proc/self/oom_score_adj").read_text()
    assert Path(f"/proc/{agent.keeper.pid}/oom_score_adj").read_text() == own


async def test_a_kill_by_the_kernel_for_want_of_memory_is_named(agent):
    group = Path("/sys/fs/cgroup/memory", f"bidwire-test-{os.getpid()}")
    try:
        group.mkdir()
    except OSError:
        pytest.skip("this process may not make a memory cgroup of version 1")
    try:
        # It stands for a machine with little memory, of which the keeper knows nothing.
        (group / "memory.limit_in_bytes").write_text(str(16 * MIB))
        (group / "memory.swappiness").write_text("0")
        hog = f"echo $$ > {group}/tasks; exec {sys.executable} -c 'x = b\"x\" * (64 << 20)'"
        ended = await agent.run(hog)
    finally:
        group.rmdir()
    assert (ended.exit_code, "the node ran out of memory" in ended.error) == (137, True)
