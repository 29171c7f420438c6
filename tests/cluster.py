"""A cluster of real processes, driven through the installed `bidwire` command."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from unittest import mock

import psutil
import pytest
from click.testing import CliRunner

from bidwire.cli.commands.submit import submit
from bidwire.home.discovery import record_cluster
from bidwire.local.access.credential_issuer import LocalIssuer
from bidwire_shared.protocol.subjects import DEFAULT_PREFIX
from tests.nats_server import NatsServer

BIDWIRE = str(Path(sys.executable).with_name("bidwire"))
PATIENCE_S = 60
_READY = {"requester": b"requester ready", "node": b"joined the cluster"}


def until(predicate, what="", timeout=PATIENCE_S):
    """Wait for `predicate` to give something true, and return that."""
    deadline = time.monotonic() + timeout
    while not (result := predicate()):
        assert time.monotonic() < deadline, f"waited {timeout} s in vain for {what or predicate}"
        time.sleep(0.05)
    return result


def find(folder, pattern="*"):
    """As `rglob`, for a tree that a daemon is changing. `rglob` fails if a folder goes meanwhile."""
    found = (Path(top, name) for top, folders, files in os.walk(folder) for name in (*folders, *files))
    return [path for path in found if path.match(pattern)]


def processes_under(folder):
    """The live processes whose command line, folder or environment mentions something in `folder`."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.pid == os.getpid() or process.status() == psutil.STATUS_ZOMBIE:
                continue
            words = [*process.cmdline(), process.cwd(), *process.environ().values()]
            if any(f"{folder}/" in f"{word}/" for word in words):
                found.append(process)
    return found


def start_closed_server(home):
    """A server with the accounts of `up`, which commands with this home find, and its access list."""
    home.mkdir(0o711, exist_ok=True)
    folder = home.resolve() / "up"
    issuer = LocalIssuer(folder)
    issuer.prepare("", "", DEFAULT_PREFIX)
    server = NatsServer(folder / "nats", access=issuer.config_path)
    server.start()
    access = issuer.prepare(server.url, server.url, DEFAULT_PREFIX)
    with mock.patch.dict(os.environ, BIDWIRE_HOME=str(home)):
        record_cluster(access.address(access.builtin.owner))
    return server, access


class Daemon:
    """A requester or an agent. Its output goes to `log_path`, across restarts."""

    def __init__(self, cluster, name, args):
        self.name = name
        self.log_path = cluster.folder / f"daemon-{len(cluster.daemons)}.log"
        self._cluster = cluster
        self._args = args
        self.process = None

    @property
    def log(self):
        return self.log_path.read_text(errors="replace")

    def launch(self):
        with self.log_path.open("ab") as log:
            self._log_start = log.tell()
            self.process = self._cluster.popen(*self._args, stdout=log, stderr=log)

    def start(self):
        self.launch()
        self.wait_ready()

    def wait_ready(self):
        def ready():
            assert self.process.poll() is None, f"{self.name} exited with {self.process.returncode}"
            return _READY[self._args[0]] in self.log_path.read_bytes()[self._log_start :]

        until(ready, f"{self.name} to be ready")

    def kill(self):
        self.process.kill()
        self.process.wait()

    def stop(self):
        """SIGTERM. Returns the exit code."""
        self.process.terminate()
        return self.process.wait(PATIENCE_S)

    def restart(self):
        """SIGKILL if it still runs, then start."""
        self.kill()
        self.start()


class Cluster:
    """Nothing runs at first: NATS starts with the first daemon, and from then on commands find it.

    Commands run in `work`, with their own BIDWIRE_HOME and TMPDIR. The cluster is closed as that of
    `up` is: commands enter as its owner, and each daemon with the credentials of its part.
    `wrapper` is a command that runs each command, such as nsenter.
    """

    until = staticmethod(until)

    def __init__(self, folder):
        self.folder = folder
        self.home, self.work, self.tmp = folder / "home", folder / "work", folder / "tmp"
        self.work.mkdir()
        self.tmp.mkdir()
        self.env = os.environ | {"BIDWIRE_HOME": str(self.home), "TMPDIR": str(self.tmp)}
        # Looking for the other engines would cost each node two processes.
        self.env["BIDWIRE_NODE_ENGINE"] = "process"
        self.issuer = LocalIssuer(self.home.resolve() / "up")
        self.wrapper = []
        self.nats = None
        self.requester = None
        self.nodes = {}
        self.daemons = []
        self._started = []

    @property
    def url(self):
        """With the owner's password in it."""
        return self._url_as(self._builtin().owner)

    @property
    def requester_url(self):
        """It may use any subject of the account that nodes and clients are in."""
        return self._url_as(self._builtin().requester)

    @property
    def store_url(self):
        """Of the account that has JetStream."""
        return self._url_as(self._builtin().requester.for_store())

    def token(self, role, name, admin=False):
        """Invite a node or a client. A command uses it with `env={"BIDWIRE_TOKEN": token.encode()}`."""
        if not self.issuer.stored_access_list():
            self.start_nats()
        # The issuer runs an event loop of its own, and the caller may be in one.
        with ThreadPoolExecutor(1) as thread:
            access, member = thread.submit(self.issuer.add_member, role, name, admin).result()
        return access.token(member)

    def login(self, role, name, admin=False):
        """Invite a node or a client, and give its `Address`."""
        return self.token(role, name, admin).address()

    def start_nats(self):
        if self.nats is None:
            self.nats, _ = start_closed_server(self.home)
            self.env["BIDWIRE_URL"] = self.nats.url

    def start_requester(self, config_text="", *flags, wait=True):
        config = self.folder / f"requester-{len(self.daemons)}.toml"
        config.write_text(config_text)
        self.requester = self._daemon("requester", ["requester", "--config", config, *flags], wait)
        return self.requester

    def add_node(self, name, *flags, wait=True):
        """With `wait=False`, several start at once: call `wait_ready` on each."""
        self.nodes[name] = self._daemon(name, ["node", "--reset", "--name", name, *flags], wait)
        return self.nodes[name]

    def popen(self, *args, env=None, **options):
        """Start a command in its own session, with text pipes unless `options` say otherwise."""
        defaults = {
            "stdin": subprocess.DEVNULL,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.PIPE,
            "text": True,
            "cwd": self.work,
            "start_new_session": True,
        }
        process = subprocess.Popen(
            [*self.wrapper, BIDWIRE, *map(str, args)], env=self.env | (env or {}), **defaults | options
        )
        self._started.append(process)
        return process

    def cli(self, *args, code=0, timeout=PATIENCE_S, **options):
        """Run a command to its end. It must exit with `code`, unless that is None."""
        process = self.popen(*args, **options)
        stdout, stderr = process.communicate(timeout=timeout)
        assert code in (None, process.returncode), f"{args} exited with {process.returncode}:\n{stderr}"
        return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)

    def json(self, command, *args, **options):
        """The one document that a command prints with --json."""
        return json.loads(self.cli(command, "--json", *args, **options).stdout)

    def submit(self, *args):
        """The id that `bidwire submit` prints. It runs in this process, at a twentieth of the cost."""
        runs_other_code = self.env.get("PYTHONPATH") != os.environ.get("PYTHONPATH")
        if self.wrapper or runs_other_code:
            return self.cli("submit", *args).stdout.strip()
        invoke = partial(CliRunner().invoke, submit, list(map(str, args)), catch_exceptions=False)
        # The command runs an event loop of its own, and the caller may be in one.
        with (
            mock.patch.dict(os.environ, self.env, clear=True),
            contextlib.chdir(self.work),
            ThreadPoolExecutor(1) as thread,
        ):
            result = thread.submit(invoke).result()
        assert result.exit_code == 0, result.stderr
        return result.stdout.strip()

    def processes(self):
        return processes_under(self.folder)

    def processes_with(self, text):
        """In their command line. One that ends meanwhile is passed over."""
        found = []
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                found += [process] * (text in " ".join(process.cmdline()))
        return found

    def close(self):
        """Print the daemons' logs, which pytest shows after a failure, and leave no process."""
        doomed = self.processes()
        for process in list(doomed):
            with contextlib.suppress(psutil.Error):
                doomed += process.children(recursive=True)
        _send(doomed, signal.SIGKILL)
        for process in self._started:
            with process:
                process.kill()
        if self.nats:
            self.nats.kill()
        until(lambda: not _send(self.processes(), signal.SIGKILL), "every process to end")
        logs = [(d.name, d.log_path) for d in self.daemons] + [("up", self.home / "up" / "up.log")]
        for name, path in logs:
            if path.is_file():
                print(f"--- {name} ---\n{path.read_text(errors='replace')[-6000:]}")

    def _builtin(self):
        self.start_nats()
        return self.issuer.access_list().builtin

    def _url_as(self, credentials):
        return self.nats.url.replace("://", f"://{credentials.user}:{credentials.password}@")

    def _daemon(self, name, args, wait):
        self.start_nats()
        daemon = Daemon(self, name, args)
        self.daemons.append(daemon)
        daemon.launch()
        if wait:
            daemon.wait_ready()
        return daemon


def _send(processes, number):
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)
    return processes


@pytest.fixture
def cluster(tmp_path_factory):
    with contextlib.closing(Cluster(tmp_path_factory.mktemp("cluster"))) as made:
        yield made


@pytest.fixture(scope="module")
def module_cluster(tmp_path_factory):
    """One cluster for the tests of a file that do not disturb each other."""
    with contextlib.closing(Cluster(tmp_path_factory.mktemp("cluster"))) as made:
        yield made
