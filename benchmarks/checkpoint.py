"""Saves a 5 GB checkpoint, restores it on another node, and fetches it.

    python benchmarks/checkpoint.py [--megabytes 5000]

It prints each step's time and each process's peak memory. It exits with 1 if the bytes differ, or a process
of Bidwire's passed 300 MB. It needs Linux, and six times the data free in the temporary folder.
"""

import argparse
import contextlib
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from flood import MAX_RSS_MB, peak_rss_mb
from measuring import describe_machine, prepare, print_table
from transfer import DEADLINE_S, Meter

from tests.cluster import BIDWIRE, Cluster, until

TASK = """
if [ -e ckpt/sum ]; then cksum ckpt/model | cmp - ckpt/sum; exit; fi
head -c {}000000 /dev/urandom | tee ckpt/model | cksum | sed 's|$| ckpt/model|' > ckpt/sum
echo written; sleep 3600
"""


def measure(cluster: Cluster, megabytes: int) -> bool:
    meter = Meter(cluster)
    (cluster.work / "code").touch()
    job = cluster.submit("--checkpoint=ckpt", "--upload=code", "--shell", TASK.format(megabytes))
    until(lambda: time.sleep(1) or "written" in cluster.cli("logs", job).stdout, "the task", DEADLINE_S)
    meter.pids["second agent"] = cluster.add_node("b").process.pid
    cluster.cli("drain", "a", "--evict")
    moving = meter.step(BIDWIRE, "wait", job)
    getting = meter.step(BIDWIRE, "get", job)
    meter.step("sh", "-c", "cd results/0; cksum ckpt/model | cmp - ckpt/sum")
    [task] = cluster.json("status", job)["tasks"]
    assert [attempt["node"] for attempt in task["attempts"]] == ["a", "b"]
    print(f"evict, save, restore and check: {moving.seconds:.0f} s; get: {getting.seconds:.0f} s")
    peaks = {name: peak_rss_mb(pid) for name, pid in meter.pids.items()} | {"get": getting.peak_mb}
    print_table(("process", "peak MB"), [(name, f"{peak:.0f}") for name, peak in peaks.items()])
    return all(peak <= MAX_RSS_MB for name, peak in peaks.items() if name != "nats-server")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--megabytes", type=int, default=5000)
    megabytes = parser.parse_args().megabytes
    prepare()
    print(describe_machine())
    with tempfile.TemporaryDirectory(prefix="bidwire-checkpoint-") as folder:
        cluster = Cluster(Path(folder))
        try:
            passed = measure(cluster, megabytes)
        finally:
            with contextlib.redirect_stdout(None):
                cluster.close()
    sys.exit(not passed)


if __name__ == "__main__":
    main()
