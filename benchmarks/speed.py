"""Bidwire's speed and idle cost on two slots, beside a bare Popen loop, Ray, Dask and HyperQueue."""

import contextlib
import os
import select
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import click
import everyday
import psutil
from isolation import Namespace
from measuring import (
    BIDWIRE,
    MIB,
    PATIENCE_S,
    child_environment,
    cpu_seconds,
    describe_machine,
    figure,
    note,
    percentile,
    prepare,
    print_table,
    run_timed,
)

# Each system's workloads. It has a driver, peers/on_NAME.py, in lower case.
SYSTEMS = {
    "Popen": ("one_job",),
    "Bidwire": ("one_job", "colleague", "separate", "submit_many", "single", "calls"),
    "Ray": ("separate", "single", "calls"),
    "Dask": ("one_job", "separate", "single", "calls"),
    "HyperQueue": ("one_job", "separate", "single"),
}
PEERS = ("Ray", "Dask", "HyperQueue")
PARTS = (
    "one_job",
    "colleague",
    "separate",
    "submit_many",
    "calls",
    "latency",
    "cli",
    "start",
    "idle",
    "files",
)
ROWS = {
    "one_job": "one job, tasks/s",
    "colleague": "one job of a colleague's, confined, tasks/s",
    "colleague_ratio": "the colleague's over the owner's",
    "separate": "separate jobs, a call each, jobs/s",
    "submit_many": "separate jobs, `submit_many`, jobs/s",
    "calls": "Python calls, a `submit` each, calls/s",
    "p50": "idle submit to result, p50, ms",
    "p99": "idle submit to result, p99, ms",
    "start": "nothing to first result, s",
    "start_up": "the same with `up` and the Python client, s",
    "pss": "idle memory, PSS, MiB",
    "rss": "idle memory, RSS, MiB",
    "daemons_pss": "idle PSS without the client, MiB",
    "daemons_rss": "idle RSS without the client, MiB",
    "cpu": "idle CPU, % of a core",
    "run": "`bidwire run -- true`, ms",
    "imports": '`python -c "import nats, msgspec, click"`, ms',
    "run_ratio": "the first over the second",
} | everyday.ROWS
# What a row is compared with in a system that has no such way to submit.
_STAND_INS = {"one_job": ("separate",), "separate": ("one_job",), "submit_many": ("separate", "one_job")}
_METHOD = """
Every task is /bin/true, and is checked to have succeeded. Ray has no arrays, and only Bidwire has
`submit_many`: a ratio with no figure of its own uses that system's separate jobs, or the loop's one rate.
Each Python call returns its argument, which is checked. They run on two workers that are already warm.
Latencies are of jobs 70 ms apart, and their percentiles are over all rounds together.
Nothing to first result counts from before Python starts. For Bidwire it is `bidwire run -- true` with no
cluster, until it has exited. Idle figures follow the first result, and sum all of a system's processes
with its Python client, in which Dask's scheduler and all of HyperQueue run. PSS divides a shared page
among its users, and RSS counts it for each.
Only the part `files` has other tasks: a shell that reads a line of its upload, or that prints its index."""
_RUN_TRUE = [BIDWIRE, "run", "--", "true"]
_CLI_REPEATS = 5
_WARM_UP_TASKS = 20
_WARM_UP_CALLS = 1000
_SETTLE_S = 0.5
# HyperQueue holds a job until about 60 ms after the one before, so jobs back to back do not find it idle.
_PAUSE_S = 0.07

Figures = dict[str, float]


@dataclass(frozen=True)
class Plan:
    parts: tuple[str, ...]
    tasks: int
    calls: int
    samples: int
    idle_s: float
    megabytes: int
    peers: Path | None


@dataclass(frozen=True)
class Turn:
    """What one round found for one system."""

    figures: Figures
    latencies_ms: list[float]


class Driver:
    """A process that starts one system, and times workloads on it."""

    def __init__(self, system: str, python: str, folder: Path) -> None:
        self._system, self._log = system, folder / "driver.log"
        answers, theirs = os.pipe()
        self._answers = os.fdopen(answers)
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                [python, Path(__file__).absolute().parent / "peers" / f"on_{system.lower()}.py"],
                cwd=folder,
                env=child_environment(folder) | {"BENCHMARK_ANSWERS_FD": str(theirs)},
                pass_fds=[theirs],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                bufsize=0,
            )
        os.close(theirs)

    def seconds(self, workload: str, tasks: int) -> float:
        assert self.process.stdin
        with contextlib.suppress(BrokenPipeError):
            self.process.stdin.write(f"{workload} {tasks}\n".encode())
        if select.select([self._answers], [], [], PATIENCE_S)[0] and (line := self._answers.readline()):
            return float(line)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(5)
        said = self._log.read_text(errors="replace")[-3000:]
        raise click.ClickException(f"{self._system} did not finish the workload {workload}:\n{said}")

    def close(self) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.communicate(timeout=10)
        self._answers.close()


@contextlib.contextmanager
def scratch(namespace: Namespace) -> Iterator[Path]:
    """A folder for one system's turn, after which none of its processes is left."""
    with tempfile.TemporaryDirectory(prefix="speed") as folder:
        try:
            yield Path(folder)
        finally:
            namespace.clear()


def measure(system: str, plan: Plan, namespace: Namespace) -> Turn:
    figures: Figures = {}
    latencies_ms = []
    workloads = SYSTEMS[system]
    python = str(plan.peers / "bin" / "python") if plan.peers and system in PEERS else sys.executable
    with scratch(namespace) as folder:
        started = time.perf_counter()
        with contextlib.closing(Driver(system, python, folder)) as driver:
            if "single" in workloads:
                driver.seconds("single", 1)
                if "start" in plan.parts:
                    figures["start_up" if system == "Bidwire" else "start"] = time.perf_counter() - started
                if "idle" in plan.parts:
                    figures |= idle_cost(namespace, driver.process.pid, plan.idle_s, system == "Bidwire")
            driver.seconds(workloads[0], _WARM_UP_TASKS)
            if "latency" in plan.parts and "single" in workloads:
                for _ in range(plan.samples):
                    time.sleep(_PAUSE_S)
                    latencies_ms.append(1000 * driver.seconds("single", 1))
            if "cli" in plan.parts and system == "Bidwire":
                figures |= cli_cost(folder)
            wanted = {comparable(part, workloads) for part in plan.parts}
            for workload in filter(wanted.__contains__, workloads):
                if workload == "colleague":
                    driver.seconds(workload, _WARM_UP_TASKS)  # It has yet to be invited.
                if workload == "calls":
                    driver.seconds(workload, _WARM_UP_CALLS)
                count = plan.calls if workload == "calls" else plan.tasks
                figures[workload] = count / driver.seconds(workload, count)
    if "colleague" in figures and "one_job" in figures:
        figures["colleague_ratio"] = figures["colleague"] / figures["one_job"]
    if "start" in plan.parts and system == "Bidwire":
        figures["start"] = cold_start(namespace)
    if "files" in plan.parts and system == "Bidwire":
        with scratch(namespace) as folder:
            figures |= everyday.measure(folder, plan.tasks, plan.megabytes)
    return Turn(figures, latencies_ms)


def comparable(row: str, present: tuple[str, ...]) -> str | None:
    return next((name for name in (row, *_STAND_INS.get(row, ())) if name in present), None)


def idle_cost(namespace: Namespace, client: int, window_s: float, client_is_apart: bool) -> Figures:
    time.sleep(_SETTLE_S)
    before = {}
    for process in namespace.others():
        with contextlib.suppress(OSError):
            before[process.pid] = cpu_seconds(process.pid)
    started = time.perf_counter()
    time.sleep(window_s)
    elapsed = time.perf_counter() - started
    figures: Figures = defaultdict(float)
    for process in namespace.others():
        with contextlib.suppress(OSError, psutil.NoSuchProcess):
            figures["cpu"] += 100 * (cpu_seconds(process.pid) - before.get(process.pid, 0)) / elapsed
            memory = process.memory_full_info()
            for prefix in ("", "daemons_") if client_is_apart and process.pid != client else ("",):
                figures[f"{prefix}pss"] += memory.pss / MIB
                figures[f"{prefix}rss"] += memory.rss / MIB
    return figures


def cli_cost(folder: Path) -> Figures:
    env = child_environment(folder)
    commands = (_RUN_TRUE, [sys.executable, "-c", "import nats, msgspec, click"])
    pairs = [[run_timed(command, folder, env)[0] for command in commands] for _ in range(_CLI_REPEATS)]
    run, imports = map(median, zip(*pairs, strict=True))
    return {"run": 1000 * run, "imports": 1000 * imports, "run_ratio": run / imports}


def cold_start(namespace: Namespace) -> float:
    with scratch(namespace) as folder:
        return run_timed(_RUN_TRUE, folder, child_environment(folder))[0]


def summarise(turns: list[Turn]) -> Figures:
    figures = {row: median(turn.figures[row] for turn in turns) for row in turns[0].figures}
    if latencies := [ms for turn in turns for ms in turn.latencies_ms]:
        figures |= {"p50": median(latencies), "p99": percentile(latencies, 0.99)}
    return figures


def report(rounds: dict[str, list[Turn]]) -> None:
    medians = {system: summarise(turns) for system, turns in rounds.items()}
    rows = [row for row in ROWS if any(row in figures for figures in medians.values())]
    print_table(
        ["", *medians],
        ([ROWS[row], *(figure(f[row]) if row in f else "" for f in medians.values())] for row in rows),
    )
    ours = medians.pop("Bidwire", {})

    def ratio(row: str, theirs: Figures) -> str:
        other = comparable(row, tuple(theirs))
        return f"{ours[row] / theirs[other]:.2f}" if other and theirs[other] else ""

    ratios = [[ROWS[row], *(ratio(row, f) for f in medians.values())] for row in rows if row in ours]
    if ratios := [line for line in ratios if any(line[1:])]:
        print_table(["Bidwire's figure over that of", *medians], ratios)
    print(_METHOD)


@click.command()
@click.option(
    "--peers",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    metavar="VENV",
    help="An environment with benchmarks/peers/requirements.txt. Without it, no peer runs.",
)
@click.option("--system", "chosen", type=click.Choice(SYSTEMS, False), multiple=True, help="Default: all.")
@click.option("--part", "parts", type=click.Choice(PARTS), multiple=True, default=PARTS, help="Default: all.")
@click.option("--rounds", type=click.IntRange(1), default=3, show_default=True)
@click.option("--tasks", type=click.IntRange(1, 1_000_000), default=2000, show_default=True)
@click.option("--calls", type=click.IntRange(1, 1_000_000), default=20_000, show_default=True)
@click.option("--samples", type=click.IntRange(1), default=50, show_default=True, help="Latencies a round.")
@click.option(
    "--idle", "idle_s", type=click.FloatRange(0.1, 3600), default=3.0, show_default=True, help="Seconds."
)
@click.option("--megabytes", type=click.IntRange(1), default=1000, show_default=True, help="Of the upload.")
def main(
    peers: Path | None,
    chosen: tuple[str, ...],
    parts: tuple[str, ...],
    rounds: int,
    tasks: int,
    calls: int,
    samples: int,
    idle_s: float,
    megabytes: int,
) -> None:
    """Start each system afresh in each round, in a network namespace with loopback alone."""
    if peers and not (peers / "bin" / "python").exists():
        raise click.UsageError(f"{peers} has no bin/python: give --peers a virtual environment")
    if not peers and set(chosen) & set(PEERS):
        raise click.UsageError("a peer needs --peers VENV")
    systems = chosen or [system for system in SYSTEMS if peers or system not in PEERS]
    plan = Plan(parts, tasks, calls, samples, idle_s, megabytes, peers and peers.absolute())
    namespace = Namespace()
    print(f"{describe_machine()}; {tasks:,} tasks, {calls:,} calls, medians of {rounds}", flush=True)
    prepare()
    cold_start(namespace)
    found: dict[str, list[Turn]] = {system: [] for system in systems}
    for number in range(1, rounds + 1):
        for system, earlier in found.items():
            earlier.append(measure(system, plan, namespace))
            said = (f"{row} {figure(value)}" for row, value in summarise(earlier[-1:]).items())
            note(f"round {number}, {system}: {', '.join(said)}")
    report(found)


if __name__ == "__main__":
    main()
