"""The chaos run's training task, for one node or several. It notes in a ledger what it finds and does.

    chaos_trainer.py LEDGER

It writes its checkpoint in place, as two files for each rank, so a save at the wrong moment is torn.
"""

import errno
import hashlib
import os
import signal
import socket
import sys
import time
from pathlib import Path

STEPS, STEP_S, SAVE_EVERY = 100, 0.1, 20
CHECKPOINT, MODEL = "ckpt", "model"
# The larger is stored in parts.
_SIZES = {"weights": 600_000, "optimizer": 5000}
_PATIENCE_S = 90


def content(step: int, name: str) -> bytes:
    head = f"{step} {name}\n".encode()
    return head + hashlib.shake_128(head).digest(_SIZES[name.partition("-")[0]])


def write_save(folder: Path, step: int, rank: int) -> None:
    for kind in _SIZES:
        (folder / f"{kind}-{rank}").write_bytes(content(step, f"{kind}-{rank}"))
        time.sleep(0.01)


def step_in(folder: Path, ranks: int) -> int | None:
    """0 for an empty folder, and None unless it has every rank's files, whole and of one step."""
    found = {path.name: path.read_bytes() for path in folder.iterdir()}
    if not found:
        return 0
    first = found.get("weights-0", b"").partition(b" ")[0]
    step, names = int(first) if first.isdigit() else 0, [f"{k}-{r}" for k in _SIZES for r in range(ranks)]
    return step if found == {name: content(step, name) for name in names} else None


def _meet(rank: int, ranks: int) -> list[socket.socket]:
    if ranks == 1:
        return []
    socket.setdefaulttimeout(_PATIENCE_S)
    first = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    if not rank:
        with socket.create_server(first) as server:
            return [server.accept()[0] for _ in range(ranks - 1)]
    for _ in range(_PATIENCE_S * 10):
        try:
            return [socket.create_connection(first)]
        except OSError:
            time.sleep(0.1)
    raise TimeoutError


def _agree(peers: list[socket.socket], rank: int, wants_stop: bool) -> bool:
    """Whether any rank wants to stop. It also keeps them at one step."""
    if rank:
        peers[0].sendall(b"%d" % wants_stop)
    if not all(heard := [peer.recv(1) for peer in peers]):
        raise ConnectionResetError
    if rank:
        return heard == [b"1"]
    stop = wants_stop or b"1" in heard
    for peer in peers:
        peer.sendall(b"%d" % stop)
    return stop


def main() -> int:
    env, folder, signals = os.environ, Path(CHECKPOINT), []
    rank, ranks = int(env.get("BIDWIRE_NODE_RANK", "0")), int(env.get("BIDWIRE_NODE_COUNT", "1"))
    who = " ".join(env[f"BIDWIRE_{name}"] for name in ("JOB_ID", "TASK_INDEX", "ATTEMPT", "NODE"))

    def note(event: str, step: int | None = 0) -> None:
        with open(sys.argv[1], "a") as ledger:
            ledger.write(f"{who} {rank} {event} {step or 0}\n")

    note("start", step := step_in(folder, ranks))
    if step is None:
        note("torn")
        return 1
    print("first")
    try:
        peers = _meet(rank, ranks)
        signal.signal(signal.SIGTERM, lambda *_: signals.append(True))
        while step < STEPS:
            time.sleep(STEP_S)
            step, stop = step + 1, _agree(peers, rank, bool(signals))
            if stop or step % SAVE_EVERY == 0:
                write_save(folder, step, rank)
            if stop:
                note("stop", step)
                return 0
        Path(f"{MODEL}/{rank}").parent.mkdir(exist_ok=True)
        Path(f"{MODEL}/{rank}").write_text(f"{who} {step}")
    except OSError as error:
        note("full" if error.errno == errno.ENOSPC else "alone")
        return 1
    print("last of", env["BIDWIRE_TASK_INDEX"])
    return 0


if __name__ == "__main__":
    sys.exit(main())
