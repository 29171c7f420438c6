"""The node's agent: connects its state machine to NATS, the keeper, the disk and the GPUs."""

import math
import os
import time
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import anyio
import msgspec
from anyio.abc import TaskGroup
from msgspec.structs import replace
from nats.aio.msg import Msg

from bidwire_node.agent.idle_watch import IdleWatch
from bidwire_node.agent.keeper_abilities import KeeperAbilities, load_cuda_module
from bidwire_node.agent.metering.meters import Meters
from bidwire_node.agent.state_folder import StateFolder, open_state_folder
from bidwire_node.agent.state_machine import ComputeNode
from bidwire_node.bidding.local_checks import LocalChecks
from bidwire_node.check_result import CheckResult
from bidwire_node.engines.engine_set import EngineSet
from bidwire_node.engines.launch import Launcher
from bidwire_node.events import Checked, Commands, Event, Leaving, Reconnected, Shipped
from bidwire_node.hardware.inventory import HardwareInventory
from bidwire_node.keeper.link import KeeperLink, stop_keeper
from bidwire_node.keeper.protocol import Exited, Forget, Notice, Order, Staged
from bidwire_node.logs.shipper import LogShipper
from bidwire_node.settings import NodeSettings
from bidwire_node.staging.environments.missing_module import with_hint
from bidwire_node.staging.stager import Stager
from bidwire_node.staging.transfers import Files
from bidwire_node.staging.volumes import Volumes
from bidwire_node.streams.service import StreamService
from bidwire_shared.errors import ClusterError
from bidwire_shared.model.job import JobSpec
from bidwire_shared.model.node_info import MAX_HOLDS, Features, NodeInfo
from bidwire_shared.pricing.holdings import describe_held
from bidwire_shared.protocol.auction_views import BidEvent
from bidwire_shared.protocol.messages import (
    Ask,
    Bid,
    Decline,
    Down,
    Heartbeat,
    Leader,
    SelfCheck,
    encode_in_parts,
)
from bidwire_shared.protocol.offers import offer_details
from bidwire_shared.protocol.subjects import Subjects, subject_id
from bidwire_shared.runtime.daemon_log import log, log_bid
from bidwire_shared.runtime.host_id import boot_id
from bidwire_shared.runtime.stepper import Stepper
from bidwire_shared.transport.address import Address
from bidwire_shared.transport.connection import Connection
from bidwire_shared.transport.incoming import decoded
from bidwire_shared.wire import clip

if TYPE_CHECKING:
    from bidwire_node.agent.gpu_watch import GpuWatch

_decode_down = msgspec.msgpack.Decoder(Down).decode
_decode_leader = msgspec.msgpack.Decoder(Leader).decode


async def run_agent(
    address: Address, settings: NodeSettings, ready: Callable[[], None] = lambda: None
) -> None:
    """Run until cancelled, and leave the tasks running. `ready` is called once the cluster has the node."""
    if address.source and os.path.isfile(address.source):
        settings = replace(settings, private_paths=(*settings.private_paths, Path(address.source)))
    with open_state_folder(settings.state_dir) as folder:
        async with anyio.create_task_group() as tasks:
            await _Agent(address, settings, folder, tasks, ready).run()


class _Agent:
    def __init__(
        self,
        address: Address,
        settings: NodeSettings,
        folder: StateFolder,
        tasks: TaskGroup,
        ready: Callable[[], None],
    ) -> None:
        self._settings, self._folder, self._tasks, self._ready = settings, folder, tasks, ready
        self._subjects, self._subject_id = Subjects(address.prefix), subject_id(settings.name)
        self._up_subject = self._subjects.up(self._subject_id)
        self._hardware = HardwareInventory(settings)
        self._engines = EngineSet(settings, folder.node_id)
        self._files = Files(settings, address)
        self._local_checks = LocalChecks(settings, self._engines, self._files)
        self._launcher = Launcher(settings, self._hardware.info, self._hardware.detected)
        self._keeper = KeeperLink(settings.state_dir, self._on_notices, self._on_keeper_lost)
        self._abilities = KeeperAbilities(settings, self._launcher, self._keeper, self._describe)
        self._volumes = Volumes(settings, folder.node_id, tasks, self._describe)
        self._machine = ComputeNode(
            folder.node_id,
            folder.incarnation,
            boot_id(),
            folder.applied,
            self._volumes.described(self._hardware.info),
            self._check_job,
            refuse=self._abilities.refusal,
        )
        self._stepper = Stepper(self._step)
        self._stager = Stager(
            settings,
            self._launcher,
            self._engines,
            self._files,
            self._volumes,
            tasks,
            self._stepper.put,
            self._describe,
        )
        self._shipper = LogShipper(
            address, settings.name, settings.state_dir, lambda seq: self._stepper.put(Shipped(seq))
        )
        self._connection = Connection(
            address, self._subjects.node_inbox(self._subject_id), self._on_connect, log.warning
        )
        self._stager.ports.ends = self._connection.ends
        self._streams = StreamService(
            address, settings, self._machine.table.running_identity, self._abilities.obstacle_to_streams
        )
        self._idle = IdleWatch(settings.state_dir, self._machine.table, self._in_use, self._stepper.put)
        self._meters = Meters(
            settings.state_dir, self._machine.table, self._shipper.report, self._pass_on, tasks
        )
        self._gpus: GpuWatch | None = None
        if self._hardware.detected:
            # It needs pynvml, which takes a tenth of a second to import.
            from bidwire_node.agent import gpu_watch

            self._gpus = gpu_watch.GpuWatch(
                settings.state_dir,
                self._hardware,
                self._machine.table,
                self._stepper.put,
                self._describe,
                self._meters.take_gpus,
            )
        self._started = False
        # What comes before the machine has the inventory, such as the exit of a task listed there.
        self._early: list[Event] = []
        self._joined = anyio.Event()

    async def run(self) -> NoReturn:
        try:
            # First, so that a new keeper starts while a temporary cluster imports its requester.
            inventory = await self._keeper.open()
            metered = self._meters.resume(inventory)
            self._abilities.check(inventory, self._tasks)
            self._stager.sweep(inventory)
            await self._volumes.resume(inventory)
            self._tasks.start_soon(self._files.watch_disk)
            self._tasks.start_soon(self._stager.environments.watch_disk)
            await self._connection.open()
            await self._streams.open(self._tasks)
            staged = [kept.identity.staged for kept in inventory.attempts if kept.identity.staged]
            self._tasks.start_soon(self._check_engines, staged)
            await self._engines.await_named()
            down, announced = partial(self._receive, _decode_down), partial(self._receive, _decode_leader)
            await self._connection.subscribe(self._subjects.down(self._subject_id), down)
            await self._connection.subscribe(self._subjects.leader_announcement, announced)
            await self._abilities.checked.wait()
            if self._hardware.detected:
                await load_cuda_module()
            # The first heartbeat must list what the keeper holds, and not withhold those tasks' GPUs.
            running = (kept for kept in inventory.attempts if not kept.exited)
            in_use = frozenset(device for kept in running for device, _ in kept.identity.shares)
            info = self._with_features(self._hardware.refresh(in_use))
            self._early[:0] = *(self._gpus.resume(inventory) if self._gpus else ()), metered, info
            self._started = True
            self._stepper.step_now([])
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._shipper.run)
                tasks.start_soon(self._streams.run)
                tasks.start_soon(self._idle.run)
                tasks.start_soon(self._meters.run)
                tasks.start_soon(self._stager.deliver_late)
                if self._gpus:
                    tasks.start_soon(self._gpus.run)
                await self._stepper.run()
        finally:
            with anyio.CancelScope(shield=True):
                await self._leave()
        raise AssertionError("the stepper runs until it fails")

    async def _leave(self) -> None:
        self._stepper.stop()
        if self._started and not self._machine.refusal:
            self._carry_out(self._machine.step([Leaving()], time.monotonic()))
        self._meters.save()
        await self._streams.close()
        await self._stager.leave()
        await self._files.close()
        await self._connection.close()
        await self._keeper.close()
        if self._machine.refusal:
            await anyio.to_thread.run_sync(stop_keeper, self._settings.state_dir)
            for folder in self._stager.unpublished():
                log.warning("a task's outputs stay here until this node rejoins", folder=str(folder))

    def _with_features(self, info: NodeInfo) -> NodeInfo:
        files, info = self._files, self._volumes.described(info)
        features = Features(self._engines.offered, files.storages, files.publishers, verifiers=("hash",))
        trouble = self._abilities.cannot_confine
        info = replace(
            info, confines=not trouble, cannot_confine=trouble, holds=self._stager.holds[:MAX_HOLDS]
        )
        info = replace(info, fixed_timeouts=not self._abilities.sets_timeouts, streams=True)
        return replace(info, features=features, keeps_results=self._stager.keeps_results)

    async def _check_engines(self, staged: list[Staged]) -> None:
        # The checks start programs, so those that nobody asked for wait until the node is at work.
        if not self._settings.engines:
            await self._joined.wait()
        detected, faults = self._hardware.detected, self._hardware.faults
        sound = [gpu for index, gpu in enumerate(detected) if index not in faults]
        await self._engines.check(staged, self._describe, tuple(gpu.id for gpu in sound or detected))

    def _in_use(self) -> set[int]:
        return self._streams.take_visited() | (self._gpus.users if self._gpus else set())

    def _describe(self) -> None:
        if self._started:
            self._launcher.info = self._hardware.info
            self._stepper.put(self._with_features(self._hardware.info))

    def _step(self, events: list[Event]) -> float:
        if not self._started:
            self._early += events
            return math.inf
        if self._early:
            events, self._early = self._early + events, []
        machine = self._machine
        self._carry_out(machine.step(events, time.monotonic()))
        if machine.refusal:
            raise ClusterError(machine.refusal, "name_taken")
        if self._abilities.is_outdated and not machine.table.running:
            self._abilities.is_outdated = False
            self._tasks.start_soon(self._replace_keeper)
        if machine.welcomed and not self._joined.is_set():
            log.info("joined the cluster", node=self._settings.name, address=str(self._connection.address))
            self._ready()
            self._joined.set()
        return machine.wake_at()

    def _carry_out(self, commands: Commands) -> None:
        if self._machine.applied != self._folder.applied:
            try:
                self._folder.save_applied(self._machine.applied)
            except OSError as error:
                message = f"cannot write to {self._settings.state_dir}: {error.strerror}"
                raise ClusterError(message, "state_unusable") from error
        orders: list[Order] = [*commands.spawns]
        for spawn in commands.spawns:
            self._stager.make_way(spawn.seq)
        for launch in commands.launches:
            spawn = self._launcher.spawn_order(launch)
            self._machine.launched(launch.seq, spawn.identity)
            orders.append(spawn)
        savers, send = self._stager.savers, self._keeper.send
        orders += (kill for kill in commands.kills if not savers.delays_stop(kill, send))
        if self._abilities.sets_timeouts:
            orders += commands.timeouts
        if commands.forgets:
            orders.append(
                Forget([seq for seq in commands.forgets if not savers.delays_forgetting(seq, send)])
            )
            self._meters.forget(commands.forgets)
        send(orders)
        self._stager.carry_out(commands)
        if up := commands.up:
            if any(isinstance(item, Heartbeat) for item in up.items):
                disk, gpus = self._local_checks.measure_disk() or "", clip(self._hardware.gpu_trouble)
                up = replace(up, self_check=SelfCheck(time.time(), disk, gpus))
            for data in encode_in_parts(up):
                self._connection.send(self._up_subject, data)
        for growth in commands.growths:
            self._shipper.grew(*growth)
        for ask in commands.consult:
            self._tasks.start_soon(self._consult, ask)
        for ask, answer in commands.answers:
            log_bid(self._bid_event(ask, answer))

    def _bid_event(self, ask: Ask, answer: Bid | Decline) -> BidEvent:
        now, name = datetime.now(UTC), self._settings.name
        if isinstance(answer, Decline):
            return BidEvent(now, "declined", ask.job, name, reason=answer.reason, job_name=ask.spec.name)
        info = self._machine.info
        details = offer_details(answer.offers, answer.follow_on, info.gpu_ids)
        details.setdefault("reason", describe_held(info, ask.wanted))
        return BidEvent(now, "bid", ask.job, name, job_name=ask.spec.name, **details)

    def _check_job(self, job: str, spec: JobSpec) -> CheckResult | None:
        if reason := self._abilities.obstacle(spec):
            return CheckResult(reason, cause="engine")
        if (spec.outputs or spec.checkpoint) and (reason := self._stager.obstacle(job, bool(spec.matrix))):
            return CheckResult(clip(reason), cause="busy")
        return self._local_checks.check_job(job, spec)

    async def _consult(self, ask: Ask) -> None:
        self._stepper.put(
            Checked(ask, await self._local_checks.consult(ask.job, ask.spec, ask.owner, ask.untrusted))
        )

    def _on_notices(self, notices: list[Notice]) -> None:
        self._pass_on(self._meters.sift(notices))

    def _pass_on(self, notices: list[Notice]) -> None:
        notices = [self._explained(it) if isinstance(it, Exited) and it.exit_code else it for it in notices]
        self._stepper.step_now([*(self._gpus.sift(notices) if self._gpus else notices)])

    def _explained(self, exited: Exited) -> Exited:
        held = self._machine.table.attempts.get(exited.seq)
        staged = held.identity.staged if held else None
        # An error would keep a verified task's result from being compared.
        if staged and (
            staged.engine != "process" or staged.hashed or self._stager.environments.serves(exited.seq)
        ):
            return exited
        return with_hint(exited, self._settings.state_dir)

    def _on_keeper_lost(self) -> None:
        log.warning("the keeper died, and its running tasks are lost")
        self._tasks.start_soon(self._replace_keeper)

    async def _replace_keeper(self) -> None:
        # One that is merely old exits when it is left with no task.
        await self._keeper.close()
        inventory = await self._keeper.open()
        self._abilities.check(inventory, self._tasks)
        self._stepper.step_now([self._meters.resume(inventory)])

    def _on_connect(self) -> None:
        if self._started:
            self._stepper.put(Reconnected())

    def _receive(self, decode: Callable[[bytes], Event], message: Msg) -> None:
        if event := decoded(message, decode):
            self._stepper.put(event)
