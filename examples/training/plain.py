"""train.py without PyTorch: a logistic regression with the same flags, checkpoints and messages."""

import argparse
import hashlib
import json
import math
import random
import signal
import sys
import threading
import time
from pathlib import Path

CHECKPOINT = Path("checkpoints/last.json")
MODEL = Path("out/model.json")


def sample():
    """A point's features, and whether it lies in a circle."""
    x, y = random.uniform(-1, 1), random.uniform(-1, 1)
    return (1, x * x, y * y), x * x + y * y < 0.6


def predict(weights, features):
    return (1 + math.tanh(sum(w * f for w, f in zip(weights, features, strict=True)) / 2)) / 2


def save(state, path):
    path.parent.mkdir(exist_ok=True)
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps(state) + "\n")
    partial.replace(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--lr", type=float, default=0.05)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--log-every", type=int, default=500, metavar="STEPS")
    parser.add_argument("--save-every", type=float, default=60, metavar="SECONDS")
    args = parser.parse_args()

    stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())

    random.seed(args.seed)
    step, weights, momentum = 0, [0.0] * 3, [0.0] * 3
    if CHECKPOINT.exists():
        step, weights, momentum, (version, rng, gauss) = json.loads(CHECKPOINT.read_text())
        random.setstate((version, tuple(rng), gauss))
    print(f"starting at step {step} on cpu")

    saved_at = time.monotonic()
    while step < args.steps:
        time.sleep(0.001)  # Stands in for a larger model, so that there is time to interrupt it.
        features, inside = sample()
        error = predict(weights, features) - inside
        for i, feature in enumerate(features):
            momentum[i] = 0.9 * momentum[i] + error * feature
            weights[i] -= args.lr * momentum[i]
        step += 1
        if step % args.log_every == 0:
            print(f"step {step}: loss {error**2:.4f}")

        stopping = stop.is_set()
        if stopping or step == args.steps or time.monotonic() - saved_at >= args.save_every:
            save([step, weights, momentum, random.getstate()], CHECKPOINT)
            saved_at = time.monotonic()
        if stopping:
            print(f"stopped at step {step}")
            sys.exit(128 + signal.SIGTERM)

    tests = [sample() for _ in range(2000)]
    accuracy = sum((predict(weights, features) > 0.5) == inside for features, inside in tests) / len(tests)
    save({"weights": weights}, MODEL)
    print(f"accuracy {accuracy:.3f}, weights {hashlib.sha256(MODEL.read_bytes()).hexdigest()[:16]}")


if __name__ == "__main__":
    main()
