"""What srun tells each node of a step. It is the first line of that node's standard input.

Each later line is a piece of the tasks' input, or `null` for its end. Signals would wait behind input that
nobody reads, so srun adds their numbers to a file of the step's on the node.
"""

from __future__ import annotations

import hashlib
import os
from typing import Mapping, NamedTuple

from .layout import own_file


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
    # Those of `output` and `error` whose files the node empties first.
    to_empty: list[str]
    labels: bool
    by_line: bool
    stops_on_failure: bool


def digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()


def signals_file(order_digest: str) -> str:
    return own_file(f"signals-{order_digest}")


def note_signal(arguments: list[str]) -> int:
    order_digest, number = arguments
    os.makedirs(own_file(), exist_ok=True)
    with open(signals_file(order_digest), "ab") as file:
        file.write(bytes([int(number)]))
    return 0


def digests(env: Mapping[str, str]) -> dict[str, str]:
    """Enough to tell later what the script has changed, with no secret written down."""
    return {name: digest(value) for name, value in env.items()}
