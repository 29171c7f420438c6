"""Joins a worker to its client, and runs the code that the client then sends.

The worker is its task's own process, so that its output, its exit and an image's entrypoint are as for any
task. A stream leads only to a further command, so the client runs this once more, as the `link`. That hands
its standard input and output to the worker, and kills the worker if the stream ends first.
"""

import contextlib
import os
import pickle
import signal
import socket
import sys
import time

# A client that died while its worker was queued never comes.
_CLIENT_DUE_S = 30
_POLL_S = 0.003


def meeting_place() -> str:
    """Not in /tmp, which a node may have opened to colleagues' tasks, and they may have this user id."""
    folder = "/var/tmp" if os.access("/var/tmp", os.W_OK) else "/dev/shm"
    return f"{folder}/bidwire-worker-{os.environ['BIDWIRE_JOB_ID']}-{os.environ['BIDWIRE_ATTEMPT']}"


def work() -> None:
    path, umask = meeting_place(), os.umask(0o077)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with socket.socket(socket.AF_UNIX) as listener:
        listener.settimeout(_CLIENT_DUE_S)
        try:
            listener.bind(path)
            listener.listen()
            link_end = listener.accept()[0]
        except TimeoutError:
            print(f"bidwire: this worker's client has not come in {_CLIENT_DUE_S}s", file=sys.stderr)
            return
        finally:
            with contextlib.suppress(OSError):
                os.unlink(path)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.umask(umask)
    link_end.sendall(str(os.getpid()).encode())
    fds = socket.recv_fds(link_end, 1, 2)[1]
    link_end.detach()  # It closes with this process, and so tells the link of its end.
    for fd in fds:
        os.set_inheritable(fd, False)
        os.set_blocking(fd, True)
    with open(fds[0], "rb") as reader, open(fds[1], "wb") as writer:
        module = sys.modules["bidwire_worker"] = type(sys)("bidwire_worker")
        exec(compile(pickle.load(reader), "<bidwire worker>", "exec"), vars(module))
        module.serve(reader, writer)


def link() -> None:
    path = meeting_place()
    # Another user could have taken the name first. Nobody can replace a file of ours in that folder.
    while not _is_ours(path) or (worker := socket.socket(socket.AF_UNIX)).connect_ex(path):
        time.sleep(_POLL_S)
    pid = int(worker.recv(32))
    # A call may be deaf to anything less.
    signal.signal(signal.SIGHUP, lambda *_: os.kill(pid, signal.SIGKILL))
    socket.send_fds(worker, [b"."], [0, 1])
    worker.recv(1)


def _is_ours(path: str) -> bool:
    try:
        return os.lstat(path).st_uid == os.geteuid()
    except FileNotFoundError:
        return False


if __name__ == "__main__":
    link() if sys.argv.pop() == "link" else work()
