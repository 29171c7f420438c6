"""What makes a job's volumes acceptable."""

import re

from bidwire_shared.errors import InputError
from bidwire_shared.model.file_check import check_path, parts_of
from bidwire_shared.model.job import JobSpec
from bidwire_shared.model.task_env import REFERENCE
from bidwire_shared.model.units import quoted
from bidwire_shared.model.volumes import VARIABLE_PREFIX, VolumeRequest

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,62}")


def check_volumes(spec: JobSpec) -> None:
    paths = (*spec.outputs, *(item.target for item in spec.inputs), *(mount.target for mount in spec.mounts))
    taken = {parts_of(path) for path in paths if path.startswith("/")}
    variables: set[str] = set()
    for request in spec.resources.volumes:
        name = quoted(request.name)
        if not _NAME.fullmatch(request.name):
            raise InputError(f"{name} cannot name a volume: use up to 63 letters, digits, _ and -")
        if not request.size_bytes:
            raise InputError(f"the volume {name} has a size of 0: give one such as 100GiB")
        if request.variable in variables:
            raise InputError(f"two volumes would be at ${request.variable}: give each its own name")
        if request.variable in spec.env or request.variable in spec.secrets:
            raise InputError(f"the node sets {request.variable} for the volume {name}, so the job cannot")
        if request.target:
            _check_target(request, spec.engine)
        if spec.engine != "process" and parts_of(request.mount_point) in taken:
            raise InputError(
                f"the volume {name} is at {quoted(request.mount_point)}, as is something else: move one"
            )
        variables.add(request.variable)
        taken.add(parts_of(request.mount_point))
    for name in spec.env_templates:
        for other in REFERENCE.findall(spec.env[name]):
            if other.startswith(VARIABLE_PREFIX) and other not in variables:
                raise InputError(
                    f"env: {name} takes ${other}, but the job has no such volume: add it with --volume"
                )


def _check_target(request: VolumeRequest, engine: str) -> None:
    if engine == "process":
        raise InputError(
            f"only a container or a module can have a volume at {quoted(request.target)}:"
            f" leave that out, and find it at ${request.variable}"
        )
    check_path("the volume's target", request.target, engine)
    if not (request.target.startswith("/") and parts_of(request.target)) or ":" in request.target:
        raise InputError(f"a volume cannot be at {quoted(request.target)}: give a full path such as /scratch")
