"""Runs the script and does around it what Slurm would: its files, its signals, and requeueing."""

from __future__ import annotations

import contextlib
import json
import math
import os
import signal
import stat
import subprocess
import sys
import time

from . import layout, processes
from .arguments import Option
from .environment import job_environment
from .file_names import file_name, open_input, open_output
from .layout import own_file, setting, write_own_file
from .refusal import Refusal
from .step import digests
from .values import KILL_WAIT_S, EarlySignal, early_signal

_LOOK_S = 0.1
# Between `scontrol requeue` and SIGTERM, for its caller to finish by itself.
_REQUEUE_PAUSE_S = 1.0
# The node's clock for the time limit starts a little before this process does.
_MARGIN_S = 2.0
_STOP_SIGNALS = "TERM", "INT", "HUP", "QUIT", "USR1", "USR2", "ALRM", "ABRT", "WINCH"


class _Copy:
    """Repeats what is added to a file on one of the task's own streams, for `bidwire logs`."""

    def __init__(self, path: str, stream: int) -> None:
        self._file, self._stream = os.open(path, os.O_RDONLY), stream
        os.lseek(self._file, 0, os.SEEK_END)

    def catch_up(self) -> None:
        # No further than its end now, or a fast writer would keep the signals waiting.
        size, at = os.fstat(self._file).st_size, os.lseek(self._file, 0, os.SEEK_CUR)
        if size < at:  # It has been emptied, as by `echo > /dev/stderr`.
            at = os.lseek(self._file, 0, os.SEEK_SET)
        left = size - at
        while left > 0 and (data := os.read(self._file, min(left, 2**20))):
            processes.write_all(self._stream, data)
            left -= len(data)


class _Batch:
    def __init__(self, arguments: list[str]) -> None:
        self._began = time.monotonic()
        self._limit_s = float(os.environ.get("BIDWIRE_TIMEOUT_S", "inf"))
        self._env = job_environment()
        self._copies: list[_Copy] = []
        self._stops: list[int] = []
        self._woken = processes.catch([signal.Signals[f"SIG{name}"] for name in _STOP_SIGNALS], self._stops)
        write_own_file("started", json.dumps(digests(self._env)).encode())
        write_own_file("slurm_script", layout.bundled(layout.SCRIPT))
        output, self._error = self._open_outputs()
        given = open_input(file_name(setting("INPUT"), self._env)) if setting("INPUT") else None
        self._script = self._start(arguments, given, output)
        write_own_file("script-pid", b"%d" % self._script.pid)
        write_own_file("pid", b"%d" % os.getpid())

    def _open_outputs(self) -> tuple[int, int]:
        if not setting("OUTPUT"):
            return 1, 2
        paths = [file_name(setting(name) or setting("OUTPUT"), self._env) for name in ("OUTPUT", "ERROR")]
        files = [open_output(path, truncate=setting("OPEN_MODE") != "append") for path in paths]
        for stream, path, file in zip((1,) if os.path.sameopenfile(*files) else (1, 2), paths, files):
            if stat.S_ISREG(os.fstat(file).st_mode) and not os.path.sameopenfile(file, stream):
                with contextlib.suppress(OSError):
                    self._copies.append(_Copy(path, stream))
        return files[0], files[1]

    def _start(self, arguments: list[str], given: int | None, output: int) -> subprocess.Popen[bytes]:
        path = own_file("slurm_script")
        with open(path, "rb") as file:
            # Not left to the kernel, since the folder may be mounted noexec.
            interpreter = [os.fsdecode(word) for word in file.readline()[2:].strip().split(None, 1)]
        try:
            return processes.start([*interpreter, path, *arguments], self._env, given, output, self._error)
        except OSError as error:
            problem = f"cannot run {interpreter[0]}, which the script's #! line names: {error.strerror}"
            if self._error != 2:
                self._say(problem)
            raise Refusal(problem) from None

    def run(self) -> int:
        early = early_signal(Option("signal", setting("SIGNAL"))) if setting("SIGNAL") else None
        signal_at = self._moment_of(early) if early else math.inf
        while self._script.poll() is None and not self._stops and not os.path.exists(own_file("requeue")):
            if early and time.monotonic() >= signal_at:
                signal_at = math.inf
                for pid in [self._script.pid] if early.to_script else processes.steps():
                    processes.send(pid, early.number)
            self._pause()
        if self._stops:
            is_late = time.monotonic() >= self._began + self._limit_s - _MARGIN_S
            self._stop(self._stops[0], " DUE TO TIME LIMIT" * is_late, math.inf)
        elif os.path.exists(own_file("requeue")):
            return self._requeue()
        elif processes.steps():
            self._stop(signal.SIGTERM, None, time.monotonic() + KILL_WAIT_S)
        self._catch_up()
        code = processes.exit_code(self._script.wait())
        return 1 if code == layout.REQUEUE_CODE else code

    def _moment_of(self, early: EarlySignal) -> float:
        """One that is due at the start would come before any handler. Slurm looks every half minute."""
        after_s = self._limit_s - early.before_s
        return self._began + (after_s if after_s > 0 else min(30.0, self._limit_s / 2))

    def _requeue(self) -> int:
        """It has to be over before the time limit, or the task would count as timed out."""
        latest = self._began + self._limit_s - _MARGIN_S
        until = min(time.monotonic() + _REQUEUE_PAUSE_S, latest)
        while self._script.poll() is None and time.monotonic() < until:
            self._pause()
        self._stop(signal.SIGTERM, " DUE TO JOB REQUEUE", min(time.monotonic() + KILL_WAIT_S, latest))
        self._catch_up()
        return layout.REQUEUE_CODE

    def _stop(self, number: int, cause: str | None, kill_at: float) -> None:
        """As in Slurm, every process gets the signal, and may outlive the script to save its work."""
        write_own_file("stopping", b"")
        if cause is not None:
            job = f"JOB {self._env['SLURM_JOB_ID']} ON {self._env['SLURMD_NODENAME']}"
            self._say(f"*** {job} CANCELLED AT {time.strftime('%Y-%m-%dT%H:%M:%S')}{cause} ***")
        family = processes.Family(self._script.pid, relays=processes.steps())
        family.send(number)
        while self._script.poll() is None or family.is_alive():
            if time.monotonic() >= kill_at:
                processes.Family(self._script.pid).send(signal.SIGKILL)
                return family.send(signal.SIGKILL)
            self._pause()
        return None

    def _pause(self) -> None:
        if processes.readable([self._woken], _LOOK_S):
            os.read(self._woken, 1024)
        self._catch_up()

    def _catch_up(self) -> None:
        for copy in self._copies:
            with contextlib.suppress(OSError):
                copy.catch_up()

    def _say(self, text: str) -> None:
        processes.write_all(self._error, os.fsencode(f"slurmstepd: error: {text}\n"))


def main(arguments: list[str]) -> int:
    if setting("TERMINAL"):
        return _in_the_foreground(arguments)
    return _Batch(arguments).run()


def pass_signal(arguments: list[str]) -> int:
    """For `scancel --signal`, which runs this in the task. It goes to the steps, the script, or all."""
    number, whom = int(arguments[0]), arguments[1]
    with open(own_file("script-pid")) as file:
        script = int(file.read())
    if whom == "full":
        processes.Family(script, relays=processes.steps()).send(number)
    else:
        for pid in [script] if whom == "batch" else processes.steps():
            processes.send(pid, number)
    return 0


def _in_the_foreground(command: list[str]) -> int:
    """For `srun --pty`: the command takes this process's place, and so has the terminal."""
    env = job_environment()
    write_own_file("started", json.dumps(digests(env)).encode())
    for number in signal.SIGPIPE, signal.SIGXFSZ:
        signal.signal(number, signal.SIG_DFL)
    sys.stdout.flush()
    try:
        os.execvpe(command[0], command, env)
    except OSError as error:
        raise Refusal(f"cannot run {command[0]}: {error.strerror}") from None
