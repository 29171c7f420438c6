"""`python -P -m bidwire_node.keeper STATE_DIR [FD]`, where FD is the socket of the agent that starts it."""

import contextlib
import os
import socket
import sys
from pathlib import Path

from bidwire_node.keeper.layout import Layout
from bidwire_node.keeper.ledger import Ledger
from bidwire_node.keeper.processes.scope import leave_service
from bidwire_node.keeper.processes.spawn import cause
from bidwire_node.keeper.protocol import Inventory, frame
from bidwire_node.keeper.recovery import recover
from bidwire_node.keeper.server import Server
from bidwire_shared.errors import ClusterError


def main(arguments: list[str]) -> int:
    if len(arguments) not in (1, 2):
        print("usage: python -P -m bidwire_node.keeper STATE_DIR", file=sys.stderr)
        return 2
    layout = Layout(Path(arguments[0]))
    agent = socket.socket(fileno=int(arguments[1])) if arguments[1:] else None
    if agent:
        agent.set_inheritable(False)
    os.chdir("/")
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    try:
        layout.create()
        if (lock := layout.try_lock()) is None:
            return 0
        # For `stop_keeper`. Written in place, which works on a full disk too.
        with contextlib.suppress(OSError):
            os.pwrite(lock, b"%-10d\n" % os.getpid(), 0)
        ledger = Ledger(layout.ledger)
        recover(ledger, layout)
        if agent:
            leave_service()
        server = Server(layout, ledger)
    except ClusterError as error:
        return _refuse(agent, str(error))
    except OSError as error:
        return _refuse(agent, f"The keeper cannot use the state folder {layout.state}: {cause(error)}.")
    server.serve(agent)
    # No tearing down: the agent takes its connection closing to mean that this process is gone.
    os._exit(0)


def _refuse(agent: socket.socket | None, message: str) -> int:
    if agent:
        agent.sendall(frame(Inventory([], refusal=message.encode(errors="replace").decode())))
    else:
        print(message, file=sys.stderr)
    return 125


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
