"""A task that checks the checkpoint that it finds, writes new ones, and is killed at a seeded moment.

Its arguments are its style of writing, and how many of its attempts are killed.
"""

import os
import random
import signal
import sys
import time

PIECES, PAUSE_S = 8, 0.35
style, kills = sys.argv[1], int(sys.argv[2])
attempt = int(os.environ["BIDWIRE_ATTEMPT"])
chance = random.Random(f"{os.environ['BIDWIRE_TASK_INDEX']} {attempt}")
names = ["model", "optimizer", "rng"] if style in ("several", "renamed", "folders") else ["model"]


def piece(step):
    return b"%08d" % step * 5000


def write(path, step):
    with open(path, "wb", buffering=0) as file:
        for _ in range(PIECES):
            file.write(piece(step))
            # A slow disk stalls a write for longer than the pause between two saves.
            time.sleep(2 * PAUSE_S if style == "stalling" and chance.random() < 0.05 else 0.01)


def save(step):
    folder = f"ckpt/{step}" if style == "folders" else "ckpt"
    os.makedirs(folder, exist_ok=True)
    for name in names:
        write(f"{folder}/{name}" + ".tmp" * (style == "renamed"), step)
        if style == "renamed":
            os.rename(f"{folder}/{name}.tmp", f"{folder}/{name}")
        time.sleep(0.02)


def found():
    there = set(os.listdir("ckpt")) - {"train.log"}
    if not there:
        return 0
    folder = f"ckpt/{max(map(int, there))}" if style == "folders" else "ckpt"
    contents = set()
    for name in set(os.listdir(folder)) - {"train.log"} | set(names):
        with open(f"{folder}/{name}", "rb") as file:
            contents.add(file.read())
    [content] = contents
    step = int(content[:8])
    assert content == piece(step) * PIECES
    return step


def die(*_):
    how = chance.choice(["KILL", "KILL", "TERM", "exception"])
    if how == "exception":
        sys.exit("out of memory")
    os.kill(os.getpid(), signal.Signals[f"SIG{how}"])


try:
    step = found()
except (OSError, ValueError, AssertionError):
    sys.exit(print("found torn"))
print("found", step, flush=True)
if attempt <= kills:
    signal.signal(signal.SIGALRM, die)
    signal.setitimer(signal.ITIMER_REAL, chance.uniform(0.01, 4.5 if style == "folders" else 2.5))
    log = os.open(
        "ckpt/train.log" if style == "logging" else os.devnull, os.O_WRONLY | os.O_CREAT | os.O_APPEND
    )
    while True:
        save(step := step + 1)
        for _ in range(5):
            os.write(log, b"a line\n")
            time.sleep(PAUSE_S / 5)
