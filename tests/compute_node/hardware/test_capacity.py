import os
import subprocess
import sys

import pytest

from bidwire_node.hardware.capacity import detect_cpu_milli, detect_disk_bytes, detect_memory_bytes

MIB = 2**20


def lay_out(root, cgroup, mounts, files):
    lines = [f"1 0 0:1 {top} {root}/{point} rw shared:1 - {rest}" for top, point, rest in mounts]
    for name, text in (files | {"proc/cgroup": cgroup, "proc/mountinfo": "\n".join(lines)}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
    return root / "proc"


def test_cgroup_v2_limits_of_every_ancestor_apply(tmp_path):
    files = {
        "c g/a/cpu.max": "50000 100000",
        "c g/a/memory.max": "max",
        "c g/a/b/cpu.max": "max 100000",
        "c g/a/b/memory.max": str(100 * MIB),
    }
    proc = lay_out(tmp_path, "0::/a/b", [("/", r"c\040g", "cgroup2 cgroup2 rw")], files)
    assert (detect_cpu_milli(proc), detect_memory_bytes(proc)) == (500, 100 * MIB)


def test_cgroup_v1_limits_apply_in_a_container(tmp_path):
    mounts = [
        ("/docker/x", "cpu", "cgroup cgroup rw,cpu,cpuacct"),
        ("/docker/x", "mem", "cgroup none rw,memory"),
    ]
    files = {
        "cpu/cpu.cfs_quota_us": "25000",
        "cpu/cpu.cfs_period_us": "100000",
        "mem/memory.limit_in_bytes": str(64 * MIB),
    }
    proc = lay_out(tmp_path, "4:memory:/docker/x\n3:cpuset:/\n2:cpu,cpuacct:/docker/x\n0::/", mounts, files)
    assert (detect_cpu_milli(proc), detect_memory_bytes(proc)) == (250, 64 * MIB)


def test_an_unlimited_cgroup_is_like_none(tmp_path):
    files = {
        "cg/cpu.cfs_quota_us": "-1",
        "cg/cpu.cfs_period_us": "1000",
        "cg/memory.limit_in_bytes": str(2**63),
    }
    proc = lay_out(tmp_path, "2:cpu,memory:/", [("/", "cg", "cgroup cgroup rw,cpu,memory")], files)
    assert detect_cpu_milli(proc) == detect_cpu_milli(tmp_path / "absent") >= 1000
    assert detect_memory_bytes(proc) == detect_memory_bytes(tmp_path / "absent") > 0


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="this system has no CPU affinity")
def test_cpu_affinity_limits_the_cpus():
    code = (
        "import os; from bidwire_node.hardware.capacity import detect_cpu_milli;"
        "os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); print(detect_cpu_milli())"
    )
    assert 0 < int(subprocess.check_output([sys.executable, "-P", "-c", code])) <= 1000


def test_files_that_tasks_write_do_not_change_the_disk(tmp_path):
    before = detect_disk_bytes(tmp_path / "not" / "yet")
    (tmp_path / "written").write_bytes(os.urandom(MIB))
    assert detect_disk_bytes(tmp_path) == before > 0
