"""The keeper's loop: one agent on a unix socket, signals, the tasks' pipes and timers."""

import contextlib
import os
import selectors
import signal
import socket
import sys
import time
from collections.abc import Callable

import msgspec

from bidwire_node.keeper.layout import Layout
from bidwire_node.keeper.ledger import Ledger
from bidwire_node.keeper.protocol import Kill, LogGrew, Order, Probe, SetTimeout, Spawn, frame, take_frames
from bidwire_node.keeper.stream_calls import Calls
from bidwire_node.keeper.streams.caller import Caller
from bidwire_node.keeper.supervisor import Supervisor
from bidwire_shared.wire import MALFORMED

_decode_orders = msgspec.msgpack.Decoder(list[Order]).decode
_RECEIVE_BYTES = 1 << 16
# Selectors refuse a timeout of months, which a task's may be.
_LONGEST_SLEEP_S = 86_400.0


class Server:
    def __init__(self, layout: Layout, ledger: Ledger) -> None:
        self._layout = layout
        self._selector = selectors.DefaultSelector()
        self._supervisor = Supervisor(layout, ledger, self._selector)
        self._calls = Calls(self._supervisor)
        self._agent: socket.socket | None = None
        # An agent that has said its last. It waits for our end to close, to learn whether we stay.
        self._leaving: socket.socket | None = None
        self._inbox = bytearray()
        self._outbox = bytearray()
        self._backed_up = False
        self._stopping = False
        self._streams = self._listen(layout.streams, self._accept_stream)
        self._listener = self._listen(layout.socket, self._accept)
        self._signals = self._catch_signals()

    def _listen(self, path: str, accept: Callable[[], None]) -> socket.socket:
        listener = socket.socket(socket.AF_UNIX)
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)
        # By its relative name, since the whole path may be too long for a socket's address.
        with contextlib.chdir(self._layout.private):
            listener.bind(os.path.basename(path))
        listener.listen()
        listener.setblocking(False)
        self._selector.register(listener, selectors.EVENT_READ, accept)
        return listener

    def _catch_signals(self) -> int:
        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        # Handled, never ignored: tasks would inherit an ignored signal, but exec resets a handled one.
        ignored = [number for number in signal.valid_signals() if signal.getsignal(number) == signal.SIG_IGN]
        for number in *ignored, signal.SIGCHLD, signal.SIGHUP, signal.SIGINT:
            signal.signal(number, lambda *_: None)
        signal.signal(signal.SIGTERM, self._on_sigterm)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        self._selector.register(reader, selectors.EVENT_READ)
        return reader

    def _on_sigterm(self, *_: object) -> None:
        self._stopping = True

    def serve(self, first_agent: socket.socket | None) -> None:
        """Returns when there is neither an agent nor a running attempt, or SIGTERM has ended them all."""
        supervisor = self._supervisor
        if first_agent:
            self._attach(first_agent)
        while supervisor.running or (self._agent and not self._stopping) or supervisor.upkeep(last=True):
            if self._leaving and supervisor.running:
                self._leaving.close()
                self._leaving = None
            sleep_s = supervisor.wake_at - time.monotonic()
            self._poll(None if sleep_s == float("inf") else min(sleep_s, _LONGEST_SLEEP_S))
        # An agent that connected just now sees its connection close unanswered, and starts a new keeper.
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._layout.socket)

    def _poll(self, sleep_s: float | None) -> None:
        supervisor = self._supervisor
        signalled = False
        for key, _ in self._selector.select(sleep_s):
            if key.data:
                key.data()
            else:
                # A signal, or the exit of a task in a sandbox.
                signalled = True
                if key.fd == self._signals:
                    os.read(self._signals, 4096)
        # Reaping closes pipes, so it comes after every event that may name one.
        if signalled:
            # First, since a shutdown signals the tasks too, and those are lost rather than failed.
            if self._stopping:
                supervisor.kill_all()
            supervisor.reap()
        if (now := time.monotonic()) >= supervisor.wake_at:
            supervisor.tick(now)
        self._send()

    def _accept(self) -> None:
        try:
            connection, _ = self._listener.accept()
        except OSError:
            return
        while self._receive():
            pass
        if self._agent:
            self._detach()
        self._attach(connection)

    def _accept_stream(self) -> None:
        with contextlib.suppress(OSError):
            Caller(self._streams.accept()[0], self._selector, self._calls.take)

    def _attach(self, connection: socket.socket) -> None:
        if self._leaving:
            self._leaving.close()
        connection.setblocking(False)
        self._agent, self._leaving = connection, None
        self._selector.register(connection, selectors.EVENT_READ, self._receive)
        self._supervisor.notices.clear()
        self._outbox += frame(self._supervisor.inventory())
        self._send()

    def _detach(self) -> None:
        assert self._agent
        self._selector.unregister(self._agent)
        self._agent, self._leaving, self._backed_up = None, self._agent, False
        self._inbox.clear()
        self._outbox.clear()

    def _receive(self) -> bool:
        """Carry out the orders in one read. Returns whether there may be more."""
        if not self._agent:
            return False
        try:
            data = self._agent.recv(_RECEIVE_BYTES)
        except BlockingIOError:
            return False
        except OSError:
            data = b""
        self._inbox += data
        try:
            orders = [order for body in take_frames(self._inbox) for order in _decode_orders(body)]
        except MALFORMED as error:
            with contextlib.suppress(OSError):
                print(f"dropped an agent that sent a malformed order: {error}", file=sys.stderr)
            data, orders = b"", []
        for order in orders:
            if isinstance(order, Spawn):
                if not self._stopping:
                    self._supervisor.spawn(order)
            elif isinstance(order, Kill):
                self._supervisor.kill(order)
            elif isinstance(order, SetTimeout):
                self._supervisor.set_timeout(order)
            elif isinstance(order, Probe):
                self._supervisor.probe(order)
            else:
                self._supervisor.forget(order.seqs)
        if not data:
            self._detach()
        return bool(data)

    def _send(self) -> None:
        notices = self._supervisor.notices
        if not self._agent:
            notices.clear()
            return
        if notices and not self._backed_up:
            self._outbox += frame(notices)
            notices.clear()
        if not self._outbox:
            return
        try:
            del self._outbox[: self._agent.send(self._outbox)]
        except BlockingIOError:
            # While an agent is paused, only each attempt's newest sizes are worth keeping.
            newest = {notice.seq: notice for notice in notices if isinstance(notice, LogGrew)}
            notices[:] = [n for n in notices if not isinstance(n, LogGrew) or newest[n.seq] is n]
        except OSError:
            # The agent is gone, but its last orders may still be unread: reading detaches it.
            self._outbox.clear()
        if self._backed_up != bool(self._outbox):
            self._backed_up = not self._backed_up
            events = selectors.EVENT_READ | (selectors.EVENT_WRITE if self._backed_up else 0)
            self._selector.modify(self._agent, events, self._receive)
            self._send()
