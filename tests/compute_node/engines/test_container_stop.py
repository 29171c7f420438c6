"""Which of a container's processes are its task's."""

import subprocess

from bidwire_node.engines.container.stop import _PRINT_TABLE, INITS_UMASK, parse_table


def test_the_sleeps_with_which_the_init_waits_are_not_the_tasks():
    with (
        subprocess.Popen(["sleep", "600"]) as tasks,
        subprocess.Popen(["sleep", "600"], umask=int(INITS_UMASK, 8)) as inits,
    ):
        try:
            table = subprocess.run(["sh", "-c", _PRINT_TABLE], capture_output=True, check=False).stdout
        finally:
            tasks.kill()
            inits.kill()
    pids = {process.pid for process in parse_table(table.decode(errors="replace"))}
    assert tasks.pid in pids and inits.pid not in pids
