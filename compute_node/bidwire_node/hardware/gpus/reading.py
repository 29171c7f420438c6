"""What one look at a GPU has found."""

from typing import NamedTuple

import msgspec


class Fault(NamedTuple):
    """Any fault withholds its device. A `fatal` one also stops the tasks that are on it."""

    reason: str
    fatal: bool = False


class Reading(msgspec.Struct, frozen=True):
    """`at` is when it began, in monotonic time. A device that has not `answered` has only a `fault`."""

    at: float
    fault: Fault | None = None
    answered: bool = False
    used_bytes: int = 0
    # Host pids with the memory that each holds, if NVML knows it. None if NVML has no such list.
    compute: dict[int, int | None] | None = None
    graphics: dict[int, int | None] = {}
    exclusive: bool = False
    prohibited: bool = False
    # Uncorrected ones, since the card's last reset.
    ecc_errors: int = 0
    # For how much of the last moments a kernel ran, and by pid if there are several. None where unknown.
    percent: float | None = None
    percents: dict[int, float] | None = None
