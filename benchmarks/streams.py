"""Times a keystroke's echo in `bidwire shell`, and sends 1 GB through `bidwire run -i`.

    python benchmarks/streams.py [--megabytes 1000] [--keys 500]

A key is timed from its write to this end's terminal until its echo can be read there, beside a shell on a
bare terminal. While the data flows, keys are timed again, and so are the node's heartbeats as NATS delivers
them. It exits with 1 if the median echo takes 10 ms, a heartbeat is 100 ms late, the node is lost, the data
differs, or a process of Bidwire's passed 300 MB. It needs Linux.
"""

import argparse
import asyncio
import contextlib
import itertools
import os
import select
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec
import nats

sys.path.insert(0, str(Path(__file__).parent.parent))

from flood import LOST_AFTER, MAX_RSS_MB, peak_rss_mb
from measuring import PATIENCE_S, describe_machine, figure, percentile, prepare, print_table

from bidwire_shared.protocol.messages import Heartbeat, Up
from bidwire_shared.protocol.subjects import Subjects
from tests.cluster import BIDWIRE, Cluster

MAX_ECHO_MS = 10
MAX_LATE_MS = 100
KEY_PAUSE_S = 0.01
SHELL = ("env", "PS1=ready>", "bash", "--norc")


@contextlib.contextmanager
def on_terminal(cluster: Cluster, *command: str) -> Iterator[int]:
    """Gives the terminal's other side, once the shell has prompted."""
    keys, end = os.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), end)
    with subprocess.Popen(
        ["setsid", "--ctty", *command], env=cluster.env | {"TERM": "xterm"}, **streams
    ) as shell:
        try:
            read_until(keys, b"ready>")
            yield keys
        finally:
            shell.kill()
            os.close(keys)
            os.close(end)


def read_until(keys: int, text: bytes) -> None:
    shown = b""
    while text not in shown:
        assert select.select([keys], [], [], PATIENCE_S)[0], f"no {text!r} after {shown!r}"
        shown += os.read(keys, 4096)


def echoes_ms(keys: int, goes_on: Callable[[int], bool]) -> list[float]:
    """A letter and a backspace in turn, so that the line stays short."""
    times: list[float] = []
    while goes_on(len(times)):
        key, echo = (b"\x7f", b"\b") if len(times) % 2 else (b"x", b"x")
        started = time.perf_counter()
        os.write(keys, key)
        read_until(keys, echo)
        times.append(1000 * (time.perf_counter() - started))
        time.sleep(KEY_PAUSE_S)
    return times


def hear_heartbeats(url: str) -> list[float]:
    """The list grows by the time of each."""
    times: list[float] = []

    async def ignore(_: Exception) -> None:
        """The server goes first, at the end."""

    async def listen() -> None:
        connection = await nats.connect(url, allow_reconnect=False, error_cb=ignore)
        async for message in (await connection.subscribe(Subjects().up("a"))).messages:
            if any(
                isinstance(item, Heartbeat) for item in msgspec.msgpack.decode(message.data, type=Up).items
            ):
                times.append(time.monotonic())

    threading.Thread(target=asyncio.run, args=[listen()], daemon=True).start()
    return times


def piped(cluster: Cluster, *command: str) -> subprocess.Popen[bytes]:
    with (cluster.work / "data").open("rb") as data:
        return subprocess.Popen(
            command, env=cluster.env, stdin=data, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        )


def measure(cluster: Cluster, megabytes: int, count: int) -> bool:
    with (cluster.work / "data").open("wb") as data:
        data.writelines(os.urandom(10**6) for _ in range(megabytes))
    os.sync()
    requester = cluster.start_requester(f'lost_after = "{LOST_AFTER}"')
    agent = cluster.add_node("a", "--cpu", 4)
    [keeper] = [process for process in cluster.processes() if "bidwire_node.keeper" in process.cmdline()]
    beats, echoes = hear_heartbeats(cluster.requester_url), {}
    with on_terminal(cluster, *SHELL) as keys:
        echoes["a bare terminal"] = echoes_ms(keys, lambda done: done < count)
    started = time.monotonic()
    expected = piped(cluster, "sh", "-c", "cat | cksum").communicate()[0]
    local_s = time.monotonic() - started

    with on_terminal(cluster, BIDWIRE, "shell", "--", *SHELL) as keys:
        echoes["bidwire shell"] = echoes_ms(keys, lambda done: done < count)
        started, peaks = time.monotonic(), {"run": 0.0}
        run = piped(cluster, BIDWIRE, "run", "-i", "--", "cksum")

        def is_flowing(_: int) -> bool:
            peaks["run"] = max(peaks["run"], peak_rss_mb(run.pid))
            return run.poll() is None

        echoes["the same, beside the data"] = echoes_ms(keys, is_flowing)
        ended = time.monotonic()
    same = run.communicate()[0] == expected

    bare = statistics.median(echoes["a bare terminal"])
    print_table(
        ["echo", "keys", "p50, ms", "p99, ms", "p50 to bare"],
        (
            [
                name,
                str(len(ms)),
                *map(figure, (percentile(ms, 0.5), percentile(ms, 0.99), percentile(ms, 0.5) / bare)),
            ]
            for name, ms in echoes.items()
        ),
    )
    gaps = [(later, 1000 * (later - earlier)) for earlier, later in itertools.pairwise(beats)]
    before, during = [ms for at, ms in gaps if at < started], [ms for at, ms in gaps if at >= started]
    usual_ms, losses = statistics.median(before), requester.log.count("node lost")
    peaks |= {"requester": peak_rss_mb(requester.process.pid), "agent": peak_rss_mb(agent.process.pid)}
    peaks["keeper"] = peak_rss_mb(keeper.pid)
    took_s = ended - started
    print(
        f"\n{megabytes:,} MB took {took_s:.1f} s, which is {took_s / local_s:.1f} times a local pipe", end=""
    )
    print(f", and {'arrived whole' if same else 'DIFFERS'}")
    print(f"heartbeats: {usual_ms:.0f} ms apart, and at most {max(before):.0f} before the data", end="")
    print(f" and {max(during):.0f} during it ({len(during)} of them); nodes lost: {losses}")
    print("peak RSS in MB:", ", ".join(f"{name} {mb:.0f}" for name, mb in peaks.items()), end="")
    print(f"; nats-server {peak_rss_mb(cluster.nats.process.pid):.0f}")
    is_quick = statistics.median(echoes["bidwire shell"]) < MAX_ECHO_MS
    is_punctual = not losses and max(during) < usual_ms + MAX_LATE_MS
    return same and is_quick and is_punctual and max(peaks.values()) <= MAX_RSS_MB


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument("--keys", type=int, default=500)
    options = parser.parse_args()
    prepare()
    print(describe_machine())
    with tempfile.TemporaryDirectory(prefix="bidwire-streams-") as folder:
        cluster = Cluster(Path(folder))
        try:
            return int(not measure(cluster, options.megabytes, options.keys))
        finally:
            with contextlib.redirect_stdout(None):
                cluster.close()


if __name__ == "__main__":
    sys.exit(main())
