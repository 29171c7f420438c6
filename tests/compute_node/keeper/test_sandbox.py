"""All that the keeper does for a task, it does for one in a sandbox."""

import os
import signal
import subprocess
import sys

import psutil
import pytest
from msgspec.structs import replace

from bidwire_node.engines.confinement import confined_view
from bidwire_node.keeper.protocol import Confinement, Forget, Kill, Probe, Running
from bidwire_node.settings import NodeSettings
from tests.cluster import find

pytestmark = pytest.mark.anyio
USER = "nobody" if os.geteuid() == 0 else None
MIB = 2**20


def confinement(agent, owner="ada", **settings):
    view = confined_view(NodeSettings(name="n", state_dir=agent.state_dir, **settings))
    return Confinement(f"{agent.state_dir}/homes/{owner}", view, USER)


def confined(agent, owner="ada", **settings):
    """The fields of an order."""
    made = confinement(agent, owner, **settings)
    env = {"PATH": os.defpath, "HOME": made.home, "TMPDIR": "/tmp"}
    return {"confinement": made, "user": USER, "env": env}


def named(agent, *words):
    """The keeper's descendants with this command line."""
    found = []
    for process in agent.keeper.children(recursive=True):
        try:
            found += [process] if process.cmdline() == list(words) else []
        except psutil.Error:
            continue
    return found


@pytest.fixture
async def agent(agent):
    if trouble := await agent.link.probe(Probe(confinement(agent, "probe"))):
        assert "cannot make namespaces" in trouble or "only Linux" in trouble
        pytest.skip(trouble)
    return agent


@pytest.fixture
def opened(tmp_path):
    (folder := tmp_path / "opened").mkdir()
    folder.chmod(0o777)
    return folder


async def test_the_probe_notices_a_view_that_shows_the_nodes_state(agent):
    made = confinement(agent, "probe")
    state = str(agent.state_dir)
    agent.state_dir.chmod(0o711)
    hidden = tuple(path for path in made.view.hidden if path != state)
    leaky = replace(made, view=replace(made.view, open=(state,), hidden=hidden))
    assert "could see a file in the node's state folder" in await agent.link.probe(Probe(leaky))
    assert os.listdir(f"{state}/homes") == []


async def test_exits_signals_and_failures_to_start_are_reported_as_ever(agent):
    for command in (
        "echo out >/dev/stdout; echo err >/dev/stderr; exit 3",
        "kill -SEGV $$",
        ["no-such-program"],
        ["/bin/sh", "-c", "no-such-program"],
        ["/etc/passwd"],
        ["/no/such/file"],
    ):
        plain, inside = await agent.run(command), await agent.run(command, **confined(agent))
        assert plain.exit_code and (inside.exit_code, inside.error) == (plain.exit_code, plain.error)
        assert (inside.stdout_bytes, inside.stderr_bytes) == (plain.stdout_bytes, plain.stderr_bytes)


async def test_a_task_has_no_privileges_and_no_descriptor_but_its_own(agent):
    script = "cd /proc/$$; grep -E '^(Uid|CapEff|CapPrm|NoNewPrivs)' status; cat oom_score_adj; ls fd"
    ended = await agent.run(script, **confined(agent))
    words = agent.output(ended.seq).split()
    assert "0" not in words[1:5]
    assert words[5:] == ["CapPrm:", "0" * 16, "CapEff:", "0" * 16, "NoNewPrivs:", "1", "1000", "0", "1", "2"]


async def test_what_a_task_leaves_behind_is_ended_and_its_neighbours_orphan_is_not(agent):
    neighbour = agent.start("(setsid sleep 601 &); exec sleep 602", **confined(agent))
    spared = await agent.until(lambda: named(agent, "sleep", "601"))
    seq = agent.start("(setsid env -i sleep 603 &); exec sleep 604", **confined(agent))
    left = await agent.until(lambda: named(agent, "sleep", "603"))
    (await agent.until(lambda: named(agent, "sleep", "604")))[0].terminate()
    assert (await agent.exit_of(seq)).exit_code == 128 + signal.SIGTERM
    assert not agent.alive(left) and agent.alive(spared)
    agent.link.send([Kill(neighbour)])
    assert (await agent.exit_of(neighbour)).how == "stopped"
    assert not agent.alive(spared)


async def test_a_stop_lets_the_trainer_save_and_starts_no_next_line(agent):
    trainer = (
        "import signal, sys, time; signal.signal(signal.SIGUSR1, lambda *_: sys.exit(print('saved')));"
        " print('up', flush=True); time.sleep(600)"
    )
    script = f'{sys.executable} -c "{trainer}" | cat; echo next'
    seq = agent.start(script, stop_signal="USR1", **confined(agent))
    await agent.until(lambda: agent.output(seq))
    agent.link.send([Kill(seq)])
    assert (await agent.exit_of(seq)).how == "stopped"
    assert agent.output(seq) == "up\nsaved\n"


@pytest.mark.parametrize("cgroups", ["on", "off"])
async def test_a_memory_limit_holds(agent, new_agent, tmp_path, monkeypatch, cgroups):
    monkeypatch.setenv("BIDWIRE_NODE_CGROUPS", cgroups)
    agent = new_agent(tmp_path / "other")
    await agent.link.open()
    hog = [sys.executable, "-c", f"import time; x = b'x' * {96 * MIB}; time.sleep(600)"]
    ended = await agent.run(hog, memory_bytes=48 * MIB, **confined(agent))
    assert ended.exit_code == 137 and "out of memory" in ended.error
    assert (await agent.run("true", memory_bytes=48 * MIB, **confined(agent))).exit_code == 0


@pytest.mark.parametrize("folder", [".", "$TMPDIR", "/tmp", "/var/tmp", "$HOME"])
async def test_a_disk_limit_counts_each_of_the_tasks_folders(agent, folder):
    script = f"head -c {4 * MIB} /dev/zero >{folder}/big"
    ended = await agent.run(script, disk_bytes=MIB, **confined(agent))
    assert ended.exit_code == 137 and "out of disk" in ended.error


async def test_only_the_home_outlasts_a_sandbox(agent, new_agent):
    ended = await agent.run("echo kept >~/file; touch file /tmp/file /var/tmp/file", **confined(agent))
    assert ended.exit_code == 0
    agent.link.send([Forget([ended.seq])])
    processes = agent.keeper.children(recursive=True)
    await agent.link.close()
    await agent.until(lambda: not agent.alive(processes))
    assert [str(path.relative_to(agent.state_dir)) for path in find(agent.state_dir, "file")] == [
        "homes/ada/file"
    ]
    await agent.link.open()
    assert agent.output((await agent.run("cat ~/file", **confined(agent))).seq) == "kept\n"


async def test_a_task_outlives_its_agent_but_not_its_keeper(agent, new_agent):
    seq = agent.start("(setsid sleep 605 &); exec sleep 606", **confined(agent))
    processes = await agent.until(lambda: named(agent, "sleep", "605"))
    await agent.link.close()
    assert [(kept.seq, kept.exited) for kept in (await agent.link.open()).attempts] == [(seq, None)]
    processes += agent.keeper.children(recursive=True)
    agent.keeper.kill()
    await agent.lost.wait()
    assert [kept.exited.how for kept in (await agent.link.open()).attempts] == ["lost"]
    await agent.until(lambda: not agent.alive(processes) and not os.listdir(agent.state_dir / "sandboxes"))


async def test_a_killed_sandbox_loses_its_tasks_and_is_made_again(agent):
    seq = agent.start(["sleep", "607"], **confined(agent))
    await agent.notice(Running, seq)
    [task] = named(agent, "sleep", "607")
    task.parent().kill()
    assert (await agent.exit_of(seq)).how == "lost"
    assert not agent.alive([task])
    assert (await agent.run("true", **confined(agent))).exit_code == 0


async def test_a_task_cannot_end_its_sandbox(agent):
    script = "kill -KILL 1; kill -TERM 1; kill -STOP 1; echo alive"
    assert agent.output((await agent.run(script, **confined(agent))).seq) == "alive\n"
    assert (await agent.run("true", **confined(agent))).exit_code == 0


async def test_a_workdir_must_be_one_that_the_task_sees(agent, opened):
    fields = confined(agent, shared_paths=(opened,))
    assert (await agent.run("touch made", cwd=str(opened), **fields)).exit_code == 0
    assert (opened / "made").exists()
    for hidden in agent.state_dir, "/tmp":
        ended = await agent.run("true", cwd=str(hidden), **fields)
        assert ended.exit_code == 126 and "--shared-path" in ended.error


async def test_what_is_hidden_in_an_open_folder_cannot_be_read_or_moved(agent, opened, tmp_path):
    (folder := opened / "a" / "b").mkdir(parents=True)
    (token := folder / "node.token").write_text("decoy")
    for path in folder, folder.parent, token:
        path.chmod(0o777)
    (link := tmp_path / "link").symlink_to(opened)
    fields = confined(agent, allow_paths=(link,), private_paths=(token,))
    tries = "cat a/b/node.token", "echo x >a/b/node.token", "rm a/b/node.token", "mv a/b a/c", "mv a c"
    script = "".join(f"({each}) && echo done; " for each in tries)
    ended = await agent.run(f"cd {link} && touch a/b/new && echo new; {script}", **fields)
    assert agent.output(ended.seq) == "new\n" and token.read_text() == "decoy"


@pytest.mark.skipif(os.geteuid() != 0, reason="only root may mount")
async def test_a_later_mount_appears_only_in_an_open_folder(agent, new_agent, tmp_path, monkeypatch):
    # The keeper gets a mount namespace of the test's own, in which mounts spread as under systemd.
    (disk := tmp_path / "disk").mkdir()
    prepare = (
        f"mount -t tmpfs --make-shared none {disk} && (cd {disk} && mkdir -p open/late system/early"
        ' system/late system/cover/private && mount -t tmpfs none system/early) && exec "$@"'
    )
    python = tmp_path / "python"
    python.write_text(f"#!/bin/sh\nexec unshare --mount sh -c '{prepare}' sh {sys.executable} \"$@\"\n")
    python.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(python))
    agent = new_agent(tmp_path / "other")
    await agent.link.open()
    fields = confined(agent, shared_paths=(disk / "open",), private_paths=(disk / "system/cover/private",))
    view = fields["confinement"].view
    view = replace(view, read_only=(*view.read_only, f"{disk}/system"))
    fields["confinement"] = replace(fields["confinement"], view=view)
    seq = agent.start(
        f"cd {disk}; until test -e open/late/ready; do sleep 0.01; done; cat system/cover/private/decoy;"
        " for each in system/early system/late open/late; do touch $each/new && echo $each; done",
        **fields,
    )
    await agent.notice(Running, seq)
    later = (
        f"cd {disk}; for each in system/late system/cover open/late; do mount -t tmpfs none $each; done;"
        " mkdir system/cover/private; echo decoy >system/cover/private/decoy; touch open/late/ready"
    )
    subprocess.run(["nsenter", f"--target={agent.keeper.pid}", "--mount", "sh", "-ec", later], check=True)
    await agent.exit_of(seq)
    assert agent.output(seq) == "open/late\n"


async def test_a_sandbox_that_cannot_be_made_runs_nothing_and_leaves_nothing(agent, opened, tmp_path):
    fields = confined(agent, shared_paths=(opened,))
    opened.rmdir()
    opened.symlink_to(agent.state_dir)
    assert "a link has taken its place" in await agent.link.probe(Probe(fields["confinement"]))
    ended = await agent.run("echo ran", **fields)
    assert (ended.exit_code, ended.stdout_bytes, ended.started_at) == (125, 0, None)
    assert os.listdir(agent.state_dir / "sandboxes") == []


async def test_where_namespaces_are_forbidden_the_fix_is_named(agent, new_agent, tmp_path, monkeypatch):
    # The limit is that of a user namespace of the test's own.
    forbid = 'echo 0 >/proc/sys/user/max_user_namespaces; exec setpriv --ambient-caps=-all "$@"'
    unshare = "unshare --map-user=1000 --map-group=1000 --keep-caps"
    python = tmp_path / "python"
    python.write_text(f"#!/bin/sh\nexec {unshare} sh -c '{forbid}' sh {sys.executable} \"$@\"\n")
    python.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(python))
    agent = new_agent(tmp_path / "other")
    await agent.link.open()
    made = replace(confinement(agent), user=None)
    trouble = await agent.link.probe(Probe(made))
    assert "max_*_namespaces" in trouble and "Run the node as root" in trouble
    ended = await agent.run("echo ran", confinement=made)
    assert (ended.exit_code, ended.stdout_bytes) == (125, 0)
