"""What nodes and clients say to the requester to store and read files, a chunk to a message.

A file is an archive, an index, or one of the parts that an index names (`files.packing`). Every request is
safe to send again, and gets one `Answer`.
"""

import re
from collections.abc import Iterable
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from bidwire_shared.model.job import Index, Rank
from bidwire_shared.wire import Amount, Id, Reason, Seconds, Wire

# Part of the stored format.
CHUNK_BYTES = 512 * 1024
# Failures after which the same request may succeed.
PASSING = ("busy", "unavailable")
# Failures that last until the cluster's owner makes room, or raises its limit.
NO_ROOM = ("store_full", "too_large")
# The sender must send the index again before any more of its parts.
START_OVER = "start_over"
# A later attempt of the task has been awarded, so this one's saves no longer count.
SUPERSEDED = "superseded"
COMPLETION = ".complete"

# Of the state in which a task left its part of a checkpoint. `finished`: it exited with 0 by itself.
# `saved`: it wrote this on its stop signal. `obeyed`: it ended in good order on that. `left`: any other end.
PartEnding = Literal["", "finished", "saved", "obeyed", "left"]
Sha256 = Annotated[str, Meta(pattern=r"\A[0-9a-f]{64}\Z")]


class Upload(Wire, tag="upload"):
    """An input of `job`, named by its hash."""

    job: Id
    sha256: Sha256


class Result(Wire, tag="result"):
    """The outputs of one attempt, or with `save` one save of its checkpoint. Later saves have higher ones.

    Across nodes, each `rank` has its own part of both.
    """

    job: Id
    index: Index
    number: Amount
    save: Amount = 0
    rank: Rank = 0


class Completion(msgspec.Struct):
    """S3 cannot rename, so this JSON is written last, at a result's location plus `COMPLETION`."""

    version: Literal[1]
    objects: int


class CheckSize(Wire, tag="check"):
    """Fails if a file of this size is over the limit, which saves hashing it."""

    size: Amount


class Put(Wire, tag="put"):
    """A chunk of a result, or else of an upload. Without `data`, it only asks which chunk is next."""

    size: Annotated[int, Meta(ge=1, le=2**56)]
    sha256: Sha256
    chunk: Amount = 0
    data: bytes = b""
    result: Result | None = None


class PutIndex(Put, tag="put-index"):
    """It is stored only once its parts are. Until then its last chunk is answered with those `missing`."""


class PutPart(Put, tag="put-part", kw_only=True):
    """Of the index with the hash `index`, which the sender has just sent."""

    index: Sha256


class Get(Wire, tag="get"):
    """Chunks' `position`s rise. `after` is one just below this chunk's, which spares the server memory."""

    file: Upload | Result
    chunk: Amount = 0
    after: Amount | None = None


class GetPart(Get, tag="get-part", kw_only=True):
    """One of those that the index `file` names."""

    sha256: Sha256
    size: Amount


class Report(Wire, tag="report"):
    """A node has published this result after it reported the attempt's end. Answered once that is journalled.

    This and a result's `Put` fail with the code `removed` if the owner has deleted the job.
    """

    result: Result


class Saved(Wire, tag="saved"):
    """A node has stored this save whole. It is the task's current one once this is answered.

    `at` is when the folder was as the save has it. It has not `advanced` if only logs have changed.
    """

    result: Result
    at: Seconds
    size_bytes: Amount
    advanced: bool = True


class NotSaved(Wire, tag="not-saved"):
    """Why this attempt's checkpoint is not being saved, for `status`. An empty `reason` takes that back."""

    result: Result
    reason: Reason


class PartState(Wire, array_like=True):
    """A whole state of one rank's part of a checkpoint, of which its node has the snapshot `id`, taken `at`.

    It stood from `since` to `until`, and the one before it began at `before`, by the node's monotonic clock.
    It `is_saved` if the current save has it, and has not `advanced` if it differs from that only in logs.
    It `is_early` if the task started with it, so that `before` is `since`, or with the one before.
    """

    id: Amount
    at: Seconds
    since: Seconds
    until: Seconds
    before: Seconds
    size_bytes: Amount = 0
    has_files: bool = True
    is_saved: bool = False
    advanced: bool = True
    ending: PartEnding = ""
    is_early: bool = False


class OfferParts(Wire, tag="offer-parts"):
    """A member's `states`, oldest first. It is answered with a `Round`.

    `current` is its attempt's last save as far as it knows, and `stored` the last of which it has stored its
    part. With `is_last` its task has ended, and no more states will come.
    """

    result: Result
    now: Seconds
    states: Annotated[list[PartState], Meta(max_length=16)]
    current: Amount = 0
    stored: Amount = 0
    is_last: bool = False


class Round(Wire):
    """The member is to store its `state` as its part of `save`, if any, and to offer again after `wait_s`.

    While a save `is_due`, it should miss no state. Once the attempt's saving `is_over`, it may leave.
    It reports its end before that only if `others_run` that this end has to stop.
    """

    current: Amount = 0
    save: Amount = 0
    state: Amount = 0
    wait_s: Seconds = 1.0
    is_due: bool = False
    others_run: bool = False
    is_over: bool = False


class ListAccepted(Wire, tag="list-accepted"):
    """What the input `job:JOB/PATH` of the job `reader` stands for, from the task `start` on."""

    reader: Id
    job: Id
    path: str
    start: Index = 0


class Accepted(Wire):
    """The `numbers` of the accepted attempts of the tasks from `start` on, and the `path` in each result.

    If they go `in_folders`, one for each index, there may be `more` to ask for.
    """

    start: Index
    numbers: list[Amount]
    path: str = ""
    in_folders: bool = False
    more: bool = False
    # For a job across nodes, by index: the ranks that have a result.
    ranks: dict[int, list[Rank]] = {}


FileRequest = (
    CheckSize
    | Put
    | PutIndex
    | PutPart
    | Get
    | GetPart
    | ListAccepted
    | Report
    | Saved
    | NotSaved
    | OfferParts
)


class Answer(Wire):
    """A `Put` learns how many chunks are `stored`: all of them only once the file is whole and checked.

    A `Get` has its chunk's `data` and `position`, and the file's `size` and `sha256`. A failure has a `code`.
    `missing` is a `bitmap` of an index's parts.
    """

    stored: Amount = 0
    size: Amount = 0
    sha256: str = ""
    data: bytes = b""
    position: Amount = 0
    missing: bytes = b""
    code: Id | None = None
    message: Reason = ""
    accepted: Accepted | None = None
    round: Round | None = None


def bitmap(flags: Iterable[bool]) -> bytes:
    digits = "".join("01"[flag] for flag in flags)
    return int(digits[::-1], 2).to_bytes(-(-len(digits) // 8), "little")


def is_set(bits: bytes, at: int) -> bool:
    return bool(bits[at // 8] >> at % 8 & 1)


def chunk_count(size: int) -> int:
    return -(-size // CHUNK_BYTES)


def chunk_size(size: int, chunk: int) -> int:
    return max(0, min(CHUNK_BYTES, size - chunk * CHUNK_BYTES))


def location(publish: str, result: Result) -> str:
    """Where an attempt's result is, for a job's `publish`. Each attempt has a place of its own."""
    base = "cluster://" if publish == "cluster" else publish if publish.endswith("/") else f"{publish}/"
    last = f"checkpoints/{result.number}-{result.save}" if result.save else result.number
    return f"{base}{result.job}/{result.index}/{last}" + (f"-rank-{result.rank}" if result.rank else "")


def result_at(address: str) -> Result | None:
    """The attempt whose `location` this is."""
    found = re.search(r"/([\w-]{1,64})/([0-9]{1,6})/([0-9]{1,16})(?:-rank-([0-9]{1,3}))?\Z", address)
    return Result(found[1], int(found[2]), int(found[3]), rank=int(found[4] or 0)) if found else None
