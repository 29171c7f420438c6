"""What a later agent makes of an attempt that an earlier one had not finished publishing."""

import anyio
import pytest

from bidwire_node.engines.engine_set import EngineSet
from bidwire_node.engines.launch import Launcher
from bidwire_node.events import Cleared, Commands, Delivered, Finish
from bidwire_node.hardware.inventory import HardwareInventory
from bidwire_node.keeper.protocol import Exited, Identity, Staged
from bidwire_node.settings import NodeSettings
from bidwire_node.staging.stager import Stager
from bidwire_node.staging.transfers import Files
from bidwire_node.staging.volumes import Volumes
from bidwire_shared.runtime.host_id import boot_id
from bidwire_shared.transport.address import Address

pytestmark = pytest.mark.anyio
RECEIPT_1 = b"\x84\xa4type\xa9receipt-1\xa6result\xa5there\xa6digest\xc0\xa5error\xc0"


@pytest.fixture
def finish(tmp_path):
    for name in "state/staged/1/private", "results", "callers":
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "callers/a").write_text("first")
    settings = NodeSettings(
        name="n", state_dir=tmp_path / "state", allow_paths=(tmp_path / "results",), gpus=()
    )

    async def by_a_new_agent(boot, outputs=("a",), saves=""):
        publish = f"file://{tmp_path}/results"
        staged = Staged("process", f"{tmp_path}/callers", outputs, publish, boot=boot, saves=saves)
        work = Finish(Identity("job", 0, 1, staged=staged), Exited(1, 2.0, exit_code=0, started_at=1.0))
        launcher, events = Launcher(settings, HardwareInventory(settings).info), []
        files = Files(settings, Address("nats://127.0.0.1:1"))
        async with anyio.create_task_group() as tasks:
            engines, volumes = EngineSet(settings, "id"), Volumes(settings, "id", tasks)
            stager = Stager(settings, launcher, engines, files, volumes, tasks, events.append)
            stager.carry_out(Commands(finishes=[work]))
        return events

    return by_a_new_agent


async def test_outputs_are_published_once_though_their_folder_changes(finish, tmp_path):
    events = await finish(boot_id())
    (tmp_path / "callers/a").write_text("edited since")
    assert await finish(boot_id()) == events
    assert [path.read_text() for path in (tmp_path / "results").rglob("a")] == ["first"]


async def test_outputs_that_a_restart_of_the_machine_may_have_cut_short_are_never_accepted(finish):
    for _ in range(2):
        cleared, delivered = await finish("an earlier boot")
        assert cleared.lost
        assert delivered.result


async def test_a_task_whose_last_save_a_restart_of_the_machine_prevented_is_lost(finish, tmp_path):
    for _ in range(2):
        cleared, _ = await finish("an earlier boot", (), f"{tmp_path}/state/checkpoints-1/1")
        assert cleared.lost and "checkpoint" in cleared.error


async def test_a_receipt_in_the_first_format_stands_after_a_restart_of_the_machine(finish, tmp_path):
    (tmp_path / "state/staged/1/private/receipt").write_bytes(RECEIPT_1)
    assert await finish("an earlier boot") == [Cleared(1), Delivered(1, "there")]
