"""The names that a script's job and its runtime agree on."""

from __future__ import annotations

import os
from typing import Sequence

# The job's two inputs: this package, as a zip file that runs, and a zip file with the members below.
RUNTIME, BUNDLE = ".slurm-runtime", ".slurm-job.zip"
SCRIPT, CLIENT = "script", "client"
# The runtime begins as a shell script. The node's own Python may be closed to the task's user.
PREAMBLE = b"""for python in "$BIDWIRE_PYTHON" /usr/bin/python3 python3; do
  "$python" -I -S -c "import sys; sys.exit(sys.version_info < (3, 8))" 2>/dev/null &&
    exec "$python" -I -S "$0" "$@"
done
echo "bidwire: a Slurm script needs Python 3.8 or later on the node" >&2
exit 127
"""
# The job's variables with this prefix hold the options that the runtime acts on.
SETTING = "BIDWIRE_SLURM_"
# The job's secret of this name has the caller's variables, as compressed JSON in base64.
ENVIRONMENT = "BIDWIRE_SBATCH_ENVIRONMENT"
# In a script's environment: as JSON, the variables by which the node lets this job's members find each other.
MEETING = SETTING + "MEETING"
# The exit code with which a task asks to be queued again.
REQUEUE_CODE = 213
COMMANDS = ("sbatch", "srun", "squeue", "sacct", "scancel", "sinfo", "scontrol")


def command(program: str, *arguments: str, name: str = "sh") -> list[str]:
    """Runs one of `programs.py` in a task of the job. The `name` is for people who read the command."""
    return ["sh", "-c", f'exec sh "$BIDWIRE_INPUTS/{RUNTIME}" {program} "$@"', name, *arguments]


def as_typed(words: Sequence[str]) -> Sequence[str]:
    """A job's command, without the start of the runtime if it is a script's."""
    return words[3:] if list(words[:3]) == command("batch")[:3] else words


def setting(name: str) -> str:
    return os.environ.get(SETTING + name, "")


def bundled(member: str) -> bytes:
    import zipfile

    with zipfile.ZipFile(os.path.join(task_folder(), BUNDLE)) as bundle:
        return bundle.read(member)


def runtime_path() -> str:
    return os.path.dirname(os.path.dirname(os.path.abspath(__file__)))


def task_folder() -> str:
    return os.path.dirname(runtime_path())


def own_file(*names: str) -> str:
    """In the runtime's folder on this node, which goes when the attempt ends."""
    return os.path.join(task_folder(), ".slurm", *names)


def write_own_file(name: str, data: bytes) -> None:
    """Whole or not at all, since steps may start side by side."""
    path = own_file(name)
    os.makedirs(os.path.dirname(path), exist_ok=True)
    draft = f"{path}.{os.getpid()}"
    with open(draft, "wb") as file:
        file.write(data)
    os.chmod(draft, 0o700)
    os.replace(draft, path)
