"""Those of Slurm's variables that only the node knows. The job's `env` has the rest."""

from __future__ import annotations

import contextlib
import os
import socket
import sys
import time

from .layout import setting
from .lists import array_indices, read_counts, write_counts
from .numbers import element_number, number_of


def slurm_variables() -> dict[str, str]:
    own, hosts = os.environ, _hosts()
    number, at = number_of(own["BIDWIRE_JOB_ID"]), int(own["BIDWIRE_TASK_INDEX"])
    element = element_number(own["BIDWIRE_JOB_ID"], at, int(own["BIDWIRE_TASK_COUNT"]))
    found: dict[str, object] = {
        "JOB_ID": element,
        "JOBID": element,
        "JOB_NODELIST": ",".join(hosts),
        "NODELIST": ",".join(hosts),
        "JOB_NUM_NODES": len(hosts),
        "NNODES": len(hosts),
        "NODEID": own.get("BIDWIRE_NODE_RANK", 0),
        "CPUS_ON_NODE": own["BIDWIRE_CPUS"],
        "JOB_CPUS_PER_NODE": write_counts([int(own["BIDWIRE_CPUS"])] * len(hosts)),
        "JOB_UID": os.getuid(),
        "JOB_GID": os.getgid(),
        "PROCID": 0,
        "LOCALID": 0,
        "GTIDS": 0,
    }
    if len(read_counts(own["SLURM_TASKS_PER_NODE"])) != len(hosts):  # `rerun --nodes` has changed the job.
        found["TASKS_PER_NODE"] = write_counts(read_counts(own["SLURM_TASKS_PER_NODE"])[:1] * len(hosts))
    if gpus := own.get("CUDA_VISIBLE_DEVICES"):
        found.update(JOB_GPUS=gpus, GPUS_ON_NODE=len(gpus.split(",")))
    found["JOB_START_TIME"] = began = int(time.time())
    if "BIDWIRE_TIMEOUT_S" in own:
        found["JOB_END_TIME"] = began + int(own["BIDWIRE_TIMEOUT_S"])
    if restarts := int(own["BIDWIRE_ATTEMPT"]) - 1:
        found["RESTART_COUNT"] = restarts
    if setting("ARRAY"):
        indices = array_indices(setting("ARRAY"))
        found.update(
            ARRAY_JOB_ID=number,
            ARRAY_TASK_ID=indices[at] if at < len(indices) else indices[-1] + at - len(indices) + 1,
            ARRAY_TASK_COUNT=len(indices),
            ARRAY_TASK_MIN=indices[0],
            ARRAY_TASK_MAX=indices[-1],
            ARRAY_TASK_STEP=getattr(indices, "step", 1),
        )
    return {
        "SLURMD_NODENAME": own["BIDWIRE_NODE"],
        **{f"SLURM_{name}": str(its) for name, its in found.items()},
    }


def follow_resources(env: dict[str, str]) -> None:
    """Mends the sizes in `env`, if a flag or a later change gave the job other than the script asked for."""
    cpus, mib = int(env["BIDWIRE_CPUS"]), int(env.get("BIDWIRE_MEMORY_BYTES", 0)) >> 20
    gpus, tasks = int(env.get("SLURM_GPUS_ON_NODE", 0)), read_counts(env["SLURM_TASKS_PER_NODE"])[0]
    new_cpus, new_mib, new_gpus = (
        has != int(asked) for has, asked in zip((cpus, mib, gpus), setting("ASKED").split())
    )
    sizes = {
        "CPUS_PER_TASK": (new_cpus, max(cpus // tasks, 1)),
        "CPUS_PER_GPU": (new_cpus or new_gpus, gpus and max(cpus // gpus, 1)),
        "MEM_PER_NODE": (new_mib, mib),
        "MEM_PER_CPU": (new_mib or new_cpus, mib // cpus),
        "MEM_PER_GPU": (new_mib or new_gpus, gpus and mib // gpus),
        "GPUS": (new_gpus, gpus * int(env["SLURM_NNODES"])),
        "GPUS_PER_NODE": (new_gpus, gpus),
        "GPUS_PER_TASK": (new_gpus, gpus // tasks),
    }
    for name, (has_changed, size) in sizes.items():
        if has_changed and f"SLURM_{name}" in env:
            env[f"SLURM_{name}"] = str(size)
            if not size:
                del env[f"SLURM_{name}"]


def _hosts() -> list[str]:
    """Scripts connect to these, so they are addresses: a node's name need not resolve anywhere."""
    if "BIDWIRE_HOSTFILE" not in os.environ:
        with contextlib.suppress(OSError, UnicodeError):
            if os.environ["BIDWIRE_NODE"] == socket.gethostname():
                socket.gethostbyname(socket.gethostname())
                return [socket.gethostname()]
        return ["localhost"]
    with open(os.environ["BIDWIRE_HOSTFILE"]) as file:
        hosts = [line.split()[0] for line in file]
    # Nodes on one machine still need a name each, and on Linux every such address leads there.
    if set(hosts) == {"127.0.0.1"} and sys.platform == "linux":
        return [f"127.0.{rank // 250}.{rank % 250 + 1}" for rank in range(len(hosts))]
    return hosts
