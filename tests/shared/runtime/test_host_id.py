import os
import subprocess
import sys

import pytest

from bidwire_shared.runtime import host_id
from bidwire_shared.runtime.host_id import boot_id, machine_id

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="containers and host names count on Linux")


def test_all_processes_of_a_machine_agree():
    code = "from bidwire_shared.runtime.host_id import boot_id, machine_id; print(machine_id(), boot_id())"
    printed = subprocess.check_output([sys.executable, "-P", "-c", code], cwd="/", text=True)
    assert printed.split() == [machine_id(), boot_id()]


@linux_only
def test_a_clone_under_another_host_name_is_another_machine(monkeypatch):
    here = machine_id()
    monkeypatch.setattr(os, "uname", lambda: os.uname_result(("Linux", "clone", "", "", "")))
    assert machine_id.__wrapped__() != here


@linux_only
@pytest.mark.parametrize("container", [True, False])
def test_the_root_device_counts_only_in_a_container(monkeypatch, container):
    ids = set()
    for device in (1, 2):
        with monkeypatch.context() as patch:
            patch.setattr(host_id, "_CONTAINER_MARKS", ("/",) * container)
            patch.setattr(os, "stat", lambda _, device=device: os.stat_result((0, 2, device, *[0] * 7)))
            ids.add(machine_id.__wrapped__())
    assert len(ids) == 1 + container
