"""Times one system's workloads as speed.py asks for them. It needs only the standard library."""

import os
import socket
import sys
import time
from collections.abc import Callable, Iterable, Mapping

COMMAND = ["/bin/true"]
SLOTS = 2

# Runs so many tasks, and returns whether each succeeded.
Workload = Callable[[int], Iterable[bool]]


def require_isolation() -> None:
    """The peers listen on every interface or probe the network, so they get none but loopback."""
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("a peer runs only where loopback is the one interface: start it through speed.py")


def echoed(results: Iterable[int]) -> list[bool]:
    """Whether each of the calls that were given 0, 1, 2 and so on has returned its own."""
    return [result == index for index, result in enumerate(results)]


def serve(workloads: Mapping[str, Workload]) -> None:
    """Answer each line `WORKLOAD TASKS` with the seconds that it took, until stdin ends."""
    with open(int(os.environ["BENCHMARK_ANSWERS_FD"]), "w", buffering=1) as answers:
        for line in sys.stdin:
            name, tasks = line.split()
            print(_timed(workloads[name], int(tasks)), file=answers)


def _timed(workload: Workload, tasks: int) -> float:
    started = time.perf_counter()
    succeeded = sum(workload(tasks))
    seconds = time.perf_counter() - started
    if succeeded != tasks:
        raise RuntimeError(f"only {succeeded} of {tasks} tasks succeeded")
    return seconds
