"""The runtime's entry: runs the program that its first argument names."""

from __future__ import annotations

import importlib
import json
import os
import signal
import subprocess
import sys

from . import layout
from .environment import restore_facts
from .refusal import Refusal
from .scontrol import about_own_job, is_own_job, show_hosts

_NO_CLIENT = (
    "this task has no Bidwire client that it may use, so it cannot reach the cluster:"
    " run this where you submit, and chain jobs there with --dependency"
)
_CLIENT = f"""
import sys
try:
    from bidwire.cli.commands.slurm_commands import main
except ImportError:
    sys.exit(sys.argv[1] + ": error: {_NO_CLIENT}")
main()
"""
_OWN = {
    "batch": "batch.main",
    "srun": "srun.main",
    "tasks": "tasks.main",
    "tasks-here": "tasks.main_here",
    "step-signal": "step.note_signal",
    "signal": "batch.pass_signal",
    "requeue": "scontrol.requeue",
}


def main() -> None:
    name, *arguments = sys.argv[1:]
    try:
        code = _run(name, arguments)
    except (Refusal, OSError) as error:
        shown = "bidwire" if name == "batch" else "srun" if name in _OWN else name
        print(f"{shown}: error: {error}", file=sys.stderr)
        code = 1
    sys.stdout.flush()
    sys.stderr.flush()
    # A thread may still be reading standard input, which Python would trip over as it shuts down.
    os._exit(code)


def _run(name: str, arguments: list[str]) -> int:
    if name in ("srun", "scontrol", "scancel"):
        restore_facts()
    if name in _OWN:
        module, function = _OWN[name].split(".")
        code: int = getattr(importlib.import_module(f".{module}", __package__), function)(arguments)
        return code
    if name == "scontrol" and (show_hosts(arguments) or about_own_job(arguments)):
        return 0
    code = _ask_client(name, arguments)
    if code and name == "scancel" and len(arguments) == 1 and is_own_job(arguments[0]):
        # The job then counts as failed, but the script does not run on.
        with open(layout.own_file("pid")) as file:
            os.kill(int(file.read()), signal.SIGTERM)
        signal.pause()
    return code


def _ask_client(name: str, arguments: list[str]) -> int:
    """The submitter's own Python has the client, where this node sees it and the task is not confined."""
    python = json.loads(layout.bundled(layout.CLIENT))["python"]
    try:
        return subprocess.call([python, "-P", "-c", _CLIENT, name, *arguments])
    except OSError:
        print(f"{name}: error: {_NO_CLIENT}", file=sys.stderr)
        return 1
