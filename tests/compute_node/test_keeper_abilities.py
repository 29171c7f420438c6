"""An award that the keeper could not confine or mask is handed back."""

import pytest

from bidwire_node.agent.keeper_abilities import KeeperAbilities
from bidwire_node.agent.state_machine import ComputeNode
from bidwire_node.engines.launch import Launcher
from bidwire_node.hardware.inventory import HardwareInventory
from bidwire_node.keeper.protocol import Inventory
from bidwire_node.settings import NodeSettings
from bidwire_shared.model.job import JobSpec
from bidwire_shared.protocol.messages import Award, Down, Grant, Leader, Returned


@pytest.mark.parametrize(
    ("fields", "secrets", "refusal"),
    [
        ({"owner": "ada", "untrusted": True}, {}, "cannot confine"),
        ({"owner": "owner"}, {"KEY": "value"}, "cannot mask"),
        ({"owner": "bo", "untrusted": True}, {}, None),
        ({"owner": "owner"}, {}, None),
    ],
)
@pytest.mark.anyio
async def test_a_keeper_of_the_last_release_gets_only_what_it_can_run(tmp_path, fields, secrets, refusal):
    settings = NodeSettings(name="n", state_dir=tmp_path, gpus=(), trust=("bo",))
    info = HardwareInventory(settings).info
    abilities = KeeperAbilities(settings, Launcher(settings, info), None, lambda: None)
    abilities.check(Inventory([]), None)
    node = ComputeNode("id", 1, "boot", 0, info, lambda *_: None, refuse=abilities.refusal)
    spec = JobSpec(command=("true",), secrets=tuple(secrets))
    award = Award(job="job", spec=spec, first_seq=1, grants=[Grant(0, 1)], secrets=secrets, **fields)
    down = Down(leader=Leader(cluster="c", epoch=1), node_id="id", incarnation=1, settled=0, items=[award])
    commands = node.step([down], 0.0)
    reasons = [item.reason for item in commands.up.items if isinstance(item, Returned)]
    assert len(commands.launches) == (0 if refusal else 1)
    assert [refusal in reason for reason in reasons] == ([True] if refusal else [])
