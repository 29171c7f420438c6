"""How a task starts, what it sees, and how its end and output are reported."""

import os
import pwd
import resource
import sys
from pathlib import Path

import pytest

from bidwire_node.keeper.link import log_path
from bidwire_node.keeper.protocol import Forget, LogGrew, Running

pytestmark = pytest.mark.anyio
linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc or sets another process's limits")
# A memory limit takes the other way of starting a process, where cgroups are allowed.
both_ways = pytest.mark.parametrize("way", [{}, {"memory_bytes": 1 << 30}], ids=["plain", "limited"])


@both_ways
async def test_reports_the_exit_code_and_both_streams(agent, way):
    ended = await agent.run("cat; echo out; echo error >&2; exit 3", **way)
    assert (ended.how, ended.exit_code, ended.error) == ("exited", 3, None)
    assert (ended.stdout_bytes, ended.stderr_bytes) == (4, 6)
    assert (agent.output(1), agent.output(1, "stderr")) == ("out\n", "error\n")
    assert ended.started_at <= ended.at


async def test_a_silent_task_costs_no_file(agent):
    assert (await agent.run(["true"])).exit_code == 0
    assert not list(log_path(agent.state_dir, 1, "stdout").parent.iterdir())


async def test_a_signal_is_named(agent):
    ended = await agent.run("kill -SEGV $$")
    assert ended.exit_code == 139
    assert "signal 11" in ended.error


@linux
@both_ways
async def test_a_task_inherits_no_variable_descriptor_or_ignored_signal(agent, way):
    await agent.run(["/usr/bin/env"], env={"ONLY": "this ü"}, **way)
    assert agent.output(1) == "ONLY=this ü\n"
    await agent.run("ls /proc/$$/fd; true", **way)
    assert agent.output(2).split() == ["0", "1", "2"]
    await agent.run(["grep", "-E", "SigIgn|SigBlk", "/proc/self/status"], **way)
    # glibc keeps signals 32 and 33 for itself.
    assert [int(mask, 16) % 2**31 for mask in agent.output(3).split()[1::2]] == [0, 0]


@both_ways
async def test_the_command_is_found_on_the_tasks_path_from_its_folder(agent, tmp_path, way):
    for folder, mode in ("shadow", 0o644), ("bin", 0o755):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "tool").write_text("#!/bin/sh\npwd -P\n")
        (tmp_path / folder / "tool").chmod(mode)
    await agent.run(["tool"], env={"PATH": "/nowhere:shadow:bin"}, cwd=str(tmp_path), **way)
    assert agent.output(1) == f"{tmp_path.resolve()}\n"


@both_ways
async def test_a_task_that_cannot_start_says_why(agent, tmp_path, way):
    for name, text, mode in ("plain", "", 0o644), ("crlf", "#!/bin/sh\r\n", 0o755), ("odd", "\0", 0o755):
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(mode)
    for argv, fields, code, words in [
        (["no-such-tool"], {}, 127, "command not found: 'no-such-tool'"),
        (["./absent"], {}, 127, "does not exist"),
        (["/bin/sh", "-c", "A=1 no-such-tool --lr $A > log\n"], {}, 127, "command not found: 'no-such-tool'"),
        (["/bin/sh", "-c", "./absent"], {}, 127, "does not exist"),
        ([], {}, 127, "empty"),
        (["./crlf"], {}, 127, "CRLF"),
        (["./plain"], {}, 126, "Permission denied"),
        (["./odd"], {}, 126, "format"),
        (["echo", "a\0b"], {}, 126, "null"),
        (["a\0b"], {}, 126, "null"),
        (["true"], {"env": {"A=B": "c"}}, 126, "environment"),
        (["true"], {"cwd": "/no/such/folder"}, 126, "/no/such/folder"),
        (["true"], {"user": "no-such-user"}, 125, "no-such-user"),
    ]:
        ended = await agent.run(argv, **({"cwd": str(tmp_path)} | way | fields))
        assert (ended.exit_code, words in ended.error) == (code, True), ended


@both_ways
async def test_a_shell_starts_unless_its_only_command_is_missing(agent, way):
    for script in "exit 0", "umask", "no-such-tool || true", "no-such-tool\ntrue", "PATH=/bin:/usr/bin ls":
        ended = await agent.run(["/bin/sh", "-c", script], **(way | {"env": {"PATH": "/nowhere"}}))
        assert (ended.exit_code, ended.error) == (0, None), script


async def test_a_repeated_order_runs_once(agent, tmp_path):
    for _ in range(2):
        await agent.run(f"echo ran >> {tmp_path}/runs", seq=7)
    await agent.run(["true"])
    assert (tmp_path / "runs").read_text() == "ran\n"


async def test_output_is_announced_while_the_task_runs(agent):
    seq = agent.start("echo early; exec sleep 60", timeout_s=10**10)
    await agent.notice(Running, seq)
    assert (await agent.notice(LogGrew, seq)).stdout_bytes == 6


async def test_every_fresh_folder_is_empty_and_goes_when_forgotten(agent):
    for litter in "true", "touch file", "chmod 777 .", "mkdir -p a/b; chmod 0 a/b a", 'rmdir "$PWD"', "true":
        ended = await agent.run(f"ls -A; ls -ld . | cut -c-10; {litter}")
        assert (ended.exit_code, agent.output(ended.seq)) == (0, "drwx------\n")
        agent.link.send([Forget([ended.seq])])
    await agent.link.close()
    for folder in "work", "keeper/trash", "keeper/logs":
        assert not list((agent.state_dir / folder).iterdir())


async def test_output_up_to_the_limit_is_whole(agent):
    await agent.run("printf %01000d 0", max_log_bytes=1000)
    assert agent.output(1) == "0" * 1000


async def test_long_output_keeps_its_head_and_tail_and_says_so_at_once(agent, tmp_path):
    seq = agent.start(f"seq 100000; until [ -e {tmp_path}/go ]; do sleep 0.01; done", max_log_bytes=1000)
    await agent.until(lambda: "truncated" in agent.output(seq))
    early = agent.output(seq)
    (tmp_path / "go").touch()
    ended = await agent.exit_of(seq)
    whole, kept = "".join(f"{n}\n" for n in range(1, 100001)), agent.output(seq)
    assert early.startswith(whole[:1000])
    assert kept.startswith(early)
    assert kept.endswith(f"[bidwire: {len(whole) - 1250} bytes left out]\n{whole[-250:]}")
    assert ended.stdout_bytes == len(kept)


async def test_an_endless_flood_neither_starves_others_nor_grows_memory(agent):
    flood = agent.start(["cat", "/dev/zero"], max_log_bytes=8 << 20)
    assert (await agent.run("head -c 200000000 /dev/zero")).exit_code == 0
    assert (await agent.run(["true"])).exit_code == 0
    assert agent.keeper.memory_info().rss < 100 << 20
    assert log_path(agent.state_dir, flood, "stdout").stat().st_size < 9 << 20


@linux
async def test_more_tasks_run_than_the_usual_file_limit_allows(new_agent):
    agent, limit = new_agent(), resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, limit[1]))
    try:
        await agent.link.open()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limit)
    for seq in [agent.start("echo a; echo b >&2; exec sleep 60") for _ in range(50)]:
        await agent.until(lambda seq=seq: agent.output(seq, "stderr"))


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can change user")
async def test_another_user_can_use_its_folder_but_not_the_keepers(agent, tmp_path):
    tmp_path.chmod(0o700)
    command = f'id -u > /dev/stdout; pwd; touch "$PWD/file" && ! ls {agent.state_dir}/keeper'
    ended = await agent.run(command, user="nobody")
    uid, folder = agent.output(1).split()
    assert (ended.exit_code, int(uid)) == (0, pwd.getpwnam("nobody").pw_uid)
    agent.link.send([Forget([1])])
    await agent.link.close()
    assert not Path(folder).exists()
