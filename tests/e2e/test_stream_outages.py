"""What becomes of streams when a part of the cluster restarts, is lost, or is of the last release."""

import hashlib
import os
import random
import signal
import subprocess

import pytest

from tests.cluster import PATIENCE_S, until
from tests.e2e.scene import Held, finish, start
from tests.e2e.terminals import Terminal
from tests.last_release import old_code

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _own_home(cluster):
    """A shell must not run the start-up files of whoever runs the tests."""
    cluster.env["HOME"] = str(cluster.tmp)


def test_an_input_arrives_whole_through_restarts_of_the_requester_and_of_nats(cluster):
    start(cluster, a="")
    parts = [random.Random(seed).randbytes(5_000_000) for seed in range(3)]
    run = cluster.popen("run", "-i", "--", "sha256sum", stdin=subprocess.PIPE, text=False)
    run.stdin.write(parts[0])
    cluster.requester.restart()
    run.stdin.write(parts[1])
    cluster.nats.kill()
    cluster.nats.start()
    stdout, stderr = run.communicate(parts[2], PATIENCE_S)
    assert stdout.decode().split()[:1] == [hashlib.sha256(b"".join(parts)).hexdigest()], stderr
    assert [entry["action"] for entry in cluster.json("audit")] == ["attach"]


@pytest.mark.parametrize("how", ["stop", "kill"])
def test_a_shell_outlives_its_agent_and_other_streams_say_why_they_end(cluster, how):
    start(cluster, a="--cpu 4")
    shell = Terminal(cluster, "shell")
    shell.type("kept=yes; echo once-$((1+1))\n")
    shell.shows("once-2")
    command = cluster.popen("exec", "shell", "--", "sh", "-c", "echo ready; sleep 600")
    piped = cluster.popen("run", "-i", "--name=piped", "--shell", "cat; echo whole", stdin=subprocess.PIPE)
    print("half", file=piped.stdin, flush=True)
    assert (command.stdout.readline(), piped.stdout.readline()) == ("ready\n", "half\n")
    getattr(cluster.nodes["a"], how)()
    cluster.nodes["a"].start()
    # The task's own failure may be the first that `run` hears of.
    assert (command.wait(PATIENCE_S), piped.wait(PATIENCE_S) in (125, 129)) == (125, True)
    assert all("agent restarted" in process.stderr.read() for process in (command, piped))
    assert (cluster.cli("wait", "piped", code=1) and cluster.cli("logs", "piped").stdout) == "half\n"
    shell.shows("attaching again")
    shell.type("echo was-$kept; exit\n")
    text = shell.end(0)
    assert ("was-yes" in text, text.count("once-2")) == (True, 1)


def test_a_lost_node_ends_its_streams_with_the_cause_and_its_shell_for_good(cluster):
    start(cluster, 'lost_after = "3s"', a="")
    shell = Terminal(cluster, "shell")
    shell.type("printf '\\033[?25l%s\\n' ready-$((1+1))\n")
    shell.shows("ready-2")
    inside = Terminal(cluster, "exec", "-it", "shell", "--", "sh")
    inside.type("\n")
    cluster.add_node("b")
    cluster.nodes["a"].process.send_signal(signal.SIGSTOP)
    assert "lost with its node, a" in inside.end(125)
    assert "\x1b[?25h" in (text := shell.end(125))
    assert "lost with its node, a" in text
    assert finish(cluster, "shell") == [("a", "lost")]


def test_an_evicted_shell_and_one_whose_keeper_died_are_not_started_again(cluster):
    start(cluster, a="")
    for name in "killed", "evicted":
        shell = Terminal(cluster, "shell", f"--name={name}")
        shell.type("\n")
        if name == "evicted":
            cluster.cli("drain", "a", "--evict")
        else:
            cluster.processes_with("bidwire_node.keeper")[0].kill()
        said = shell.end(1 if name == "evicted" else 125)
        assert ("evicted" if name == "evicted" else "lost with its node's keeper") in said
        assert len(finish(cluster, name)) == 1


def test_a_cluster_that_stays_away_ends_a_stream_and_leaves_no_terminal_raw(cluster):
    start(cluster, a="")
    shell = Terminal(cluster, "shell")
    shell.type("\n")
    cluster.nats.kill()
    assert "cannot reach the cluster" in shell.end(125)


def test_a_node_and_a_keeper_of_the_last_release_are_named_as_the_cause(cluster):
    today, state = cluster.env, cluster.folder / "state"
    cluster.start_requester()
    (token := cluster.work / "token").write_text(cluster.token("node", "old").encode())
    cluster.env = (
        today | old_code(cluster.folder / "old") | {"BIDWIRE_HOME": str(cluster.folder / "old-home")}
    )
    with open(os.devnull, "w") as nothing:
        old = cluster.popen("node", f"--join={token}", f"--state-dir={state}", "--cpu=4", stderr=nothing)
    cluster.env = today
    job = Held(cluster).started()
    assert "upgrade that node" in cluster.cli("exec", job.id, "--", "true", code=125).stderr
    shell = cluster.submit("--tty", "--", "true")
    assert "older than the job's minimum" in cluster.cli("why", shell).stdout
    old.terminate()
    old.wait(PATIENCE_S)

    cluster.add_node("old", f"--state-dir={state}", "--cpu=4")
    assert "older release" in cluster.cli("exec", job.id, "--", "true", code=125).stderr
    until(lambda: "serves no stream" in cluster.cli("why", shell).stdout, "the node to decline")
    job.release()
    assert finish(cluster, shell) == [("old", "succeeded")]
