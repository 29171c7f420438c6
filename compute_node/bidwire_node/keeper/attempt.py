"""One running attempt, and the words in which its end is reported."""

import math
import signal
import time
from dataclasses import dataclass, field
from typing import Literal

from bidwire_node.keeper.end_marks import is_orderly, marked_at
from bidwire_node.keeper.ledger import Intent
from bidwire_node.keeper.output.log_file import Log
from bidwire_node.keeper.processes import memory
from bidwire_node.keeper.processes.io_counts import Written
from bidwire_node.keeper.processes.oom import OomKills
from bidwire_node.keeper.processes.reaping import NOTHING, Used, usage_of
from bidwire_node.keeper.processes.spawn import cause
from bidwire_node.keeper.processes.stop_rule import Stopping
from bidwire_node.keeper.protocol import INPUT_CUT, NODE_FAILED, OUT_OF_MEMORY, TIMED_OUT, Exited, Spawn
from bidwire_node.keeper.sandbox.sandboxes import Sandbox
from bidwire_node.keeper.streams.consoles import FIRST_INPUT_S, Input, Screen
from bidwire_shared.model.units import format_duration, format_size

NEVER = math.inf


@dataclass(slots=True, frozen=True)
class EndReason:
    """Why the keeper ended an attempt. Without an `exit_code`, the process's own stands."""

    how: Literal["exited", "stopped", "lost"] = "exited"
    exit_code: int | None = None
    error: str | None = None

    @property
    def asks(self) -> bool:
        """Whether the task is in good order when it gets its stop signal."""
        return self.how == "stopped" or self.exit_code == TIMED_OUT


@dataclass(slots=True)
class Attempt:
    order: Spawn
    intent: Intent
    pid: int
    cgroup: str | None
    stdout: Log
    stderr: Log
    # The folders that only it writes in, each with the size of its inputs.
    own_folders: dict[str, int]
    # Those that others write in too: its caller's folder or workdir, and the node's TMPDIR.
    shared_folders: list[str]
    # What ended tasks had written when it started.
    written_before: Written
    # Monotonic times: its start, and those at which something is due.
    started_at: float
    settle_at: float
    timeout_at: float
    memory_at: float
    # Where it started, and the file through which a process joins its cgroup.
    cwd: str
    join_file: str | None
    console: Input | Screen | None
    output_at: float = NEVER
    term_at: float = NEVER
    kill_at: float = NEVER
    pump_at: float = NEVER
    give_up_output_at: float = NEVER
    told_output_at: float = -NEVER
    sandbox: Sandbox | None = None
    returncode: int | None = None
    end_reason: EndReason | None = None
    # The stream that grew last.
    writing: Log | None = None
    stopping: Stopping | None = None
    # Whether its order's `kill_with` has been started.
    killing: bool = False
    # What its main process and that one's children wrote, once it is reaped.
    written: Written = field(default_factory=Written)
    # When its processes were found gone, if its use of the disk then needed a last look; and how that went.
    gone_at: float = NEVER
    within_limit: bool = False
    measured: bool = False
    # For a stopped task with a checkpoint: how its trainers ended, and whether its grace ran out.
    trainer_codes: dict[int, int] = field(default_factory=dict)
    killed: bool = False
    # By those of its processes that have been reaped.
    used: Used = NOTHING

    @property
    def saves(self) -> str:
        return staged.saves if (staged := self.order.identity.staged) else ""

    @property
    def has_disk_limit(self) -> bool:
        return bool(self.order.identity.disk_bytes or self.order.identity.volumes)

    def has_obeyed(self) -> bool:
        """Whether it was asked to stop, and ended in its own time as one does that has saved."""
        if self.killed or not (self.end_reason and self.end_reason.asks):
            return False
        handled = marked_at(self.saves, "handled") is not None
        number = signal.Signals[f"SIG{self.order.stop_signal}"]
        codes = self.trainer_codes.values() or [self.returncode or 0]
        return all(is_orderly(code, number, handled) for code in codes)


_ORDINARY = EndReason()
SANDBOX_KILLED = EndReason("lost", error="the task's sandbox was killed")
CUT_OFF = EndReason(
    exit_code=INPUT_CUT, error="its input was cut off: its client went away, or the node's agent restarted"
)
NO_INPUT = EndReason(
    exit_code=INPUT_CUT, error=f"no client attached within {format_duration(FIRST_INPUT_S)} to give its input"
)
_NODE_OUT_OF_MEMORY = EndReason(
    exit_code=OUT_OF_MEMORY,
    error="killed, most likely by the kernel because the node ran out of memory:"
    " ask for what the task needs with --memory",
)


def timed_out(order: Spawn) -> EndReason:
    return EndReason(exit_code=TIMED_OUT, error=f"timed out after {format_duration(order.timeout_s or 0)}")


def out_of_memory(attempt: Attempt) -> EndReason:
    if attempt.cgroup and not memory.cgroup_met_limit(attempt.cgroup):
        return EndReason(exit_code=OUT_OF_MEMORY, error="killed by the kernel: the node ran out of memory")
    limit = format_size(attempt.order.memory_bytes)
    error = f"out of memory: the task's limit is {limit}; raise it with --memory"
    return EndReason(exit_code=OUT_OF_MEMORY, error=error)


def _killed_for_memory(attempt: Attempt, oom_kills: OomKills) -> bool:
    staged = attempt.order.identity.staged
    # A container with a limit has probably met that, which its engine finds out.
    limited = staged and staged.container and staged.container.memory_bytes
    return attempt.returncode in (-signal.SIGKILL, OUT_OF_MEMORY) and not limited and oom_kills.any_lately()


def unwritable(failure: OSError) -> EndReason:
    return EndReason(exit_code=NODE_FAILED, error=f"cannot store the task's output: {cause(failure)}")


def describe_exit(attempt: Attempt, oom_kills: OomKills, metrics_file: str) -> Exited:
    code, end_reason = attempt.returncode or 0, attempt.end_reason
    if end_reason is None:
        if attempt.cgroup and memory.cgroup_ran_out(attempt.cgroup):
            end_reason = out_of_memory(attempt)
        elif failure := attempt.stdout.failure or attempt.stderr.failure:
            end_reason = unwritable(failure)
        elif _killed_for_memory(attempt, oom_kills):
            end_reason = _NODE_OUT_OF_MEMORY
        elif code < 0:
            end_reason = EndReason(error=f"killed by signal {-code} ({signal.strsignal(-code)})")
        else:
            end_reason = _ORDINARY
    return Exited(
        attempt.order.seq,
        time.time(),
        end_reason.how,
        None if end_reason.how == "lost" else end_reason.exit_code or (128 - code if code < 0 else code),
        end_reason.error,
        attempt.intent.at,
        attempt.stdout.size,
        attempt.stderr.size,
        attempt.stdout.sha256,
        attempt.stdout.lost,
        attempt.stderr.lost,
        # A container's client says nothing of the container.
        None if attempt.order.kill_with else usage_of(attempt.used),
        metrics_file,
    )
