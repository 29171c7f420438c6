"""A trainer gets to save when its task is stopped, however it was started."""

import signal
import subprocess
import sys

import pytest

from bidwire_node.keeper.processes.stop_rule import Process, Stopping
from bidwire_node.keeper.protocol import Kill

pytestmark = [pytest.mark.anyio, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]

# It leaves its workers behind. The forked one has its handler, and the other holds its stdout.
TRAINER = """
import os, signal, subprocess, sys, time
asked = []
signal.signal(signal.Signals[os.environ.get("SAVE_ON", "SIGTERM")], lambda *_: asked.append(1))
worker = subprocess.Popen(["sleep", "600"])
if "--fork" in sys.argv and not os.fork():
    time.sleep(600)
open("ready", "w").close()
while not asked:
    time.sleep(0.01)
time.sleep(0.25)
print("saved" if worker.poll() is None and len(asked) == 1 else "broken", flush=True)
"""
FILES = {
    "train": f"#!{sys.executable} -S\n{TRAINER}",
    "inner": "#!/bin/bash\n./train\necho went on\n",
    "launch": f"#!{sys.executable} -S\nimport os\nos.system('./train')\nprint('went on')\n",
    "relay": f"#!{sys.executable} -S\nimport os\nprint(os.popen('./train').read(), end='')\n",
    "trapping": "#!/bin/bash\ntrap 'echo trapped; exit' INT\n./train\necho went on\n",
}


async def stop(agent, folder, command, **fields):
    """What it prints. The grace is longer than the test's patience, so all must end without SIGKILL."""
    for name, text in FILES.items():
        (folder / name).write_text(text)
        (folder / name).chmod(0o755)
    seq = agent.start(command, cwd=str(folder), **{"kill_grace_s": 600.0} | fields)
    await agent.until((folder / "ready").exists)
    agent.link.send([Kill(seq)])
    assert (await agent.exit_of(seq)).how == "stopped"
    assert agent.keeper.children() == []
    return agent.output(seq).split("\n")[:-1]


def bash(script):
    return ["bash", "-c", script]


@pytest.mark.parametrize(
    ("command", "after"),
    [
        (["./train", "--fork"], []),
        ("./train; echo went on", []),
        ("./inner; echo went on", []),
        (bash("env A=1 nice timeout 600 ./inner 2>&1 | tee log; echo went on"), []),
        (bash("exec > >(tee log); for n in 1 2; do ./train; done"), []),
        ("yes | ./train | while read line; do echo $line; done; echo went on", []),
        ("./train & wait; echo went on", []),
        (["./launch"], []),
        (["./relay"], []),
        ("trap 'echo trapped; exit' TERM; ./train; echo went on", ["trapped"]),
        (bash("trap 'echo cleaned' EXIT; ./train; echo went on"), ["cleaned"]),
        (bash("trap 'echo cleaned' EXIT; ./train & wait; echo went on"), ["cleaned"]),
        (bash("trap 'kill $!; wait; echo trapped' TERM; ./train & wait"), ["trapped"]),
        ("trap 'kill -USR1 $!; wait' TERM; SAVE_ON=SIGUSR1 ./train & wait", []),
        ("trap exit TERM; ./train & wait", []),
    ],
)
async def test_a_trainer_saves_with_its_workers_and_its_pipe(agent, tmp_path, command, after):
    assert await stop(agent, tmp_path, command) == ["saved", *after]


@pytest.mark.parametrize(
    ("name", "command", "after"),
    [
        ("USR1", "./inner | cat", []),
        ("INT", "./inner; echo went on", []),
        ("INT", ["./trapping"], ["trapped"]),
    ],
)
async def test_the_job_chooses_the_signal(agent, tmp_path, name, command, after):
    env = {"PATH": "/usr/bin:/bin", "SAVE_ON": f"SIG{name}"}
    assert await stop(agent, tmp_path, command, env=env, stop_signal=name) == ["saved", *after]


async def test_a_trap_that_passes_nothing_on_keeps_no_trainer_from_saving(agent, tmp_path):
    assert await stop(agent, tmp_path, "trap wait TERM; ./train & wait", kill_grace_s=6.0) == ["saved"]


async def test_a_script_without_a_trainer_ends_at_once(agent, tmp_path):
    assert await stop(agent, tmp_path, bash("touch ready; sleep 600 | cat; echo went on")) == []


async def test_a_trainer_that_never_ends_dies_with_its_paused_script(agent, tmp_path):
    stubborn = "import signal, time; signal.signal(15, print); open('ready', 'w'); time.sleep(600)"
    command = subprocess.list2cmdline([sys.executable, "-c", stubborn]) + " > /dev/null; echo went on"
    assert await stop(agent, tmp_path, command, kill_grace_s=0.3) == []


def test_what_a_trap_starts_is_left_alone_for_the_whole_grace():
    shell = Process(1, 0, ("sh", "job"), "", "", "", caught=1 << signal.SIGTERM - 1, ignored=0)
    copy = shell._replace(pid=2, parent=1, argv=("rsync",))
    stopping = Stopping(signal.SIGTERM, 10.0)
    assert stopping.step([shell], 0.0) == [(1, signal.SIGTERM), (1, signal.SIGCONT)]
    assert stopping.step([shell, copy], 9.0) == []
