"""Fills in the job's variables that refer to the task's own, which only its node knows."""

import re
from collections.abc import Mapping

from bidwire_shared.model.job import JobSpec

# The node sets these for each task, whatever the job says.
NODE_VARIABLES = frozenset(
    {"CUDA_VISIBLE_DEVICES", "PWD"}
    | {f"BIDWIRE_{name}" for name in ("JOB_ID", "TASK_INDEX", "TASK_COUNT", "ATTEMPT", "NODE", "INPUTS")}
    | {"BIDWIRE_CPUS", "BIDWIRE_GPU_IDS", "BIDWIRE_METRICS"}
    | {"BIDWIRE_NODE_RANK", "BIDWIRE_NODE_COUNT", "BIDWIRE_HOSTFILE", "BIDWIRE_RSH"}
)
# In a template, `${NAME}` is the task's own variable, and `$$` is a dollar sign.
REFERENCE = re.compile(r"\$\$|\$\{(\w+)\}")


def as_template(text: str) -> str:
    return text.replace("$", "$$")


def job_variables(spec: JobSpec, own: Mapping[str, str]) -> dict[str, str]:
    """The job's `env`. `own` is what the task would have without it: in a container, with the image's."""
    return spec.env | {name: _filled(name, spec.env[name], own) for name in spec.env_templates}


def _filled(name: str, template: str, own: Mapping[str, str]) -> str:
    if not own.get(name):
        # In a list of folders, an empty entry would mean the current one.
        template = ":".join(entry for entry in template.split(":") if entry != f"${{{name}}}")
    return REFERENCE.sub(lambda found: own.get(found[1], "") if found[1] else "$", template)
