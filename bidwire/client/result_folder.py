"""A task's folder that `get` writes: the record of whose result it holds, and how one is put there."""

import os
from pathlib import Path
from typing import Literal

import msgspec

from bidwire_shared.files import safe_paths
from bidwire_shared.model.job import AttemptState
from bidwire_shared.protocol.views import AttemptView, JobStatus, TaskView

RECORD = ".bidwire.json"
REPLACED = ".replaced"


class ResultRecord(msgspec.Struct, frozen=True):
    """`state` is the attempt's. `accepted` says whether it is the attempt whose result stands."""

    version: Literal[1]
    job: str
    name: str
    task: int
    parameters: dict[str, str]
    attempt: int
    state: AttemptState
    accepted: bool

    def is_of_same_attempt(self, other: "ResultRecord") -> bool:
        return (self.job, self.task, self.attempt) == (other.job, other.task, other.attempt)


def record_of(job: JobStatus, task: TaskView, attempt: AttemptView) -> ResultRecord:
    accepted = attempt.number == task.accepted
    return ResultRecord(
        1, job.id, job.name, task.index, task.parameters, attempt.number, attempt.state, accepted
    )


def read_record(folder: Path) -> ResultRecord | None:
    try:
        return msgspec.json.decode((folder / RECORD).read_bytes(), type=ResultRecord)
    except (OSError, msgspec.DecodeError):
        return None


def is_taken(path: Path) -> bool:
    return os.path.lexists(path) and (path.is_symlink() or not path.is_dir() or any(path.iterdir()))


def put_in_place(root: Path, draft: Path, record: ResultRecord) -> Path | None:
    """Make `draft` the task's folder. Another attempt's files are moved away whole, and this says where to.

    They are not deleted, since the cluster lets go of a result once it has been fetched.
    """
    if os.path.lexists(draft / RECORD):  # The task's own, which may be a link.
        (draft / RECORD).rename(draft / f"{RECORD}.{os.urandom(4).hex()}")
    (draft / RECORD).write_bytes(msgspec.json.format(msgspec.json.encode(record)) + b"\n")
    folder, aside = root / str(record.task), None
    if (earlier := read_record(folder)) and not earlier.is_of_same_attempt(record):
        (root / REPLACED).mkdir(exist_ok=True)
        aside = folder.rename(root / REPLACED / f"{record.task}-{os.urandom(4).hex()}")
    safe_paths.move_tree(root, str(draft.relative_to(root)), folder.name)
    return aside
