"""Go into the background, but only once there is nothing more to tell the caller."""

import os
import signal
from collections.abc import Callable

from bidwire.up.supervisor import open_log

LetGo = Callable[[str], None]


def fork_to_background() -> LetGo:
    """Return in a child that still has the caller's streams, so that its errors reach them as usual.

    The parent exits with the child's code, or with 0 once the child calls the result with its log's path.
    """
    done, tell_done = os.pipe()
    child = os.fork()
    if child:
        os.close(tell_done)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda received, _: os.kill(child, received))
        if os.read(done, 1):
            os._exit(0)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        os._exit(code if code >= 0 else 128 - code)
    os.close(done)

    def let_go(log_path: str) -> None:
        os.setsid()
        log = open_log(log_path)
        for source, stream in ((os.open(os.devnull, os.O_RDONLY), 0), (log, 1), (log, 2)):
            os.dup2(source, stream)
        os.write(tell_done, b"!")

    return let_go
