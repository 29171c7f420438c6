import os
import signal
import subprocess
import sys

import anyio
import pytest

from bidwire_shared.errors import ClusterError
from bidwire_shared.runtime.daemon import run_daemon


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_cancels_main_and_a_second_one_lets_it_finish_cleaning_up(number):
    cleaned = []

    async def main():
        try:
            os.kill(os.getpid(), number)
            await anyio.sleep_forever()
        finally:
            with anyio.CancelScope(shield=True):
                os.kill(os.getpid(), number)
                await anyio.wait_all_tasks_blocked()
                cleaned.append(True)

    run_daemon(main)
    assert cleaned == [True]


STUCK = """
import time, anyio
from bidwire_shared.runtime import daemon
daemon._LOOK_S, daemon._STUCK_LOOKS = 0.005, 40

async def blocks_the_loop():
    await anyio.sleep(0.4)
    print("outlived an idle time", flush=True)
    time.sleep(60)

daemon.run_daemon(blocks_the_loop)
"""


def test_a_daemon_whose_loop_is_stuck_says_where_and_exits():
    done = subprocess.run([sys.executable, "-c", STUCK], capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout) == (125, "outlived an idle time\n")
    assert "in blocks_the_loop" in done.stderr


def failing_with(error):
    async def main():
        async with anyio.create_task_group(), anyio.create_task_group():
            raise error

    return main


def test_an_error_for_users_comes_out_of_its_groups():
    with pytest.raises(ClusterError, match="refused"):
        run_daemon(failing_with(ClusterError("refused")))


def test_a_bug_is_not_hidden_behind_an_error_for_users():
    with pytest.raises(ExceptionGroup) as raised:
        run_daemon(failing_with(ExceptionGroup("both", [ClusterError("refused"), KeyError("bug")])))
    assert raised.group_contains(KeyError)
