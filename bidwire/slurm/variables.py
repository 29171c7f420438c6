"""Those of Slurm's variables that are the same for every task. The runtime adds the rest."""

import socket
from collections.abc import Sequence

from bidwire.slurm import units
from bidwire.slurm.job_options import Options, text
from bidwire.slurm.node_choice import default_partition
from bidwire.slurm.runtime import values
from bidwire.slurm.runtime.lists import write_counts
from bidwire.slurm.shape import Shape
from bidwire_shared.protocol.node_views import NodeView
from bidwire_shared.runtime.host_id import user_name

# Each option gives the script its value, as SLURM_ and this name.
_NAMED_ALIKE = (
    "cpus-per-gpu distribution gpu-bind gpus gpus-per-node gpus-per-task ntasks-per-gpu ntasks-per-node"
)
_AS_TYPED = {name: name.upper().replace("-", "_") for name in _NAMED_ALIKE.split()}
_AS_TYPED |= {name: f"JOB_{name.upper()}" for name in ("account", "qos", "dependency", "reservation")}
_IN_MIB = {"mem": "MEM_PER_NODE", "mem-per-cpu": "MEM_PER_CPU", "mem-per-gpu": "MEM_PER_GPU"}


def slurm_variables(
    options: Options, job_name: str, shape: Shape, nodes: Sequence[NodeView]
) -> dict[str, str]:
    found: dict[str, object] = {
        "JOB_NAME": job_name,
        "JOB_USER": user_name(),
        "JOB_PARTITION": text(options, "partition") or default_partition(nodes),
        "CLUSTER_NAME": "bidwire",
        "SUBMIT_HOST": socket.gethostname(),
        "TASKS_PER_NODE": write_counts(shape.tasks_by_node),
        **{variable: options[name].value for name, variable in _AS_TYPED.items() if name in options},
        **{its: units.mebibytes(options[name]) for name, its in _IN_MIB.items() if name in options},
    }
    if not shape.memory_mib:  # --mem=0 is all of a node's.
        found.pop("MEM_PER_NODE", None)
    if shape.tasks:  # Lightning starts no workers of its own if it finds this.
        found["NTASKS"] = found["NPROCS"] = shape.tasks
    if cpus := values.cpus_per_task(options):
        found["CPUS_PER_TASK"] = cpus
    if "distribution" in options:
        values.is_cyclic(options["distribution"])
    if "gpu-bind" in options:
        values.bound_gpus(options["gpu-bind"])
    if each := values.gpu_request(options).per_task.number:
        found.setdefault("GPUS_PER_TASK", each)
    return {f"SLURM_{name}": str(value) for name, value in found.items()}
