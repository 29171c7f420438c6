"""How long a wrapper may outlive its stopped trainer."""

from signal import SIGTERM

import pytest

from bidwire_node.keeper.processes.stop_rule import Process, Stopping

CATCHES = 1 << (SIGTERM - 1)


@pytest.mark.parametrize(
    ("name", "is_ended"), [("uv", True), ("torchrun", False), ("mpirun", False), ("orted", False)]
)
def test_a_launcher_may_wait_for_its_other_nodes(name, is_ended):
    wrapper = Process(1, 0, ("python", f"/bin/{name}"), "", "", "", CATCHES, 0)
    trainer = Process(2, 1, ("python", "train.py"), "", "", "", CATCHES, 0)
    stopping = Stopping(SIGTERM, 300)
    assert (2, SIGTERM) in stopping.step([wrapper, trainer], 0)
    assert stopping.step([wrapper], 1) == []
    assert ((1, SIGTERM) in stopping.step([wrapper], 60)) == is_ended


@pytest.mark.parametrize(("arguments", "is_ended"), [(("--serve",), True), (("1", "orted"), False)])
def test_a_command_on_another_node_may_outlast_the_trainer_here(arguments, is_ended):
    rsh = Process(1, 0, ("python", "-I", "/bin/bidwire-rsh.py", *arguments), "", "", "", 0, 0)
    trainer = Process(2, 0, ("python", "train.py"), "", "", "", CATCHES, 0)
    stopping = Stopping(SIGTERM, 300)
    assert (2, SIGTERM) in stopping.step([rsh, trainer], 0)
    assert ((1, SIGTERM) in stopping.step([rsh], 60)) == is_ended
