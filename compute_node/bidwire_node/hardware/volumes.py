"""Looks at the disks of a node's volumes: how large each is, whether it is sound, and what of ours is on it.

An unmounted disk leaves a folder that looks like any other. So the node remembers where each was mounted.
"""

import os
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import msgspec

from bidwire_node.hardware.capacity import rounded
from bidwire_node.settings import NodeSettings
from bidwire_shared.model.node_description import VolumeSetting
from bidwire_shared.runtime.daemon_log import log
from bidwire_shared.runtime.durable import write_whole
from bidwire_shared.wire import MALFORMED, MAX_AMOUNT

# A detected size follows the free space only in steps, since each change is a record in the journal.
_LEAST_CHANGE = 0.05


class Disk(NamedTuple):
    """`folders` are those that this node has made there for tasks."""

    size_bytes: int
    trouble: str = ""
    folders: tuple[str, ...] = ()


class _Seen(msgspec.Struct, frozen=True):
    mount_point: str = "/"
    size_bytes: int = 0


class _Reading(NamedTuple):
    mount_point: str
    device: int
    free_bytes: int
    folders: tuple[str, ...]


class Disks:
    """All that the node makes on a volume has a name that starts with `prefix`, and it touches nothing else.

    A volume in `doubted` is tried with a write, since a disk can fail without saying that it is read-only.
    """

    def __init__(self, settings: NodeSettings, node_id: str) -> None:
        self.prefix = f"bidwire-{node_id[:12]}-"
        self.doubted: set[str] = set()
        self._volumes, self._file = settings.volumes, settings.state_dir / "volumes-1.json"
        self._seen: dict[str, _Seen] = {}
        try:
            self._seen = msgspec.json.decode(self._file.read_bytes(), type=dict[str, _Seen])
        except FileNotFoundError:
            pass
        except (OSError, *MALFORMED) as error:
            log.warning("the volumes' mount points cannot be read", path=str(self._file), error=str(error))

    def look(self) -> list[Disk]:
        """Blocks."""
        readings = [self._read(volume.folder) for volume in self._volumes]
        sound = [reading for reading in readings if isinstance(reading, _Reading)]
        sharing, busy = (
            Counter(each.device for each in sound),
            {each.device for each in sound if each.folders},
        )
        seen, disks = {}, []
        for volume, reading in zip(self._volumes, readings, strict=True):
            last = self._seen.get(volume.folder, _Seen())
            if isinstance(reading, str):
                seen[volume.folder] = last
                disks.append(Disk(volume.size_bytes or last.size_bytes, reading))
                continue
            free_bytes = reading.free_bytes // sharing[reading.device]
            size_bytes = _size(volume, last.size_bytes, free_bytes, reading.device in busy)
            seen[volume.folder] = _Seen(reading.mount_point, size_bytes)
            disks.append(Disk(size_bytes, "", reading.folders))
        if seen != self._seen:
            self._seen = seen
            try:
                write_whole(self._file, msgspec.json.encode(seen))
            except OSError as error:
                log.warning("the volumes' mount points cannot be stored", error=error.strerror)
        return disks

    def _read(self, folder: str) -> _Reading | str:
        """Or what is wrong with it."""
        if not os.path.ismount(mount_point := self._seen.get(folder, _Seen()).mount_point):
            return f"no disk is mounted at {mount_point}"
        try:
            real = Path(os.path.realpath(folder))
            names, disk = os.listdir(real), os.statvfs(real)
            if disk.f_flag & os.ST_RDONLY:
                return "its disk is read-only"
            if not os.access(real, os.W_OK | os.X_OK):
                return "the node's user may not write in it"
            if folder in self.doubted:
                (real / f"{self.prefix}test").mkdir(exist_ok=True)
                (real / f"{self.prefix}test").rmdir()
                self.doubted.discard(folder)
            mounted = next(filter(os.path.ismount, (real, *real.parents)))
            ours = tuple(str(real / name) for name in names if name.startswith(self.prefix))
            return _Reading(str(mounted), real.stat().st_dev, disk.f_bavail * disk.f_frsize, ours)
        except FileNotFoundError:
            return "its folder is not there"
        except OSError as error:
            return f"its folder cannot be used: {error.strerror}"


def _size(volume: VolumeSetting, last_bytes: int, free_bytes: int, is_busy: bool) -> int:
    """Free space tells the size only while no task's files are there."""
    if volume.size_bytes:
        return volume.size_bytes
    if last_bytes and (is_busy or abs(free_bytes - last_bytes) <= last_bytes * _LEAST_CHANGE):
        return last_bytes
    return rounded(min(free_bytes, MAX_AMOUNT))
