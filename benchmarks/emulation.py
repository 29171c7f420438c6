"""Emulated nodes: the real state machine over real NATS, many to a process, with no process for a task."""

import asyncio
import math
import multiprocessing
import random
import time
from collections.abc import Callable, Sequence
from ctypes import c_bool, c_long
from functools import partial

import anyio
import click
import msgspec
from measuring import note
from nats.aio.msg import Msg

from bidwire.simulator.trace import TraceNode
from bidwire_node.agent.state_machine import ComputeNode
from bidwire_node.check_result import CheckResult
from bidwire_node.events import Event
from bidwire_node.hardware.inventory import declared_ids
from bidwire_node.keeper.protocol import Exited, Inventory, Running
from bidwire_shared.model.node_info import Features, JobLimits, NodeInfo
from bidwire_shared.model.resources import WHOLE_GPU
from bidwire_shared.pricing.mix import Mix
from bidwire_shared.pricing.pricer import Pricer
from bidwire_shared.protocol.messages import Down, Leader, encode_in_parts
from bidwire_shared.protocol.subjects import Subjects, subject_id
from bidwire_shared.runtime.daemon import run_daemon
from bidwire_shared.runtime.stepper import Stepper
from bidwire_shared.transport.address import Address
from bidwire_shared.transport.connection import Connection
from bidwire_shared.version import VERSION

_JOINING_AT_ONCE = 200
_POLL_S = 0.02
_WILLING = CheckResult()
_decode_down = msgspec.msgpack.Decoder(Down).decode
_decode_leader = msgspec.msgpack.Decoder(Leader).decode


class Fleet:
    """The processes that hold the nodes. No task ends before `release`, and then each takes `task_s`."""

    def __init__(self, address: Address, nodes: Sequence[TraceNode], task_s: float, processes: int) -> None:
        context = multiprocessing.get_context("spawn")
        self._released = context.RawValue(c_bool)
        self._counts = [(context.RawValue(c_long), context.RawValue(c_long)) for _ in range(processes)]
        self._processes = [
            context.Process(
                target=_serve, args=(address, nodes[first::processes], task_s, self._released, *counts)
            )
            for first, counts in enumerate(self._counts)
        ]
        for process in self._processes:
            process.start()

    @property
    def joined(self) -> int:
        return sum(joined.value for joined, _ in self._counts)

    @property
    def started(self) -> int:
        """How many tasks the nodes have started so far."""
        return sum(started.value for _, started in self._counts)

    def release(self) -> None:
        """The tasks that run now end at random times within `task_s`, as in a cluster that has long run."""
        self._released.value = True

    def check(self) -> None:
        if not all(process.is_alive() for process in self._processes):
            raise click.ClickException("a process of emulated nodes has died")

    def close(self) -> None:
        for process in self._processes:
            process.kill()
            process.join()


class _Host:
    """What the nodes of one process share. One pricer serves all, or their caches would fill the memory."""

    def __init__(self, address: Address, task_s: float, started: c_long) -> None:
        self.connection = Connection(address, on_trouble=note)
        self.subjects = Subjects(address.prefix)
        self._task_s, self._started = task_s, started
        self._held: list[Callable[[], None]] | None = []
        self._pricer = Pricer(Mix())

    def pricer(self, mix: Mix) -> Pricer:
        if mix != self._pricer.mix:
            self._pricer = Pricer(mix)
        return self._pricer

    def start_task(self, end: Callable[[], None]) -> None:
        self._started.value += 1
        if self._held is None:
            asyncio.get_running_loop().call_later(self._task_s, end)
        else:
            self._held.append(end)

    def release(self) -> None:
        rng = random.Random(0)
        for end in self._held or ():
            asyncio.get_running_loop().call_later(rng.uniform(0, self._task_s), end)
        self._held = None


class _Node:
    """Stands in for the agent and the keeper."""

    def __init__(self, host: _Host, node: TraceNode) -> None:
        self._host, self._id = host, subject_id(node.name)
        self.machine = ComputeNode(self._id, 1, "boot", 0, _info(node), lambda *_: _WILLING, host.pricer)
        self.stepper = Stepper(self._step)

    async def open(self) -> None:
        await self._host.connection.subscribe(self._host.subjects.down(self._id), self._on_down)
        self.stepper.put(Inventory([]))

    async def _on_down(self, message: Msg) -> None:
        self.stepper.put(_decode_down(message.data))

    def _step(self, events: list[Event]) -> float:
        output = self.machine.step(events, time.monotonic())
        for launch in output.launches:
            now = time.time()
            self.stepper.put(Running(launch.seq, now))
            self._host.start_task(partial(self._end, launch.seq, now))
        for seq in output.kills:
            self.stepper.put(Exited(seq, time.time(), "stopped", 143))
        for data in encode_in_parts(output.up) if output.up else ():
            self._host.connection.send(self._host.subjects.up(self._id), data)
        return self.machine.wake_at()

    def _end(self, seq: int, started_at: float) -> None:
        self.stepper.put(Exited(seq, time.time(), exit_code=0, started_at=started_at))


def _info(node: TraceNode) -> NodeInfo:
    most, gpus = node.hardware, len(node.hardware.gpus)
    return NodeInfo(
        node.name,
        most,
        declared_ids(node.name, gpus),
        version=VERSION,
        confines=True,
        labels={"name": node.name, "pool": "default", "os": "linux", "arch": "amd64"},
        job_limits=JobLimits(most.cpu_milli, most.memory_bytes, most.disk_bytes, gpus * WHOLE_GPU),
        features=Features(("process",), (), (), ()),
    )


def _serve(
    address: Address,
    wanted: Sequence[TraceNode],
    task_s: float,
    released: c_bool,
    joined: c_long,
    started: c_long,
) -> None:
    nodes: list[_Node] = []
    parent = multiprocessing.parent_process()

    async def on_announcement(message: Msg) -> None:
        leader = _decode_leader(message.data)
        for node in nodes:
            node.stepper.put(leader)

    async def main() -> None:
        host = _Host(address, task_s, started)
        await host.connection.open()
        await host.connection.subscribe(host.subjects.leader_announcement, on_announcement)
        async with anyio.create_task_group() as tasks:
            while parent and parent.is_alive():
                if joined.value < len(wanted):
                    joined.value = sum(node.machine.welcomed for node in nodes)
                for described in wanted[len(nodes) : joined.value + _JOINING_AT_ONCE]:
                    nodes.append(node := _Node(host, described))
                    tasks.start_soon(node.stepper.run)
                    await node.open()
                if released.value and math.isfinite(task_s):
                    host.release()
                await anyio.sleep(_POLL_S)
            tasks.cancel_scope.cancel()

    run_daemon(main)
