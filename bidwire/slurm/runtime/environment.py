"""Makes the script's environment on one of the job's nodes, and the commands on its PATH."""

from __future__ import annotations

import base64
import contextlib
import json
import os
import re
import shlex
import socket
import sys
import time
import zlib

from . import layout
from .layout import own_file, setting
from .lists import array_indices, read_counts, write_counts
from .numbers import element_number, number_of

# The node sets these for a launcher that is started once on each node. A Slurm script arranges that itself.
_FOR_LAUNCHERS = re.compile(r"PET_\w+|NODE_RANK|JAX_COORDINATOR_ADDRESS")
# These would outrank an OMP_NUM_THREADS that the script exports.
_FOLLOW_OPENMP = re.compile(r"(MKL|OPENBLAS|BLIS|NUMEXPR)_NUM_THREADS")
_THREAD_COUNT = re.compile(r"\w+_THREADS|\w+_CPU_COUNT|GOMAXPROCS")
# The caller's values are of use only where the task can write.
_FOLDERS = ("HOME", "TMPDIR", "XDG_RUNTIME_DIR", "XDG_CACHE_HOME")
_OF_THE_JOB = re.compile(r"SLURMD?_\w+|BIDWIRE_(SLURM_\w+|CPUS|NODE_RANK|RSH|TIMEOUT_S)")
_STEP_DEFAULTS = re.compile(r"SLURM_((NTASKS|NPROCS|CPUS_PER|GPUS_PER|GPU_BIND|MEM_|DISTRIBUTION)\w*|GPUS)")
_NO_MODULES = """#!/bin/sh
echo "bidwire: this node has no environment modules, so this changes nothing: ${0##*/} $*" >&2
"""
# Bash reads this after the profile of `#!/bin/bash -l`, which may have replaced the PATH.
_BASH_ENV = """case ":$PATH:" in *:{first}:*) ;; *) PATH={first}:$PATH:{last} ;; esac
if ! declare -F module >/dev/null && [ -r "${{MODULESHOME-}}/init/bash" ]; then . "$MODULESHOME/init/bash"; fi
"""


def job_environment() -> dict[str, str]:
    """From this process's own, which is what the node gave the task."""
    env = {
        name: value
        for name, value in os.environ.items()
        if not (name == layout.ENVIRONMENT or _FOR_LAUNCHERS.fullmatch(name))
        and not (_FOLLOW_OPENMP.fullmatch(name) and name not in setting("GIVEN").split())
    }
    callers = _callers()
    counts = [name for name in env if _THREAD_COUNT.fullmatch(name) and env[name] == env["BIDWIRE_CPUS"]]
    env[layout.SETTING + "THREADS"] = " ".join(set(counts) - set(callers) - set(setting("GIVEN").split()))
    path = [own_file("bin"), *callers.get("PATH", "").split(":"), *env["PATH"].split(":"), own_file("last")]
    env.update(callers)
    env["PATH"] = ":".join(dict.fromkeys(filter(None, path)))
    _write_commands(env.get("BASH_ENV", ""))
    env["BASH_ENV"] = own_file("bash-env")
    env.update(_slurm_variables())
    facts = {name: value for name, value in env.items() if _OF_THE_JOB.fullmatch(name)}
    write_program(own_file("facts"), json.dumps(facts).encode())
    caller = json.loads(layout.bundled(layout.CLIENT))
    # Under another user, a strict mask would hide the files from the caller.
    if caller["uid"] == os.getuid():
        os.umask(caller["umask"])
    return env


def restore_facts() -> None:
    """Tools such as Snakemake clear Slurm's variables, and then call srun."""
    is_cleared = "SLURM_JOB_ID" not in os.environ
    with open(own_file("facts")) as file:
        for name, value in json.load(file).items():
            # A script may unset those that are srun's defaults.
            if is_cleared or not _STEP_DEFAULTS.fullmatch(name):
                os.environ.setdefault(name, value)


def _callers() -> dict[str, str]:
    if not (packed := os.environ.get(layout.ENVIRONMENT)):
        return {}
    callers: dict[str, str] = json.loads(zlib.decompress(base64.b64decode(packed)))
    for name in (
        *(name for name in _FOLDERS if not os.access(callers.get(name, ""), os.W_OK)),
        *setting("GIVEN").split(),
    ):
        callers.pop(name, None)
    return callers


def _write_commands(earlier_bash_env: str) -> None:
    start = shlex.join([sys.executable, "-I", "-S", layout.runtime_path()])
    files = {f"bin/{name}": f'#!/bin/sh\nexec {start} {name} "$@"\n' for name in layout.COMMANDS}
    files["last/module"] = files["last/ml"] = _NO_MODULES
    files["bash-env"] = _BASH_ENV.format(
        first=shlex.quote(own_file("bin")), last=shlex.quote(own_file("last"))
    )
    if earlier_bash_env not in ("", own_file("bash-env")):
        files["bash-env"] = (
            "if [ -r {0} ]; then . {0}; fi\n".format(shlex.quote(earlier_bash_env)) + files["bash-env"]
        )
    for name, text in files.items():
        write_program(own_file(name), os.fsencode(text))


def write_program(path: str, data: bytes) -> None:
    """Whole or not at all, since steps may start side by side."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    draft = f"{path}.{os.getpid()}"
    with open(draft, "wb") as file:
        file.write(data)
    os.chmod(draft, 0o700)
    os.replace(draft, path)


def _slurm_variables() -> dict[str, str]:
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
