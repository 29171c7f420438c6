"""Fits a line on several nodes with the standard library alone, from the variables that each node is given.

Unlike in train.py, every rank writes a shard of the checkpoint, and reads them all.
"""

import argparse
import hashlib
import json
import os
import random
import socket
import time
from pathlib import Path

RANK, NODES = int(os.environ["BIDWIRE_NODE_RANK"]), int(os.environ["BIDWIRE_NODE_COUNT"])
FIRST = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
CHECKPOINTS, MODEL = Path("checkpoints"), Path("out/model.json")


def connect():
    """Rank 0 has a line to each of the others."""
    if RANK == 0:
        with socket.create_server(FIRST) as server:
            return [server.accept()[0].makefile("rw", buffering=1) for _ in range(NODES - 1)]
    while True:
        try:
            return [socket.create_connection(FIRST).makefile("rw", buffering=1)]
        except ConnectionRefusedError:
            time.sleep(0.05)


def add_up(lines, values):
    """The sums over all ranks."""
    if RANK:
        print(json.dumps(values), file=lines[0], flush=True)
        return json.loads(lines[0].readline())
    everyone = values, *(json.loads(line.readline()) for line in lines)
    sums = [sum(sorted(column)) for column in zip(*everyone, strict=True)]
    for line in lines:
        print(json.dumps(sums), file=line, flush=True)
    return sums


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--save-every", type=int, default=500, metavar="STEPS")
    args = parser.parse_args()

    lines, step, weights = connect(), 0, [0.0, 0.0]
    if shards := [json.loads(path.read_text()) for path in sorted(CHECKPOINTS.glob("shard-*.json"))]:
        step, weights = shards[0]["step"], [weight for shard in shards for weight in shard["weights"]]
        assert [shard["step"] for shard in shards] == [step] * NODES, "the checkpoint is torn"
    print(f"worker {RANK} of {NODES} starts at step {step}")

    while step < args.steps:
        x = random.Random(step * NODES + RANK).uniform(-1, 1)
        error = weights[0] * x + weights[1] - (3 * x + 1)
        slopes = add_up(lines, [error * x, error])
        weights = [weight - 0.003 * slope for weight, slope in zip(weights, slopes, strict=True)]
        step += 1
        if step % args.save_every == 0:
            CHECKPOINTS.mkdir(exist_ok=True)
            shard = {"step": step, "weights": weights[RANK::NODES]}
            (CHECKPOINTS / f"shard-{RANK}.json").write_text(json.dumps(shard))
            print(f"step {step}: loss {error**2:.4f}")

    print(f"slope {weights[0]:.2f}, weights {hashlib.sha256(repr(weights).encode()).hexdigest()[:16]}")
    if RANK == 0:
        MODEL.parent.mkdir(exist_ok=True)
        MODEL.write_text(json.dumps(weights))


if __name__ == "__main__":
    main()
