"""What srun tells each node of a step. It is the first line of that node's standard input.

Later lines are `["signal", NUMBER]`, `["input", TEXT]` and `["end", null]`, for the end of the input.
"""

from __future__ import annotations

import hashlib
import os
from typing import Mapping, NamedTuple


class Task(NamedTuple):
    rank: int
    # Places in the node's list of the job's GPUs. None leaves it all of them.
    gpus: list[int] | None


class Order(NamedTuple):
    """`changes` are laid over the node's environment for the job, and None removes a variable."""

    command: list[str]
    folder: str
    changes: dict[str, str | None]
    tasks: list[Task]
    cpus_per_task: int
    output: str
    error: str
    input: str
    truncates: bool
    labels: bool
    by_line: bool
    stops_on_failure: bool


def digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()


def digests(env: Mapping[str, str]) -> dict[str, str]:
    """Enough to tell later what the script has changed, with no secret written down."""
    return {name: digest(value) for name, value in env.items()}
