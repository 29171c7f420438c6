"""When a node will have room for a task, and so which node to reserve and what may use it meanwhile."""

import math
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from bidwire_requester.queue.lines import SortKey
from bidwire_shared.model.resources import Hardware, Resources, Room, Shares, fits
from bidwire_shared.model.volumes import Picks, Volume, pick_volumes

MAX_RESERVATIONS = 8


class Occupant(NamedTuple):
    """A task that will end: at the latest at `ends_by`, which is infinite without a timeout."""

    ends_by: float
    need: Resources
    shares: Shares
    picks: Picks = ()


class Forecast(NamedTuple):
    """`awaited` are the tasks that must end before there is room."""

    room_at: float
    awaited: list[Occupant]

    @property
    def distance(self) -> tuple[float, int]:
        return self.room_at, len(self.awaited)

    def admits(self, ends_by: float) -> bool:
        """Whether a task that ends by then may use the node first. Without a known time, none may."""
        return ends_by <= self.room_at < math.inf


def forecast(
    hardware: Hardware, room: Room, need: Resources, occupants: Iterable[Occupant], now: float
) -> Forecast | None:
    """None if the task would not fit even after all of the occupants."""
    if (awaited := _awaited(hardware, room, need, tuple(occupants))) is None:
        return None
    return Forecast(max([now, *(occupant.ends_by for occupant in awaited)]), list(awaited))


# Every review and every plan asks again about nodes that have not changed.
@lru_cache(maxsize=1024)
def _awaited(
    hardware: Hardware, room: Room, need: Resources, occupants: tuple[Occupant, ...]
) -> tuple[Occupant, ...] | None:
    ended = []
    for occupant in sorted(occupants, key=lambda occupant: occupant.ends_by):
        if fits(hardware, room, need):
            break
        room = room.give(occupant.need, occupant.shares, occupant.picks)
        ended.append(occupant)
    if not fits(hardware, room, need):
        return None
    awaited = []
    for occupant in ended:
        if fits(hardware, without := room.take(occupant.need, occupant.shares, occupant.picks), need):
            room = without
        else:
            awaited.append(occupant)
    return tuple(awaited)


def fits_after(hardware: Hardware, need: Resources, awaited: list[Occupant], room: Room) -> bool:
    for occupant in awaited:
        room = room.give(occupant.need, occupant.shares, occupant.picks)
    return fits(hardware, room, need)


def outgrows(need: Resources, other: Resources) -> bool:
    """Whether the room that the other task leaves may be too little. Only then can such tasks starve it."""
    return (
        need.cpu_milli > other.cpu_milli
        or need.memory_bytes > other.memory_bytes
        or need.disk_bytes > other.disk_bytes
        or need.gpu_milli > other.gpu_milli
        or need.gpu_memory_bytes > other.gpu_memory_bytes
        or (bool(need.volumes) and pick_volumes(_left_by(other), need.volumes) is None)
    )


def _left_by(need: Resources) -> tuple[Volume, ...]:
    return tuple(Volume(request.kind, request.size_bytes) for request in need.volumes)


def yields_to(sort_key: SortKey, holder: SortKey, is_smaller: bool) -> bool:
    """Whether a job must respect a reservation.

    Age alone does not excuse a smaller job, or one array of a million tasks would starve all that follow.
    """
    return sort_key > holder or (sort_key[0] == holder[0] and is_smaller)
