"""srun inside a job: has each node start its tasks of a step, and passes signals and input on to them."""

from __future__ import annotations

import contextlib
import json
import math
import os
import shlex
import signal
import subprocess
import sys
import threading
import time
from typing import Mapping

from . import layout, processes, values
from .arguments import Option, by_name
from .options import SRUN, honoured
from .orders import orders_for
from .outputs import Outputs
from .placement import Placement
from .refusal import Refusal
from .step import Order, digest, note_signal

_PASSED_ON = "TERM", "INT", "HUP", "QUIT", "USR1", "USR2", "ALRM", "CONT", "URG", "XCPU", "WINCH"


class _Node:
    """The process that runs one node's tasks. It kills them if this one goes away."""

    def __init__(self, node: int, order: Order) -> None:
        self._node, self._digest = node, digest(json.dumps(order))
        self._is_here = node == int(os.environ.get("BIDWIRE_NODE_RANK", "0"))
        if self._is_here:
            argv = [sys.executable, "-I", "-S", layout.runtime_path(), "tasks-here", self._digest]
        else:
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
    orders = orders_for(options, command, placement, shares, processes.enter_step())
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


def _pass_input(nodes: list[_Node]) -> None:
    with contextlib.suppress(OSError):
        while data := os.read(0, 65536):
            for node in nodes:
                node.tell(data.decode("latin-1"))
    for node in nodes:
        node.tell(None)


def _follow(nodes: list[_Node], order: Order, woken: int, caught: list[int], limit_s: float) -> int:
    outputs = Outputs(whole_lines=order.by_line)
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
