"""What the benchmarks share: the environment of a child, timers and the printed table."""

import compileall
import importlib.util
import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import click
import psutil

from bidwire.local.nats.programs import find_server

BIDWIRE = str(Path(sys.executable).with_name("bidwire"))
MIB = 2**20
PATIENCE_S = 300.0


def child_environment(folder: Path) -> dict[str, str]:
    """Keeps all state in `folder`, knows no cluster, and caches bytecode as an installed package does."""
    kept = {
        name: value
        for name, value in os.environ.items()
        if name != "PYTHONDONTWRITEBYTECODE" and not name.startswith(("BIDWIRE_", "RAY_", "DASK_", "HQ_"))
    }
    own = dict.fromkeys(("HOME", "TMPDIR"), str(folder))
    return kept | own | {"BIDWIRE_HOME": str(folder / "bidwire"), "BIDWIRE_NATS_SERVER": find_server()}


def prepare() -> None:
    """Have SIGTERM clean up as Ctrl-C does, and compile Bidwire, which an editable install leaves undone."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    for package in ("bidwire", "bidwire_node", "bidwire_requester", "bidwire_shared"):
        if (spec := importlib.util.find_spec(package)) and spec.origin:
            compileall.compile_dir(Path(spec.origin).parent, quiet=1)


def run_timed(command: Sequence[str], folder: Path, env: Mapping[str, str]) -> tuple[float, str]:
    """The seconds until the command exits, and its stdout. It must succeed."""
    started = time.perf_counter()
    # With a timeout, `run` polls for the exit at growing intervals, which would be counted.
    done = subprocess.run(
        command, cwd=folder, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False
    )
    seconds = time.perf_counter() - started
    if done.returncode:
        raise click.ClickException(f"`{' '.join(command)}` exited with {done.returncode}:\n{done.stderr}")
    return seconds, done.stdout


def cpu_seconds(pid: int) -> float:
    """From Linux's CPU clock for the process, since the usual counters move in steps of 10 ms."""
    if sys.platform == "linux":
        return time.clock_gettime(~pid << 3 | 2)
    return sum(psutil.Process(pid).cpu_times()[:2])


def percentile(values: Iterable[float], part: float) -> float:
    ordered = sorted(values)
    return ordered[math.ceil(part * len(ordered)) - 1]


def figure(value: float) -> str:
    """Three significant digits, or all of the whole part."""
    if not math.isfinite(value):
        return str(value)
    decimals = 2 - math.floor(math.log10(abs(value))) if value else 0
    return f"{value:,.{min(max(decimals, 0), 3)}f}"


def describe_machine() -> str:
    server = find_server()
    version = subprocess.check_output([server, "-v"], text=True).strip().replace(": v", " ")
    return (
        f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}, Python {sys.version.split()[0]}, {version}"
    )


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """As Markdown, with the columns aligned."""
    lines = [header, ["---"] * len(header), *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    print()
    for line in lines:
        print(f"| {' | '.join(map(str.ljust, line, widths))} |", flush=True)


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
