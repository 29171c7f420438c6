"""Gives each task its environment: one that the node has, or a build that it shares with the others."""

import contextlib
import hashlib
import os
import platform
import shutil
import sys
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn
from weakref import WeakValueDictionary

import anyio
from anyio.abc import TaskGroup

from bidwire_node.engines.launch import Launcher
from bidwire_node.events import Launch
from bidwire_node.keeper.disk.free_space import TIGHT_RESERVES
from bidwire_node.keeper.protocol import NODE_FAILED, TIMED_OUT, Spawn, StartError
from bidwire_node.programs import remove_path
from bidwire_node.settings import NodeSettings
from bidwire_node.staging.area import StagingArea
from bidwire_node.staging.environments.activation import activated
from bidwire_node.staging.environments.folders import Entry, Folders, Record
from bidwire_node.staging.environments.measure import measure
from bidwire_node.staging.transfers import Files, explain
from bidwire_shared.model.job import Input, JobSpec
from bidwire_shared.model.requirements import BUILD_FAILED, LEAST_BUILDING_S
from bidwire_shared.model.units import format_duration
from bidwire_shared.pricing.holdings import environment_key
from bidwire_shared.runtime.daemon_log import log
from bidwire_shared.runtime.disk import reserve_bytes
from bidwire_shared.runtime.durable import write_whole
from bidwire_shared.runtime.threads import in_thread
from bidwire_shared.runtime.ticks import next_tick
from bidwire_shared.wire import encode

_LOOK_EVERY_S = 1.0
# In an attempt's private folder. It keeps the environment for as long as that lasts, under any agent.
_IN_USE = "environment-1"


@dataclass(slots=True)
class _Build:
    """It goes on for as long as a task waits for it."""

    entry: Entry
    waiting: int = 0
    failure: str = "it was stopped"
    scope: anyio.CancelScope = field(default_factory=anyio.CancelScope)
    done: anyio.Event = field(default_factory=anyio.Event)


class Environments:
    """`changed` is called when `holds` may have."""

    def __init__(
        self,
        settings: NodeSettings,
        launcher: Launcher,
        files: Files,
        area: StagingArea,
        tasks: TaskGroup,
        changed: Callable[[], None],
    ) -> None:
        self._settings, self._launcher, self._files, self._area = settings, launcher, files, area
        self._tasks, self._changed = tasks, changed
        self._folders = Folders(settings.state_dir, settings.run_as)
        self._locks = WeakValueDictionary[tuple[str, str], anyio.Lock]()
        self._builds: dict[tuple[str, str], _Build] = {}

    @property
    def holds(self) -> tuple[str, ...]:
        """The newest first."""
        entries = reversed(self._folders.entries.values())
        return tuple(dict.fromkeys(entry.record.key for entry in entries if entry.record and entry.sound))

    def serves(self, seq: int) -> bool:
        return os.path.islink(self._area.folder(seq).private / _IN_USE)

    @contextlib.asynccontextmanager
    async def use(self, launch: Launch) -> AsyncIterator[Callable[[Spawn], Spawn]]:
        """Yields what puts the task's order into its environment, if it has one. Raises StartError."""
        spec = launch.spec
        if not spec.requirements:
            yield lambda order: order
            return
        entry, limit_s = None, spec.timeout_s and max(spec.timeout_s, LEAST_BUILDING_S)
        with anyio.move_on_after(limit_s):
            entry = await self._obtain(launch)
        if not entry:
            raise StartError(TIMED_OUT, f"{BUILD_FAILED}: timed out after {format_duration(limit_s or 0)}")

        def activate(order: Spawn) -> Spawn:
            (self._area.folder(launch.seq).private / _IN_USE).symlink_to(entry.path.name)
            return activated(order, spec, entry.venv, self._folders.pythons_of(entry))

        try:
            entry.touch()
            yield activate
        finally:
            entry.users -= 1

    async def _obtain(self, launch: Launch) -> Entry:
        """With one more user."""
        name, arrived = (environment_key(launch.owner, launch.spec), self._builder(launch)), time.monotonic()
        async with self._locks.setdefault(name, anyio.Lock()):
            if not (build := self._builds.get(name)):
                if entry := await self._kept(name, arrived):
                    return entry
                build = self._builds[name] = _Build(await self._with_upload(launch))
                self._tasks.start_soon(self._run, name, build, launch)
        build.waiting += 1
        build.entry.users += 1
        try:
            await build.done.wait()
            if not build.entry.sound:
                raise StartError(NODE_FAILED, f"{BUILD_FAILED}: {build.failure}")
        except BaseException:
            build.entry.users -= 1
            raise
        finally:
            build.waiting -= 1
            if not build.waiting and self._builds.get(name) is build:
                self._builds.pop(name).scope.cancel()
        return build.entry

    def _builder(self, launch: Launch) -> str:
        user, confined = self._launcher.user_of(launch), self._launcher.is_confined(launch)
        machine = sys.platform, platform.machine(), platform.libc_ver(), sys.implementation.cache_tag
        return hashlib.sha256(encode((launch.owner, confined, user and user.pw_uid, machine))).hexdigest()[
            :24
        ]

    async def _kept(self, name: tuple[str, str], arrived: float) -> Entry | None:
        """Nothing can stop a task with the agent's rights from changing it, so each start looks first."""
        for entry in list(self._folders.entries.values()):
            if (record := entry.record) and entry.sound and (record.key, record.builder) == name:
                entry.users += 1
                is_inherited = not entry.checked_at
                try:
                    if entry.checked_at < arrived:
                        began, found = time.monotonic(), await in_thread(measure, entry.venv, False)
                        entry.checked_at, entry.sound = began, found.fingerprint == record.fingerprint
                finally:
                    entry.users -= 1
                if entry.sound:
                    entry.users += 1
                    return entry
                log.warning("an environment has changed, so it is built again", folder=str(entry.venv))
                if is_inherited:
                    self._folders.drop_caches()
                self._changed()
        return None

    async def _with_upload(self, launch: Launch) -> Entry:
        """A new one, whose user is its build. The node may read the upload only while it has this task."""
        given = launch.spec.requirements
        assert given
        entry = self._folders.new_environment()
        entry.users += 1
        try:
            (entry.path / "work/own").mkdir(0o700, parents=True)
            (entry.path / "work").chmod(0o711)
            upload = JobSpec(inputs=(Input(f"upload:{given.path}", "upload", sha256=given.sha256),))
            await self._files.stage(launch.job, upload, entry.path / "work/own", launch.owner)
        except BaseException:
            entry.users -= 1
            raise
        return entry

    async def _run(self, name: tuple[str, str], build: _Build, launch: Launch) -> None:
        entry, caches, began = build.entry, list[Entry](), time.monotonic()
        log.info("building an environment", job=launch.job, folder=str(entry.venv))
        try:
            with build.scope:
                await self._build(entry, launch, name, caches)
                log.info("built an environment", job=launch.job, took_s=round(time.monotonic() - began, 1))
        except Exception as error:
            build.failure = explain("run uv", error)
            log.info("cannot build an environment", job=launch.job, cause=build.failure)
        finally:
            for used in *caches, entry:
                used.users -= 1
            for cache in caches:
                cache.size = None
            if self._builds.get(name) is build:
                del self._builds[name]
            self._changed()
            build.done.set()

    async def _build(self, entry: Entry, launch: Launch, name: tuple[str, str], caches: list[Entry]) -> None:
        # With its imports, this is more than an agent without such jobs should load.
        from bidwire_node.staging.environments.build import Site, build

        spec, launcher = launch.spec, self._launcher
        assert spec.requirements
        user, confined = launcher.user_of(launch), launcher.is_confined(launch)

        def folder(kind: str) -> Path:
            caches.append(self._folders.of_builder(kind, name[1], user))
            caches[-1].users += 1
            caches[-1].touch()
            return caches[-1].path

        site = Site(
            entry.venv,
            entry.path / "work",
            cache=None if self._settings.is_temporary else folder("cache"),
            pythons=folder("pythons") if user or confined else None,
            user=user,
            view=launcher.confinement(launch.owner).view if confined else None,
            login=launcher.login(launch),
            variables={key: spec.env[key] for key in spec.requirements.variables if key in spec.env},
            secrets=[spec.env[key] for key in spec.secrets],
        )
        await build(site)
        await remove_path(site.work)
        found = await in_thread(measure, entry.venv)
        record = Record(*name, found.size, found.fingerprint)
        await in_thread(write_whole, entry.path / "record", encode(record))
        entry.record, entry.size, entry.sound, entry.checked_at = record, found.size, True, time.monotonic()

    async def watch_disk(self) -> NoReturn:
        """Keep to the node's limit, and give the room back when the disk runs low."""
        folders = self._folders
        while True:
            for entry in list(folders.entries.values()):
                if entry.size is None and entry.sound and not entry.users:
                    entry.size = (await in_thread(measure, entry.path)).size
            if folders.entries:
                await self._trim()
            await next_tick(_LOOK_EVERY_S)

    async def _trim(self) -> None:
        folders, excess = self._folders, self._folders.size - self._settings.env_cache_bytes
        with contextlib.suppress(OSError):
            disk = shutil.disk_usage(next(iter(folders.entries.values())).path.parent)
            excess = max(excess, TIGHT_RESERVES * reserve_bytes(disk.total) - disk.free)
            # Other tasks, and the node's own records, need what is left.
            for build in self._builds.values() if disk.free < reserve_bytes(disk.total) else ():
                build.failure = "the node's disk is full"
                build.scope.cancel()
        if excess <= 0 and all(entry.sound or entry.users for entry in folders.entries.values()):
            return
        in_use = set()
        for folder in self._area.folders():
            with contextlib.suppress(OSError):
                in_use.add(os.readlink(folder.private / _IN_USE))
        if unwanted := folders.take_unwanted(excess, in_use):
            self._changed()
        for path in unwanted:
            await remove_path(path)
