"""Makes the script's environment on one of the job's nodes."""

from __future__ import annotations

import base64
import json
import os
import re
import zlib

from . import layout
from .layout import own_file, setting, write_own_file
from .own_commands import write_commands
from .task_variables import follow_resources, slurm_variables

# The node sets these for a launcher that is started once on each node. A Slurm script arranges that itself.
_FOR_LAUNCHERS = re.compile(r"PET_\w+|NODE_RANK|JAX_COORDINATOR_ADDRESS")
# The node sets these for one job across nodes, so a job that its script submits must get its own.
_FOR_MEETING = re.compile(r"MASTER_(ADDR|PORT)|(GLOO|NCCL)_SOCKET_IFNAME|(OMPI|PRTE)_MCA_\w+")
# These would outrank an OMP_NUM_THREADS that the script exports.
_FOLLOW_OPENMP = re.compile(r"(MKL|OPENBLAS|BLIS|NUMEXPR)_NUM_THREADS")
_THREAD_COUNT = re.compile(r"\w+_THREADS|\w+_CPU_COUNT|GOMAXPROCS")
# The caller's values are of use only where the task can write.
_FOLDERS = ("HOME", "TMPDIR", "XDG_RUNTIME_DIR", "XDG_CACHE_HOME")
_OF_THE_JOB = re.compile(r"SLURMD?_\w+|BIDWIRE_(SLURM_\w+|CPUS|NODE_RANK|RSH|TIMEOUT_S)")
_STEP_DEFAULTS = re.compile(r"SLURM_((NTASKS|NPROCS|CPUS_PER|GPUS_PER|GPU_BIND|MEM_|DISTRIBUTION)\w*|GPUS)")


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
    chosen = {*callers, *setting("GIVEN").split()}
    env[layout.SETTING + "THREADS"] = " ".join(set(counts) - chosen)
    if meeting := {name: env[name] for name in env if _FOR_MEETING.fullmatch(name) and name not in chosen}:
        env[layout.MEETING] = json.dumps(meeting)
    path = [own_file("bin"), *callers.get("PATH", "").split(":"), *env["PATH"].split(":"), own_file("last")]
    env.update(callers)
    env["PATH"] = ":".join(dict.fromkeys(filter(None, path)))
    write_commands(env.get("BASH_ENV", ""))
    env["BASH_ENV"] = own_file("bash-env")
    env.update(slurm_variables())
    follow_resources(env)
    facts = {name: value for name, value in env.items() if _OF_THE_JOB.fullmatch(name)}
    write_own_file("facts", json.dumps(facts).encode())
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
