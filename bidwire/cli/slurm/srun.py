"""srun outside a job: a job whose one step is the command. Inside one, the runtime's srun is on the PATH."""

import os
import shlex
import stat

from bidwire.cli.slurm.session import tell
from bidwire.jobfile.fields import Settings
from bidwire.slurm.runtime.arguments import by_name
from bidwire.slurm.runtime.options import SRUN
from bidwire.slurm.runtime.refusal import Refusal
from bidwire.slurm.script import Script
from bidwire.slurm.script_job import ScriptJob

USAGE = "srun [OPTIONS] COMMAND [ARG]..."
GRAMMAR = SRUN
# The step has the job's size. These say how it runs.
_OF_THE_STEP = (
    "output",
    "error",
    "input",
    "open-mode",
    "label",
    "unbuffered",
    "kill-on-bad-exit",
    "gpu-bind",
)


def script_job(arguments: list[str]) -> ScriptJob:
    given, command = SRUN.read_argv(arguments)
    options = by_name(given)
    if not command:
        raise Refusal("give a command to run")
    if "jobid" in options:
        raise options["jobid"].refusal("run a command in another job with `bidwire exec JOB -- COMMAND`")
    if "test-only" in options:
        raise options["test-only"].refusal("check a job with sbatch --test-only")
    if "mpi" in options and options["mpi"].value != "none":
        raise options["mpi"].refusal("this srun has no PMI: start the program with mpirun, in a script")
    step = [f"--{name}={options[name].value}".removesuffix("=") for name in _OF_THE_STEP if name in options]
    text = f'#!/bin/sh\nexec srun {shlex.join(step)} -- "$@"\n'
    script = Script(os.fsencode(text), os.path.basename(command[0]))
    flags: Settings = {"tty": True} if "pty" in options else {"stdin": True} if _has_input() else {}
    return ScriptJob(script, command, given, flags, lambda note: tell("srun", note), writes_files=False)


def _has_input() -> bool:
    """A terminal is left alone, since a job that takes its input cannot be put in the background."""
    mode = os.fstat(0).st_mode
    return stat.S_ISFIFO(mode) or stat.S_ISREG(mode) or stat.S_ISSOCK(mode)
