"""The job that is one worker, and what it is sent at its start.

Each has a job of its own, to come and go alone. A service would restart them after their client's death.
"""

import os
import pickle
import shlex
import site
import sys
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from bidwire.executor.pickling import Pickling
from bidwire.executor.remote.calls import Setup, framed
from bidwire.jobfile.job import job_from_settings, read_keywords
from bidwire_shared.errors import InputError
from bidwire_shared.model.job import JobSpec

PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
_RETRIES = 3
_IDLE_S = 30.0
# The first with streams.
_OLDEST_NODE = "0.2.0"
_REMOTE = resources.files("bidwire.executor.remote")
# The script is in a variable, so that `status` and the audit show a short command.
_VARIABLE = "BIDWIRE_WORKER"
_COMMAND = ("/bin/sh", "-c", f'eval "${_VARIABLE}"')
LINK_COMMAND = (*_COMMAND, "link")
# A function is sent as bytecode, which another minor version would misread.
# With -P, a socket.py in the task's folder does not pass for the standard library's.
_SCRIPT = """other=
for python in {pythons}; do
  version=$("$python" -V 2>&1) || continue
  case $version in "Python {version}."*) exec "$python" -P -c {start} "$0" ;; esac
  other=${{other:-$version}}
done
echo "the worker has ${{other:-no Python}}, and its client has Python {version}: {fix}" >&2
exit 127
"""
_REFUSED = {
    **dict.fromkeys(("command", "module", "stdin", "tty"), "it runs the functions that you submit"),
    **dict.fromkeys(("count", "max_running"), "use max_workers"),
    **dict.fromkeys(("matrix", "each_line"), "use its map"),
    **dict.fromkeys(("type", "cron", "verify"), "its workers come and go with its calls"),
    **dict.fromkeys(("nodes", "only_rank_0"), "a call runs on one node"),
    **dict.fromkeys(("checkpoint", "checkpoint_every", "stop_signal"), "a call that is stopped starts anew"),
    "mp_context": "its workers are jobs, so leave that out",
    "max_tasks_per_child": "a worker stays until it is idle, so start a subprocess in a call that leaks",
    "requeue_on": "a call has no exit code",
    "on_lost": "use retries=0 for calls that must not run twice",
}


class WorkerJob(NamedTuple):
    """Of the job's fields, `retries` is for each call, and the client keeps the `idle_s`."""

    spec: JobSpec
    retries: int
    idle_s: float


def worker_job(fields: Mapping[str, object]) -> WorkerJob:
    if key := next(filter(_REFUSED.__contains__, fields), None):
        raise InputError(f"an executor cannot have {key}: {_REFUSED[key]}")
    settings = read_keywords({"name": "executor", "min_version": _OLDEST_NODE, **fields})
    retries, idle_s = settings.pop("retries", _RETRIES), settings.pop("idle_timeout_s", _IDLE_S)
    spec = job_from_settings(settings | {"command": (*_COMMAND, "worker"), "on_lost": "fail"})
    spec = replace(spec, env=spec.env | {_VARIABLE: _script(spec)})
    return WorkerJob(spec, retries, float("inf") if idle_s is None else idle_s)


def _script(spec: JobSpec) -> str:
    usual = f"python3 python python{PYTHON}"
    if spec.requirements:
        pythons, fix = "python", "run the client with that version, or change .python-version"
    elif spec.image:
        pythons, fix = usual, "use an image with the same version"
    else:
        pythons = f'{shlex.quote(sys.executable)} {usual} "$BIDWIRE_PYTHON"'
        fix = "give the executor requirements=, for which a node fetches that version, or an image="
    start = shlex.quote((_REMOTE / "start.py").read_text())
    return _SCRIPT.format(pythons=pythons, version=PYTHON, start=start, fix=fix)


def opening(pickling: Pickling) -> bytes:
    """What a worker reads first: its loop's source, and its `Setup`."""
    sources = {
        f"cloudpickle.{file.name[:-3]}".removesuffix(".__init__"): file.read_text("utf-8")
        for file in resources.files("cloudpickle").iterdir()
        if file.name.endswith(".py")
    }
    setup = Setup(sources, _import_paths(), pickling.namespaces, pickling.initializer)
    return b"".join([pickle.dumps((_REMOTE / "calls.py").read_text()), *framed(setup)])


def _import_paths() -> list[str]:
    """Those of the caller's own code. Below the caller's folder they are relative, so an upload has them."""
    pythons = [*site.getsitepackages(), site.getusersitepackages(), os.path.dirname(os.__file__)]
    try:
        here = Path.cwd()
    except FileNotFoundError:
        return ["."]
    paths = (Path(os.path.abspath(path)) for path in [*sys.path, ""] if isinstance(path, str))
    own = (path for path in paths if path.exists() and not any(map(path.is_relative_to, pythons)))
    return list(dict.fromkeys(str(p.relative_to(here) if p.is_relative_to(here) else p) for p in own))
