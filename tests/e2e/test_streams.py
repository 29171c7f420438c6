"""Input, terminals, commands, ports and files of running tasks."""

import contextlib
import hashlib
import os
import random
import signal
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import psutil
import pytest

import bidwire
from bidwire import ClusterError, InputError
from bidwire_node.streams.service import MAX_STREAMS
from tests.cluster import PATIENCE_S, until
from tests.e2e.errands import errands  # noqa: F401
from tests.e2e.scene import is_gone
from tests.e2e.terminals import ECHO_SERVER, Terminal, read_until

# More than a stream's window.
DATA = random.Random(0).randbytes(3_000_000)


@pytest.fixture(scope="module")
def site(errands):  # noqa: F811
    # A shell must not run the start-up files of whoever runs the tests.
    errands.cluster.env["HOME"] = str(errands.cluster.tmp)
    errands.add_node("a", "--cpu=64")
    with mock.patch("bidwire.client.stream_calls.START_S", PATIENCE_S):
        yield errands


@pytest.fixture(scope="module")
def server(site):
    job = site.client.submit({"command": [sys.executable, "-c", ECHO_SERVER], "workdir": site.cluster.work})
    return job, int(until(job.stdout))


@pytest.fixture(scope="module")
def people(site):
    if why := site.client.nodes()[0].cannot_confine:
        pytest.skip(why)
    logins = {name: site.cluster.login("client", name, name == "ops") for name in ("ada", "bo", "ops")}
    clients = {name: bidwire.Client(login, patience_s=PATIENCE_S) for name, login in logins.items()}
    yield clients
    for client in clients.values():
        client.close()


def output(stream, data=b""):
    result = stream.communicate(data)
    assert (result.exit_code, result.stderr) == (0, b"")
    return result.stdout.decode()


def open_files(process):
    found = set()
    for link in Path(f"/proc/{process.pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            found.add(os.readlink(link))
    return found


def test_run_passes_its_input_on_with_i_and_else_says_that_it_does_not(site):
    (file := site.cluster.work / "input").write_bytes(DATA)
    with file.open("rb") as data:
        ran = site.cluster.cli("run", "-i", "--", "sha256sum", stdin=data)
    assert ran.stdout.split()[0] == hashlib.sha256(DATA).hexdigest()
    assert "standard input" not in ran.stderr
    piped = site.cluster.popen("run", "--", "cat", stdin=subprocess.PIPE)
    stdout, stderr = piped.communicate("data")
    assert (stdout, "pass it on with -i" in stderr) == ("", True)


def test_a_task_need_not_read_all_of_its_input(site):
    job = site.client.submit(["head", "-c", "3"], stdin=True)
    job.attach().communicate(DATA)
    assert (site.end(job).exit_code, job.stdout()) == (0, DATA[:3])


def test_an_input_that_is_cut_short_fails_the_task_and_never_passes_for_the_whole(site):
    job = site.client.submit("cat; echo whole", stdin=True)
    with job.attach() as stream:
        stream.write(b"half\n")
        site.printed(job, "half")
        with pytest.raises(ClusterError, match="from another client"):
            job.attach()
    assert "its input was cut off" in site.end(job).error
    assert (job.status().state, job.stdout()) == ("failed", b"half\n")


def test_a_shell_has_the_size_and_ctrl_c_and_outlives_its_client(site):
    first = Terminal(site.cluster, "shell", "--name=mine")
    first.type("stty size; kept=yes\n")
    first.shows("30 100")
    assert "no client and no GPU use for 1h" in first.text
    first.resize(90, 20)
    first.type("until stty size | grep 20; do :; done; sh -c 'echo sleeps-$((1+1)); exec sleep 600'\n")
    first.shows("20 90")
    first.shows("sleeps-2")
    first.type("\x03")
    first.shows("^C")
    first.type("printf 'code %s\\033[?1049h\\033[6n' $?\n")
    first.shows("code 130")
    first.type("\x1c")
    assert "\x1b[?1049l" in first.end(128 + signal.SIGQUIT)

    second = Terminal(site.cluster, "attach", "mine")
    second.shows("code 130")
    assert "\x1b[6n" not in second.text
    with site.client.attach("mine") as third:
        assert "another client" in second.end(125)
        third.write(b"echo was-$kept; exit 3\n")
        read_until(third, b"was-yes")
        assert third.wait() == 3


def test_a_terminals_client_misses_nothing_however_soon_and_much_it_prints(site):
    quick = site.cluster.cli("run", "-t", "--", "sh", "-c", "test -t 1 && echo quick; exit 4", code=4)
    assert quick.stdout == "quick\n"
    job = site.client.submit(["seq", "100000"], tty=True)
    assert output(job.attach()).split() == [str(n) for n in range(1, 100_001)]


def test_an_idle_shell_is_warned_and_ended_with_no_wait_for_its_grace(site):
    job = site.client.shell(idle_timeout="1s", kill_grace="1h")
    attempt = site.end(job)
    assert (attempt.exit_code, "no client and no GPU use" in attempt.error) == (124, True)
    assert b"it ends in" in job.stdout()


def test_a_command_runs_as_the_task_does(site):
    (site.cluster.work / "code.txt").write_text("mine\n")
    job = site.client.submit(["sleep", "600"], upload=str(site.cluster.work / "code.txt"), env={"A": "b"})
    assert job.exec(["cat"], stdin=True).communicate(DATA).stdout == DATA
    script = "cat code.txt -; echo $A $BIDWIRE_JOB_ID; echo err >&2; exit 7"
    ran = site.cluster.popen("exec", job.id, "-i", "--", "sh", "-c", script, stdin=subprocess.PIPE)
    assert (*ran.communicate("given\n"), ran.returncode) == (f"mine\ngiven\nb {job.id}\n", "err\n", 7)
    assert output(job.exec("test -t 0 && cat", tty=True), b"typed\n").split() == ["typed"] * 2
    missing = job.exec(["no-such-program"]).communicate()
    assert (missing.exit_code, b"not on the task's PATH" in missing.stderr) == (127, True)
    assert job.stdout() == b""


def test_a_command_ends_with_its_client_or_with_its_task(site):
    job = site.client.submit(["sleep", "600"], kill_grace="1h")
    with job.exec("echo $$; exec sleep 600") as left:
        pid = int(left.read().data)
    until(lambda: is_gone(pid), "the hang-up")
    behind = int(output(job.exec("sleep 600 & echo $!")))
    shell = job.exec(["bash", "--norc"], tty=True)
    read_until(shell, b"bash")
    job.cancel()
    with pytest.raises(ClusterError, match="ended before the command did"):
        shell.wait()
    assert job.wait(PATIENCE_S).state == "cancelled"
    assert is_gone(behind)


def test_a_commands_input_that_is_cut_short_never_passes_for_the_whole(site):
    job = site.client.submit(["sleep", "600"])
    # The keeper is what hangs up, so the command must not see an end while that is slow.
    keeper = psutil.Process(int((site.state("a") / "keeper/lock").read_text()))
    agent, mark = keeper.parent(), site.cluster.work / "whole"
    with job.exec(f"echo $$; cat; : > {mark}", stdin=True) as stream:
        pid = int(stream.read().data)
        pipe = os.readlink(f"/proc/{pid}/fd/0")

        keeper.suspend()
    try:
        until(lambda: pipe not in open_files(agent), "the agent to let go")
    finally:
        keeper.resume()
    until(lambda: is_gone(pid), "the hang-up")
    assert not mark.exists()
    job.cancel()


def test_a_command_counts_against_the_tasks_memory(site):
    job = site.client.submit(["sleep", "600"], memory="50MiB")
    with job.exec([sys.executable, "-c", "import time; big = b'x' * 200_000_000; time.sleep(600)"]):
        assert "out of memory" in site.end(job).error


def test_a_port_is_served_on_loopback_alone_and_each_direction_ends_by_itself(site, server):
    job, port = server
    assert job.connect(port).communicate(DATA).stdout == DATA
    with job.forward(port) as forward:
        listening = [each.laddr for each in psutil.Process().net_connections() if each.status == "LISTEN"]
        assert [ip for ip, number in listening if number == forward.port] == ["127.0.0.1"]
        peers = [socket.create_connection(("127.0.0.1", forward.port), PATIENCE_S) for _ in range(3)]
        for number, peer in enumerate(peers):
            peer.sendall(b"%d" % number)
            peer.shutdown(socket.SHUT_WR)
        for number, peer in enumerate(peers):
            with peer, peer.makefile("rb") as answer:
                assert answer.read() == b"%d" % number
        with pytest.raises(InputError, match="choose another"):
            job.forward(port, forward.port)
    assert [e.detail for e in site.client.audit() if e.target == job.id] == [f"task 0 on a: port {port}"]
    proxy = site.cluster.popen("forward", job.id, port, "--stdio", stdin=subprocess.PIPE)
    assert (*proxy.communicate("hello"), proxy.returncode) == ("hello", "", 0)


def test_a_connection_that_is_cut_short_is_reset_at_the_tasks_end_too(server):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        stream = server[0].connect(listener.getsockname()[1])
        with listener.accept()[0] as peer:
            peer.settimeout(PATIENCE_S)
            stream.write(b"half")
            assert peer.recv(4) == b"half"
            stream.close()
            with pytest.raises(ConnectionResetError):
                peer.recv(1)


def test_a_forward_names_a_closed_port_and_ends_with_its_task(site):
    job = site.client.submit(["sleep", "600"])
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        forward = site.cluster.popen("forward", job.id, f"0:{closed.getsockname()[1]}")
        host, port = forward.stdout.readline().split()[0].split(":")
        with pytest.raises(ConnectionResetError), socket.create_connection((host, port), PATIENCE_S) as peer:
            peer.recv(1)
    job.cancel()
    said = forward.communicate(timeout=PATIENCE_S)[1]
    assert ("nothing listens on port" in said, "was cancelled" in said, forward.returncode) == (
        True,
        True,
        125,
    )


def test_files_and_folders_are_copied_whole_or_not_at_all(site, server, tmp_path):
    job, folder = server[0], site.cluster.work / "-odd name"
    (folder / "inner").mkdir(parents=True)
    (folder / "inner/model").write_bytes(DATA)
    (folder / "latest").symlink_to("inner/model")
    (folder / "out").symlink_to(tmp_path)
    os.mkfifo(folder / "pipe")
    with pytest.warns(match="left out 2"):
        copy = job.cp("-odd name", tmp_path)
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["-odd name", "inner", "latest", "model"]
    assert (copy / "latest").read_bytes() == DATA
    (old := tmp_path / "old").write_text("old")
    for path, why in ("absent", "no such file"), ("-odd name/pipe", "neither a file nor a folder"):
        with pytest.raises(ClusterError, match=why):
            job.cp(path, old)
    assert old.read_text() == "old"
    site.cluster.cli("cp", f"{job.id}:-odd name/latest", old)
    assert (old.read_bytes() == DATA, len(os.listdir(tmp_path))) == (True, 2)


@pytest.mark.parametrize("mode", [0o600, 0o700, 0o644, 0o755], ids=oct)
def test_a_copy_stays_private_and_a_program_stays_one(site, server, tmp_path, mode):
    (folder := site.cluster.work / f"mode-{mode}").mkdir()
    (folder / "file").touch()
    (folder / "file").chmod(mode)
    copies = server[0].cp(f"{folder.name}/file", tmp_path), server[0].cp(folder.name, tmp_path) / "file"
    (usual := tmp_path / "usual").touch(mode)
    assert [copy.stat().st_mode for copy in copies] == [usual.stat().st_mode] * 2


def test_only_the_owner_and_admins_get_in_and_it_is_audited(people):
    ada, bo, ops = people.values()
    ada.secret_set("KEY", "hers")
    job = ada.shell(secrets=["KEY"])
    job.share()
    for call, *arguments in (bo.exec, "id"), (bo.attach,), (bo.connect, 80), (bo.forward, 80), (bo.cp, "."):
        with pytest.raises(InputError, match="only its owner or an admin"):
            call(job.id, *arguments)
    assert [output(who.exec(job.id, "echo $KEY")) for who in (ada, ops)] == ["hers\n", "\n"]
    entries = [(e.by, e.detail) for e in ada.audit() if e.action == "exec"]
    assert entries == [(who, "task 0 on a: /bin/sh -c 'echo $KEY'") for who in ("ada", "ops")]


def test_a_colleagues_command_and_copy_are_confined_as_the_task_is(site, people, tmp_path):
    job, hidden = people["ada"].submit(["sleep", "600"]), site.state("a") / "lock"
    assert hidden.exists()
    script = f"test ! -e {hidden} && test $(id -u) != 0 && test -c $(tty) && cat /proc/[0-9]*/comm"
    assert "sleep" in output(job.exec(script, tty=True))
    with pytest.raises(ClusterError, match="hidden from the task"):
        job.cp(str(hidden), tmp_path)
    stays = job.exec("trap '' HUP; echo ready; exec sleep 600")
    stays.read()
    job.cancel()
    with pytest.raises(ClusterError, match="ended before the command did"):
        stays.wait()


@pytest.mark.slow
def test_too_many_streams_are_refused_and_the_node_goes_on(site, server):
    job, port = server
    streams = [job.connect(port) for _ in range(MAX_STREAMS)]
    with pytest.raises(ClusterError, match="limit of 128 streams"):
        job.connect(port)
    assert {stream.communicate(b"hello").stdout for stream in streams} == {b"hello"}
    agent = psutil.Process(site.cluster.nodes["a"].process.pid)
    before = agent.rlimit(psutil.RLIMIT_NOFILE)
    agent.rlimit(psutil.RLIMIT_NOFILE, (195, before[1]))
    with pytest.raises(ClusterError, match="ulimit -n"):
        job.exec("true")
    agent.rlimit(psutil.RLIMIT_NOFILE, before)
    assert output(job.exec("echo again")) == "again\n"


def test_streams_leave_no_descriptor_open(site, server):
    (job, port), keeper = server, psutil.Process(int((site.state("a") / "keeper/lock").read_text()))
    daemons = keeper, keeper.parent()
    before = [daemon.num_fds() for daemon in daemons]
    for _ in range(3):
        for stream in (
            job.exec("true", tty=True),
            job.exec("cat", stdin=True),
            job.exec(["no"]),
            job.connect(port),
        ):
            stream.communicate()
        shell = site.client.submit(["cat"], tty=True)
        shell.attach().close()
        shell.attach().communicate()
    until(lambda: all(daemon.num_fds() <= had for daemon, had in zip(daemons, before, strict=True)))


def test_a_stream_needs_one_running_task(site):
    job = site.client.submit(["sleep", "600"], count=2)
    assert output(job.exec("echo $BIDWIRE_TASK_INDEX", task=1)) == "1\n"
    for call, why in [
        (lambda: job.exec("id"), "choose one with --task"),
        (lambda: job.exec("id", task=2), "no task 2"),
        (lambda: job.exec("id", task=0, rank=1), "no rank 1"),
        (lambda: job.exec(["a\0b"], task=0), "no NUL"),
        (lambda: job.exec(["x" * 200_000], task=0), "above the limit"),
        (lambda: job.connect(65536, task=0), "from 1 to 65,535"),
        (job.attach, "was not started with a terminal"),
        (lambda: site.client.submit("cat", stdin=True, count=2), "cannot have several tasks"),
        (lambda: site.client.shell(retries=1), "cannot have retries"),
    ]:
        with pytest.raises(InputError, match=why):
            call()
    job.cancel()
    job.wait(PATIENCE_S)
    with pytest.raises(ClusterError, match="was cancelled"):
        job.exec("id", task=0)
