"""Checks a job against what only this node knows: its engines, files, disk and its owner's bid hook."""

import math
import os
import time
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path

import anyio
from msgspec.structs import replace

from bidwire_node.bidding import bid_hook
from bidwire_node.check_result import ACCEPTED, CheckResult
from bidwire_node.engines.confinement import is_confined
from bidwire_node.engines.engine_set import EngineSet
from bidwire_node.engines.mount_rules import find_source
from bidwire_node.engines.rights import Rights
from bidwire_node.hardware.capacity import file_system_of
from bidwire_node.settings import NodeSettings
from bidwire_node.staging.transfers import Files
from bidwire_shared.errors import InputError
from bidwire_shared.model.job import JobSpec, Origin
from bidwire_shared.model.units import format_size, quoted
from bidwire_shared.runtime.disk import reserve_bytes
from bidwire_shared.runtime.host_id import machine_id
from bidwire_shared.wire import clip

MAX_HOOKS = 4
ANSWER_KEPT_S = 5.0
_DISK_KEPT_S = 0.1
_RESERVE_FILES = 16
_HOW_TO_BRING = "mount it there and give the node --shared-path, or send it with --upload ."


class LocalChecks:
    def __init__(self, settings: NodeSettings, engines: EngineSet, files: Files) -> None:
        self._settings, self._engines, self._files = settings, engines, files
        self._allowed = [path.resolve() for path in settings.allow_paths]
        self._disk_until = -math.inf
        self._spare_bytes = 0
        self._disk_trouble: str | None = None
        self._answers: OrderedDict[str, tuple[float, CheckResult]] = OrderedDict()
        self._consulting: dict[str, anyio.Event] = {}
        self._hook_slots = anyio.Semaphore(MAX_HOOKS)

    def check_job(self, job: str, spec: JobSpec) -> CheckResult | None:
        """None when `consult` has to answer: for an engine's look-up, the bid hook, or the job's owner."""
        depends_on_owner = spec.workdir or spec.inputs or spec.mounts or spec.publisher == "local"
        return None if depends_on_owner else self._check(job, spec, "", False)

    def _check(self, job: str, spec: JobSpec, owner: str, confined: bool) -> CheckResult | None:
        surcharge = 0.0
        for cause, part in self._parts(job, spec, owner, confined):
            if part is None:
                return None
            if part.decline is not None:
                return replace(part, cause=cause)
            surcharge += part.surcharge
        return CheckResult(surcharge=surcharge) if surcharge else ACCEPTED

    def _parts(
        self, job: str, spec: JobSpec, owner: str, confined: bool
    ) -> Iterator[tuple[str, CheckResult | None]]:
        yield "engine", self._engines.check_job(spec)
        if spec.workdir and spec.engine == "process":
            yield "workdir", _check_workdir(self._files.rights.of_job(confined), spec.workdir)
            if spec.origin and spec.origin.folder == spec.workdir:
                yield "workdir", self._check_callers_folder(spec.origin)
        for mount in spec.mounts:
            found = find_source(self._files.rights.of_job(confined), mount, self._allowed)
            yield "engine", found if isinstance(found, CheckResult) else ACCEPTED
        yield "disk", self._check_disk(spec)
        if spec.inputs or spec.outputs or spec.checkpoint:
            yield "input", self._files.check_job(spec, owner, confined)
        if self._settings.bid_hook is not None:
            while self._answers and next(iter(self._answers.values()))[0] <= time.monotonic():
                self._answers.popitem(last=False)
            yield "bid_hook", self._answers[job][1] if job in self._answers else None

    def _check_callers_folder(self, origin: Origin) -> CheckResult:
        """For a job that needs the caller's very folder, and not one that merely has its name."""
        shared = (form for path in self._settings.shared_paths for form in (path, path.resolve()))
        if origin.machine == machine_id() or any(map(Path(origin.folder).is_relative_to, shared)):
            return ACCEPTED
        return CheckResult(
            clip(
                f"the node's {quoted(origin.folder, 200)} may not be the caller's folder: if it is, start the"
                " node with --shared-path, and otherwise send the folder with --upload ."
            )
        )

    def _check_disk(self, spec: JobSpec) -> CheckResult:
        now = time.monotonic()
        if now >= self._disk_until:
            self._disk_until = now + _DISK_KEPT_S
            self._disk_trouble = self.measure_disk()
        if self._disk_trouble:
            return CheckResult(self._disk_trouble)
        if spec.resources.disk_bytes > self._spare_bytes:
            return CheckResult(
                f"the task needs {format_size(spec.resources.disk_bytes)} of disk,"
                f" and the node has only {format_size(self._spare_bytes)} left"
            )
        return ACCEPTED

    async def consult(self, job: str, spec: JobSpec, owner: str = "", untrusted: bool = False) -> CheckResult:
        """Like `check_job`, but waits for what that lacks. Calls for one job share one run of the hook."""
        confined = is_confined(self._settings, owner, untrusted)
        while (checked := self._check(job, spec, owner, confined)) is None:
            if self._engines.check_job(spec) is None:
                await self._engines.look_up(spec)
                continue
            if job in self._consulting:
                await self._consulting[job].wait()
                continue
            self._consulting[job] = anyio.Event()
            try:
                answer = await self._run_hook(job, spec)
                self._answers[job] = (time.monotonic() + ANSWER_KEPT_S, answer)
            finally:
                self._consulting.pop(job).set()
        return checked

    async def _run_hook(self, job: str, spec: JobSpec) -> CheckResult:
        assert self._settings.bid_hook is not None
        with anyio.move_on_after(bid_hook.TIMEOUT_S) as waiting:
            await self._hook_slots.acquire()
        if waiting.cancelled_caught:
            return CheckResult("the node's bid hook is busy with other jobs")
        try:
            return await bid_hook.run_hook(self._settings.bid_hook, job, spec)
        finally:
            self._hook_slots.release()

    def measure_disk(self) -> str | None:
        """Note the spare space, and return what keeps every task from running, if anything."""
        try:
            disk = file_system_of(self._settings.state_dir)
        except OSError as error:
            return f"the node's disk has failed: {error.strerror}"
        free = disk.f_bavail * disk.f_frsize
        self._spare_bytes = free - reserve_bytes(disk.f_blocks * disk.f_frsize)
        if disk.f_flag & os.ST_RDONLY:
            return "the node's disk is read-only"
        if self._spare_bytes < 0:
            return f"the node's disk is full: only {format_size(free)} is left"
        # A file system that has no limit on files reports a total of none.
        if disk.f_files and disk.f_favail < _RESERVE_FILES:
            return "the node's disk is full: it has no inodes left"
        return None


def _check_workdir(rights: Rights, workdir: str) -> CheckResult:
    """Never for good: an earlier job may yet make the folder, or someone mount it."""
    try:
        real, name = rights.resolve(workdir), quoted(workdir, 200)
    except InputError as error:
        return CheckResult(clip(f"the workdir {error.message}"))
    if not rights.sees(real):
        reason = f"the workdir {name} is hidden from the tasks of invited clients: use a folder that"
        return CheckResult(clip(f"{reason} the node opens with --shared-path or --allow-path, or --upload ."))
    # What the user cannot reach fails when the task starts, whether or not it exists.
    if rights.reaches(real) and not os.path.isdir(real):
        return CheckResult(clip(f"the node has no folder {name}, the job's workdir: {_HOW_TO_BRING}"))
    return ACCEPTED
