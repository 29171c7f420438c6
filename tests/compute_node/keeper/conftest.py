"""A real keeper, driven through the link as an agent would."""

import asyncio
import os
from pathlib import Path

import anyio
import psutil
import pytest

from bidwire_node.keeper.link import KeeperLink, log_path, stop_keeper
from bidwire_node.keeper.protocol import Exited, Identity, Spawn


class Agent:
    def __init__(self, state_dir):
        self.state_dir = state_dir
        self.notices = []
        self.lost = asyncio.Event()
        self.link = KeeperLink(state_dir, self.notices.extend, self.lost.set)
        self.seq = 0

    @property
    def keeper(self):
        return psutil.Process(int((self.state_dir / "keeper/lock").read_text()))

    def start(self, command, disk_bytes=0, **fields):
        self.seq += 1
        argv = ("sh", "-c", command) if isinstance(command, str) else tuple(command)
        fields = {"seq": self.seq, "env": {"PATH": os.defpath}, "max_log_bytes": 1 << 20} | fields
        identity = Identity("job", fields["seq"], 1, disk_bytes=disk_bytes)
        self.link.send([Spawn(identity=identity, argv=argv, **fields)])
        return fields["seq"]

    async def until(self, condition):
        with anyio.fail_after(30):
            while True:
                if result := condition():
                    return result
                await anyio.sleep(0.005)

    async def notice(self, kind, seq):
        return await self.until(
            lambda: next((n for n in self.notices if isinstance(n, kind) and n.seq == seq), None)
        )

    async def exit_of(self, seq):
        return await self.notice(Exited, seq)

    async def run(self, command, **fields):
        return await self.exit_of(self.start(command, **fields))

    def output(self, seq, stream="stdout"):
        path = log_path(self.state_dir, seq, stream)
        return path.read_text() if path.exists() else ""

    async def processes(self, seq, count):
        """The processes whose pids the task prints, one a line."""
        await self.until(lambda: self.output(seq).count("\n") >= count)
        return [psutil.Process(int(pid)) for pid in self.output(seq).split()[:count]]

    @staticmethod
    def alive(processes):
        def runs(process):
            try:
                return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
            except psutil.NoSuchProcess:
                return False

        return [process for process in processes if runs(process)]


@pytest.fixture
def anyio_backend():
    return "asyncio", {"use_uvloop": True}


@pytest.fixture
async def new_agent(tmp_path):
    agents = []

    def make(state_dir: Path = tmp_path / "state"):
        agents.append(Agent(state_dir))
        return agents[-1]

    yield make
    for agent in agents:
        await agent.link.close()
        stop_keeper(agent.state_dir)
    for agent in agents:
        errors = agent.state_dir / "keeper/keeper.log"
        assert not errors.exists() or "Traceback" not in errors.read_text()


@pytest.fixture
async def agent(new_agent):
    agent = new_agent()
    await agent.link.open()
    return agent
