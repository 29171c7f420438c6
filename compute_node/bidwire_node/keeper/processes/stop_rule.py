"""Decides which of a task's processes get which signal when, so that a trainer can save before the rest go.

A *trainer* is the topmost program that handles the stop signal, shells and known wrappers aside. It alone
gets the signal, and nothing else is touched while it lives, except that the scripts above it are paused so
that they cannot start their next line. Then the tree is ended from its leaves upwards. The caller sends
SIGKILL at the end of the grace.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from signal import SIGCONT, SIGHUP, SIGINT, SIGKILL, SIGQUIT, SIGSTOP, SIGTERM, SIGVTALRM, Signals
from typing import NamedTuple

_SHELLS = frozenset({"sh", "bash", "dash", "ash", "ksh", "mksh", "zsh", "csh", "tcsh", "fish"})
# These wait for their other nodes, which may still be saving, and fail them all if they are signalled.
_ACROSS_NODES = frozenset(
    {"torchrun", "torch.distributed.run", "torch.distributed.launch", "accelerate"}
    | {"mpirun", "mpiexec", "orterun", "prterun", "mpirun.openmpi", "mpiexec.openmpi", "orted", "prted"}
)
_RSH = "bidwire-rsh.py"
# These handle the signal only to pass it on, mostly to a shell or to the workers too. They end by themselves
# after their child, and may serve it until then, so they are neither signalled nor paused.
_WRAPPERS = frozenset(
    {"timeout", "time", "sudo", "su", "runuser", "tini", "dumb-init", "npm", "npx"}
    | {"uv", "uvx", "conda", "mamba", "micromamba", "pixi", "poetry", "pdm", "hatch", "pipenv"}
    | {"deepspeed", "deepspeed.launcher.launch", _RSH}
    | _ACROSS_NODES
)
# These handle it too, but would go on to their next command.
_RUNNERS = frozenset({"make", "gmake", "just"})
# For a wrapper, a worker or a pipe's reader to finish by itself once it has nothing left to wait for.
_PATIENCE_S = 2.0


class Process(NamedTuple):
    """The streams are as /proc names them, such as `pipe:[12]`. `caught` and `ignored` are signal masks.

    `script` is the text of the file that a shell runs, if known.
    """

    pid: int
    parent: int
    argv: tuple[str, ...]
    stdin: str
    stdout: str
    stderr: str
    caught: int
    ignored: int
    script: str = ""


def _program(argv: Sequence[str]) -> str:
    names = [word.rpartition("/")[2] for word in argv[:8]] or [""]
    if names[0].startswith("python"):
        return next((name for name in names[1:] if not name.startswith("-")), "")
    # A login shell has a dash before its name, and npm writes its arguments there.
    return names[0].lstrip("-").partition(" ")[0]


def is_shell(argv: Sequence[str]) -> bool:
    return _program(argv) in _SHELLS


def _has(mask: int, number: int) -> bool:
    return bool(mask >> (number - 1) & 1)


def _has_trap(shell: Process, number: int) -> bool:
    if not _has(shell.caught, number):
        return False
    # Shells catch SIGINT for themselves, and bash catches every fatal signal for a trap on EXIT.
    if number != SIGINT and not _has(shell.caught, SIGVTALRM):
        return True
    text = "\n".join((*shell.argv, shell.script))
    named = re.compile(rf"[ \t]['\"]?((SIG)?{Signals(number).name[3:]}|{number:d})(?![\w>])", re.IGNORECASE)
    traps = re.findall(
        r"""\btrap[ \t]++(?:--[ \t]++)?(?:'[^']*+'|"(?:\\.|[^"\\])*+"|\S)++([^\n;#]*+)""", text
    )
    return any(map(named.search, traps))


def _is_in_background(child: Process, shell: Process) -> bool:
    """A script starts what ends in `&` with SIGINT and SIGQUIT ignored. Bash ignores the second anyway."""
    number = SIGINT if is_shell(child.argv) else SIGQUIT
    return _has(child.ignored, number) and not _has(shell.ignored, SIGINT)


class _Tree:
    def __init__(self, processes: Sequence[Process]) -> None:
        self.by_pid = {process.pid: process for process in processes}
        self.roots = [process for process in processes if process.parent not in self.by_pid]
        self.children: dict[int, list[Process]] = defaultdict(list)
        self._writers: dict[str, list[Process]] = defaultdict(list)
        for process in processes:
            self.children[process.parent].append(process)
            for stream in {process.stdout, process.stderr}:
                if stream.startswith("pipe:"):
                    self._writers[stream].append(process)

    def writers_to(self, reader: Process) -> list[Process]:
        return self._writers.get(reader.stdin, [])

    def below(self, top: Process) -> Iterator[Process]:
        pending = list(self.children[top.pid])
        while pending:
            yield (process := pending.pop())
            pending += self.children[process.pid]

    def upstream(self, reader: Process) -> Iterator[Process]:
        pending, pipes = list(self.writers_to(reader)), {reader.stdin}
        while pending:
            yield (process := pending.pop())
            if process.stdin not in pipes:
                pipes.add(process.stdin)
                pending += self.writers_to(process)


@dataclass
class _Plan:
    pause: list[Process] = field(default_factory=list)
    trainers: list[Process] = field(default_factory=list)
    # Shells whose trap can run now.
    traps: list[Process] = field(default_factory=list)
    # What has nothing below it to wait for.
    leaves: list[Process] = field(default_factory=list)


class Stopping:
    """One task's stop with the signal `number`. Call `step` several times a second until all is gone."""

    def __init__(self, number: int, grace_s: float) -> None:
        self._number, self._grace_s = number, grace_s
        self._began = self._now = math.inf
        self._signalled: set[int] = set()
        self._paused: set[int] = set()
        self._trainers: set[int] = set()
        # For each shell whose trap was set off, the children with something to save that were left to it.
        self._trapping: dict[int, set[int]] = {}
        # The trainers' descendants that have nothing of their own to save.
        self._workers: set[int] = set()
        # Those that read another's output through a pipe, as `tee` does.
        self._readers: set[int] = set()
        # For each wrapper, the children that it had at first.
        self._wrapped: dict[int, set[int]] = {}
        self._patience_ends: dict[int, float] = {}

    @property
    def trainers(self) -> frozenset[int]:
        return frozenset(self._trainers)

    @property
    def is_handled(self) -> bool:
        """Whether the signal has gone to a handler, so that the task has had its chance to save."""
        return bool(self._trainers or self._trapping)

    def step(self, processes: Sequence[Process], now: float) -> list[tuple[int, int]]:
        """Given the task's live processes, each pid with a signal to send it, in this order."""
        tree, self._now = _Tree(processes), now
        if self._began == math.inf:
            self._began = now
            self._readers = {process.pid for process in processes if self._is_reader(process, tree)}
        if not self._trainers.isdisjoint(tree.by_pid):
            return []
        plan = self._plan(tree)
        # Paused first, or a shell could see its child end.
        signals: list[tuple[int, int]] = [(p.pid, SIGSTOP) for p in plan.pause if p.pid not in self._paused]
        self._paused.update(process.pid for process in plan.pause)
        for process in plan.traps + plan.trainers:
            signals += self._signal(process, self._number)
        for shell in plan.traps:
            self._trapping[shell.pid] = {c.pid for c in tree.children[shell.pid] if self._has_saver(c, tree)}
        for trainer in plan.trainers:
            self._trainers.add(trainer.pid)
            self._workers.update(self._workers_of(trainer, tree))
        if plan.trainers:
            return signals
        for process in plan.leaves:
            is_late = self._trainers or process.pid in self._paused or is_shell(process.argv)
            # A shell on a terminal ignores SIGTERM.
            last = SIGHUP if is_shell(process.argv) and process.stdin.startswith("/dev/pts/") else SIGTERM
            signals += self._signal(process, last if is_late else self._number)
        for pid in self._workers.intersection(tree.by_pid):
            signals += self._signal(tree.by_pid[pid], SIGTERM)
            if self._is_out_of_patience(pid):
                signals.append((pid, SIGKILL))
        return signals

    def _plan(self, tree: _Tree) -> _Plan:
        plan, pending = _Plan(), list(tree.roots)
        while pending:
            process = pending.pop()
            if process.pid in self._workers:
                continue
            if process.pid in self._readers:
                if tree.writers_to(process) or not self._is_out_of_patience(process.pid):
                    continue
                self._readers.remove(process.pid)
            pending += self._place(process, tree, plan)
        return plan

    def _place(self, process: Process, tree: _Tree, plan: _Plan) -> list[Process]:
        """Put it in the plan, and return those of its children that are to be looked at."""
        pid, everyone = process.pid, tree.children[process.pid]
        children = [child for child in everyone if child.pid not in self._readers]
        if pid in self._trapping:
            # A trap mostly passes the signal on itself, and a second one makes many trainers quit at once.
            is_due = self._now >= self._began + self._grace_s / 2
            return [child for child in everyone if is_due and child.pid in self._trapping[pid]]
        if is_shell(process.argv) and _has_trap(process, self._number):
            # The trap would wait for a command in the foreground in any case.
            foreground = [child for child in children if not _is_in_background(child, process)]
            (plan.pause if foreground else plan.traps).append(process)
            return foreground
        if self._can_save(process):
            plan.trainers.append(process)
            return []
        if self._trainers and _program(process.argv) == _RSH and process.argv[-1] != "--serve":
            # It ends with its command on another node, which is being stopped too and may still be saving.
            return everyone
        if not children and pid not in self._wrapped:
            plan.leaves.append(process)
        elif self._must_run_on(process, children):
            first = self._wrapped.setdefault(pid, {child.pid for child in children})
            patience_s = self._grace_s if _program(process.argv) in _ACROSS_NODES else _PATIENCE_S
            # One that starts another child is going on to its next command.
            if first.isdisjoint(tree.by_pid) and (children or self._is_out_of_patience(pid, patience_s)):
                plan.leaves.append(process)
        elif pid not in self._signalled:
            plan.pause.append(process)
        return everyone

    def _can_save(self, process: Process) -> bool:
        name = _program(process.argv)
        is_plumbing = name in _SHELLS or name in _WRAPPERS or name in _RUNNERS
        return _has(process.caught, self._number) and not is_plumbing

    def _has_saver(self, top: Process, tree: _Tree) -> bool:
        return self._can_save(top) or any(map(self._can_save, tree.below(top)))

    def _must_run_on(self, process: Process, children: list[Process]) -> bool:
        if process.pid in self._wrapped or _program(process.argv) in _WRAPPERS:
            return True
        if _has(process.ignored, SIGTERM):
            return True
        # It reads a child's output, and the child would block on a full pipe.
        return not is_shell(process.argv) and any(
            stream.startswith("pipe:") and stream not in (process.stdout, process.stderr)
            for child in children
            for stream in (child.stdout, child.stderr)
        )

    def _is_reader(self, process: Process, tree: _Tree) -> bool:
        """Not so the trainer in `cat data | train`, nor what has only inherited the pipe."""
        parent = tree.by_pid.get(process.parent)
        if not tree.writers_to(process) or (parent and parent.stdin == process.stdin):
            return False
        return not self._has_saver(process, tree) or any(map(self._can_save, tree.upstream(process)))

    def _workers_of(self, trainer: Process, tree: _Tree) -> set[int]:
        """A forked worker has the trainer's handler too, which would keep it alive for the whole grace."""
        workers = set()
        # Children before their parents: what has a saver below it is no mere worker.
        for process in reversed(list(tree.below(trainer))):
            saves = _has(process.caught, self._number) and process.argv != trainer.argv
            if not saves and all(child.pid in workers for child in tree.children[process.pid]):
                workers.add(process.pid)
        return workers - self._readers

    def _is_out_of_patience(self, pid: int, patience_s: float = _PATIENCE_S) -> bool:
        return self._now >= self._patience_ends.setdefault(pid, self._now + patience_s)

    def _signal(self, process: Process, number: int) -> list[tuple[int, int]]:
        if process.pid in self._signalled:
            return []
        self._signalled.add(process.pid)
        # A paused process cannot act on the signal until it is continued.
        return [(process.pid, number), (process.pid, SIGCONT)]
