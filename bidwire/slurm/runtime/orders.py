"""Makes each node's order for a step, from srun's options and the place that the step has."""

from __future__ import annotations

import contextlib
import json
import os
import re
from typing import Mapping

from . import layout, values
from .arguments import Option
from .file_names import file_name, open_output
from .layout import own_file
from .lists import write_counts
from .placement import Placement, Share, job_gpus
from .step import Order, Task, digest


def orders_for(
    options: Mapping[str, Option], command: list[str], placement: Placement, shares: list[Share], step: int
) -> list[Order]:
    def text(name: str) -> str:
        return options[name].value if name in options else ""

    counts = [share.tasks for share in shares]
    shared = {**_changes(options), **_step_variables(placement, shares, step)}
    output, error = text("output"), text("error") or text("output")
    appends = (
        values.appends(options["open-mode"]) if text("open-mode") else layout.setting("OPEN_MODE") == "append"
    )
    to_empty = [] if appends else sorted({output, error} - {"", "all", "none"})
    if len(shares) > 1 and os.path.isdir(text("chdir") or "."):
        # A file that the nodes share is emptied once, before any of them writes.
        for pattern in [each for each in to_empty if not re.search("%[0-9]*[tnN]", each)]:
            name = file_name(pattern, {**os.environ, "SLURM_STEP_ID": str(step)})
            os.close(open_output(os.path.join(text("chdir"), name), truncate=True))
            to_empty.remove(pattern)
    bound = values.bound_gpus(
        options.get("gpu-bind") or Option("gpu-bind", os.environ.get("SLURM_GPU_BIND", ""))
    )
    each = placement.gpus_per_task if bound is None else bound
    distribution = options.get("distribution") or Option(
        "distribution", os.environ.get("SLURM_DISTRIBUTION", "")
    )
    ranks = _ranks(counts, values.is_cyclic(distribution))
    return [
        Order(
            command=command,
            folder=_folder(text("chdir")),
            changes={**shared, "SLURM_NODEID": str(at), "SLURM_GTIDS": ",".join(map(str, ranks[at]))},
            tasks=[Task(rank, _gpus_of(share, local, each)) for local, rank in enumerate(ranks[at])],
            cpus_per_task=placement.cpus_per_task,
            output=output,
            error=error,
            input=text("input"),
            to_empty=to_empty,
            labels="label" in options,
            by_line="label" in options or (sum(counts) > 1 and "unbuffered" not in options),
            stops_on_failure="kill-on-bad-exit" in options and text("kill-on-bad-exit") != "0",
        )
        for at, share in enumerate(shares)
    ]


def _ranks(counts: list[int], cyclic: bool) -> list[list[int]]:
    places = [(node, local) for node, count in enumerate(counts) for local in range(count)]
    ranks: list[list[int]] = [[] for _ in counts]
    for rank, (node, _) in enumerate(sorted(places, key=lambda place: place[::-1]) if cyclic else places):
        ranks[node].append(rank)
    return ranks


def _gpus_of(share: Share, local: int, each: int) -> list[int] | None:
    pool = share.gpus or list(range(len(job_gpus())))
    return (
        [pool[at % len(pool)] for at in range(local * each, (local + 1) * each)]
        if each and pool
        else share.gpus
    )


def _folder(chosen: str) -> str:
    """Relative within the task's own folder, which has another name on each node."""
    folder = os.path.realpath(chosen or ".")
    relative = os.path.relpath(folder, os.path.realpath(layout.task_folder()))
    return folder if relative.split("/")[0] == ".." else relative


def _changes(options: Mapping[str, Option]) -> dict[str, str | None]:
    """What the script has set or unset. The rest, such as a node's GPUs, is each node's own."""
    started: dict[str, str] = {}
    with contextlib.suppress(FileNotFoundError), open(own_file("started")) as file:
        started = json.load(file)
    changes: dict[str, str | None] = {name: None for name in started if name not in os.environ}
    if started:
        changes.update(
            (name, value) for name, value in os.environ.items() if started.get(name) != digest(value)
        )
    return {**changes, **values.exported(options.get("export"), os.environ)[1]}


def _step_variables(placement: Placement, shares: list[Share], step: int) -> dict[str, str]:
    counts = [share.tasks for share in shares]
    found: dict[str, object] = {
        **dict.fromkeys(("STEP_ID", "STEPID"), step),
        **dict.fromkeys(("NTASKS", "NPROCS", "STEP_NUM_TASKS"), sum(counts)),
        **dict.fromkeys(("NNODES", "STEP_NUM_NODES"), len(shares)),
        **dict.fromkeys(("TASKS_PER_NODE", "STEP_TASKS_PER_NODE"), write_counts(counts)),
        "STEP_NODELIST": ",".join(placement.hosts[share.node] for share in shares),
        "LAUNCH_NODE_IPADDR": placement.hosts[0].replace("localhost", "127.0.0.1"),
    }
    if placement.given_cpus:
        found["CPUS_PER_TASK"] = placement.given_cpus
    return {f"SLURM_{name}": str(value) for name, value in found.items()}
