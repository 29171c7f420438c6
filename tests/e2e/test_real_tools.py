"""Jupyter through `forward`, ssh through `forward --stdio`, and vim in `shell` under tmux.

`make test-tools` installs Jupyter apart, and names its Python in JUPYTER_PYTHON.
"""

import os
import re
import shutil
import socket
import subprocess
from pathlib import Path

import pytest

from tests.cluster import BIDWIRE, PATIENCE_S, until
from tests.e2e.scene import look, start

pytestmark = pytest.mark.slow

# Starts a kernel, and has it print a few megabytes over its WebSocket.
NOTEBOOK = """
import json, sys, urllib.request, websocket
base, auth = sys.argv[1], {"Authorization": "token secret"}
direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
kernel = json.load(direct.open(urllib.request.Request(f"http://{base}/api/kernels", b"{}", auth)))["id"]
channel = websocket.create_connection(f"ws://{base}/api/kernels/{kernel}/channels", 60, header=auth)
header = {"msg_id": "1", "msg_type": "execute_request", "session": "1", "username": "", "version": "5.3"}
code = "import os; os.environ['BIDWIRE_JOB_ID'] + ' ' + 'x' * 3_000_000"
request = {"header": header, "parent_header": {}, "metadata": {}, "channel": "shell"}
channel.send(json.dumps(request | {"content": {"code": code, "silent": False}}))
while (answer := json.loads(channel.recv()))["msg_type"] != "execute_result":
    pass
job, text = answer["content"]["data"]["text/plain"].strip("'").split()
print(job, len(text))
"""


@pytest.fixture(scope="module")
def live(module_cluster):
    module_cluster.env |= {"HOME": str(module_cluster.work), "no_proxy": "127.0.0.1"}
    module_cluster.env["PATH"] = f"{Path(BIDWIRE).parent}:{module_cluster.env['PATH']}"
    return start(module_cluster, a="--cpu 8 --gpus 2xT4:16GiB")


def needs(*programs):
    found = [shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin") for name in programs]
    if not all(found):
        pytest.skip(f"needs {' and '.join(programs)}")
    return found


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def logs(cluster, job):
    printed = cluster.cli("logs", job)
    return printed.stdout + printed.stderr


def test_a_jupyter_kernel_runs_a_cell_over_its_websocket(live):
    if not (python := os.environ.get("JUPYTER_PYTHON")):
        pytest.skip("needs `make test-tools`")
    flags = (
        f"--port={(port := free_port())}",
        "--ip=127.0.0.1",
        "--allow-root",
        "--IdentityProvider.token=secret",
    )
    job = live.submit("--gpu=1", "--", python, "-m", "jupyter_server", *flags)
    forward = live.popen("forward", job, f"0:{port}")
    address = forward.stdout.readline().split()[0]
    until(lambda: "is running at" in logs(live, job), "Jupyter to listen")
    printed = subprocess.check_output([python, "-c", NOTEBOOK, address], env=live.env, text=True)
    assert printed.split() == [job, "3000000"]
    live.cli("cancel", job)
    assert "was cancelled" in forward.communicate(timeout=PATIENCE_S)[1]


def test_ssh_reaches_a_tasks_server_through_the_proxy_command(live):
    ssh, keygen, sshd = needs("ssh", "ssh-keygen", "sshd")
    if os.geteuid() == 0 and not os.path.isdir("/run/sshd"):
        pytest.skip("as root, sshd needs the folder /run/sshd")
    for name in "host_key", "key":
        subprocess.run([keygen, "-q", "-t", "ed25519", "-N", "", "-f", live.work / name], check=True)
    settings = (
        "ListenAddress=127.0.0.1",
        f"AuthorizedKeysFile={live.work}/key.pub",
        "StrictModes=no",
        "PidFile=none",
    )
    server = sshd, "-De", "-f", os.devnull, "-p", (port := free_port()), "-h", live.work / "host_key"
    job = live.submit("--", *server, *(f"-o{each}" for each in settings))
    until(lambda: "Server listening" in logs(live, job), "sshd to listen")
    options = f"ProxyCommand=bidwire forward {job} {port} --stdio", "StrictHostKeyChecking=no"
    command = [
        ssh,
        "-F",
        "none",
        "-i",
        live.work / "key",
        "-oUserKnownHostsFile=/dev/null",
        "-oBatchMode=yes",
    ]
    data = os.urandom(5_000_000)
    command += [*(f"-o{each}" for each in options), "dev", "cat"]
    assert subprocess.check_output(command, env=live.env, input=data, timeout=PATIENCE_S) == data
    live.cli("cancel", job)


class Tmux:
    def __init__(self, cluster):
        self._cluster = cluster
        self("new-session", "-d", "-x", 100, "-y", 30, "env PS1=here: bash --norc")

    def __call__(self, *arguments):
        command = ["tmux", "-f", os.devnull, "-S", self._cluster.tmp / "tmux", *map(str, arguments)]
        return subprocess.check_output(command, env=self._cluster.env, cwd=self._cluster.work, text=True)

    def keys(self, *keys, until_shown):
        self("send-keys", *keys)
        until(lambda: re.search(until_shown, self("capture-pane", "-p"), re.MULTILINE), until_shown)


def test_vim_and_ctrl_c_work_in_a_shell_also_after_its_client_was_killed(live):
    needs("tmux", "vim")
    tmux = Tmux(live)
    tmux.keys("bidwire shell --gpu 1", "Enter", until_shown="leaves it running")
    tmux.keys("PS1=there:; sh -c 'echo sleeps; exec sleep 600'", "Enter", until_shown="^sleeps")
    tmux.keys("C-c", until_shown="^there:")
    tmux.keys("echo code $?", "Enter", until_shown="^code 130")
    tmux.keys("vim notes", "Enter", until_shown="^~")
    tmux.keys("ifirst line", "Escape", until_shown="^first line")
    tmux("resize-window", "-x", 70, "-y", 20)
    until(lambda: tmux("capture-pane", "-p").splitlines()[18].startswith("~"))
    until(
        lambda: tmux("send-keys", ":set columns lines", "Enter") or "columns=70" in tmux("capture-pane", "-p")
    )
    tmux.keys("Escape", until_shown="^first line")
    tmux.keys("C-\\", until_shown="bidwire attach")
    assert tmux("display-message", "-p", "#{alternate_on}") == "0\n"

    tmux.keys("clear; bidwire attach shell", "Enter", until_shown="^first line")
    next(each for each in live.processes() if each.cmdline()[-2:] == ["attach", "shell"]).kill()
    tmux("new-window", "bidwire attach shell")
    tmux.keys("", until_shown="^first line")
    tmux.keys("osecond line", "Escape", ":wq", "Enter", until_shown="^there:$")
    tmux("send-keys", "exit", "Enter")
    assert look(live, "wait", "shell", PATIENCE_S)["state"] == "succeeded"
    assert (live.work / "notes").read_text() == "first line\nsecond line\n"
    tmux("kill-server")
