"""A node's volumes on real mounts: what is offered, and what is removed."""

import asyncio
import contextlib
import os
import subprocess

import anyio
import pytest

from bidwire_node.events import Launch
from bidwire_node.hardware.inventory import HardwareInventory
from bidwire_node.keeper.protocol import Identity, Inventory, Kept
from bidwire_node.settings import node_settings
from bidwire_node.staging import volumes as module
from bidwire_node.staging.volumes import Unusable, Volumes
from bidwire_shared.model.job import JobSpec
from bidwire_shared.model.node_info import BEING_EMPTIED
from bidwire_shared.model.resources import Resources
from bidwire_shared.model.volumes import VolumeRequest
from bidwire_shared.protocol.messages import Grant
from tests.small_disk import mounted_tmpfs

pytestmark = pytest.mark.anyio
MIB = 2**20


class Agent(Volumes):
    def __init__(self, disk, tasks):
        settings = node_settings(disk.parent, state_dir=disk.parent, volumes=f"ssd={disk}", gpus="none")
        self._told = asyncio.Event()
        super().__init__(settings, "id", tasks, self._told.set)
        self._folder, self._bare = str(disk), HardwareInventory(settings).info

    @property
    def info(self):
        return self.described(self._bare)

    async def start(self, seq, size=MIB):
        spec = JobSpec(resources=Resources(volumes=(VolumeRequest("v", size, "ssd"),)))
        [made] = await self.make(
            Launch(seq, "job", spec, Grant(0, 1, volume_ids=(self._folder,))), None, False
        )
        with open(f"{made.folder}/data", "wb") as file:
            file.write(bytes(size))
        return made

    async def until_withheld(self, why):
        with anyio.fail_after(20):
            while self.info.withheld_volumes.get(0) != why:
                self._told.clear()
                await self._told.wait()


@contextlib.asynccontextmanager
async def agent_on(disk, *kept):
    async with anyio.create_task_group() as tasks:
        agent = Agent(disk, tasks)
        await agent.resume(Inventory(list(kept)))
        yield agent
        tasks.cancel_scope.cancel()


@pytest.fixture
def disk(tmp_path, monkeypatch):
    for name in "_LOOK_EVERY_S", "_REMOVE_AGAIN_S":
        monkeypatch.setattr(module, name, 0.02)
    with mounted_tmpfs(tmp_path / "disk") as folder:
        (folder / "bidwire-mine").write_bytes(bytes(16 * MIB))
        yield folder


def mount(*arguments):
    subprocess.run(["mount", *arguments], check=True)


async def test_a_new_agent_keeps_a_running_tasks_files_and_the_size_and_removes_forgotten_ones(disk):
    async with agent_on(disk) as agent:
        assert agent.info.hardware.volumes[0].size_bytes == 48 * MIB
        made = await agent.start(1, 20 * MIB)
    async with agent_on(disk, Kept(1, Identity("job", 0, 1, volumes=(made,)), 0.0)) as agent:
        assert (agent.info.hardware.volumes[0].size_bytes, agent.info.withheld_volumes) == (48 * MIB, {})
        assert os.listdir(made.folder) == ["data"]
    async with agent_on(disk) as agent:
        assert agent.info.withheld_volumes == {0: BEING_EMPTIED}
        await agent.until_withheld(None)
    assert os.listdir(disk) == ["bidwire-mine"]


async def test_a_link_that_a_task_leaves_is_not_followed(disk):
    async with agent_on(disk) as agent:
        made = await agent.start(1)
        os.rename(made.folder, f"{made.folder}-moved")
        os.symlink(disk, made.folder)
        await agent.empty(1)
        assert (os.listdir(disk), agent.info.withheld_volumes) == (["bidwire-mine"], {})


async def test_a_disk_that_turned_read_only_is_offered_again_only_once_it_is_empty(disk):
    async with agent_on(disk) as agent:
        await agent.start(1)
        mount("-o", "remount,ro", disk)
        await agent.empty(1)
        assert agent.info.withheld_volumes == {0: "its disk is read-only"}
        with pytest.raises(Unusable, match="read-only"):
            await agent.start(2)
        mount("-o", "remount,rw", disk)
        await agent.until_withheld(None)
        assert os.listdir(disk) == ["bidwire-mine"]


async def test_the_folder_under_an_unmounted_disk_is_not_offered_even_after_a_restart(disk):
    async with agent_on(disk):
        subprocess.run(["umount", "--lazy", disk], check=True)
    async with agent_on(disk) as agent:
        missing = agent.info
        mount("-t", "tmpfs", "-o", "size=8m", "tmpfs", disk)
        await agent.until_withheld(None)
    assert missing.withheld_volumes == {0: f"no disk is mounted at {disk}"}
    assert [info.hardware.volumes[0].size_bytes for info in (missing, agent.info)] == [48 * MIB, 8 * MIB]
