"""One task prints 1 GB as fast as it can, while short jobs go to the same node one after another.

    python benchmarks/flood.py

It runs twice: with a log limit, and with the default, which keeps everything. `bidwire run` follows
the output. It exits with 1 if a node was lost, a short job stalled, output went missing, or a process
of Bidwire's passed 300 MB. It needs Linux, and 3 GB free in the temporary folder.
"""

import contextlib
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

import bidwire
from bidwire.local.nats.programs import find_server
from tests.cluster import Cluster

FLOOD_BYTES = 10**9
SMALL_LOG_BYTES = 64 * 2**20
MAX_RSS_MB = 300
# A twentieth of the default, so that a delayed heartbeat shows.
LOST_AFTER = "3s"
STALLED_S = 10
DEADLINE_S = 300


def peak_rss_mb(pid: int) -> float:
    """The kernel's own high-water mark, or 0 once the process has ended."""
    with contextlib.suppress(OSError):
        if found := re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text()):
            return int(found[1]) * 1024 / 1e6
    return 0


def flood(cluster: Cluster, node_flags: list[str], least_bytes: int) -> bool:
    requester = cluster.start_requester(f'lost_after = "{LOST_AFTER}"')
    agent = cluster.add_node("a", "--cpu", 4, *node_flags)
    [keeper] = [process for process in cluster.processes() if "bidwire_node.keeper" in process.cmdline()]
    start = time.monotonic()
    script = f"yes 'one line of the output of a task that is very loud' | head -c {FLOOD_BYTES}"
    run = cluster.popen("run", "--", "sh", "-c", script, stderr=subprocess.DEVNULL)
    counter = subprocess.Popen(["wc", "-c"], stdin=run.stdout, stdout=subprocess.PIPE)
    pids = {"requester": requester.process.pid, "agent": agent.process.pid, "keeper": keeper.pid}
    peaks, waits = {"run": 0.0}, []
    with bidwire.Client(cluster.url) as client:
        while run.poll() is None:
            assert time.monotonic() - start < DEADLINE_S, "the flood did not end"
            submitted = time.monotonic()
            assert client.submit(["echo", "hello"]).wait(DEADLINE_S).state == "succeeded"
            waits.append(time.monotonic() - submitted)
            peaks["run"] = max(peaks["run"], peak_rss_mb(run.pid))
            time.sleep(0.05)
    received = int(counter.communicate()[0])
    peaks |= {name: peak_rss_mb(pid) for name, pid in pids.items()}
    losses = requester.log.count("node lost")
    print(f"  run exited with {run.returncode} after {time.monotonic() - start:.1f} s and {received:,} bytes")
    print(f"  {len(waits)} short jobs: median {statistics.median(waits):.3f} s, worst {max(waits):.3f} s")
    print(f"  nodes lost: {losses}")
    print("  peak RSS in MB:", ", ".join(f"{name} {mb:.0f}" for name, mb in peaks.items()), end="")
    print(f"; nats-server {peak_rss_mb(cluster.nats.process.pid):.0f}")
    # `run` exits with 125 if it could not print all.
    code = 0 if least_bytes == FLOOD_BYTES else 125
    whole = run.returncode == code and least_bytes <= received <= FLOOD_BYTES
    return whole and not losses and max(waits) < STALLED_S and max(peaks.values()) <= MAX_RSS_MB


def main() -> int:
    subprocess.run([find_server(), "-v"], check=True)
    passed = []
    for flags, least_bytes in (["--max-log", "64MiB"], SMALL_LOG_BYTES), ([], FLOOD_BYTES):
        print(" ".join(flags) or "the default log limit")
        with tempfile.TemporaryDirectory(prefix="bidwire-flood-") as folder:
            cluster = Cluster(Path(folder))
            try:
                passed.append(flood(cluster, flags, least_bytes))
            finally:
                with contextlib.redirect_stdout(None):
                    cluster.close()
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
