import os
import signal
import sys

import pytest

from bidwire.up import supervisor
from bidwire.up.plan import Child, read_plan
from bidwire.up.supervisor import Process, open_log, rotate
from bidwire_shared.errors import ClusterError
from tests.cluster import until


def test_a_full_log_is_moved_aside_under_its_writer(tmp_path):
    path = tmp_path / "up.log"
    writer = open_log(str(path))
    os.write(writer, b"old line\n" * 20)
    rotate(str(path), limit=1000)
    assert path.stat().st_size == 180
    rotate(str(path), limit=100)
    os.write(writer, b"new line\n")
    os.close(writer)
    assert path.read_bytes() == b"new line\n"
    assert (tmp_path / "up.log.1").read_bytes() == b"old line\n" * 20


def test_a_child_that_keeps_dying_waits_ever_longer_up_to_a_limit(tmp_path):
    process = Process(Child("crasher", ["/bin/false"]), tmp_path)
    assert [process.back_off() for _ in range(11)] == [0.1 * 2**n for n in range(9)] + [30, 30]


def test_a_child_that_ignores_sigterm_is_killed(tmp_path, monkeypatch):
    monkeypatch.setattr(supervisor, "STOP_S", 0.05)
    log = tmp_path / "log"
    code = (
        f"import signal, time; signal.signal({signal.SIGTERM:d}, signal.SIG_IGN); print(1); time.sleep(100)"
    )
    process = Process(Child("deaf", [sys.executable, "-uc", code], str(log)), tmp_path)
    process.start()
    pid = process.pid
    until(log.read_bytes)
    process.stop()
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


@pytest.mark.parametrize(("text", "said"), [('{"version": 2}', "newer Bidwire"), ("{", "damaged")])
def test_an_unreadable_plan_is_refused(tmp_path, text, said):
    (tmp_path / "plan.json").write_text(text)
    with pytest.raises(ClusterError, match=said):
        read_plan(tmp_path)
