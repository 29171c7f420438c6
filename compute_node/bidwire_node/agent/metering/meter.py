"""One attempt's measurements, and the file in which they outlast the agent."""

import contextlib
import os
import time
from dataclasses import dataclass, field

import anyio
import msgspec

from bidwire_node.agent.metering.metrics_file import MetricsFile
from bidwire_node.agent.metering.processes import Target, is_in_container
from bidwire_node.agent.metering.tally import Tally
from bidwire_node.keeper.protocol import Container, Identity, Running
from bidwire_node.programs import ask
from bidwire_shared.model.usage import History, Metrics, Usage
from bidwire_shared.protocol.messages import AttemptHistory, Measured
from bidwire_shared.runtime.threads import in_thread
from bidwire_shared.wire import MALFORMED, encode

_INSPECT_S = 5.0


class _Stored(msgspec.Struct):
    identity: Identity
    tally: Tally
    metrics: MetricsFile


@dataclass(slots=True)
class Meter:
    """`path` is where it is stored. The times at which something is due are monotonic."""

    running: Running
    identity: Identity
    path: str
    tally: Tally
    metrics: MetricsFile = field(default_factory=MetricsFile)
    # A thread may be reading into `metrics`, so these are copies for everyone else.
    last_values: Metrics | None = None
    lock: anyio.Lock = field(default_factory=anyio.Lock)
    seen_file: tuple[int, int] | None = None
    container_pid: int = 0
    look_at: float = 0.0
    inspect_at: float = 0.0
    store_at: float = 0.0

    @property
    def age_s(self) -> float:
        return max(time.time() - self.running.at, 0.0)

    @property
    def target(self) -> Target | None:
        """None while its processes cannot be found."""
        if self.identity.staged and self.identity.staged.container:
            return Target(root=self.container_pid) if self.container_pid else None
        return Target(self.running.mark) if self.running.mark else None

    async def find_container(self, container: Container) -> None:
        argv = container.client, "container", "inspect", "--format={{.Id}} {{.State.Pid}}", container.name
        found, _, pid = (await ask(argv, _INSPECT_S)).stdout.strip().partition(" ")
        if found and pid.isdecimal() and is_in_container(int(pid), found, self.running.mark):
            self.container_pid = int(pid)

    async def read_metrics(self, path: str, final: bool = False) -> None:
        try:
            found = os.lstat(path)
        except OSError:
            return
        if found.st_size and (final or self.seen_file != (found.st_size, found.st_mtime_ns)):
            self.seen_file = found.st_size, found.st_mtime_ns
            async with self.lock:
                await in_thread(self.metrics.read, path, time.time(), final)
                self.last_values = self.metrics.last_values()

    def measured(self) -> Measured:
        tally = self.tally
        return Measured(self.running.seq, tally.usage() or Usage(), tally.now, tally.gpus, self.last_values)

    def history(self) -> AttemptHistory:
        """Call it with the lock held."""
        its = self.identity
        history = History(list(self.tally.samples), self.metrics.series(), self.metrics.skipped_lines)
        return AttemptHistory(its.job, its.index, its.number, its.rank, history)

    def save(self) -> bool:
        """Call it with the lock held. It is not synced, since a power cut ends the task too."""
        try:
            with open(draft := f"{self.path}.new", "wb") as file:
                file.write(encode(_Stored(self.identity, self.tally, self.metrics)))
            os.replace(draft, self.path)
        except OSError:
            return False
        return True

    def load(self) -> None:
        with contextlib.suppress(OSError, *MALFORMED), open(self.path, "rb") as file:
            stored = msgspec.msgpack.decode(file.read(), type=_Stored)
            if stored.identity == self.identity:
                self.tally, self.metrics = stored.tally, stored.metrics
                self.last_values = self.metrics.last_values()
