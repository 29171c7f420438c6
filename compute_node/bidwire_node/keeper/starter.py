"""Records an attempt, makes its folders and its cgroup, and starts its process."""

import contextlib
import os
import pwd
import resource
import selectors
import time
from pathlib import Path

from msgspec.structs import replace

from bidwire_node.keeper import end_marks, metrics_files
from bidwire_node.keeper.attempt import NEVER, Attempt
from bidwire_node.keeper.disk.folders import Folders, closed_folder, host_temp, outside_name, temp_name
from bidwire_node.keeper.layout import Layout
from bidwire_node.keeper.ledger import Intent, Ledger
from bidwire_node.keeper.output.log_file import Log
from bidwire_node.keeper.processes import memory, tree
from bidwire_node.keeper.processes.io_counts import ended_tasks_wrote
from bidwire_node.keeper.processes.oom import TASK_SCORE, OomScore
from bidwire_node.keeper.processes.spawn import cause, find_user, start_process
from bidwire_node.keeper.processes.stdio import Stdio, open_stdio
from bidwire_node.keeper.protocol import CANNOT_RUN, NODE_FAILED, Spawn, StartError
from bidwire_node.keeper.sandbox.sandboxes import Sandbox, Sandboxes
from bidwire_node.keeper.streams.consoles import Input, Screen

_SETTLE_S = 0.01


class Starter:
    def __init__(
        self,
        layout: Layout,
        ledger: Ledger,
        folders: Folders,
        subreaper: tree.Subreaper,
        sandboxes: Sandboxes,
        selector: selectors.BaseSelector,
    ) -> None:
        self._layout, self._ledger, self._folders, self._subreaper = layout, ledger, folders, subreaper
        self._sandboxes, self._selector = sandboxes, selector
        self._mark = tree.first_mark()
        self._file_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._oom_score = OomScore()
        self._cgroups = memory.Cgroups(layout.state)
        self._cgroups.sweep()

    def start(self, order: Spawn, running: int, guests: int) -> Attempt:
        """Raises StartError. `running` counts the other attempts, and `guests` their further commands."""
        self._mark += 1
        user = outside = refusal = sandbox = None
        if order.confinement:
            sandbox = self._sandboxes.choose(order.confinement, shared=not order.identity.staged)
        try:
            user = find_user(order.user)
            if sandbox and order.cwd is None:
                outside = f"{sandbox.work}/{order.seq}"
            elif user and order.cwd is None:
                # Somewhere else, if the user could not reach the folder by its path in the state folder.
                outside = outside_name() if closed_folder(Path(self._layout.state), user) else None
        except (StartError, OSError) as error:
            refusal = StartError(NODE_FAILED, cause(error))
        cgroup = self._cgroups.path_for(self._mark) if order.memory_bytes else None
        temp = seen_temp = temp_name(order)
        if sandbox and temp:
            temp = f"{sandbox.temp_folders['/tmp']}/{os.path.basename(temp)}"
        metrics = metrics_files.elsewhere(self._layout, order, user, sandbox) if user or sandbox else None
        intent = Intent(order.seq, order.identity, time.time(), self._mark, cgroup, outside, temp, metrics)
        step = "record the task"
        try:
            self._ledger.intend(intent, running)
            if refusal:
                raise refusal
            self._allow_enough_files(4 * running + 2 * guests)
            if sandbox:
                step = "make the task's sandbox"
                _check_visible(order.cwd, sandbox)
                self._sandboxes.make(sandbox)
            step = "make the task's folder"
            cwd = self._folders.make(intent, user) if order.cwd is None else order.cwd
            if outside and (usual := order.env.get("PWD")):
                # The agent wrote the folder's usual path into PWD, and wherever the job refers to that.
                order = replace(order, env={k: v.replace(usual, outside) for k, v in order.env.items()})
            if temp and seen_temp:
                self._folders.create(temp, user)
                order = replace(order, env=order.env | {"TMPDIR": seen_temp})
            if metrics:
                order = metrics_files.make(metrics, order, user)
            step = "start the task"
            join_file = memory.make_cgroup(cgroup, order.memory_bytes) if cgroup else None
            pid, ours, held = self._spawn(order, cwd, self._mark, user, join_file, sandbox)
        except (StartError, OSError) as error:
            if cgroup:
                memory.remove_cgroup(cgroup)
            if isinstance(error, OSError):
                raise StartError(NODE_FAILED, f"cannot {step}: {cause(error)}") from None
            raise
        now, limit = time.monotonic(), order.max_log_bytes
        own = {cwd if order.cwd is None else order.task_folder: order.input_bytes, temp: 0}
        shared = [None if order.identity.fresh_folder else order.cwd]
        if sandbox:
            sandbox.hold(pid)
            shared += *sandbox.temp_folders.values(), sandbox.confinement.home
        if not (temp or (sandbox and host_temp(order) in sandbox.temp_folders)):
            shared.append(host_temp(order))
        stdout = Log(
            ours.stdout, self._layout.log(order.seq, "stdout"), limit, order.hash_stdout, order.secrets
        )
        if ours.stdin is not None and held is not None:
            stdout.screen = Screen(ours.stdin, held, self._selector)
        return Attempt(
            order,
            intent,
            pid,
            cgroup if join_file else None,
            stdout,
            Log(ours.stderr, self._layout.log(order.seq, "stderr"), limit, False, order.secrets),
            own_folders={folder: inputs for folder, inputs in own.items() if folder},
            shared_folders=[folder for folder in shared if folder],
            written_before=ended_tasks_wrote(),
            # Without a mark, only the recorded pid leads a later keeper to the process.
            started_at=now,
            settle_at=now + _SETTLE_S if self._subreaper.marks else now,
            timeout_at=NEVER if order.timeout_s is None else now + order.timeout_s,
            memory_at=now + memory.EVERY_S if order.memory_bytes else NEVER,
            cwd=cwd,
            join_file=join_file,
            console=stdout.screen or (None if ours.stdin is None else Input(ours.stdin)),
            sandbox=sandbox,
        )

    def start_guest(self, attempt: Attempt, order: Spawn) -> tuple[int, Stdio]:
        """A further process of the attempt, and our ends of its streams. Raises StartError or OSError."""
        where = attempt.cwd, attempt.intent.mark, find_user(order.user), attempt.join_file, attempt.sandbox
        pid, ours, held = self._spawn(order, *where)
        if held is not None:
            os.close(held)
        return pid, ours

    def start_for(self, attempt: Attempt, argv: tuple[str, ...]) -> int | None:
        """It is one of the attempt's processes, so the exit waits for it, and SIGKILL ends it if it hangs."""
        self._subreaper.set_mark(attempt.intent.mark)
        try:
            env = attempt.order.env | {end_marks.VARIABLE: attempt.saves}
            return os.posix_spawn(argv[0], argv, env, file_actions=[(os.POSIX_SPAWN_DUP2, 1, 2)])
        except OSError:
            return None
        finally:
            self._subreaper.set_mark(None)

    def _spawn(
        self,
        order: Spawn,
        cwd: str,
        mark: int,
        user: pwd.struct_passwd | None,
        join_file: str | None,
        sandbox: Sandbox | None,
    ) -> tuple[int, Stdio, int | None]:
        """The pid, our ends of its streams, and its own side of its terminal."""
        fds: list[int] = []
        kept: tuple[int | None, ...] = ()
        try:
            open_terminal = sandbox.open_terminal if sandbox else os.openpty
            ours, theirs = open_stdio(fds, order.stdin, order.terminal, open_terminal)
            if order.merge_output:
                theirs = theirs._replace(stderr=theirs.stdout)
            if user and tree.LINUX:
                # Or the task could not open /dev/stdout.
                for fd in theirs.fds:
                    os.fchown(fd, user.pw_uid, user.pw_gid)
            # Opened here, because the kernel goes by the rights of whoever opened it.
            joins = [os.open(join_file, os.O_WRONLY)] if join_file else []
            fds += joins
            if sandbox:
                pid = sandbox.start(order, cwd, mark, [*theirs.fds, *joins])
            else:
                self._subreaper.set_mark(mark)
                self._oom_score.set(TASK_SCORE)
                pid = start_process(order, cwd, theirs, user, *joins)
            held = theirs.stdin if order.terminal else None
            kept = *ours, held
            return pid, ours, held
        finally:
            self._oom_score.set(None)
            self._subreaper.set_mark(None)
            for fd in fds:
                if fd not in kept:
                    os.close(fd)

    def _allow_enough_files(self, held: int) -> None:
        """Only when needed, because tasks inherit the limit and old programs dislike a high one."""
        if 0 <= self._file_limit < (needed := held + 2 * len(self._sandboxes.by_spawner) + 64):
            hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
            self._file_limit = 2 * needed if hard < 0 else min(2 * needed, hard)
            with contextlib.suppress(ValueError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (self._file_limit, hard))
            if self._file_limit < needed:
                raise StartError(NODE_FAILED, f"the node may open only {hard} files: raise its `ulimit -n`")


def _check_visible(cwd: str | None, sandbox: Sandbox) -> None:
    """In a sandbox, a hidden folder may exist and be empty."""
    if cwd and sandbox.view.access(os.path.realpath(cwd)) == "hidden":
        raise StartError(
            CANNOT_RUN,
            f"cannot enter the folder {cwd!r}: the node hides it from your tasks."
            " Its owner can open it with --shared-path",
        )
