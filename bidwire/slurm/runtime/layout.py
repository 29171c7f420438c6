"""The names that a script's job and its runtime agree on."""

import os

# The job's one input: a zip file that Python can run, with the runtime and these members.
BUNDLE = ".slurm.zip"
SCRIPT, ENVIRONMENT, CLIENT = "script", "environment", "client"
# Runs the bundle's program that is named in $0. The node's own Python may be closed to the task's user.
START = (
    'for python in "$BIDWIRE_PYTHON" /usr/bin/python3 python3; do'
    ' "$python" -I -S -c "import sys; sys.exit(sys.version_info < (3, 8))" 2>/dev/null &&'
    f' exec "$python" -I -S "$BIDWIRE_INPUTS/{BUNDLE}" "$0" "$@"; done;'
    ' echo "bidwire: a Slurm script needs Python 3.8 or later on the node" >&2; exit 127'
)
# The job's variables with this prefix hold the options that the runtime acts on.
SETTING = "BIDWIRE_SLURM_"
# The owner's secret with this prefix is the key to the environment.
KEY = "BIDWIRE_SBATCH_KEY_"
# The exit code with which a task asks to be queued again.
REQUEUE_CODE = 213
COMMANDS = ("sbatch", "srun", "squeue", "sacct", "scancel", "sinfo", "scontrol")


def setting(name: str) -> str:
    return os.environ.get(SETTING + name, "")


def bundled(member: str) -> bytes:
    """Empty if the bundle lacks it."""
    import zipfile

    with zipfile.ZipFile(bundle_path()) as bundle:
        return bundle.read(member) if member in bundle.namelist() else b""


def bundle_path() -> str:
    return os.path.dirname(os.path.dirname(os.path.abspath(__file__)))


def own_file(*names: str) -> str:
    """In the runtime's folder on this node, which goes when the attempt ends."""
    return os.path.join(os.path.dirname(bundle_path()), ".slurm", *names)
