"""Agents and keepers that come and go."""

import asyncio
import os
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from bidwire_node.keeper.layout import Layout
from bidwire_node.keeper.ledger import Intent, Ledger, Started, read_ledger
from bidwire_node.keeper.link import log_path, stop_keeper
from bidwire_node.keeper.processes import tree
from bidwire_node.keeper.protocol import Forget, Identity
from bidwire_shared.errors import ClusterError

pytestmark = pytest.mark.anyio
linux = pytest.mark.skipif(sys.platform != "linux", reason="needs marks or /proc")

FAMILY = "echo $$; (setsid env -i sleep 60 >/dev/null 2>&1 & echo $!); exec sleep 60"
STORED = Path(__file__).with_name("ledger-v1")


async def test_a_task_and_its_exit_outlive_the_agent_and_then_the_keeper(agent, tmp_path):
    seq = agent.start(f"echo before; until [ -e {tmp_path}/go ]; do sleep 0.01; done; echo after; exit 5")
    await agent.link.close()
    keeper = agent.keeper
    (kept,) = (await agent.link.open()).attempts
    assert (kept.seq, kept.identity.job, kept.exited, agent.keeper) == (seq, "job", None, keeper)
    await agent.link.close()
    (tmp_path / "go").touch()
    await agent.until(lambda: not agent.alive([keeper]))
    (kept,) = (await agent.link.open()).attempts
    assert (kept.exited.exit_code, kept.stdout_bytes, agent.output(seq)) == (5, 13, "before\nafter\n")
    agent.link.send([Forget([seq])])
    await agent.link.close()
    assert (await agent.link.open()).attempts == []
    assert not agent.lost.is_set()


async def test_closing_an_idle_keeper_leaves_no_process(agent):
    keeper = agent.keeper
    await agent.link.close()
    assert not keeper.is_running()


async def test_attaching_while_the_keeper_exits_gets_a_keeper(agent, new_agent):
    for _ in range(3):
        agent, old = new_agent(), agent
        await asyncio.gather(old.link.close(), agent.link.open())
        assert (await agent.run(["true"], seq=id(agent))).exit_code == 0


async def test_agents_that_start_together_share_one_keeper(new_agent):
    agents = [new_agent() for _ in range(3)]
    await asyncio.gather(*(agent.link.open() for agent in agents))
    await agents[0].until(lambda: sum(agent.lost.is_set() for agent in agents) == 2)


async def test_a_new_agent_sees_the_old_ones_last_order(agent, new_agent):
    agent.keeper.suspend()
    seqs = [agent.start(["true"], env={"PADDING": "x" * 20_000}) for _ in range(5)]
    opening = asyncio.create_task(new_agent().link.open())
    await asyncio.sleep(0)
    agent.keeper.resume()
    assert [kept.seq for kept in (await opening).attempts] == seqs


async def test_a_long_state_path_works_and_is_private(new_agent, tmp_path):
    agent = new_agent(tmp_path / ("long name " * 20))
    await agent.link.open()
    agent.start(["sleep", "60"])
    await agent.link.close()
    assert len((await agent.link.open()).attempts) == 1
    assert stat.S_IMODE((agent.state_dir / "keeper").stat().st_mode) == 0o700


@linux
@pytest.mark.parametrize("memory_bytes", [0, 1 << 30])
async def test_a_dead_keepers_attempt_is_killed_lost_and_never_run_again(agent, memory_bytes):
    seq = agent.start(FAMILY, memory_bytes=memory_bytes)
    family, output = await agent.processes(seq, 2), agent.output(seq)
    cgroup = read_ledger(Layout(agent.state_dir).ledger)[seq].intent.cgroup
    agent.keeper.kill()
    await agent.lost.wait()
    (kept,) = (await agent.link.open()).attempts
    assert (kept.exited.how, kept.exited.exit_code, kept.stdout_bytes) == ("lost", None, len(output))
    assert agent.alive(family) == []
    assert not (cgroup and Path(cgroup).exists())
    agent.start(FAMILY, seq=seq)
    await agent.run(["true"])
    assert (agent.keeper.children(), agent.output(seq)) == ([], output)


@pytest.mark.parametrize("same_process", [True, False])
async def test_a_recorded_pid_is_killed_only_if_it_is_the_same_process(new_agent, same_process):
    agent = new_agent()
    layout = Layout(agent.state_dir)
    layout.create()
    with subprocess.Popen(["sleep", "60"], start_new_session=True) as process:
        ledger = Ledger(layout.ledger)
        ledger.intend(Intent(1, Identity("job", 0, 1), 0.0, tree.first_mark()), 0)
        ledger.note(Started(1, process.pid, tree.birth_of(process.pid if same_process else os.getpid())))
        await agent.link.open()
        assert (process.poll() is not None) == same_process
        process.kill()


@linux
@pytest.mark.parametrize("state", ["running", "paused", "dead"])
async def test_stop_keeper_ends_everything(agent, state):
    seq = agent.start("trap '' TERM; " + FAMILY)
    everything = [*await agent.processes(seq, 2), agent.keeper]
    {"running": agent.keeper.resume, "paused": agent.keeper.suspend, "dead": agent.keeper.kill}[state]()
    stop_keeper(agent.state_dir)
    assert agent.alive(everything) == []
    assert [kept.exited.how for kept in (await agent.link.open()).attempts] == ["lost"]


def test_stop_keeper_without_a_keeper_makes_nothing(tmp_path):
    stop_keeper(tmp_path / "absent")
    assert not list(tmp_path.iterdir())


async def test_a_new_keeper_sweeps_only_what_no_attempt_owns(agent):
    await agent.run("echo kept | tee file")
    await agent.link.close()
    (agent.state_dir / "work/99/deep").mkdir(parents=True)
    log_path(agent.state_dir, 99, "stdout").touch()
    await agent.link.open()
    await agent.link.close()
    left = {str(path.relative_to(agent.state_dir)) for path in agent.state_dir.glob("*/*/*")}
    assert left == {"work/1/file", "keeper/logs/1.stdout"}


async def test_the_stored_format_is_still_read(new_agent):
    agent = new_agent()
    (agent.state_dir / "keeper").mkdir(parents=True)
    shutil.copy(STORED, agent.state_dir / "keeper/ledger")
    attempts = (await agent.link.open()).attempts
    assert [(a.seq, a.exited.how, a.exited.exit_code) for a in attempts] == [
        (2, "exited", 3),
        (3, "lost", None),
    ]


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (b"ledger 1", b"ledger 2", "upgrade Bidwire"),
        (b"train", b"trAin", "damaged"),
        (b"bid", b"", "damaged"),
    ],
)
async def test_a_newer_or_damaged_ledger_is_refused_and_untouched(new_agent, old, new, words):
    agent, content = new_agent(), STORED.read_bytes().replace(old, new, 1)
    (agent.state_dir / "work/2").mkdir(parents=True)
    (agent.state_dir / "keeper").mkdir()
    (agent.state_dir / "keeper/ledger").write_bytes(content)
    with pytest.raises(ClusterError, match=words):
        await agent.link.open()
    assert (agent.state_dir / "keeper/ledger").read_bytes() == content
    assert (agent.state_dir / "work/2").exists()


async def test_an_unusable_state_folder_is_a_clear_error(new_agent, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ClusterError, match="Cannot start a keeper"):
        await new_agent(tmp_path / "file").link.open()


@linux
async def test_an_idle_keeper_never_wakes(agent):
    agent.link.send([Forget([(await agent.run(["true"])).seq])])
    keeper = agent.keeper
    # epoll_wait's fourth argument is its timeout, and -1 is none.
    call = Path(f"/proc/{keeper.pid}/syscall")
    try:
        call.read_text()
    except OSError:
        pytest.skip("this process may not see another's system call")
    await agent.until(lambda: "".join(call.read_text().split()[4:5]).endswith("ffffffff"))
    assert keeper.num_threads() == 1
