"""Keep the children of `bidwire up` running, through a full disk too, and their log files bounded.

Once its cluster is ready, `up` turns into this program by exec. That keeps the children and the lock,
and frees the memory of everything that starting needed, so this module must import little.
"""

import contextlib
import os
import shutil
import signal
import sys
import time
from pathlib import Path
from typing import NoReturn

from bidwire.local.nats.output import ServerOutput
from bidwire.up.plan import MARK, Child, Plan, read_plan
from bidwire.up.restart_request import restart_if_requested
from bidwire.up.spare_space import hold_spare_space, make_room
from bidwire_shared.runtime.daemon_log import configure_logging, log

MAX_LOG_BYTES = 32 * 2**20
STOP_S = 15.0

_FIRST_BACKOFF_S = 0.1
_LONGEST_BACKOFF_S = 30.0
_STEADY_S = 10.0
_CHECK_S = 1.0


def hold_signals() -> set[signal.Signals]:
    """Keep signals pending until they are asked for, also across exec. Returns those that mean stop."""
    stops = {signal.SIGTERM, signal.SIGINT}
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As under nohup.
        stops.add(signal.SIGHUP)
    held = {*stops, signal.SIGCHLD, signal.SIGALRM}
    signal.pthread_sigmask(signal.SIG_BLOCK, held)
    for number in held:
        # macOS discards a signal that has no handler, even while it is blocked.
        signal.signal(number, lambda *_: None)
    return stops


def open_log(path: str) -> int:
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)


def rotate(path: str, limit: int = MAX_LOG_BYTES) -> None:
    """Past the limit, move a log's end to PATH.1. It is emptied in place, since others hold it open."""
    with contextlib.suppress(OSError):
        size = os.path.getsize(path)
        if size <= limit:
            return
        with open(path, "r+b") as file:
            try:
                file.seek(max(size - 2 * limit, 0))
                with open(f"{path}.1", "wb") as older:
                    shutil.copyfileobj(file, older)
            finally:
                file.truncate(0)


class Process:
    """A child, across its restarts. `pid` is None while it is not running. NATS has an `output`."""

    def __init__(self, child: Child, folder: Path, pid: int | None = None) -> None:
        self.child = child
        self.pid = pid
        self.output: ServerOutput | None = None
        self.start_at = 0.0
        self._folder = folder
        self._started_at = time.monotonic()
        self._backoff_s = 0.0

    def start(self) -> None:
        self._started_at = time.monotonic()
        with contextlib.ExitStack() as opened:
            fd = 2
            if self.output:
                fd, self.output.has_failed = self.output.fd, False
            elif self.child.log:
                fd = open_log(self.child.log)
                opened.callback(os.close, fd)
            # In its own session Ctrl-C misses it, so the children stop in the right order.
            self.pid = os.posix_spawn(
                self.child.command[0],
                self.child.command,
                os.environ | {MARK: str(self._folder)},
                file_actions=[
                    (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
                    (os.POSIX_SPAWN_DUP2, fd, 1),
                    (os.POSIX_SPAWN_DUP2, fd, 2),
                ],
                setsid=True,
                setsigmask=(),
            )

    def ending(self) -> str | None:
        """How it ended, if it has since the last call."""
        if self.pid is None:
            return None
        pid, status = os.waitpid(self.pid, os.WNOHANG)
        if self.output:
            self.output.pass_on()
        if not pid:
            return None
        self.pid = None
        code = os.waitstatus_to_exitcode(status)
        return f"was killed by signal {-code}" if code < 0 else f"exited with {code}"

    def back_off(self) -> float:
        """Set when to start again: soon after a steady run, and ever later after short ones."""
        now = time.monotonic()
        doubled = 0 if now - self._started_at > _STEADY_S else 2 * self._backoff_s
        self._backoff_s = min(max(doubled, _FIRST_BACKOFF_S), _LONGEST_BACKOFF_S)
        self.start_at = now + self._backoff_s
        return self._backoff_s

    def forget_back_off(self) -> None:
        self._backoff_s = 0.0

    def stop(self) -> None:
        deadline = time.monotonic() + STOP_S
        if self.pid:
            os.kill(self.pid, signal.SIGTERM)
            os.kill(self.pid, signal.SIGCONT)
        while self.pid and not self.ending():
            if time.monotonic() > deadline:
                os.kill(self.pid, signal.SIGKILL)
            time.sleep(0.005)


def become_supervisor(folder: Path, lock_fd: int, processes: list[Process]) -> NoReturn:
    output = processes[0].output
    assert output
    output.pass_on()
    output.clear()
    for fd in (lock_fd, output.fd):
        os.set_inheritable(fd, True)
    numbers = [lock_fd, output.fd, *(process.pid for process in processes)]
    os.execv(sys.executable, [sys.executable, "-P", "-m", __name__, str(folder), *map(str, numbers)])


def _supervise(folder: Path, plan: Plan, processes: list[Process]) -> None:
    stops = hold_signals()
    logging_on = False
    try:
        while True:
            for process in processes:
                if trouble := _tend(folder, process):
                    if not logging_on:  # Not before, since structlog would double this process's memory.
                        configure_logging(plan.log_format)
                        logging_on = True
                    wait_s = process.back_off()
                    log.warning("restarting", child=process.child.name, why=trouble, in_s=wait_s)
                if process.child.log:
                    rotate(process.child.log)
            hold_spare_space(folder)
            waits = [process.start_at - time.monotonic() for process in processes if process.pid is None]
            signal.setitimer(signal.ITIMER_REAL, max(min([_CHECK_S, *waits]), 0.001))
            if signal.sigwait({*stops, signal.SIGCHLD, signal.SIGALRM}) in stops:
                return
    finally:
        for process in reversed(processes):
            process.stop()


def _tend(folder: Path, process: Process) -> str | None:
    """Start the child if that is due. Returns what went wrong with it."""
    if process.pid is None and time.monotonic() >= process.start_at:
        try:
            process.start()
        except OSError as error:
            return str(error)
    if ending := process.ending():
        return ending
    # Until there is room, the server is left to serve what it has.
    if process.pid and process.output and process.output.has_failed and make_room(folder):
        process.stop()
        process.forget_back_off()
        return "a write to its store failed, and the disk now has room"
    return None


def _main(folder: Path, lock_fd: int, output_fd: int, *pids: int) -> None:
    for fd in (lock_fd, output_fd):
        os.set_inheritable(fd, False)
    plan = read_plan(folder)
    assert plan, "`up` writes the plan and holds its lock"
    processes = [Process(child, folder, pid) for child, pid in zip(plan.children, pids, strict=True)]
    processes[0].output = ServerOutput(str(plan.children[0].log), output_fd)
    _supervise(folder, plan, processes)
    restart_if_requested(folder / "lock", os.environ)
    for path in plan.remove_on_stop:
        Path(path).unlink(missing_ok=True)


if __name__ == "__main__":
    _main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
