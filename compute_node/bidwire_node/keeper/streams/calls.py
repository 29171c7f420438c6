"""What the agent and the keeper say on the streams' socket, where each connection is one call.

The keeper hands over descriptors, and the agent moves the data. Like the orders in `protocol.py`, these may
gain fields but never lose or change one.
"""

from bidwire_shared.model.job import Terminal
from bidwire_shared.wire import Wire

# From the agent.


class Exec(Wire, tag="exec"):
    """Start a further process of the attempt. It gets SIGHUP if the connection closes first.

    Its input ends only with `InputEnded`.
    """

    seq: int
    argv: tuple[str, ...]
    stdin: bool = False
    terminal: Terminal | None = None
    with_secrets: bool = True


class Attach(Wire, tag="attach"):
    """Take the attempt's terminal from whoever has it, or its standard input.

    For the input, the task fails if the connection closes before `InputEnded`.
    """

    seq: int
    terminal: Terminal | None = None
    seen: int | None = None


class InputEnded(Wire, tag="input_ended"):
    pass


class Say(Wire, tag="say"):
    """Add a line to the attempt's output."""

    seq: int
    text: str


Call = Exec | Attach | InputEnded | Say


# From the keeper.


class Accepted(Wire, tag="accepted"):
    """It comes with a descriptor for each of `streams`, which are numbered as a process's are."""

    streams: tuple[int, ...]
    is_terminal: bool = False
    offset: int = 0


class Finished(Wire, tag="finished"):
    """The last message. With a `code` it is an error, whose `message` goes on from the task's name."""

    exit_code: int | None = None
    code: str = ""
    message: str = ""


Answer = Accepted | Finished
