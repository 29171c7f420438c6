"""What the requester answers about storage, secrets, audits and health. The fields are the CLI's JSON."""

from datetime import datetime
from typing import Literal

from bidwire_shared.model.job import TaskState
from bidwire_shared.protocol.views import View

Check = Literal["server", "disks", "clocks", "versions", "nodes", "gpus", "confinement"]
# Nothing depends on equal clocks, but the times that users see come from both nodes and the head.
MAX_CLOCK_OFFSET_S = 5.0
SET_CLOCK = "turn on time synchronisation on both, such as with `timedatectl set-ntp true`"


class OwnerStorage(View):
    """Results are `unfetched` or `fetched`."""

    owner: str
    unfetched_bytes: int
    fetched_bytes: int
    upload_bytes: int
    log_bytes: int


class JobStorage(View):
    """An upload that several jobs use counts for the newest."""

    id: str
    name: str
    owner: str
    state: TaskState
    unfetched_bytes: int
    fetched_bytes: int
    upload_bytes: int
    log_bytes: int


class Storage(View):
    """`free_bytes` is the room for files before any has to go. `jobs` has only the largest."""

    used_bytes: int
    free_bytes: int
    owners: list[OwnerStorage]
    jobs: list[JobStorage]


class SecretView(View):
    """One that is not `usable` was encrypted with a key that the requester does not have."""

    name: str
    set_at: datetime
    usable: bool


class AuditEntry(View):
    """`action` is the command that was given. `owner` is the target's, if that is a job."""

    time: datetime
    by: str
    action: str
    target: str
    owner: str | None
    detail: str


class Finding(View):
    """One result of `doctor`. `nodes` has the names of all that it concerns."""

    check: Check
    level: Literal["ok", "note", "trouble"]
    text: str
    fix: str = ""
    nodes: list[str] = []


class Health(View):
    """`time` is the requester's, in seconds since the Unix epoch."""

    version: str
    server_version: str
    time: float
    findings: list[Finding]
