"""A price for one task on one node, and the choices of devices that a policy has."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import groupby

from bidwire_shared.model.resources import Hardware, Resources, Room, Shares, share_of
from bidwire_shared.model.volumes import Picks
from bidwire_shared.wire import Wire

State = tuple[Hardware, Room]


class Quote(Wire):
    """The lowest price wins. `shares` are the devices that the task would get, and `picks` the volumes."""

    price: float
    shares: Shares = ()
    picks: Picks = ()


@lru_cache(maxsize=1 << 12)
def gpu_part(need: Resources, models: bool = True) -> Resources:
    """What a task needs of GPUs alone. Many shapes have the same."""
    wanted = need.gpu_models if models and need.gpu_count else ()
    return Resources(0, 0, 0, need.gpu_milli, need.gpu_memory_bytes, wanted)


@lru_cache(maxsize=1 << 14)
def device_shares(hardware: Hardware, part: Resources) -> tuple[int, ...]:
    """What a GPU task would take of each of the node's devices, with 0 for one that does not suit it."""
    return tuple(share_of(device, part) or 0 for device in hardware.gpus)


def tightest_first(hardware: Hardware, gpu_milli: Sequence[int]) -> list[int]:
    """The devices' indices: the fullest first, then the smallest, with equal ones side by side."""
    gpus = hardware.gpus
    return sorted(
        range(len(gpus)), key=lambda i: (gpu_milli[i], gpus[i].memory_bytes, gpus[i].model, gpus[i].exclusive)
    )


@lru_cache(maxsize=1 << 15)
def device_choices(hardware: Hardware, gpu_milli: tuple[int, ...], part: Resources) -> tuple[Shares, ...]:
    """The ways to give a task its devices that differ in effect, the tightest first. Empty if none.

    Several devices are of one kind wherever the node has enough of one kind free.
    """
    count = part.gpu_count
    if not count:
        return ((),)
    shares = device_shares(hardware, part)
    usable = [i for i in tightest_first(hardware, gpu_milli) if 0 < shares[i] <= gpu_milli[i]]
    if len(usable) < count:
        return ()
    runs = (list(run) for _, run in groupby(usable, key=lambda i: (gpu_milli[i], hardware.gpus[i])))
    picks = [run for run in runs if len(run) >= count] or [usable]
    return tuple(tuple((i, shares[i]) for i in sorted(pick[:count])) for pick in picks)


def each_choice(
    need: Resources, states: Sequence[State]
) -> Iterator[tuple[Hardware, Room, tuple[Shares, ...]]]:
    """Each state with its choices of devices. There are none where the task does not fit."""
    part = gpu_part(need)
    for hardware, room in states:
        yield hardware, room, device_choices(hardware, room.gpu_milli, part) if room.covers(need) else ()


def free_gpu(room: Room) -> int:
    return sum([milli for milli in room.gpu_milli if milli > 0])
