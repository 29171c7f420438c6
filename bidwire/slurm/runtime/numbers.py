"""The integer by which Slurm's users and tools know a job.

A script's job gets an id that starts with its nine digits, so `bidwire status` takes the number too. Its
array's elements have that and those that follow. Any other job's has ten digits, and comes from its id.
"""

from __future__ import annotations

_DIGITS = 9
_ENDING = "f" * 7
_OTHER_JOBS = 2**32


def id_of(number: int) -> str:
    """The job's id, or for another job than a script's the start of it."""
    return f"{number - _OTHER_JOBS:08x}" if number >= _OTHER_JOBS else f"{number:0{_DIGITS}d}{_ENDING}"


def is_numbered(job_id: str) -> bool:
    return job_id[:_DIGITS].isdigit() and job_id[_DIGITS:] == _ENDING


def number_of(job_id: str) -> int:
    return int(job_id[:_DIGITS]) if is_numbered(job_id) else _OTHER_JOBS + int(job_id[:8], 16)


def element_number(job_id: str, task: int, count: int) -> int:
    """As in Slurm, the last has the array's own, with which `scancel $SLURM_JOB_ID` would cancel them all."""
    return number_of(job_id) + (task + 1) % count
