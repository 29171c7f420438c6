"""A task runs as it would in its user's own shell."""

import os
import pty
import subprocess
import sys

import pytest

from tests.cluster import until
from tests.e2e.scene import Held, finish, start
from tests.last_release import old_code

PYTHON = sys.executable
TAKING_TURNS = "for n in 1 2 3 4 5; do echo out $n; {0} echo error $n >&2; {0} done"
IN_TURNS = [f"{stream} {n}" for n in range(1, 6) for stream in ("out", "error")]


@pytest.fixture(scope="module")
def lab(module_cluster):
    return start(module_cluster, a="--cpu 4")


def printed(text):
    return [line for line in text.splitlines() if not line.startswith("bidwire:")]


def test_pythons_output_is_live_and_survives_a_kill(lab):
    job = lab.submit("--stop-signal", "KILL", "--", PYTHON, "-c", "import time; print(1); time.sleep(600)")
    until(lambda: lab.cli("logs", job).stdout == "1\n", "the line")
    lab.cli("cancel", job)
    finish(lab, job)
    assert lab.cli("logs", job).stdout == "1\n"


def test_a_task_is_told_its_cores_and_its_folder(lab):
    flags = "--cpu", "1.5", "--env", "PATH=/opt/x:$PATH", "--env", "HERE=$PWD"
    seen = lab.cli("run", *flags, "--", "printenv", "OMP_NUM_THREADS", "PATH", "HERE").stdout
    assert seen.splitlines() == ["2", f"/opt/x:{lab.env['PATH']}", str(lab.work)]


def test_streams_keep_their_order_in_one_place_and_stay_apart_in_two(lab):
    command = "run", "--shell", TAKING_TURNS.format("")
    assert printed(lab.cli(*command, stderr=subprocess.STDOUT).stdout) == IN_TURNS
    apart = lab.cli(*command)
    assert (printed(apart.stdout), printed(apart.stderr)) == (IN_TURNS[::2], IN_TURNS[1::2])


def test_logs_gives_the_streams_in_the_order_in_which_the_node_read_them(lab):
    # Each line waits until the keeper has taken the last from its pipe.
    script = (
        "import fcntl, os, termios, time\n"
        "for n in range(1, 6):\n"
        "    for fd, name in (1, 'out'), (2, 'error'):\n"
        "        os.write(fd, f'{name} {n}\\n'.encode())\n"
        "        while any(fcntl.ioctl(fd, termios.FIONREAD, bytes(4))): time.sleep(0.001)\n"
    )
    finish(lab, job := lab.submit("--", PYTHON, "-c", script))
    assert printed(lab.cli("logs", job, stderr=subprocess.STDOUT).stdout) == IN_TURNS
    assert printed(lab.cli("logs", job).stdout) == IN_TURNS[::2]


@pytest.mark.parametrize(
    ("terminal", "script", "expected"),
    [
        (False, r"printf '\r50%%'; sleep 600", b"\r50%"),
        (False, "[ $BIDWIRE_TASK_INDEX = 0 ] && printf last || sleep 600", b"last"),
        (True, r"printf '\r50%%'; sleep 600", b"\r[1] 50%"),
        (True, "printf loading; sleep 600", b"[1] loading"),
    ],
)
def test_an_unfinished_line_of_several_tasks_is_live(lab, terminal, script, expected):
    reader, writer = pty.openpty() if terminal else os.pipe()
    run = lab.popen("run", "--count", "2", "--shell", script, stdout=writer)
    os.close(writer)
    seen = b""
    while expected not in seen:
        more = os.read(reader, 4096)
        assert more, seen
        seen += more
    run.terminate()
    run.communicate()
    os.close(reader)


@pytest.mark.parametrize("command", [("./t.py", "a b"), ("t.py", "a b"), ("--shell", "./t.py 'a b' | cat")])
def test_a_script_runs_by_its_first_line_without_its_executable_bit(lab, command):
    (script := lab.work / "t.py").write_text(f"#!{PYTHON} -O\nimport sys; print(__debug__, sys.argv[1:])\n")
    before = script.stat()
    assert lab.cli("run", *command).stdout == "False ['a b']\n"
    assert (script.stat().st_mode, script.stat().st_ctime_ns) == (before.st_mode, before.st_ctime_ns)


def test_a_script_without_that_line_is_a_shells_and_windows_line_ends_are_named(lab):
    for name, text in ("bare", "echo $1\n"), ("crlf", "#!/usr/bin/env python3\r\nprint(1)\r\n"):
        (lab.work / name).write_text(text)
        (lab.work / name).chmod(0o755)
    assert lab.cli("run", "./bare", "word").stdout == "word\n"
    assert "CRLF" in lab.cli("run", "./crlf", code=127).stderr


def test_a_block_runs_by_its_first_line_and_can_start_workers(lab):
    (lab.work / "mine.py").write_text("POWER = 2\n")
    block = f"""#!{PYTHON}
import multiprocessing, mine
def raised(n):
    return n ** mine.POWER
if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(pool.map(raised, [2, 3]))
"""
    assert lab.cli("run", "--shell", block).stdout == "[4, 9]\n"
    (lab.work / "job.yaml").write_text(
        "command: |\n  #!/bin/bash\n  words=(a b)\n  echo ${words[1]}; ls -A\n"
    )
    assert lab.cli("run", "-f", "job.yaml").stdout.startswith("b\n")


def test_a_trainer_saves_at_its_timeout_on_the_signal_that_the_job_names(lab):
    script = "trap 'echo saved; exit' USR1; sleep 600; echo went on"
    ran = lab.cli("run", "--timeout", "1s", "--stop-signal", "USR1", "--shell", script, code=124)
    assert ran.stdout == "saved\n"


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can change user")
def test_another_user_runs_a_block_and_is_told_its_real_folder(cluster):
    start(cluster, a="--run-as nobody")
    (cluster.work / "jobs").mkdir()
    for name, command in ("plain", "[printenv, PWD, HERE, USER]"), ("block", '"#!/bin/bash\\necho $USER"'):
        (cluster.work / "jobs" / name).write_text(f"command: {command}\nenv: {{HERE: '${{PWD}}/x'}}\n")
    folder, here, user = cluster.cli("run", "-f", "jobs/plain").stdout.split()
    assert (here, user, folder.startswith("/var/tmp/")) == (f"{folder}/x", "nobody", True)
    assert cluster.cli("run", "-f", "jobs/block").stdout == "nobody\n"


def test_a_keeper_of_the_last_release_runs_blocks_and_is_given_no_stop_signal(cluster):
    today = cluster.env
    cluster.start_requester()
    cluster.env = today | old_code(cluster.folder / "old")
    # That release cannot read today's access list, so it cannot let itself in.
    old = cluster._daemon("a", ["node", "--join", cluster.token("node", "a").encode(), "--cpu=4"], wait=True)
    cluster.env = today
    held = Held(cluster).started()
    old.restart()
    assert cluster.cli("run", "--shell", "#!/bin/bash\necho ${BASH_VERSION:+bash}").stdout == "bash\n"
    job = cluster.submit("--stop-signal", "INT", "true")
    until(lambda: "older release" in cluster.cli("why", job).stdout, "the node to decline")
    held.release()
    assert finish(cluster, held.id) == [("a", "succeeded")]
    old.restart()
    assert finish(cluster, job) == [("a", "succeeded")]
