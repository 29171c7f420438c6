"""Sends 1 GB to a task as an upload, again after a one-line edit, and fetches it back as a result.

    python benchmarks/transfer.py [--megabytes 1000] [--files 1]

It prints each step's time, its CPU time in all processes, its ratio to doing the same locally in this run,
and each process's peak memory. It exits with 1 if the bytes that come back differ, the edit costs the store
1 MB, or a process of Bidwire's passed 300 MB. It needs Linux, and seven times the data free in the temporary
folder.
"""

import argparse
import contextlib
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil

sys.path.insert(0, str(Path(__file__).parent.parent))

from flood import MAX_RSS_MB, peak_rss_mb
from head import write_random
from measuring import describe_machine, prepare, print_table

from tests.cluster import BIDWIRE, Cluster

DEADLINE_S = 900
MAX_GROWTH_BYTES = 10**6
HASH_ALL = """
import hashlib, pathlib
for path in pathlib.Path("project").rglob("*.bin"):
    with path.open("rb") as file:
        hashlib.file_digest(file, "sha256")
"""


class Cost(NamedTuple):
    seconds: float
    cpu_s: float
    peak_mb: float


class Meter:
    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        daemons = {"requester": cluster.start_requester(), "agent": cluster.add_node("a")}
        cluster.cli("run", "true")
        [keeper] = [process for process in cluster.processes() if "bidwire_node.keeper" in process.cmdline()]
        self.pids = {name: daemon.process.pid for name, daemon in daemons.items()}
        self.pids |= {"keeper": keeper.pid, "nats-server": cluster.nats.process.pid}

    def cpu_s(self) -> float:
        daemons = sum(sum(psutil.Process(pid).cpu_times()[:2]) for pid in self.pids.values())
        return daemons + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    def step(self, *command: str) -> Cost:
        # So that no step pays for writing what an earlier one left in memory.
        os.sync()
        started, cpu_s, peak = time.monotonic(), self.cpu_s(), 0.0
        process = subprocess.Popen(
            command, cwd=self.cluster.work, env=self.cluster.env, stdout=subprocess.DEVNULL
        )
        while process.poll() is None:
            assert time.monotonic() - started < DEADLINE_S, f"{command} did not end"
            peak = max(peak, peak_rss_mb(process.pid))
            time.sleep(0.01)
        assert process.returncode == 0, f"{command} exited with {process.returncode}"
        return Cost(time.monotonic() - started, self.cpu_s() - cpu_s, peak)

    def stored_bytes(self) -> int:
        blocks = self.cluster.home.glob("up/nats/**/streams/*/msgs/*.blk")
        return sum(block.stat().st_size for block in blocks)


def transfer(cluster: Cluster, megabytes: int, files: int) -> bool:
    write_random(cluster.work / "project/data", megabytes * 10**6, files)
    (cluster.work / "project/train.py").write_text("rate = 0.1\n")
    meter, run = Meter(cluster), (BIDWIRE, "run", "--upload", "project")
    hashing, copying = meter.step(sys.executable, "-c", HASH_ALL), meter.step("cp", "-r", "project", "copy")
    shutil.rmtree(cluster.work / "copy")
    both = Cost(hashing.seconds + copying.seconds, hashing.cpu_s + copying.cpu_s, 0)
    steps = {"hash": (hashing, hashing), "cp -r": (copying, copying)}
    steps["a run without files, to cp -r"] = meter.step(BIDWIRE, "run", "true"), copying
    steps["first run, to hash and cp -r"] = meter.step(*run, "true"), both
    before = meter.stored_bytes()
    (cluster.work / "project/train.py").write_text("rate = 0.2\n")
    steps["run after the edit, to cp -r"] = meter.step(*run, "grep", "-q", "0.2", "project/train.py"), copying
    growth = meter.stored_bytes() - before
    # A byte more in each file makes it new to the store.
    script = "mv project/data out; find out -type f -exec truncate -s +1 {} +"
    steps["run with a new result, to hash and cp -r"] = (
        meter.step(*run, "--name=big", "--output=out", "--shell", script),
        both,
    )
    steps["get, to hash and cp -r"] = meter.step(BIDWIRE, "get", "big"), both
    steps["rm, to cp -r"] = meter.step(BIDWIRE, "rm", "big"), copying
    script = "find results/0/out -type f -exec truncate -s -1 {} +; diff -rq project/data results/0/out"
    same = not subprocess.run(["sh", "-c", script], cwd=cluster.work, check=False).returncode

    print_table(
        ["step", "seconds", "ratio", "CPU seconds", "ratio"],
        (
            [name, *(f"{x:.2f}" for x in (s, s / local.seconds, cpu_s, cpu_s / local.cpu_s))]
            for name, ((s, cpu_s, _), local) in steps.items()
        ),
    )
    peaks = {"client": max(cost.peak_mb for cost, _ in steps.values())}
    peaks |= {name: peak_rss_mb(pid) for name, pid in meter.pids.items()}
    print_table(["process", "peak RSS in MB"], ([name, f"{mb:.0f}"] for name, mb in peaks.items()))
    print(f"\nthe edit added {growth:,} bytes to the store")
    print(f"the result {'equals' if same else 'DIFFERS FROM'} the upload")
    del peaks["nats-server"]
    return same and growth < MAX_GROWTH_BYTES and max(peaks.values()) <= MAX_RSS_MB


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument("--files", type=int, default=1)
    options = parser.parse_args()
    prepare()
    print(describe_machine())
    with tempfile.TemporaryDirectory(prefix="bidwire-transfer-") as folder:
        cluster = Cluster(Path(folder))
        try:
            return int(not transfer(cluster, options.megabytes, options.files))
        finally:
            with contextlib.redirect_stdout(None):
                cluster.close()


if __name__ == "__main__":
    sys.exit(main())
