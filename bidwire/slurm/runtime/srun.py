"""srun inside a job: has each node start its tasks of a step, and passes signals and input on to them."""

from __future__ import annotations

import contextlib
import json
import math
import os
import re
import shlex
import signal
import subprocess
import sys
import threading
import time
from typing import Mapping

from . import layout, processes, values
from .arguments import Option, by_name
from .file_names import file_name, open_output
from .layout import own_file
from .lists import write_counts
from .options import SRUN, honoured
from .placement import Placement, Share, job_gpus
from .refusal import Refusal
from .step import Order, Task, digest, note_signal

_PASSED_ON = "TERM", "INT", "HUP", "QUIT", "USR1", "USR2", "ALRM", "CONT", "URG", "XCPU", "WINCH"


class _Node:
    """The process that runs one node's tasks. It kills them if this one goes away."""

    def __init__(self, node: int, order: Order) -> None:
        self._node, self._digest = node, digest(json.dumps(order))
        self._is_here = node == int(os.environ.get("BIDWIRE_NODE_RANK", "0"))
        if self._is_here:
            argv = [sys.executable, "-I", "-S", layout.runtime_path(), "tasks-here", self._digest]
        else:
            # The command is signed on its way and the input is not, so the digest vouches for the order.
            argv = self._over_there("tasks", self._digest)
        self.process = processes.start(argv, os.environ, subprocess.PIPE, subprocess.PIPE, subprocess.PIPE)
        self.tell(order)

    def tell(self, value: Order | str | None) -> None:
        assert self.process.stdin
        processes.write_all(self.process.stdin.fileno(), f"{json.dumps(value)}\n".encode())

    def signal(self, number: int) -> None:
        arguments = [self._digest, str(int(number))]
        if self._is_here:
            note_signal(arguments)
        elif self.process.poll() is None:
            argv, nothing = self._over_there("step-signal", *arguments), subprocess.DEVNULL
            subprocess.Popen(argv, stdin=nothing, stdout=nothing, stderr=nothing, start_new_session=True)

    def _over_there(self, *program: str) -> list[str]:
        start = shlex.join(["exec", *layout.command(*program)])
        return ["sh", os.environ["BIDWIRE_RSH"], "--stdin", str(self._node), start]


def main(arguments: list[str]) -> int:
    given, command = SRUN.read_argv(arguments)
    options = by_name(honoured(given))
    if not command:
        raise Refusal("give a command to run")
    _check(options, command)
    limit_s = (values.limit_s(options["time"]) if "time" in options else None) or math.inf
    placement = Placement(options, os.environ)
    shares = placement.claim()
    caught: list[int] = []
    woken = processes.catch([signal.Signals[f"SIG{name}"] for name in _PASSED_ON], caught)
    orders = _orders(options, command, placement, shares, processes.enter_step())
    processes.allow_files(3 * len(shares))
    nodes = [_Node(share.node, order) for share, order in zip(shares, orders)]
    if "input" not in options:
        threading.Thread(target=_pass_input, args=(nodes,), daemon=True).start()
    return _follow(nodes, orders[0], woken, caught, limit_s)


def _check(options: Mapping[str, Option], command: list[str]) -> None:
    if "mpi" in options and options["mpi"].value != "none":
        raise options["mpi"].refusal("this srun has no PMI: start the program with mpirun")
    if "jobid" in options and options["jobid"].value != os.environ["SLURM_JOB_ID"]:
        raise options["jobid"].refusal("a step runs in the job that starts it: leave this out")
    if "pty" in options:
        raise options["pty"].refusal("a step has no terminal: leave this out")
    for name in options.keys() & {"signal", "test-only", "dependency", "begin"}:
        raise options[name].refusal("a step cannot have this: give it to sbatch")
    if command[0] == ":":
        raise Refusal("a step has one command: start each part with an srun of its own")


def _orders(
    options: Mapping[str, Option], command: list[str], placement: Placement, shares: list[Share], step: int
) -> list[Order]:
    def text(name: str) -> str:
        return options[name].value if name in options else ""

    counts = [share.tasks for share in shares]
    shared = {**_changes(options), **_step_variables(placement, shares, step)}
    output, error = text("output"), text("error") or text("output")
    truncates = (
        not values.appends(options["open-mode"])
        if text("open-mode")
        else layout.setting("OPEN_MODE") != "append"
    )
    if truncates and len(shares) > 1:
        # A file that the nodes share is emptied once, before any of them writes.
        for pattern in {output, error} - {""}:
            if not re.search("%[0-9]*[tnN]", pattern):
                os.close(
                    open_output(file_name(pattern, {**os.environ, "SLURM_STEP_ID": str(step)}), truncate=True)
                )
                truncates = False
    bound = values.bound_gpus(
        options.get("gpu-bind") or Option("gpu-bind", os.environ.get("SLURM_GPU_BIND", ""))
    )
    each = placement.gpus_per_task if bound is None else bound
    distribution = options.get("distribution") or Option(
        "distribution", os.environ.get("SLURM_DISTRIBUTION", "")
    )
    ranks = _ranks(counts, values.is_cyclic(distribution))
    return [
        Order(
            command=command,
            folder=_folder(text("chdir")),
            changes={**shared, "SLURM_NODEID": str(at), "SLURM_GTIDS": ",".join(map(str, ranks[at]))},
            tasks=[Task(rank, _gpus_of(share, local, each)) for local, rank in enumerate(ranks[at])],
            cpus_per_task=placement.cpus_per_task,
            output=output,
            error=error,
            input=text("input"),
            truncates=truncates,
            labels="label" in options,
            by_line="label" in options or (sum(counts) > 1 and "unbuffered" not in options),
            stops_on_failure="kill-on-bad-exit" in options and text("kill-on-bad-exit") != "0",
        )
        for at, share in enumerate(shares)
    ]


def _ranks(counts: list[int], cyclic: bool) -> list[list[int]]:
    places = [(node, local) for node, count in enumerate(counts) for local in range(count)]
    ranks: list[list[int]] = [[] for _ in counts]
    for rank, (node, _) in enumerate(sorted(places, key=lambda place: place[::-1]) if cyclic else places):
        ranks[node].append(rank)
    return ranks


def _gpus_of(share: Share, local: int, each: int) -> list[int] | None:
    pool = share.gpus or list(range(len(job_gpus())))
    return (
        [pool[at % len(pool)] for at in range(local * each, (local + 1) * each)]
        if each and pool
        else share.gpus
    )


def _folder(chosen: str) -> str:
    """Relative within the task's own folder, which has another name on each node."""
    folder = os.path.realpath(chosen or ".")
    relative = os.path.relpath(folder, os.path.realpath(layout.task_folder()))
    return folder if relative.split("/")[0] == ".." else relative


def _changes(options: Mapping[str, Option]) -> dict[str, str | None]:
    """What the script has set or unset. The rest, such as a node's GPUs, is each node's own."""
    started: dict[str, str] = {}
    with contextlib.suppress(FileNotFoundError), open(own_file("started")) as file:
        started = json.load(file)
    changes: dict[str, str | None] = {name: None for name in started if name not in os.environ}
    if started:
        changes.update(
            (name, value) for name, value in os.environ.items() if started.get(name) != digest(value)
        )
    return {**changes, **values.exported(options.get("export"), os.environ)[1]}


def _step_variables(placement: Placement, shares: list[Share], step: int) -> dict[str, str]:
    counts = [share.tasks for share in shares]
    found: dict[str, object] = {
        **dict.fromkeys(("STEP_ID", "STEPID"), step),
        **dict.fromkeys(("NTASKS", "NPROCS", "STEP_NUM_TASKS"), sum(counts)),
        **dict.fromkeys(("NNODES", "STEP_NUM_NODES"), len(shares)),
        **dict.fromkeys(("TASKS_PER_NODE", "STEP_TASKS_PER_NODE"), write_counts(counts)),
        "STEP_NODELIST": ",".join(placement.hosts[share.node] for share in shares),
        "LAUNCH_NODE_IPADDR": placement.hosts[0].replace("localhost", "127.0.0.1"),
    }
    if placement.given_cpus:
        found["CPUS_PER_TASK"] = placement.given_cpus
    return {f"SLURM_{name}": str(value) for name, value in found.items()}


def _pass_input(nodes: list[_Node]) -> None:
    with contextlib.suppress(OSError):
        while data := os.read(0, 65536):
            for node in nodes:
                node.tell(data.decode("latin-1"))
    for node in nodes:
        node.tell(None)


def _follow(nodes: list[_Node], order: Order, woken: int, caught: list[int], limit_s: float) -> int:
    outputs = processes.Outputs(whole_lines=order.by_line)
    for node in nodes:
        assert node.process.stdout and node.process.stderr
        outputs.add(node.process.stdout.fileno(), 1)
        outputs.add(node.process.stderr.fileno(), 2)
    stopped, ends_at = False, time.monotonic() + limit_s
    alarms = [(ends_at, signal.SIGTERM), (ends_at + values.KILL_WAIT_S, signal.SIGKILL)]
    while outputs.sources or any(node.process.poll() is None for node in nodes):
        if order.stops_on_failure and not stopped and any(node.process.poll() for node in nodes):
            stopped = True
            caught.append(signal.SIGKILL)
        if alarms and time.monotonic() >= alarms[0][0]:
            caught.append(alarms.pop(0)[1])
            processes.write_all(2, b"srun: error: the step has reached its --time\n")
        while caught:
            number = caught.pop(0)
            for node in nodes:
                node.signal(number)
        for file in processes.readable([woken, *outputs.sources], 1.0):
            os.read(woken, 1024) if file == woken else outputs.copy(file)
    codes = [processes.exit_code(node.process.wait()) for node in nodes]
    # A task that was killed for another's failure is not the cause.
    causes = [code for code in codes if code != 128 + signal.SIGKILL]
    return max(causes if stopped and any(causes) else codes)
