"""How long a wrapper may outlive its stopped trainer."""

from signal import SIGTERM

import pytest

from bidwire_node.keeper.processes.stop_rule import Process, Stopping

CATCHES = 1 << (SIGTERM - 1)


@pytest.mark.parametrize(("name", "is_ended"), [("uv", True), ("torchrun", False)])
def test_torchrun_may_wait_for_its_other_nodes(name, is_ended):
    wrapper = Process(1, 0, ("python", f"/bin/{name}"), "", "", "", CATCHES, 0)
    trainer = Process(2, 1, ("python", "train.py"), "", "", "", CATCHES, 0)
    stopping = Stopping(SIGTERM, 300)
    assert (2, SIGTERM) in stopping.step([wrapper, trainer], 0)
    assert stopping.step([wrapper], 1) == []
    assert ((1, SIGTERM) in stopping.step([wrapper], 60)) == is_ended
