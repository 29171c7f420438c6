"""Ending whole process trees, memory limits and full disks."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from bidwire_node.keeper.processes import memory
from bidwire_node.keeper.processes.own_cgroups import own_cgroups
from bidwire_node.keeper.protocol import Forget, Kill

pytestmark = [pytest.mark.anyio, pytest.mark.skipif(sys.platform != "linux", reason="needs a subreaper")]

# Prints the pids of a plain child, and of a daemon with no session, variable or descriptor of ours.
FAMILY = "sleep 60 & echo $!; (setsid env -i sleep 60 >/dev/null 2>&1 & echo $!); "
HOG = f"{sys.executable} -c 'import time; x = b\"x\" * (300 << 20); time.sleep(60)'"


@pytest.mark.parametrize("ending", ["exit", "kill", "timeout"])
async def test_the_whole_tree_ends_and_no_other(agent, tmp_path, ending):
    bystanders = await agent.processes(agent.start(FAMILY + "wait"), 2)
    command = FAMILY + f"until [ -e {tmp_path}/go ]; do sleep 0.01; done"
    seq = agent.start(command, timeout_s=1.0 if ending == "timeout" else None, kill_grace_s=600.0)
    await agent.until(lambda: agent.output(seq).count("\n") == 2)
    if ending == "exit":
        (tmp_path / "go").touch()
    elif ending == "kill":
        agent.link.send([Kill(seq)])
    ended = await agent.exit_of(seq)
    expected = {"exit": ("exited", 0), "kill": ("stopped", 143), "timeout": ("exited", 124)}
    assert (ended.how, ended.exit_code) == expected[ending]
    assert [pid for pid in agent.output(seq).split() if Path("/proc", pid).exists()] == []
    assert agent.alive(bystanders) == bystanders


async def test_a_task_that_ends_at_once_leaves_nothing(agent):
    await agent.run(FAMILY)
    assert [pid for pid in agent.output(1).split() if Path("/proc", pid).exists()] == []


async def test_a_killed_task_may_clean_up(agent):
    seq = agent.start("trap 'echo saved; exit 0' TERM; echo $$; while :; do sleep 0.01; done")
    (shell,) = await agent.processes(seq, 1)
    shell.suspend()
    agent.link.send([Kill(seq)])
    ended = await agent.exit_of(seq)
    assert (ended.how, ended.exit_code) == ("stopped", 0)
    assert agent.output(seq).endswith("saved\n")


async def test_sigkill_follows_the_grace(agent):
    seq = agent.start("trap '' TERM; " + FAMILY + "while :; do (setsid sleep 60 &); done", kill_grace_s=0.05)
    await agent.processes(seq, 2)
    agent.link.send([Kill(seq)])
    assert (await agent.exit_of(seq)).exit_code == 137
    assert agent.keeper.children() == []


async def test_an_orphan_that_hides_its_mark_dies_once_the_node_is_idle(agent):
    hide = "import os, resource, time; resource.setrlimit(10, (5, 5)); os.setsid()"
    hide += "; print(os.getpid(), flush=True); time.sleep(60)"
    seq = agent.start(f"{sys.executable} -c '{hide}' & exec sleep 60", kill_grace_s=0.0)
    hidden = await agent.processes(seq, 1)
    hidden[0].parent().kill()
    await agent.until(lambda: not agent.alive(hidden))


@pytest.fixture(params=["cgroup", "watching"])
async def limited(request, new_agent, monkeypatch):
    monkeypatch.setenv("BIDWIRE_NODE_CGROUPS", "off" if request.param == "watching" else "")
    agent = new_agent()
    await agent.link.open()
    await agent.run(["cat", "/proc/self/cgroup"], memory_bytes=1 << 30)
    in_cgroup = "/bidwire-" in agent.output(1)
    if request.param == "cgroup" and not in_cgroup:
        pytest.skip("this process may not make cgroups")
    assert in_cgroup == (request.param == "cgroup")
    return agent


@pytest.mark.parametrize("command", [f"exec {HOG}", f"(setsid {HOG} &); sleep 60"], ids=["main", "daemon"])
async def test_a_task_over_its_memory_limit_fails_and_says_so(limited, command):
    ended = await limited.run(command, memory_bytes=64 << 20)
    assert ended.exit_code == 137
    assert "out of memory" in ended.error
    assert "64MiB" in ended.error.replace(" ", "")


async def test_memory_that_forked_workers_share_counts_once(limited):
    script = "import os, time; x = b'x' * (60 << 20); os.fork(); os.fork(); time.sleep(0.6)"
    assert (await limited.run([sys.executable, "-c", script], memory_bytes=150 << 20)).exit_code == 0


async def test_a_limit_too_small_to_start_in_is_out_of_memory(limited):
    assert "out of memory" in (await limited.run(["sleep", "60"], memory_bytes=4096)).error


def test_the_own_cgroup_is_found_in_either_version(tmp_path):
    def find(memberships, mounts):
        (tmp_path / "cgroup").write_text(memberships)
        (tmp_path / "mountinfo").write_text(mounts)
        return next(iter(own_cgroups("memory", tmp_path)), None)

    v1 = "40 36 0:36 /docker/a /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n"
    v2 = "46 36 0:42 / /sys/fs/cgroup rw shared:9 - cgroup2 cgroup2 rw\n"
    assert find("4:memory:/docker/a/b\n0::/\n", v2 + v1) == Path("/sys/fs/cgroup/memory/b")
    assert find("0::/a.slice/b\n", v2) == Path("/sys/fs/cgroup/a.slice/b")
    assert find("0::/../outside\n", v2) is None
    assert find("0::/\n", "") is None


def imitate_v2(folder):
    folder.mkdir()
    for name, text in ("controllers", "cpu memory"), ("subtree_control", ""), ("procs", "42\n"):
        (folder / f"cgroup.{name}").write_text(text)
    return folder


def test_v2_moves_the_daemons_to_a_leaf_but_not_behind_systemds_back(tmp_path):
    container, unit = imitate_v2(tmp_path / "container"), imitate_v2(tmp_path / "node.service")
    assert memory.claim_cgroup(container) == container
    assert (container / memory.DAEMONS_LEAF / "cgroup.procs").read_text() == "42"
    assert memory.claim_cgroup(unit) is None
    assert memory.claim_cgroup(unit / memory.DAEMONS_LEAF) is None
    own_scope = imitate_v2(tmp_path / "bidwire-keeper-1.scope")
    assert memory.claim_cgroup(own_scope) == own_scope
    assert (own_scope / "cgroup.subtree_control").read_text() == "+memory"


def test_v2_limits_and_reports(tmp_path):
    (tmp_path / "memory.max").touch()
    assert memory.limit_cgroup(tmp_path, 4096) == f"{tmp_path}/cgroup.procs"
    assert (tmp_path / "memory.max").read_text() == "4096"
    for kills in 0, 1:
        (tmp_path / "memory.events").write_text(f"max 7\noom_kill {kills}\n")
        assert memory.cgroup_ran_out(str(tmp_path)) == bool(kills)
        (tmp_path / "memory.events").write_text(f"oom {kills}\noom_kill 1\n")
        assert memory.cgroup_met_limit(str(tmp_path)) == bool(kills)


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=1m,nr_inodes=64", "tmpfs", disk]
    if os.geteuid() != 0 or subprocess.run(mount, capture_output=True, check=False).returncode:
        pytest.skip("this process may not mount a tmpfs")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


async def test_a_file_system_left_mounted_in_a_work_folder_is_spared(small_disk, agent):
    (small_disk / "precious").touch()
    await agent.run(["sh", "-c", 'mkdir data && /bin/mount --bind "$0" data', str(small_disk)])
    agent.link.send([Forget([1])])
    await agent.link.close()
    (mounted,) = agent.state_dir.glob("keeper/trash/*/data")
    subprocess.run(["umount", mounted], check=True)
    assert (small_disk / "precious").exists()


async def test_the_path_for_other_systems_ends_a_session_and_its_descendants(
    new_agent, tmp_path, monkeypatch
):
    patch = "from bidwire_node.keeper.processes import tree; tree.LINUX = tree._LISTS_CHILDREN = False"
    (tmp_path / "sitecustomize.py").write_text(patch)
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{Path(memory.__file__).parents[2]}")
    agent = new_agent()
    await agent.link.open()
    seq = agent.start("(sleep 60 & echo $!); setsid sleep 60 & echo $!; wait")
    family = await agent.processes(seq, 2)
    assert family[0].ppid() != agent.keeper.pid
    agent.link.send([Kill(seq)])
    assert (await agent.exit_of(seq)).how == "stopped"
    await agent.until(lambda: not agent.alive(family))
    assert (await agent.run("sleep 60 & exit 4")).exit_code == 4
