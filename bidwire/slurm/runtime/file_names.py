"""Fills in the patterns of --output, --error and --input, and opens those files."""

from __future__ import annotations

import os
import re
from typing import Mapping

from .refusal import Refusal

# What Slurm puts for %a outside an array.
_NO_INDEX = str(2**32 - 2)


def file_name(pattern: str, env: Mapping[str, str]) -> str:
    """`env` is the script's, or a task's."""
    if "\\" in pattern:
        return pattern.replace("\\", "")
    job, step, index = (
        env["SLURM_JOB_ID"],
        env.get("SLURM_STEP_ID"),
        env.get("SLURM_ARRAY_TASK_ID", _NO_INDEX),
    )
    numbers = {
        "A": env.get("SLURM_ARRAY_JOB_ID", job),
        "a": index,
        "b": index[-1],
        "J": job if step is None else f"{job}.{step}",
        "j": job,
        "n": env["SLURM_NODEID"],
        "t": env["SLURM_PROCID"],
    }
    words = {"%": "%", "N": env["SLURMD_NODENAME"], "u": env["SLURM_JOB_USER"], "x": env["SLURM_JOB_NAME"]}
    (words if step is None else numbers)["s"] = step or "batch"

    def filled(found: re.Match[str]) -> str:
        if found[2] in numbers:
            return numbers[found[2]].zfill(min(int(found[1] or 0), 10))
        return words.get(found[2], found[0])

    return re.sub(r"%([0-9]{0,9})(.)", filled, pattern)


def open_output(path: str, *, truncate: bool) -> int:
    """Always to append, since others may write to it too. Makes its folder, as Slurm has since 23.02."""
    path = os.devnull if path.lower() == "none" else path
    try:
        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
        return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND | (os.O_TRUNC * truncate), 0o666)
    except OSError as error:
        raise Refusal(
            f"cannot write {os.path.abspath(path)} as user {os.geteuid()} ({error.strerror}):"
            " let the tasks' user write there, or name another file with --output and --error"
        ) from None


def open_input(path: str) -> int:
    try:
        return os.open(os.devnull if path.lower() == "none" else path, os.O_RDONLY)
    except OSError as error:
        raise Refusal(f"cannot read {os.path.abspath(path)}, the --input: {error.strerror}") from None
