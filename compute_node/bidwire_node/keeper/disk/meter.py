"""One attempt's use of the disks, measured in threads so that no large or slow folder stalls the keeper."""

import _thread
import contextlib
import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from bidwire_node.keeper.attempt import Attempt
from bidwire_node.keeper.disk import usage
from bidwire_node.keeper.disk.usage import FileId, OpenFiles, Usage
from bidwire_node.keeper.processes.io_counts import Written
from bidwire_node.keeper.protocol import TaskVolume

_EVERY_S = 0.25
# A measurement is repeated only after this many times as long as it took.
_REST = 20


class Writers(NamedTuple):
    """What the task has written, and what the node's other tasks may have written into its folder."""

    own: Written
    others: Written


class _Share(NamedTuple):
    """How much of the new files in its shared folders was `counted` as the task's, and from what."""

    counted: int = 0
    new_bytes: int = 0
    own_wrote: int = 0
    others_wrote: int = 0


class Measurement:
    """Repeats one way of measuring. `value` is the newest result, from the run begun at `as_of`."""

    def __init__(self, measure: Callable[[], Usage]) -> None:
        self.value = Usage()
        # The value that each free space's last inquiry saw.
        self.noted = Usage()
        self.as_of = 0.0
        self.due_at = time.monotonic() + _EVERY_S
        self.running = False
        self._measure = measure

    def refresh(self, since: float) -> bool:
        """Whether `value` is at least that new. If not, it is on its way."""
        if self.as_of < since and not self.running:
            self.running = True
            try:
                # `Thread.start` would wait for it to be scheduled, and meanwhile a small disk fills.
                _thread.start_new_thread(self._run, ())
            except RuntimeError:
                # The node has no processes left, so the old value has to do.
                self._ended(time.monotonic())
        return self.as_of >= since

    def _run(self) -> None:
        began = time.monotonic()
        try:
            self.value = self._measure()
        finally:
            self._ended(began)

    def _ended(self, began: float) -> None:
        now = time.monotonic()
        self.due_at = now + max(_EVERY_S, _REST * (now - began))
        self.as_of, self.running = began, False


class Limit(NamedTuple):
    """On what an attempt adds to one `volume`, or else to all other places.

    `parts` are lower bounds of that, and overlap: the largest is the best. Its open files are a part of their
    own because they are known at once, however large its folders are.
    """

    size_bytes: int
    parts: tuple[Measurement, Measurement]
    volume: TaskVolume | None = None

    @property
    def used_bytes(self) -> int:
        return max(sum(n for (_, unit), n in part.value.items() if unit == "bytes") for part in self.parts)


class Meter:
    """`parts` has the measurements of all of its `limits`, and those that it has even without any.

    `watched` has the folders that Bidwire itself writes in, each with its device.
    """

    def __init__(
        self,
        attempt: Attempt,
        members: Callable[[], set[int]],
        writers: Callable[[], Writers],
        watched: dict[str, int],
    ) -> None:
        self._attempt, self._members, self._writers, self._watched = attempt, members, writers, watched
        identity = attempt.order.identity
        on_volumes = tuple(map(self._seen_at, identity.volumes))
        self._open = OpenFiles(attempt.intent.at, lambda path: not path.startswith(on_volumes))
        self._left_out = {*watched, *(volume.folder for volume in identity.volumes)}
        self._layer_bytes = 0
        self._shares: dict[int, _Share] = {}
        parts = Measurement(partial(self._measure_open_files, self._open)), Measurement(self._measure_all)
        limits = [Limit(identity.disk_bytes, parts), *map(self._limit_on, identity.volumes)]
        self.parts = [part for limit in limits for part in limit.parts]
        self.limits = [limit for limit in limits if limit.size_bytes]

    def _seen_at(self, volume: TaskVolume) -> str:
        """What the paths of the task's open files there start with."""
        staged = self._attempt.order.identity.staged
        return (
            os.path.normpath(volume.request.mount_point if staged and staged.container else volume.folder)
            + "/"
        )

    def _limit_on(self, volume: TaskVolume) -> Limit:
        start = self._seen_at(volume)
        files = OpenFiles(self._attempt.intent.at, lambda path: path.startswith(start))
        quick, whole = partial(self._measure_open_files, files), partial(self._measure_volume, volume, files)
        return Limit(volume.limit_bytes, (Measurement(quick), Measurement(whole)), volume)

    def _measure_open_files(self, files: OpenFiles) -> Usage:
        total = Usage()
        for file, size in files.look(self._members()).items():
            total[file.device, "bytes"] += size
        return total

    def _measure_volume(self, volume: TaskVolume, files: OpenFiles) -> Usage:
        """With the files that are deleted but still open."""
        unseen, total = files.look(self._members()), Usage()
        for _, info in usage.walk(volume.folder):
            unseen.pop(FileId(info.st_dev, info.st_ino), None)
            total[info.st_dev, "bytes"] += usage.allocated(info)
            total[info.st_dev, "files"] += 1
        for file, size in files.look(self._members()).items() if unseen else ():
            total[file.device, "bytes"] += min(size, unseen.get(file, 0))
        return total

    def _measure_all(self) -> Usage:
        order, total = self._attempt.order, Usage()
        staged = order.identity.staged
        container = staged.container if staged else None
        # A container's open files are in its layer or its folder, and would count twice.
        elsewhere = {} if container else self._open.look(self._members())
        for folder, input_bytes in self._attempt.own_folders.items():
            found = Usage()
            for _, info in usage.walk(folder):
                elsewhere.pop(FileId(info.st_dev, info.st_ino), None)
                found[info.st_dev, "bytes"] += usage.allocated(info)
                found[info.st_dev, "files"] += 1
            with contextlib.suppress(OSError):
                found[os.stat(folder).st_dev, "bytes"] -= input_bytes
            total += +found
        for device, folders in self._shared_folders().items():
            total[device, "bytes"] += self._added_to(device, folders, elsewhere, total[device, "bytes"])
        if container:
            if (size := usage.container_bytes(container)) is not None:
                self._layer_bytes = size
            device = os.stat(container.store).st_dev if os.path.exists(container.store) else 0
            total[device, "bytes"] += self._layer_bytes
        # Only what is still there, or a file and the one that replaced it would both count.
        still = self._open.look(self._members()) if elsewhere else {}
        for file, size in elsewhere.items():
            total[file.device, "bytes"] += min(size, still.get(file, 0))
        return total

    def _shared_folders(self) -> dict[int, list[str]]:
        """By device, and none inside another. Without a limit, only the watched disks matter."""
        found: dict[int, list[str]] = {}
        for folder in sorted(map(os.path.realpath, self._attempt.shared_folders)):
            with contextlib.suppress(OSError):
                device = os.stat(folder).st_dev
                matters = self._attempt.order.identity.disk_bytes or device in self._watched.values()
                if matters and not any(Path(folder).is_relative_to(above) for above in found.get(device, ())):
                    found.setdefault(device, []).append(folder)
        return found

    def _added_to(self, device: int, folders: list[str], elsewhere: dict[FileId, int], placed: int) -> int:
        """No file names its writer, so new ones count as far as only this task can have written them.

        `placed` is how much of what it wrote is known to be in its own folders.
        """
        before = self._writers()
        if (own := before.own.at_most(device) - placed) <= 0:
            return 0
        new = seen_open = 0
        for folder in folders:
            for path, info in usage.walk(folder, self._left_out):
                if usage.born_since(path, info, self._attempt.intent.at):
                    new += usage.allocated(info)
                    seen_open += elsewhere.pop(FileId(info.st_dev, info.st_ino), 0)
        last = self._shares.get(device, _Share())
        by_others = max(self._writers().others.at_most(device) - last.others_wrote, 0)
        gained = min(new - last.new_bytes - by_others, max(own - last.own_wrote, 0))
        counted = max(last.counted + gained, 0)
        self._shares[device] = _Share(counted, new, own, before.others.at_most(device))
        return max(counted, seen_open)
