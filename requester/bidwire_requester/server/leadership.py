"""One term as the leader: connects the state machine to the journal, the nodes and the clients."""

import asyncio
import contextlib
import random
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, NoReturn

import anyio
import msgspec
from nats.aio.msg import Msg

from bidwire_requester.autoscale.driver import Driver
from bidwire_requester.clock import read_clock
from bidwire_requester.config.settings import Config
from bidwire_requester.output import Output
from bidwire_requester.provider_calls import ProviderCall
from bidwire_requester.server.access import AccessWatch, Issuer
from bidwire_requester.server.api_server import ApiServer
from bidwire_requester.server.log_service import LogService
from bidwire_requester.server.notifier import Notifier
from bidwire_requester.server.stream_relay import StreamRelay
from bidwire_requester.server.transfers import Transfers
from bidwire_requester.server.watchers import Watchers
from bidwire_requester.state.durable import State
from bidwire_requester.state.outbox import Outbox
from bidwire_requester.state.records import StoreRecord
from bidwire_requester.state_machine import Call, Echo, Event, FromNode, Requester, StoreChanged
from bidwire_requester.store.bids.bid_store import BidStream
from bidwire_requester.store.context import StoreContext
from bidwire_requester.store.journal.term import Term
from bidwire_requester.store.space import Space
from bidwire_shared.errors import BidwireError, ClusterError, InputError
from bidwire_shared.protocol.messages import Down, Up, encode_in_parts
from bidwire_shared.protocol.subjects import Subjects, sender_of, subject_id
from bidwire_shared.runtime.daemon_log import log, log_bid
from bidwire_shared.runtime.stepper import Stepper
from bidwire_shared.runtime.ticks import next_tick
from bidwire_shared.transport.address import Address
from bidwire_shared.transport.connection import Connection
from bidwire_shared.transport.incoming import decoded, drop, replies_to
from bidwire_shared.wire import encode

if TYPE_CHECKING:
    from bidwire_requester.server.metrics import Metrics

# The longest that a lone job's submission waits for its award, so that they share one write.
_SHARE_WRITE_S = 0.005
_decode_up = msgspec.msgpack.Decoder(Up).decode


class Leadership:
    """The term's connection carries the journal alone, so that no bulk data delays it or a heartbeat.

    Logs and files come in on `_bulk`, in the account of nodes and clients, and go out on `_archive`, in
    the account that has JetStream. Streams pass on `_bulk` alone.
    """

    def __init__(
        self,
        address: Address,
        subjects: Subjects,
        config: Config,
        state: State,
        term: Term,
        issuer: Issuer | None,
        metrics: "Metrics | None",
        own_node: str | None = None,
    ) -> None:
        self._subjects, self._state, self._term, self._metrics = subjects, state, term, metrics
        self._machine = machine = Requester(state, config, term.leader, random.Random(), read_clock())
        machine.registry.own_node, self._issuer = own_node, issuer
        self._control = Connection(address, on_connect=self._announce, on_trouble=log.warning)
        self._bulk = Connection(address)
        self._archive = Connection(address.for_store())
        self._stepper = Stepper(self._step)
        self._outbox: Outbox[Output] = Outbox()
        self._unwritten = asyncio.Event()
        self._asked_at = 0.0
        self._watchers, self._space = Watchers(), Space(self._archive, subjects, config)
        context = StoreContext(
            self._archive, subjects, config, state, self._space, term.confirm, self._journal
        )
        self._logs = logs = LogService(context, self._bulk, machine, self._watchers)
        self._bids = bids = BidStream(self._archive, subjects, config)
        self._relay = relay = StreamRelay(machine.cluster, subjects, self._bulk, self._run)
        self._transfers = files = Transfers(context, self._bulk, machine.ran, relay.take)
        self._notifier = Notifier(context, self._committed)
        self._driver = Driver(config, address, issuer)
        self._api_server = ApiServer(
            machine,
            context,
            logs,
            files,
            relay,
            bids,
            self._watchers,
            self._stepper.put,
            self._run,
            self._reply,
            self._notifier,
        )
        self._echo_subject = subjects.store(f"echo-{term.leader.epoch}")
        self._forgotten: asyncio.Queue[list[str]] = asyncio.Queue()

    async def run(self, ready: Callable[[], None]) -> None:
        control, subjects = self._control, self._subjects
        if self._metrics:
            self._metrics.watch(self._machine.cluster)
        try:
            async with anyio.create_task_group() as self._tasks:
                for loop in (self._term.keep, self._stepper.run, self._write):
                    self._tasks.start_soon(loop)
                if self._issuer:
                    self._tasks.start_soon(
                        AccessWatch(self._issuer, self._machine.registry, self._stepper.put).run
                    )
                await self._archive.open(patient=True)
                await self._logs.store.open()
                await self._bids.open()
                self._tasks.start_soon(self._transfers.run)
                self._tasks.start_soon(self._logs.run)
                self._tasks.start_soon(self._relay.run)
                await self._bulk.open(patient=True)
                await control.subscribe(subjects.up("*"), self._on_up)
                await control.subscribe(subjects.api("*"), partial(self._on_request, False))
                await control.subscribe(subjects.admin("*"), partial(self._on_request, True))
                await control.subscribe(self._echo_subject, self._on_echo)
                await control.open(patient=True)
                for loop in (self._bids.run, self._echo, self._forget_output, self._notifier.run):
                    self._tasks.start_soon(loop)
                ready()
        finally:
            self._stepper.stop()
            if self._metrics:
                self._metrics.watch(None)
            with anyio.CancelScope(shield=True):
                for connection in (control, self._bulk, self._archive):
                    await connection.close()

    def _step(self, events: list[Event]) -> float:
        output = self._machine.step(events, read_clock())
        for reply in [r for r in output.replies if isinstance(r[1], InputError) and isinstance(r[0], str)]:
            output.replies.remove(reply)
            self._tasks.start_soon(self._refuse, *reply)
        asks, now = output.take_asks(), self._machine.cluster.clock.mono
        self._send_down(asks)
        # In a stream of jobs, each award shares the next submission's write.
        self._hold(output, bool(asks and output.replies) and now - self._asked_at > _SHARE_WRITE_S)
        self._asked_at = now if asks else self._asked_at
        return self._machine.wake_at()

    async def _refuse(self, subject: object, error: object) -> None:
        """A deposed leader knows nothing of later jobs, so it must not be the one to say "no such job"."""
        await self._term.confirm()
        self._reply(str(subject), error)

    def _reply(self, subject: str, answer: object) -> None:
        """An answer may show what is not yet in the journal, so it waits its turn like everything else."""
        self._hold(Output(replies=[(subject, answer)]))

    async def _run(self, call: Call) -> object:
        """The command's answer, once the journal has what it changed."""
        answered: asyncio.Future[object] = asyncio.Future()
        self._stepper.put(call._replace(token=answered))
        if isinstance(answer := await answered, BidwireError):
            raise answer
        return answer

    async def _journal(self, record: StoreRecord) -> None:
        stored: asyncio.Future[None] = asyncio.Future()
        self._stepper.put(StoreChanged(stored, record))
        await stored

    async def _committed(self) -> None:
        """Returns once the journal has all that the state shows now."""
        stored: asyncio.Future[None] = asyncio.Future()
        self._hold(Output(replies=[(stored, None)]))
        await stored

    def _hold(self, output: Output, awaits_award: bool = False) -> None:
        self._outbox.add(output.records, output)
        if output.records and awaits_award:
            asyncio.get_running_loop().call_later(_SHARE_WRITE_S, self._unwritten.set)
        elif output.records:
            self._unwritten.set()
        else:
            self._release()

    async def _write(self) -> NoReturn:
        outbox, term = self._outbox, self._term
        while True:
            await self._unwritten.wait()
            self._unwritten.clear()
            while outbox.backlog:
                batch = outbox.next_batch()
                snapshot = self._state.snapshot() if term.wants_snapshot and not outbox.backlog else None
                await term.append(batch)
                if snapshot:
                    term.start_snapshot(snapshot)
                outbox.committed()
                self._release()
            if term.wants_snapshot and not outbox.backlog:
                term.start_snapshot(self._state.snapshot())

    def _release(self) -> None:
        for output in self._outbox.release():
            self._send_down(output.downs)
            for token, answer in output.replies:
                if not isinstance(token, asyncio.Future):
                    self._send_answer(str(token), answer)
                elif not token.cancelled():
                    token.set_result(answer)
            self._watchers.notify(output.changed_jobs)
            if self._state.notices and output.changed_jobs:
                self._notifier.wake()
            if output.bids:
                self._bids.add(output.bids)
                for event in output.bids:
                    log_bid(event)
            for note in output.notes:
                getattr(log, note.level)(note.event, **note.fields)
            for call in output.provider_calls:
                self._tasks.start_soon(self._ask_provider, call)
            if self._metrics:
                self._metrics.observe(output)
            if output.forgotten_jobs:
                self._forgotten.put_nowait(output.forgotten_jobs)

    async def _ask_provider(self, call: ProviderCall) -> None:
        self._stepper.put(await self._driver.answer(call))

    def _send_answer(self, subject: str, answer: object) -> None:
        for data in self._api_server.parts(answer):
            self._control.send(subject, data)

    def _send_down(self, downs: list[tuple[str, Down]]) -> None:
        for node, down in downs:
            for data in encode_in_parts(down):
                self._control.send(self._subjects.down(node), data)

    def _announce(self) -> None:
        self._control.send(self._subjects.leader_announcement, encode(self._term.leader))

    async def _echo(self) -> NoReturn:
        while True:
            await next_tick(self._machine.registry.echo_s)
            self._control.send(self._echo_subject, b"")
            if self._term.wants_snapshot:
                self._unwritten.set()

    async def _forget_output(self) -> NoReturn:
        while True:
            jobs = await self._forgotten.get()
            # After a failure, retention finds what is left.
            with contextlib.suppress(ClusterError):
                await self._logs.store.forget([subject_id(job) for job in jobs])
            with contextlib.suppress(ClusterError):
                await self._logs.series.forget(jobs)
            # What an outage leaves behind is the first to go when room is needed.
            with contextlib.suppress(ClusterError):
                await self._transfers.retention.forget(jobs)

    def _on_echo(self, _: Msg) -> None:
        self._stepper.put(Echo())

    def _on_up(self, message: Msg) -> None:
        if up := decoded(message, _decode_up):
            self._stepper.put(FromNode(sender_of(message.subject), up))

    def _on_request(self, admin: bool, message: Msg) -> None:
        client = sender_of(message.subject)
        if not replies_to(message, self._subjects.client_inbox(client)):
            return
        if refusal := self._term.refusal:
            # Every other answer waits for the journal.
            self._send_answer(message.reply, ClusterError(self._space.explain(refusal), "unavailable"))
        elif error := self._api_server.receive(client, admin, message.reply, message.data, self._tasks):
            drop(message, error)
