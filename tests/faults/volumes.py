"""Gives some seeds' nodes and jobs local volumes, and checks who has files on each."""

import random

from msgspec.structs import replace

from bidwire_shared.model.volumes import Volume, VolumeRequest

# Each choice fits every node, and two tasks that each took only what they ask would fit one disk.
_CHOICES = [
    [(10, "ssd")],
    [(10, "ssd")],
    [(10, "ssd"), (150, "ssd")],
    [(60, "shared")],
    [(40, "shared"), (10, "hdd"), (60, "shared")],
]


def with_volumes(info, *volumes):
    """Each is a kind and a size."""
    hardware = replace(info.hardware, volumes=tuple(Volume(*each) for each in volumes))
    return replace(info, hardware=hardware, volume_ids=tuple(f"/mnt/{at}" for at in range(len(volumes))))


def asking(spec, *wanted):
    """Each is a size and a kind. Only a task with outputs is staged in the simulation."""
    requests = tuple(VolumeRequest(f"v{at}", *each) for at, each in enumerate(wanted))
    return replace(spec, resources=replace(spec.resources, volumes=requests), outputs=("out",))


class Volumes:
    """It draws from a generator of its own, so that a seed is otherwise what it would be without."""

    def __init__(self, seed):
        self._rng, self._has_any = random.Random(seed), seed % 11 > 6

    def for_node(self, info):
        if not self._has_any:
            return info
        volumes = [("ssd", 100), ("ssd", 200), ("hdd", 100), ("shared", 100), ("shared", 50)]
        return with_volumes(info, *self._rng.sample(volumes, len(volumes)))

    def for_job(self, spec):
        is_finite = not spec.keeps_running and spec.count < 10
        if not (self._has_any and is_finite and self._rng.random() < 0.7):
            return spec
        return asking(spec, *self._rng.choice(_CHOICES))


def check_files(machine):
    """An attempt has files on its volumes from its start until an agent has removed them."""
    for folder, volume in zip(machine.info.volume_ids, machine.info.hardware.volumes, strict=True):
        there = [each.request for own in machine.files.values() for each in own if each.id == folder]
        where = f"{folder} of {machine.info.name}"
        assert volume.kind == "shared" or len(there) <= 1, f"two tasks share the whole disk {where}"
        assert sum(request.size_bytes for request in there) <= volume.size_bytes, f"{where} is overfull"
        assert all(request.kind == volume.kind for request in there), f"{where} is of another kind"
