"""What a task needs, what a node has, and the arithmetic between them."""

import math
import re
from functools import lru_cache
from operator import le
from typing import Annotated

from msgspec import Meta
from msgspec.structs import replace

from bidwire_shared.model.volumes import (
    Picks,
    Requests,
    Volumes,
    after_taking,
    fit_on,
    lacking_kinds,
    pick_volumes,
)
from bidwire_shared.wire import MAX_AMOUNT, Amount, Name, Wire

WHOLE_GPU = 1000
MAX_GPUS = 256

Balance = Annotated[int, Meta(ge=-MAX_AMOUNT, le=MAX_AMOUNT)]
# The GPUs of one task, as pairs of a device's index on its node and the thousandths taken of it.
Shares = Annotated[
    tuple[tuple[Annotated[int, Meta(ge=0, lt=MAX_GPUS)], Annotated[int, Meta(ge=1, le=WHOLE_GPU)]], ...],
    Meta(max_length=MAX_GPUS),
]


class Resources(Wire, cache_hash=True):
    """What one task needs.

    `gpu_milli` is a share of one device below 1000, else a multiple of 1000. `gpu_memory_bytes` is the
    least memory on each device: alone or with a share, it takes the share that gives that much.
    """

    cpu_milli: Amount = 1000
    memory_bytes: Amount = 0
    disk_bytes: Amount = 0
    gpu_milli: Annotated[int, Meta(ge=0, le=MAX_GPUS * WHOLE_GPU)] = 0
    gpu_memory_bytes: Amount = 0
    gpu_models: Annotated[tuple[Name, ...], Meta(max_length=64)] = ()
    volumes: Requests = ()

    @property
    def gpu_count(self) -> int:
        """How many devices the task touches."""
        return -(-self.gpu_milli // WHOLE_GPU) or int(self.gpu_memory_bytes > 0)


class Device(Wire):
    """A GPU or a MIG instance, as far as placement tells them apart. Unknown memory is 0.

    An `exclusive` one admits a single process, so a task takes all of it. The memory of a `unified` one is
    the node's own.
    """

    model: Name
    memory_bytes: Amount = 0
    exclusive: bool = False
    unified: bool = False


class Hardware(Wire, cache_hash=True):
    """A node's whole capacity. Equal machines have equal values, so they share cached prices."""

    cpu_milli: Amount
    memory_bytes: Amount
    disk_bytes: Amount
    gpus: Annotated[tuple[Device, ...], Meta(max_length=MAX_GPUS)] = ()
    volumes: Volumes = ()


class Room(Wire, cache_hash=True):
    """What is free on a node. `gpu_milli` has an entry for each device.

    An entry is negative when a node's capacity was lowered under its running tasks.
    """

    cpu_milli: Balance
    memory_bytes: Balance
    disk_bytes: Balance
    gpu_milli: Annotated[tuple[Balance, ...], Meta(max_length=MAX_GPUS)] = ()
    volumes: Volumes = ()

    def take(self, need: Resources, shares: Shares, picks: Picks = (), times: int = 1) -> "Room":
        gpus = self.gpu_milli
        if shares:
            left = list(gpus)
            for index, milli in shares:
                if index < len(left):
                    left[index] -= times * milli
            gpus = tuple(left)
        return Room(
            self.cpu_milli - times * need.cpu_milli,
            self.memory_bytes - times * need.memory_bytes,
            self.disk_bytes - times * need.disk_bytes,
            gpus,
            after_taking(self.volumes, need.volumes, picks, times) if picks else self.volumes,
        )

    def give(self, need: Resources, shares: Shares, picks: Picks = ()) -> "Room":
        return self.take(need, shares, picks, -1)

    def covers(self, need: Resources) -> bool:
        """Whether CPU, memory, disk and volumes suffice. GPUs are not looked at."""
        return (
            need.cpu_milli <= self.cpu_milli
            and need.memory_bytes <= self.memory_bytes
            and need.disk_bytes <= self.disk_bytes
            and not (need.volumes and pick_volumes(self.volumes, need.volumes) is None)
        )

    def holds(self, need: Resources, shares: Shares, picks: Picks = ()) -> bool:
        """Whether the task fits on exactly these devices and volumes."""
        if (picks or need.volumes) and not fit_on(self.volumes, need.volumes, picks):
            return False
        gpus = self.gpu_milli
        return self.covers(need) and all(i < len(gpus) and milli <= gpus[i] for i, milli in shares)


def whole_room(hardware: Hardware) -> Room:
    gpus = (WHOLE_GPU,) * len(hardware.gpus)
    return Room(hardware.cpu_milli, hardware.memory_bytes, hardware.disk_bytes, gpus, hardware.volumes)


def _spaced(text: str) -> str:
    return " " + " ".join(re.findall(r"[^\W_]+", text.casefold())) + " "


@lru_cache(maxsize=4096)
def _slice_of(model: str) -> tuple[str, str] | None:
    """A MIG slice's card and profile, each as spaced words. None for a whole card."""
    found = re.search(
        r" mig (?:\d+c )?(?:\d+g \d+gb .*)?$| (?:\d+c )?\d+g \d+gb .*$", spaced := _spaced(model)
    )
    return (spaced[: found.start() + 1], " mig" + found[0].removeprefix(" mig")) if found else None


def is_slice(device: Device) -> bool:
    return _slice_of(device.model) is not None


@lru_cache(maxsize=4096)
def model_matches(wanted: str, model: str) -> bool:
    """Whether the words of `wanted` stand in a row in `model`: A100 is in "NVIDIA A100-SXM4", A10 is not.

    A MIG slice has its card's model in its name, and matches only what also says MIG or its profile.
    """
    if not (its := _slice_of(model)):
        return _spaced(wanted) in _spaced(model)
    if not (asked := _slice_of(wanted)):
        return False
    return asked[0] in its[0] and its[1].startswith(asked[1])


def share_of(device: Device, need: Resources) -> int | None:
    """The thousandths that a GPU task would take of this device, or None if the device does not suit it."""
    if need.gpu_models:
        if not any(model_matches(wanted, device.model) for wanted in need.gpu_models):
            return None
    elif need.gpu_milli > WHOLE_GPU and is_slice(device):
        # Slices cannot work together as cards do.
        return None
    if need.gpu_memory_bytes > device.memory_bytes:
        return None
    for_memory = need.gpu_memory_bytes and -(-need.gpu_memory_bytes * WHOLE_GPU // device.memory_bytes)
    share = max(min(need.gpu_milli, WHOLE_GPU), for_memory)
    return WHOLE_GPU if share and device.exclusive else share


def with_unified_memory(hardware: Hardware, need: Resources, shares: Shares) -> Resources:
    """What a task takes of its node, given that a share of a unified device is the node's own memory too."""
    gpus, extra = hardware.gpus, 0
    for index, milli in shares:
        if index < len(gpus) and gpus[index].unified:
            # All of it for a whole device would let any other task's memory keep that task out.
            share = gpus[index].memory_bytes * milli // WHOLE_GPU
            extra += share if milli < WHOLE_GPU else need.gpu_memory_bytes
    return (
        replace(need, memory_bytes=min(need.memory_bytes + extra, hardware.memory_bytes)) if extra else need
    )


def usable_devices(hardware: Hardware, room: Room, need: Resources) -> list[tuple[int, int]]:
    """Each device that has the task's share free, with that share."""
    shares = (share_of(device, need) for device in hardware.gpus)
    return [(i, share) for i, share in enumerate(shares) if share and share <= room.gpu_milli[i]]


def fits(hardware: Hardware, room: Room, need: Resources) -> bool:
    if not room.covers(need):
        return False
    count = need.gpu_count
    return not count or sum(map(le, _shares_on(hardware, need), room.gpu_milli)) >= count


@lru_cache(maxsize=4096)
def _shares_on(hardware: Hardware, need: Resources) -> tuple[float, ...]:
    """What the task takes of each device. It is infinite for one that does not suit."""
    return tuple(share_of(device, need) or math.inf for device in hardware.gpus)


def suits(hardware: Hardware, need: Resources, shares: Shares) -> bool:
    """Whether these are the right number of devices for the task, each with the right share."""
    gpus = hardware.gpus
    return len(shares) == len(dict(shares)) == need.gpu_count and all(
        index < len(gpus) and share_of(gpus[index], need) == milli for index, milli in shares
    )


def shortage(hardware: Hardware, room: Room, need: Resources) -> str:
    """What keeps a task that does not fit from fitting, without amounts, so that equal causes group."""
    short = {
        "CPU": need.cpu_milli > room.cpu_milli,
        "memory": need.memory_bytes > room.memory_bytes,
        "disk": need.disk_bytes > room.disk_bytes,
        "GPU": 0 < need.gpu_count > len(usable_devices(hardware, room, need)),
    }
    short |= {f"{kind} volume": True for kind in lacking_kinds(room.volumes, need.volumes)}
    return f"too little {' and '.join(name for name, lacking in short.items() if lacking)} free"
