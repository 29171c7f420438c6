"""A cluster for a benchmark: real NATS and a real requester, with emulated nodes or real agents."""

import contextlib
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import click
from emulation import Fleet
from measuring import BIDWIRE, PATIENCE_S, child_environment, run_timed
from msgspec.structs import replace

sys.path.insert(0, str(Path(__file__).parent.parent))

import bidwire
from bidwire.local.temporary.cleanup import remove_cluster
from bidwire.simulator.trace import TraceNode
from bidwire_shared.model.resources import Hardware
from tests.cluster import start_closed_server

_POLL_S = 0.01

processes_flag = click.option(
    "--processes", type=click.IntRange(1), default=1, show_default=True, help="Of emulated nodes."
)


class Rig:
    """Closed as the cluster of `up` is. The requester has its default settings, and logs to a file."""

    def __init__(self, stack: contextlib.ExitStack) -> None:
        self._stack = stack
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="bench")))
        self._env = child_environment(self.folder)
        home = Path(self._env["BIDWIRE_HOME"]).resolve()
        self.server, access = start_closed_server(home)
        stack.callback(self.server.kill)
        stack.callback(remove_cluster, home)
        self._address = access.address(access.builtin.owner)
        # Emulated nodes share a connection, which one node's permissions would not allow.
        self._fleet_address = access.address(access.builtin.requester)
        self._daemons: dict[str, subprocess.Popen[bytes]] = {}
        self._fleets: list[Fleet] = []
        self.client = stack.enter_context(bidwire.Client(self._address, patience_s=PATIENCE_S))
        self.start_requester()

    @property
    def requester(self) -> subprocess.Popen[bytes]:
        return self._daemons["requester"]

    def client_named(self, name: str) -> bidwire.Client:
        """Another owner. The requester's password may use any subject, which saves inviting a thousand."""
        credentials = replace(self._fleet_address.credentials, name=name, role="client", admin=False)
        return bidwire.Client(replace(self._fleet_address, credentials=credentials), patience_s=PATIENCE_S)

    def start_requester(self) -> float:
        """The seconds from starting its process to its first answer."""
        with bidwire.Client(self._address, patience_s=0) as impatient:

            def answers() -> bool:
                with contextlib.suppress(bidwire.ClusterError):
                    impatient.jobs(limit=1)
                    return True
                return False

            started = time.perf_counter()
            self._start("requester", "requester")
            self.until(answers, "the requester's first answer")
            return time.perf_counter() - started

    def add_agents(self, count: int, slots: int) -> None:
        """Start agents until there are `count`."""
        for number in range(len(self.client.nodes()), count):
            self._start(f"agent{number}", "node", f"--name=agent{number}", f"--cpu={slots}")
        self.until(lambda: sum(node.connected for node in self.client.nodes()) == count, "the agents")

    def add_fleet(self, nodes: Sequence[TraceNode], task_s: float, processes: int) -> Fleet:
        fleet = self._stack.enter_context(
            contextlib.closing(Fleet(self._fleet_address, nodes, task_s, processes))
        )
        self._fleets.append(fleet)
        self.until(lambda: fleet.joined == len(nodes), "the emulated nodes")
        return fleet

    def cli(self, *arguments: str) -> tuple[float, str]:
        return run_timed([BIDWIRE, *arguments], self.folder, self._env)

    def popen(self, *arguments: str) -> subprocess.Popen[str]:
        """A command that goes on, with its stdout in a pipe."""
        return subprocess.Popen(
            [BIDWIRE, *arguments], cwd=self.folder, env=self._env, stdout=subprocess.PIPE, text=True
        )

    def peak_memory_bytes(self) -> int:
        """The requester's largest resident size so far, on Linux."""
        status = Path(f"/proc/{self.requester.pid}/status").read_text()
        return int(re.findall(r"VmHWM:\s*(\d+) kB", status)[0]) * 1024

    def until(self, reached: Callable[[], bool], what: str) -> None:
        deadline = time.monotonic() + PATIENCE_S
        while not reached():
            self.check()
            if time.monotonic() > deadline:
                raise click.ClickException(f"waited {PATIENCE_S:g} s in vain for {what}")
            time.sleep(_POLL_S)

    def check(self) -> None:
        for fleet in self._fleets:
            fleet.check()
        for name, process in self._daemons.items():
            if process.poll() is not None:
                said = (self.folder / f"{name}.log").read_bytes()[-3000:].decode(errors="replace")
                raise click.ClickException(f"{name} exited with {process.returncode}:\n{said}")

    def _start(self, name: str, *arguments: str) -> None:
        with (self.folder / f"{name}.log").open("ab") as log:
            process = subprocess.Popen(
                [BIDWIRE, *arguments], env=self._env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        self._daemons[name] = process


@contextlib.contextmanager
def open_rig() -> Iterator[Rig]:
    with contextlib.ExitStack() as stack:
        yield Rig(stack)


def equal_nodes(count: int, slots: int) -> list[TraceNode]:
    """Only their CPUs are scarce."""
    hardware = Hardware(1000 * slots, 2**36 * slots, 2**40)
    return [TraceNode(f"node{number}", hardware) for number in range(count)]
