"""Sends 1 GB to a task as an upload and fetches it back as its result, through the CLI.

    python benchmarks/transfer.py

It prints the time of each step and the peak memory of each process. It exits with 1 if the bytes that
come back differ, or a process of Bidwire's passed 300 MB. It needs Linux, and 7 GB free in the temporary
folder.
"""

import contextlib
import filecmp
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from flood import MAX_RSS_MB, peak_rss_mb
from measuring import describe_machine, prepare, print_table

from tests.cluster import Cluster

MEGABYTES = 1000
DEADLINE_S = 600


def step(cluster: Cluster, *arguments: str) -> tuple[float, float]:
    """A command's seconds and its peak memory."""
    started, peak = time.monotonic(), 0.0
    process = cluster.popen(*arguments, stdout=subprocess.DEVNULL, stderr=None)
    while process.poll() is None:
        assert time.monotonic() - started < DEADLINE_S, f"{arguments[0]} did not end"
        peak = max(peak, peak_rss_mb(process.pid))
        time.sleep(0.02)
    assert process.returncode == 0, f"{arguments[0]} exited with {process.returncode}"
    return time.monotonic() - started, peak


def transfer(cluster: Cluster) -> bool:
    with (cluster.work / "data").open("wb") as file:
        for _ in range(MEGABYTES):
            file.write(os.urandom(10**6))
    requester = cluster.start_requester()
    job = "--name", "big", "--upload", "data", "--output", "out", "--", "mv", "data", "out"
    agent = cluster.add_node("a")
    steps = {"submit": step(cluster, "submit", *job)}
    steps["wait"] = step(cluster, "wait", "big")
    steps["get"] = step(cluster, "get", "big")
    same = filecmp.cmp(cluster.work / "data", cluster.work / "results/0/out", shallow=False)

    [keeper] = [process for process in cluster.processes() if "bidwire_node.keeper" in process.cmdline()]
    pids = {"requester": requester.process.pid, "agent": agent.process.pid, "keeper": keeper.pid}
    peaks = {name: mb for name, (_, mb) in steps.items()} | {n: peak_rss_mb(pid) for n, pid in pids.items()}
    does = {"submit": "hash and upload", "wait": "fetch, copy, hash and publish", "get": "download"}
    print_table(["step", "seconds"], ([does[name], f"{s:.1f}"] for name, (s, _) in steps.items()))
    every = peaks | {"nats-server": peak_rss_mb(cluster.nats.process.pid)}
    print_table(["process", "peak RSS in MB"], ([name, f"{mb:.0f}"] for name, mb in every.items()))
    print(f"\nthe result {'equals' if same else 'DIFFERS FROM'} the upload")
    return same and max(peaks.values()) <= MAX_RSS_MB


def main() -> int:
    prepare()
    print(describe_machine())
    with tempfile.TemporaryDirectory(prefix="bidwire-transfer-") as folder:
        cluster = Cluster(Path(folder))
        try:
            return int(not transfer(cluster))
        finally:
            with contextlib.redirect_stdout(None):
                cluster.close()


if __name__ == "__main__":
    sys.exit(main())
