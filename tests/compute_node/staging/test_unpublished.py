"""A task's work stays on the node whenever its outputs could not be published."""

import os
import pwd
import shutil
import socket
import subprocess
import tempfile
from contextlib import asynccontextmanager
from pathlib import Path
from unittest import mock

import anyio
import pytest

from bidwire_node.engines.engine_set import EngineSet
from bidwire_node.engines.launch import Launcher
from bidwire_node.events import Cleared, Commands, Delivered, Finish, Launch
from bidwire_node.hardware.inventory import HardwareInventory
from bidwire_node.keeper.protocol import Exited, Identity, Inventory, SetTimeout, Staged
from bidwire_node.settings import NodeSettings
from bidwire_node.staging import stager
from bidwire_node.staging.area import StagingArea, rescue
from bidwire_node.staging.checkpoints.store import Store
from bidwire_node.staging.transfers import Files
from bidwire_node.staging.volumes import Volumes
from bidwire_shared.model.job import Input, JobSpec
from bidwire_shared.protocol.messages import Grant
from bidwire_shared.runtime.host_id import boot_id
from bidwire_shared.transport.address import Address
from tests.file_servers import read_files, write_files
from tests.nats_cluster import until

pytestmark = pytest.mark.anyio
WORK = {"out/model": "days of work"}


class Node:
    def __init__(self, base, user=None):
        self.state, self.results, self.user, self.events = base / "state", base / "results", user, []
        write_files(base, {"state": None, "results": None})
        self.area = StagingArea(self.state)

    @asynccontextmanager
    async def agent(self):
        settings = NodeSettings(
            name="n", state_dir=self.state, allow_paths=(self.results,), allow_urls=("127.0.0.1",), gpus=()
        )
        launcher, engines = Launcher(settings, HardwareInventory(settings).info), EngineSet(settings, "id")
        files = Files(settings, Address("nats://127.0.0.1:1"))
        async with anyio.create_task_group() as tasks:
            volumes = Volumes(settings, "id", tasks)
            yield stager.Stager(settings, launcher, engines, files, volumes, tasks, self.events.append)
        await files.close()

    def ran(self, seq, files=WORK, publish="file:///not-allowed", exit_code=0, ran_s=1):
        account = self.user and pwd.getpwnam(self.user)
        made = self.area.make(seq, account)
        folder = write_files(made.task, files)
        if account:
            self.area.hand_over(made, account)
        staged = Staged("process", str(folder), ("out",), publish, user=self.user, boot=boot_id())
        identity = Identity("job", seq, 1, fresh_folder=True, staged=staged)
        made.expect_outputs(identity)
        return Finish(identity, Exited(seq, 1.0 + ran_s, exit_code=exit_code, started_at=1.0))

    async def finish(self, *arguments, **fields):
        """One agent reports the end, and the next finds that the cluster has it."""
        async with self.agent() as agent:
            agent.carry_out(Commands(finishes=[self.ran(*arguments, **fields)]))
        async with self.agent() as agent:
            agent.sweep(Inventory([]))
        assert os.listdir(self.state / "staged") == []
        return self.events[-1]

    def shelved(self):
        return sorted(os.listdir(self.state / "unpublished"))


@pytest.fixture
def node(tmp_path):
    return Node(tmp_path.resolve())


async def test_each_failed_task_of_a_sweep_keeps_its_files_where_its_error_says(node):
    errors = [(await node.finish(seq)).error for seq in (1, 2)]
    for seq, error in enumerate(errors, 1):
        folder = node.state / f"unpublished/job-{seq}-1/task"
        assert "--allow-path does not cover" in error and f"in {folder})" in error
        assert read_files(folder) == WORK


async def test_a_long_run_that_misnamed_its_output_is_kept_but_no_short_or_failed_one(node):
    fields = {"files": {"ouy/model": "days of work"}, "publish": f"file://{node.results}"}
    assert "stay on the node" in (await node.finish(1, ran_s=3600, **fields)).error
    await node.finish(2, **fields)
    await node.finish(3, ran_s=3600, exit_code=1, **fields)
    await node.finish(4, ran_s=3600, publish=fields["publish"])
    assert node.shelved() == ["job-1-1"]


async def test_publishing_that_a_cancel_cuts_short_loses_nothing(node):
    async with node.agent() as agent:
        agent.carry_out(Commands(finishes=[node.ran(1, publish="cluster")]))
        await until(lambda: node.events == [Cleared(1)])
        agent.carry_out(Commands(abandons=[1]))
        agent.carry_out(Commands(forgets=[1]))
    assert read_files(node.state / "unpublished/job-1-1/task") == WORK


async def test_an_agent_honours_the_first_format_of_the_mark_to_keep_a_folder(node):
    write_files(node.state / "staged/5", {"task/a": "1", "private/keep-1": ("link", "job-0-1")})
    async with node.agent() as agent:
        agent.sweep(Inventory([]))
    assert read_files(node.state / "unpublished/job-0-1/task") == {"a": "1"}


async def test_a_temporary_node_can_hand_on_what_it_was_to_keep(node, tmp_path):
    assert not rescue(node.state, tmp_path / "saved")
    async with node.agent() as agent:
        agent.carry_out(Commands(finishes=[node.ran(1)]))
    assert rescue(node.state, tmp_path / "saved")
    assert read_files(tmp_path / "saved/job-1-1/task") == WORK


async def test_a_folder_without_any_record_is_kept_and_one_being_prepared_is_not(node):
    write_files(node.state / "staged/5", {"task/a": "1", "private": None})
    write_files(node.area.make(6).task, {"input": "1"})
    async with node.agent() as agent:
        agent.sweep(Inventory([]))
    assert read_files(node.state / "unpublished/unknown-5/task") == {"a": "1"}
    assert (node.shelved(), os.listdir(node.state / "staged")) == (["unknown-5"], [])


async def test_work_is_kept_though_no_record_of_its_end_can_be_written(node):
    finish = node.ran(1)
    (node.area.folder(1).private / "receipt").mkdir()
    async with node.agent() as agent:
        agent.carry_out(Commands(finishes=[finish]))
    async with node.agent() as agent:
        agent.sweep(Inventory([]))
    assert read_files(node.state / "unpublished/job-1-1/task") == WORK


async def test_a_temporary_node_hands_on_a_killed_tasks_outputs_but_no_empty_folder(node, tmp_path):
    node.ran(1)
    node.ran(2, {"input": "1"})
    assert rescue(node.state, tmp_path / "saved")
    assert os.listdir(tmp_path / "saved") == ["job-1-1"]


async def ends_with_no_snapshot(node, agent, monkeypatch, after_unsent_save=False):
    """The task finishes, and leaves a checkpoint of which no snapshot can be taken."""
    monkeypatch.setattr(Store, "tell_trouble", told := mock.AsyncMock())
    spec = JobSpec(("true",), checkpoint="ckpt", checkpoint_every_s=0.2, publish="file:///not-allowed")
    agent.carry_out(Commands(prepares=[Launch(1, "job", spec, Grant(0, 1))]))
    await until(lambda: node.events)
    identity, checkpoint = node.events[0].order.identity, node.area.folder(1).task / "ckpt"
    agent.make_way(1)
    if after_unsent_save:
        (checkpoint / "model").write_text("an hour of work")
        await until(lambda: told.called)
    shutil.rmtree(checkpoint)
    checkpoint.write_text("days of work")
    agent.carry_out(Commands(finishes=[Finish(identity, Exited(1, 2.0, exit_code=0, started_at=1.0))]))
    await until(lambda: isinstance(node.events[-1], Delivered))


async def test_an_older_unsent_save_is_not_kept_in_place_of_a_finished_tasks_last(node, monkeypatch):
    async with node.agent() as agent:
        await ends_with_no_snapshot(node, agent, monkeypatch, after_unsent_save=True)
        agent.carry_out(Commands(forgets=[1]))
    assert read_files(node.state / "unpublished/job-0-1-checkpoint/task") == {"ckpt": "days of work"}


async def test_the_next_agent_keeps_a_folder_that_has_the_only_last_save(node, monkeypatch):
    async with node.agent() as agent:
        await ends_with_no_snapshot(node, agent, monkeypatch)
    async with node.agent() as agent:
        agent.sweep(Inventory([]))
    assert read_files(node.state / "unpublished/job-0-1-checkpoint/task") == {"ckpt": "days of work"}


async def test_a_finished_tasks_checkpoint_stays_if_the_machine_restarts_before_its_save(node, monkeypatch):
    spec = JobSpec(("true",), checkpoint="ckpt", publish="file:///not-allowed")
    async with node.agent() as agent:
        agent.carry_out(Commands(prepares=[Launch(1, "job", spec, Grant(0, 1))]))
        await until(lambda: node.events)
    (node.area.folder(1).task / "ckpt/model").write_text("days of work")
    finish = Finish(node.events[0].order.identity, Exited(1, 2.0, exit_code=0, started_at=1.0))
    monkeypatch.setattr(stager, "boot_id", lambda: "a later boot")
    async with node.agent() as agent:
        agent.carry_out(Commands(finishes=[finish]))
        await until(lambda: isinstance(node.events[-1], Delivered))
        agent.carry_out(Commands(forgets=[1]))
    assert read_files(node.state / "unpublished/job-0-1-checkpoint/task") == {"ckpt/model": "days of work"}


async def test_nothing_goes_for_its_age(node):
    await node.finish(1)
    os.utime(node.state / "unpublished/job-1-1", (0, 0))
    await node.finish(2)
    assert node.shelved() == ["job-1-1", "job-2-1"]


@pytest.fixture
def small_disk():
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        mount = ["mount", "-t", "tmpfs", "-o", "size=1m,mode=755", "tmpfs", folder]
        if os.geteuid() or subprocess.run(mount, capture_output=True, check=False).returncode:
            pytest.skip("needs the right to mount")
        yield Path(folder)
        subprocess.run(["umount", folder], check=True)


@pytest.mark.parametrize("user", [None, "nobody"])
async def test_a_full_disk_publishes_no_half_file_and_keeps_the_whole_one(small_disk, user):
    node, work = Node(small_disk, user), {"out/model": "x" * 700_000}
    delivered = await node.finish(1, work, f"file://{node.results}")
    assert delivered.result is None and "No space left" in delivered.error
    assert read_files(node.state / "unpublished/job-1-1/task") == work
    assert not any(path.is_file() for path in node.results.rglob("*"))


@pytest.mark.parametrize("is_new", [False, True])
async def test_a_timeout_also_ends_a_fetch_that_hangs(node, monkeypatch, is_new):
    monkeypatch.setattr(stager, "LEAST_PREPARING_S", 0)
    monkeypatch.setattr("bidwire_shared.runtime.threads._STOP_S", 0)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        item = Input(f"http://127.0.0.1:{silent.getsockname()[1]}/a", "a")
        async with node.agent() as agent:
            spec = JobSpec(("true",), inputs=(item,), timeout_s=None if is_new else 0.1)
            agent.carry_out(Commands(prepares=[Launch(1, "job", spec, Grant(0, 1))]))
            if is_new:
                await anyio.wait_all_tasks_blocked()
                agent.carry_out(Commands(timeouts=[SetTimeout(1, 0.1)]))
    [failure] = node.events
    assert failure.exit_code == 124 and "fetching its inputs" in failure.error
