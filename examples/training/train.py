"""Trains a small network to tell spirals apart. Stopped at any point, it goes on to the very same weights.

It knows nothing of Bidwire: it loads checkpoints/last.pt, and writes it at intervals and on SIGTERM.
"""

import argparse
import hashlib
import os
import signal
import sys
import threading
import time
from pathlib import Path

import torch
from torch import nn

CHECKPOINT = Path("checkpoints/last.pt")
MODEL = Path("out/model.pt")
ARMS = 3


def spirals(count):
    """Points on noisy spirals, and the arm that each is on."""
    arm, radius = torch.randint(ARMS, (count,)), torch.rand(count)
    angle = 2 * torch.pi * (arm / ARMS + radius) + 0.3 * torch.randn(count)
    return torch.stack([radius * angle.cos(), radius * angle.sin()], dim=1), arm


def save(state, path):
    """By a rename, so that a kill never leaves half a file under the real name."""
    path.parent.mkdir(exist_ok=True)
    partial = path.with_suffix(".partial")
    torch.save(state, partial)
    partial.replace(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--lr", type=float, default=0.01)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--log-every", type=int, default=500, metavar="STEPS")
    parser.add_argument("--save-every", type=float, default=60, metavar="SECONDS")
    args = parser.parse_args()

    # The handler only sets a flag. The loop saves between two steps, where the state is consistent.
    stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())

    # Same seed, same weights, as long as the kind of hardware and the number of threads stay the same.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    torch.manual_seed(args.seed)
    on_gpu = torch.cuda.is_available()
    device = "cuda" if on_gpu else "cpu"

    points, arms = (each.to(device) for each in spirals(10_000))
    test_points, test_arms = (each.to(device) for each in spirals(2_000))
    model = nn.Sequential(
        nn.Linear(2, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, ARMS)
    ).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)
    parts = {"model": model, "optimizer": optimizer, "schedule": schedule}

    step = 0
    if CHECKPOINT.exists():
        state = torch.load(CHECKPOINT, map_location="cpu")
        step = state["step"]
        for name, part in parts.items():
            part.load_state_dict(state[name])
        # Without these, the batches and the dropout after a resume would differ.
        torch.set_rng_state(state["rng"])
        if on_gpu and state["gpu_rng"] is not None:
            torch.cuda.set_rng_state(state["gpu_rng"])
    print(f"starting at step {step} on {device}")

    saved_at = time.monotonic()
    while step < args.steps:
        batch = torch.randint(len(points), (128,)).to(device)
        loss = nn.functional.cross_entropy(model(points[batch]), arms[batch])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        step += 1
        if step % args.log_every == 0:
            print(f"step {step}: loss {loss.item():.4f}")

        # Read once: a signal that comes after the decision not to save must wait for the next step.
        stopping = stop.is_set()
        if stopping or step == args.steps or time.monotonic() - saved_at >= args.save_every:
            state = {name: part.state_dict() for name, part in parts.items()}
            gpu_rng = torch.cuda.get_rng_state() if on_gpu else None
            save(state | {"step": step, "rng": torch.get_rng_state(), "gpu_rng": gpu_rng}, CHECKPOINT)
            saved_at = time.monotonic()
        if stopping:
            print(f"stopped at step {step}")
            sys.exit(128 + signal.SIGTERM)

    model.eval()
    with torch.no_grad():
        accuracy = (model(test_points).argmax(dim=1) == test_arms).float().mean().item()
    weights = {name: tensor.cpu() for name, tensor in model.state_dict().items()}
    save(weights, MODEL)
    digest = hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in weights.values()))
    print(f"accuracy {accuracy:.3f}, weights {digest.hexdigest()[:16]}")


if __name__ == "__main__":
    main()
