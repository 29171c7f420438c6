"""A task's folder that `get` writes: the record of whose result it holds, and how one is put there."""

import os
from datetime import datetime
from pathlib import Path
from typing import Literal

import msgspec

from bidwire_shared.files import safe_paths
from bidwire_shared.model.job import AttemptState
from bidwire_shared.protocol.views import AttemptView, CheckpointView, JobStatus, TaskView
from bidwire_shared.runtime.durable import sync_folder

RECORD = ".bidwire.json"
REPLACED = ".replaced"


class SaveRecord(msgspec.Struct, frozen=True):
    attempt: int
    save: int
    saved_at: datetime


class ResultRecord(msgspec.Struct, frozen=True, omit_defaults=True):
    """`state` is the attempt's. `accepted` says whether it is the attempt whose result stands.

    A folder that has only the task's `checkpoint`, and no `outputs`, counts as of the attempt that saved it.
    """

    version: Literal[1]
    job: str
    name: str
    task: int
    parameters: dict[str, str]
    attempt: int
    state: AttemptState
    accepted: bool
    checkpoint: SaveRecord | None = None
    outputs: bool = True

    def is_of_same_attempt(self, other: "ResultRecord") -> bool:
        """And of the same save, since the files of two must never mix."""
        return (self.job, self.task, self._progress) == (other.job, other.task, other._progress)

    def follows(self, other: "ResultRecord") -> bool:
        """Whether the same task has come further since."""
        return (self.job, self.task) == (other.job, other.task) and self._progress > other._progress

    @property
    def _progress(self) -> tuple[bool, int, tuple[int, ...]]:
        save = (self.checkpoint.attempt, self.checkpoint.save) if self.checkpoint else ()
        return self.outputs, self.attempt, save


def record_of(
    job: JobStatus, task: TaskView, outputs: AttemptView | None, save: CheckpointView | None
) -> ResultRecord:
    savers = (each for each in task.attempts if save and each.number == save.attempt)
    attempt = outputs or next(savers, task.attempts[-1])
    accepted = attempt.number == task.accepted
    saved = SaveRecord(save.attempt, save.save, save.saved_at) if save else None
    return ResultRecord(
        1,
        job.id,
        job.name,
        task.index,
        task.parameters,
        attempt.number,
        attempt.state,
        accepted,
        saved,
        bool(outputs),
    )


def read_record(folder: Path) -> ResultRecord | None:
    try:
        return msgspec.json.decode((folder / RECORD).read_bytes(), type=ResultRecord)
    except (OSError, msgspec.DecodeError):
        return None


def is_taken(path: Path) -> bool:
    return os.path.lexists(path) and (path.is_symlink() or not path.is_dir() or any(path.iterdir()))


def is_in_the_way(folder: Path, record: ResultRecord) -> bool:
    """What was fetched of the same task earlier is not: it is moved aside."""
    return is_taken(folder) and not ((earlier := read_record(folder)) and record.follows(earlier))


def put_in_place(root: Path, draft: Path, record: ResultRecord) -> Path | None:
    """Make `draft` the task's folder. Another attempt's files are moved away whole, and this says where to.

    They are not deleted, since the cluster lets go of a result once it has been fetched. For that reason
    too, all is on the disk when this returns.
    """
    if os.path.lexists(draft / RECORD):  # The task's own, which may be a link.
        (draft / RECORD).rename(draft / f"{RECORD}.{os.urandom(4).hex()}")
    (draft / RECORD).write_bytes(msgspec.json.format(msgspec.json.encode(record)) + b"\n")
    source = str(draft.relative_to(root))
    safe_paths.sync_tree(safe_paths.list_tree(root, {"": source}))
    folder, aside = root / str(record.task), None
    if (earlier := read_record(folder)) and not earlier.is_of_same_attempt(record):
        (root / REPLACED).mkdir(exist_ok=True)
        aside = folder.rename(root / REPLACED / f"{record.task}-{os.urandom(4).hex()}")
    safe_paths.move_tree(root, source, folder.name)
    sync_folder(folder)
    sync_folder(root)
    return aside
