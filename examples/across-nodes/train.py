"""Trains a small network on all of torchrun's workers. Stopped at any point, it goes on to the same weights.

It knows nothing of Bidwire: the first worker writes checkpoints/last.pt, and every worker loads it.
"""

import argparse
import hashlib
import os
import signal
import threading
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

CHECKPOINT = Path("checkpoints/last.pt")
MODEL = Path("out/model.pt")
ARMS = 3


def spirals(count, seed, device):
    """Points on noisy spirals, and the arm that each is on."""
    torch.manual_seed(seed)
    arm, radius = torch.randint(ARMS, (count,)), torch.rand(count)
    angle = 2 * torch.pi * (arm / ARMS + radius) + 0.3 * torch.randn(count)
    return torch.stack([radius * angle.cos(), radius * angle.sin()], dim=1).to(device), arm.to(device)


def save(state, path):
    """By a rename, so that a kill never leaves half a file under the real name."""
    path.parent.mkdir(exist_ok=True)
    torch.save(state, partial := path.with_suffix(".partial"))
    partial.replace(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--save-every", type=int, default=500, metavar="STEPS")
    args = parser.parse_args()

    stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())

    on_gpu = torch.cuda.is_available()
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpu else "cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpu else "gloo")
    rank, workers = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, ARMS))
    optimizer, step = torch.optim.AdamW(model.to(device).parameters(), lr=0.003), 0
    if CHECKPOINT.exists():
        state = torch.load(CHECKPOINT, map_location="cpu")
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        step = state["step"]
    parallel = nn.parallel.DistributedDataParallel(model)
    print(f"worker {rank} of {workers} starts at step {step}")

    while step < args.steps:
        # A batch depends only on the step and the worker, so a resume needs no random state.
        points, arms = spirals(128, 1 + step * workers + rank, device)
        loss = nn.functional.cross_entropy(parallel(points), arms)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        step += 1

        # The signal reaches the nodes at different moments, and all workers must stop at one step.
        dist.all_reduce(stopping := torch.tensor(float(stop.is_set()), device=device))
        if rank == 0 and (stopping or step % args.save_every == 0):
            save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}, CHECKPOINT)
            print(f"step {step}: loss {loss.item():.4f}")
        if stopping:
            break

    if step == args.steps:
        points, arms = spirals(2000, 0, device)
        accuracy = (model(points).argmax(dim=1) == arms).float().mean().item()
        weights = {name: tensor.cpu() for name, tensor in model.state_dict().items()}
        digest = hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in weights.values()))
        print(f"accuracy {accuracy:.3f}, weights {digest.hexdigest()[:16]}")
        if rank == 0:
            save(weights, MODEL)
    # No worker leaves while the first is still saving.
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
