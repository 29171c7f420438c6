"""The lab of `bidwire demo --web`: a few nodes, and three people who keep submitting jobs."""

import contextlib
import random
import sys
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any, NoReturn

import anyio
from msgspec.structs import replace

from bidwire.client.async_client import AsyncClient
from bidwire.client.dashboard_client import DashboardClient
from bidwire.local.nats.accounts import new_password
from bidwire.local.temporary.cluster import temporary_cluster
from bidwire_shared.transport.credentials import Credentials

_NODES: list[dict[str, Any]] = [
    {"name": "a100-1", "cpu": "32", "memory": "512GiB", "gpus": "8xA100:80GiB", "labels": "zone=eu"},
    {"name": "a100-2", "cpu": "16", "memory": "256GiB", "gpus": "4xA100:80GiB", "labels": "zone=eu"},
    {"name": "h100-1", "cpu": "32", "memory": "512GiB", "gpus": "4xH100:80GiB", "labels": "zone=us"},
    {"name": "t4-1", "cpu": "16", "memory": "64GiB", "gpus": "4xT4:16GiB", "labels": "zone=eu"},
    {"name": "t4-2", "cpu": "8", "memory": "64GiB", "gpus": "2xT4:16GiB", "labels": "zone=us"},
    {"name": "l4-1", "cpu": "24", "memory": "128GiB", "gpus": "4xL4:24GiB", "labels": "zone=eu"},
    {"name": "l4-2", "cpu": "24", "memory": "128GiB", "gpus": "4xL4:24GiB", "labels": "zone=us"},
    {"name": "cpu-1", "cpu": "32", "memory": "128GiB", "gpus": "none", "labels": "zone=eu,disk=ssd"},
]
_PEOPLE = ("ada", "bo", "chen")
_PAUSE_S = 3.0
_MOST_UNFINISHED = 14
# It only prints and sleeps, so that a laptop can stand in for the lab.
_TRAIN = """\
import json, math, os, random, sys, time

steps, rate = int(sys.argv[1]), float(sys.argv[2])
for step in range(1, steps + 1):
    loss = 0.2 + rate + 2 * math.exp(-step * rate**0.5) + random.uniform(0, 0.05) if rate < 1 else math.nan
    if math.isnan(loss) and step > 3:
        sys.exit("the loss is NaN: lower the learning rate")
    print(f"step {step}/{steps}  loss {loss:.4f}", flush=True)
    with open(os.environ["BIDWIRE_METRICS"], "a") as metrics:
        print(json.dumps({"step": step, "loss": loss, "accuracy": 1 - loss / 2.5}), file=metrics)
    time.sleep(1)
with open("model.json", "w") as model:
    json.dump({"rate": rate, "loss": loss}, model)
"""
# Who submits it, its steps and learning rate, and its fields.
_JOBS: list[tuple[str, int, str, dict[str, Any]]] = [
    ("ada", 90, "0.003", {"name": "pretrain", "gpu": 6, "cpu": 8, "memory": "96GiB"}),
    ("bo", 40, "{{lr}}", {"name": "lr-sweep", "gpu": 0.5, "matrix": {"lr": [0.001, 0.003, 0.01, 0.03, 0.1]}}),
    ("chen", 60, "0.01", {"name": "finetune", "gpu": 2, "cpu": 4, "memory": "48GiB", "gpu_model": "H100"}),
    ("chen", 45, "0.02", {"name": "notebook", "gpu": 0.25, "memory": "8GiB"}),
    ("bo", 20, "0.05", {"name": "tokenize", "cpu": 6, "memory": "16GiB", "select": "favour_disk=ssd"}),
    ("ada", 30, "2", {"name": "diverges", "gpu": 1, "retries": 1}),
    ("ada", 25, "0.02", {"name": "evaluate", "gpu": 1, "cpu": 2, "select": "zone=eu"}),
    ("chen", 30, "0.01", {"name": "big-batch", "gpu": 8, "cpu": 16, "memory": "256GiB"}),
    ("bo", 35, "0.01", {"name": "embed", "gpu": 0.7, "cpu": 2, "memory": "12GiB"}),
]


@contextlib.asynccontextmanager
async def busy_lab() -> AsyncIterator[tuple[DashboardClient, Path]]:
    """Gives the client of its admin, and a private folder."""
    people = [Credentials(name, "client", False, f"client.{name}", new_password()) for name in _PEOPLE]
    nodes = [flags | {"engines": ["process"]} for flags in _NODES]
    async with contextlib.AsyncExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="bidwire-demo-")))
        (folder / "train.py").write_text(_TRAIN)
        address = await stack.enter_async_context(temporary_cluster(nodes, people))
        clients = {
            name: await stack.enter_async_context(AsyncClient(replace(address, credentials=credentials)))
            for name, credentials in zip(_PEOPLE, people, strict=True)
        }
        admin = await stack.enter_async_context(DashboardClient(address))
        tasks = await stack.enter_async_context(anyio.create_task_group())
        stack.callback(tasks.cancel_scope.cancel)
        tasks.start_soon(_keep_submitting, admin, clients, folder / "train.py")
        yield admin, folder


async def _keep_submitting(admin: DashboardClient, clients: dict[str, AsyncClient], script: Path) -> NoReturn:
    path = f"{Path(sys.executable).parent}:$PATH"

    async def submit(owner: str, steps: int, rate: str, fields: dict[str, Any]) -> None:
        command = ["python", script.name, str(steps), rate]
        await clients[owner].submit(
            command, upload=str(script), outputs="model.json", env={"PATH": path}, **fields
        )

    for job in _JOBS:
        await submit(*job)
    while True:
        await anyio.sleep(_PAUSE_S)
        unfinished = await admin.jobs(states=["queued", "running"])
        waiting = {job.name for job in unfinished if job.state == "queued"}
        job = random.choice(_JOBS)
        if len(unfinished) < _MOST_UNFINISHED and job[-1]["name"] not in waiting:
            await submit(*job)
