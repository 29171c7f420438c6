"""Starts, finds and signals the processes of a script and of its steps."""

from __future__ import annotations

import contextlib
import fcntl
import glob
import os
import resource
import select
import signal
import subprocess
from typing import Collection, Iterable, Mapping

from .layout import own_file


def start(
    argv: list[str], env: Mapping[str, str], stdin: int | None, stdout: int | None, stderr: int | None
) -> subprocess.Popen[bytes]:
    """In a process group of its own, so that it gets each signal once. Call it before any thread runs."""
    return subprocess.Popen(argv, env=env, stdin=stdin, stdout=stdout, stderr=stderr, preexec_fn=os.setpgrp)  # noqa: PLW1509


def catch(numbers: Iterable[int], caught: list[int]) -> int:
    """Note these signals in `caught`. Gives a file that is readable after any, or once a child has ended."""
    woken, waker = os.pipe()
    os.set_blocking(waker, False)
    signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    for number in numbers:
        signal.signal(number, lambda its, _: caught.append(its))
    return woken


def readable(files: Iterable[int], seconds: float | None = None) -> list[int]:
    """Not by select, which ends at file 1023: a large node's tasks have more pipes than that."""
    waiting = select.poll()
    for file in files:
        waiting.register(file, select.POLLIN)
    return [file for file, _ in waiting.poll(None if seconds is None else max(seconds, 0) * 1000)]


def allow_files(count: int) -> None:
    """Make room for so many more open files than usual."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < count + 64:
        resource.setrlimit(resource.RLIMIT_NOFILE, (count + 64 if hard < 0 else min(count + 64, hard), hard))


def send(pid: int, number: int) -> None:
    """A negative `pid` is a group."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


def exit_code(returned: int) -> int:
    return returned if returned >= 0 else 128 - returned


def write_all(file: int, data: bytes) -> None:
    """Nobody need be reading any more."""
    with contextlib.suppress(BrokenPipeError):
        while data:
            data = data[os.write(file, data) :]


def enter_step() -> int:
    """Give this srun's step the next number, and list it among `steps` until the process ends."""
    os.makedirs(own_file("steps"), exist_ok=True)
    fcntl.flock(os.open(own_file("steps", str(os.getpid())), os.O_CREAT | os.O_WRONLY), fcntl.LOCK_EX)
    with open(own_file("step-count"), "ab", buffering=0) as count:
        count.write(b".")
        return count.tell() - 1


def steps() -> list[int]:
    """The srun processes that run now."""
    running = []
    for path in glob.glob(os.path.join(glob.escape(own_file("steps")), "*")):
        with open(path, "rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                running.append(int(os.path.basename(path)))
    return running


class Family:
    """A process group and all that descend from it, but not what is below `relays`: they pass signals on."""

    def __init__(self, leader: int, relays: Collection[int] = ()) -> None:
        table = _process_table()
        # Without /proc, the group has to do.
        self._pids = {pid for pid, (_, group) in table.items() if group == leader} if table else {-leader}
        self._pids.update(relays if table else ())
        while born := {
            pid
            for pid, (parent, _) in table.items()
            if parent in self._pids and parent not in relays and pid not in self._pids
        }:
            self._pids |= born
        self._leader = leader

    def send(self, number: int) -> None:
        # The script first, or it could see a child end and go on to its next line.
        for pid in sorted(self._pids, key=lambda pid: pid != self._leader):
            send(pid, number)

    def is_alive(self) -> bool:
        if table := _process_table():
            return not self._pids.isdisjoint(table)
        try:
            os.killpg(self._leader, 0)
        except OSError:
            return False
        return True


def _process_table() -> dict[int, tuple[int, int]]:
    """Each live process's parent and group."""
    table = {}
    for path in glob.glob("/proc/[0-9]*/stat"):
        with contextlib.suppress(OSError, ValueError), open(path, "rb") as file:
            state, parent, group = file.read().rpartition(b")")[2].split()[:3]
            if state != b"Z":
                table[int(path.split("/")[2])] = int(parent), int(group)
    return table
