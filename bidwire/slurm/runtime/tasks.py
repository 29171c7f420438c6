"""Runs one node's tasks of a step, as srun orders on standard input."""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
import threading

from . import layout, processes
from .environment import job_environment
from .file_names import file_name, open_input, open_output
from .outputs import Outputs
from .refusal import Refusal
from .step import Order, Task, digest, signals_file

_LOOK_S = 0.1


def main_here(arguments: list[str]) -> int:
    """On srun's own node, whose environment this process has already."""
    return _Tasks(_order(arguments[0]), dict(os.environ)).run(signals_file(arguments[0]))


def main(arguments: list[str]) -> int:
    order, env = _order(arguments[0]), job_environment()
    if path := order.changes.get("PATH"):
        order.changes["PATH"] = f"{layout.own_file('bin')}:{path}:{layout.own_file('last')}"
    return _Tasks(order, env).run(signals_file(arguments[0]))


def _order(its_digest: str) -> Order:
    line = sys.stdin.buffer.readline().decode().rstrip("\n")
    if digest(line) != its_digest:
        raise Refusal("srun's order did not arrive whole")
    order = Order(*json.loads(line))
    return order._replace(tasks=[Task(*task) for task in order.tasks])


class _Tasks:
    def __init__(self, order: Order, env: dict[str, str]) -> None:
        self._order, self._node = order, env["SLURMD_NODENAME"]
        self._outputs = Outputs(order.by_line)
        self._files: dict[str, int] = {}
        self._caught: list[int] = []
        self._woken = processes.catch([signal.SIGTERM], self._caught)
        self._is_terminated = False
        folder = os.path.normpath(os.path.join(layout.task_folder(), order.folder))
        try:
            os.chdir(folder)
        except OSError as error:
            raise Refusal(f"{self._node} cannot enter {folder}: {error.strerror}") from None
        env = {
            name: value
            for name, value in {**env, **order.changes, "PWD": folder}.items()
            if value is not None
        }
        for name in env.get(layout.SETTING + "THREADS", "").split():
            if name not in order.changes:
                env[name] = str(order.cpus_per_task)
        if shown := {gpu for task in order.tasks for gpu in task.gpus or ()}:
            env["SLURM_GPUS_ON_NODE"] = str(len(shown))
        processes.allow_files(5 * len(order.tasks))
        self._running = {
            task.rank: self._start(task, {**env, **_task_variables(task, at, env)})
            for at, task in enumerate(order.tasks)
        }
        self._everyone = list(self._running.values())

    def _start(self, task: Task, env: dict[str, str]) -> subprocess.Popen[bytes]:
        order = self._order
        given = open_input(file_name(order.input, env)) if order.input else subprocess.PIPE
        output, error = self._target(order.output, env, 1), self._target(order.error, env, 2)
        streams = (subprocess.PIPE, subprocess.PIPE) if order.by_line else (output, error)
        try:
            process = processes.start(_found(order.command, env), env, given, *streams)
        except OSError as problem:
            raise Refusal(f"{self._node} cannot run {order.command[0]}: {problem.strerror}") from None
        width = len(str(int(env["SLURM_NTASKS"]) - 1))
        for pipe, target in (process.stdout, output), (process.stderr, error):
            if pipe:
                self._outputs.add(pipe.fileno(), target, f"{task.rank:{width}}: " * order.labels)
        return process

    def _target(self, pattern: str, env: dict[str, str], otherwise: int) -> int:
        if not pattern or pattern == "all":
            return otherwise
        path = file_name(pattern, env)
        if path not in self._files:
            self._files[path] = open_output(path, truncate=pattern in self._order.to_empty)
        return self._files[path]

    def run(self, signals_path: str) -> int:
        signals = os.open(signals_path, os.O_RDONLY | os.O_CREAT, 0o600)
        threading.Thread(target=self._pass_input, daemon=True).start()
        worst, is_killing = 0, False
        while self._running:
            for file in processes.readable([self._woken, *self._outputs.sources], _LOOK_S):
                os.read(file, 1024) if file == self._woken else self._outputs.copy(file)
            self._obey(signals)
            for rank, process in list(self._running.items()):
                if process.poll() is not None:
                    del self._running[rank]
                    if process.returncode and not is_killing:
                        worst = max(worst, self._report(rank, process.returncode))
                        if is_killing := self._order.stops_on_failure:
                            self._send(signal.SIGKILL)
        self._clear(signals)
        os.unlink(signals_path)
        return worst

    def _report(self, rank: int, returned: int) -> int:
        how = signal.strsignal(-returned) if returned < 0 else f"Exited with exit code {returned}"
        processes.write_all(2, os.fsencode(f"srun: error: {self._node}: task {rank}: {how}\n"))
        return processes.exit_code(returned)

    def _clear(self, signals: int) -> None:
        """What a task leaves behind ends with its step, though not while it saves after a SIGTERM."""
        families = (
            [processes.Family(process.pid) for process in self._everyone] if self._is_terminated else []
        )
        while any(family.is_alive() for family in families):
            self._copy_for(_LOOK_S)
            self._obey(signals)
        self._send(signal.SIGKILL)
        while self._outputs.sources and self._copy_for(_LOOK_S):
            pass
        for source in list(self._outputs.sources):
            self._outputs.finish(source)

    def _copy_for(self, seconds: float) -> bool:
        ready = processes.readable(self._outputs.sources, seconds)
        for source in ready:
            self._outputs.copy(source)
        return bool(ready)

    def _send(self, number: int) -> None:
        # When the job is stopped, both srun and this node say so. A second one makes many trainers quit.
        if number != signal.SIGTERM or not self._is_terminated:
            self._is_terminated |= number == signal.SIGTERM
            for process in self._everyone:
                processes.send(-process.pid, number)

    def _obey(self, signals: int) -> None:
        self._caught += os.read(signals, 1024)
        while self._caught:
            self._send(self._caught.pop(0))

    def _pass_input(self) -> None:
        pipes = [process.stdin for process in self._everyone if process.stdin]
        for text in map(json.loads, sys.stdin.buffer):
            for pipe in pipes:
                pipe.close() if text is None else processes.write_all(pipe.fileno(), text.encode("latin-1"))
        # srun has gone.
        if not self._is_terminated:
            self._send(signal.SIGKILL)


def _task_variables(task: Task, local: int, env: dict[str, str]) -> dict[str, str]:
    own = {"SLURM_PROCID": str(task.rank), "SLURM_LOCALID": str(local)}
    if gpus := env.get("SLURM_JOB_GPUS"):
        own["SLURM_STEP_GPUS"] = gpus
        if task.gpus:
            chosen = ",".join(gpus.split(",")[at] for at in task.gpus)
            own.update(SLURM_STEP_GPUS=chosen, CUDA_VISIBLE_DEVICES=chosen)
    return own


def _found(command: list[str], env: dict[str, str]) -> list[str]:
    """Slurm looks for the program in the current folder too."""
    name = command[0]
    is_on_path = any(os.access(os.path.join(folder, name), os.X_OK) for folder in os.get_exec_path(env))
    return (
        [f"./{name}", *command[1:]]
        if not is_on_path and os.path.isfile(name) and "/" not in name
        else command
    )
