"""What passes on a stream between a client and a running task.

The client asks the requester with `api.OpenStream`. That gives the node a `Ticket`, and from then on passes
each `Frame` on without reading it. `transport/stream_link.py` makes a reliable stream of those frames.
"""

from typing import Annotated

from msgspec import Meta

from bidwire_shared.model.job import Terminal
from bidwire_shared.protocol.messages import ExitCode
from bidwire_shared.wire import Amount, Name, Reason, Wire

CHUNK_BYTES = 64 * 1024
# Each end speaks this often, and gives up after so many beats of silence. The client is the first.
BEAT_S = 1.0
CLIENT_PATIENCE = 30
NODE_PATIENCE = 45

# Codes of errors. After the first, asking again may succeed.
NOT_STARTED = "not_started"
TASK_ENDED = "task_ended"
STREAM_LOST = "stream_lost"
UNSUPPORTED = "unsupported"


# What a stream leads to.


class Command(Wire, tag="exec"):
    """A further process of the task. Without `stdin` or a `terminal`, its input is empty."""

    argv: Annotated[tuple[str, ...], Meta(min_length=1)]
    stdin: bool = False
    terminal: Terminal | None = None


class Copy(Wire, tag="cp"):
    """The output is `d` and a folder as a tar archive, or `f`, a mode and a file's content.

    The mode has the ten letters of `ls -l`, or ten spaces where the task has no `ls`.
    """

    path: Annotated[str, Meta(min_length=1, max_length=4096)]


class Console(Wire, tag="attach"):
    """The task's own terminal or standard input. A client that comes back has `seen` so much of it."""

    terminal: Terminal | None = None
    seen: Amount | None = None


class Port(Wire, tag="forward"):
    """A TCP port on the task's loopback."""

    number: Annotated[int, Meta(ge=1, le=65535)]


Target = Command | Copy | Console | Port


class Ticket(Wire):
    """The requester's word to a node that a client may reach this attempt. `task` names it in errors."""

    seq: Amount
    task: Reason
    target: Target
    by_owner: bool = False


class Route(Wire):
    """Answers `api.OpenStream`: the attempt that the stream leads to."""

    job: Name
    task: Amount
    attempt: Amount
    node: Name


# What the two ends send.


class Opened(Wire, tag="opened"):
    """The node's first item. For a task's terminal, `offset` is where in its output the stream begins."""

    offset: Amount = 0


class Data(Wire, tag="data"):
    data: Annotated[bytes, Meta(max_length=CHUNK_BYTES)]
    stderr: bool = False


class Eof(Wire, tag="eof"):
    """No more data comes from this end."""


class Resize(Wire, tag="resize"):
    terminal: Terminal


class End(Wire, tag="end"):
    """The node's last item. With a `code`, it is an error."""

    exit_code: ExitCode | None = None
    code: Name = ""
    message: Reason = ""


Item = Opened | Data | Eof | Resize | End


class Frame(Wire):
    """`seq` numbers its `item`, or else is the number of the next one.

    Its sender has `received` so many items in order, and has room for those below `limit`. `round` counts
    how often it has gone back to repeat items, and `gap` is the other end's last round in which it missed
    one. With `reset`, the stream is over at once, and nothing else counts.
    """

    seq: Amount = 0
    item: Item | None = None
    received: Amount = 0
    limit: Amount = 0
    round: Amount = 1
    gap: Amount = 0
    reset: End | None = None
