"""An executor's threads and its connection. They last until its calls are done, even if it is dropped."""

import asyncio
import contextlib
import logging
import os
import sys
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any

from bidwire.client.async_client import AsyncClient, Cluster
from bidwire.client.sync_client import Client
from bidwire.executor.backlog import Backlog, Call, cancel
from bidwire.executor.delivery import Delivery
from bidwire.executor.errors import BrokenExecutorError
from bidwire.executor.pickling import Pickled, Pickling
from bidwire.executor.pool import Pool
from bidwire.executor.remote.calls import MAX_PICKLE_BYTES, too_large
from bidwire.executor.worker_job import opening, worker_job
from bidwire.home.discovery import find_cluster
from bidwire.local.temporary.context_manager import TemporaryCluster
from bidwire_shared.errors import ClusterError, InputError
from bidwire_shared.transport.address import Address

_log = logging.getLogger("bidwire")
_running: set["Session"] = set()


class Session:
    """It has a connection of its own, so the caller's client may be of either kind, and may close first."""

    def __init__(
        self,
        client: Client | AsyncClient | Cluster | None,
        max_workers: int,
        initializer: Callable[..., object] | None,
        initargs: tuple[Any, ...],
        fields: Mapping[str, object],
    ) -> None:
        job = worker_job(fields)
        self._address, self._options = _way_in(client)
        self.pickling = Pickling(initializer, initargs)
        if (size := len(self.pickling.initializer)) > MAX_PICKLE_BYTES:
            raise InputError(too_large("the initializer and its arguments take", size))
        self._engine, self._pid = job.spec.engine, os.getpid()
        self._backlog, self._delivery = Backlog(), Delivery()
        self._pool = Pool(job, max_workers, opening(self.pickling), self._backlog, self._delivery)
        self._function, self._is_woken = b"", False
        self._loop = asyncio.new_event_loop()
        self._started: Future[None] = Future()
        self._serving = self._loop.create_task(self._serve())
        # Not `Thread.join`, which after a Ctrl-C may take a live thread for ended.
        self._ended = threading.Event()
        _running.add(self)
        threading.Thread(target=self._run, name="bidwire-executor", daemon=True).start()
        try:
            self._started.result()
        except BaseException:
            self.terminate()
            raise

    def submit(self, function: object, arguments: object) -> Future[Any]:
        """`function` may be a `Pickled` one."""
        if os.getpid() != self._pid:
            raise ClusterError(
                "an executor does not survive a fork: make a new one in this process", "closed"
            )
        self._backlog.check_open()
        future: Future[Any] = Future()
        try:
            code = function.data if isinstance(function, Pickled) else self.pickling.dumps(function)
            data = self.pickling.dumps(arguments)
            if (size := len(code) + len(data)) > MAX_PICKLE_BYTES:
                raise ValueError(too_large("the function and its arguments take", size))
        except Exception as error:
            future.set_exception(error)
            return future
        if code == (last := self._function):
            code, size = last, len(data)
        self._function = code
        self._backlog.add(Call(future, code, data, size))
        if not self._is_woken:
            self._is_woken = True
            self._wake()
        return future

    def close(self, cancelling: bool = False) -> None:
        if os.getpid() == self._pid:
            cancel(self._backlog.close(cancelling))
            self._wake()

    def close_soon(self) -> None:
        """For the garbage collector, which may run in a thread that holds the backlog's lock."""
        with contextlib.suppress(RuntimeError):
            if os.getpid() == self._pid:
                self._loop.call_soon_threadsafe(self.close)

    def terminate(self) -> None:
        if os.getpid() == self._pid:
            self.close(cancelling=True)
            why = BrokenExecutorError("the executor's workers were terminated", "terminated")
            with contextlib.suppress(RuntimeError):
                self._loop.call_soon_threadsafe(self._break, why)

    def join(self) -> None:
        """A callback cannot wait for itself. Ctrl-C ends the workers."""
        if os.getpid() == self._pid and threading.current_thread() is not self._delivery.thread:
            try:
                self._ended.wait()
            except KeyboardInterrupt:
                self.terminate()
                self._ended.wait()
                raise

    def _wake(self) -> None:
        with contextlib.suppress(RuntimeError):  # It has ended.
            self._loop.call_soon_threadsafe(self._woken)

    def _woken(self) -> None:
        self._is_woken = False
        self._pool.wake()

    def _break(self, why: BrokenExecutorError) -> None:
        self._delivery.fail(self._backlog.abandon(why), why)
        self._pool.wake()
        if not self._started.done():  # It may be in the middle of a long upload.
            self._serving.cancel()

    def _run(self) -> None:
        self._delivery.thread.start()
        try:
            with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                runner.get_loop().run_until_complete(self._serving)
        except BaseException as error:
            if not self._started.done():
                self._started.set_exception(error)
            why = BrokenExecutorError(f"the executor has failed: {error!r}", "system")
            why.__cause__ = error
            self._break(why)
        finally:
            self._delivery.close()
            self._delivery.thread.join()
            _running.discard(self)
            self._ended.set()

    async def _serve(self) -> None:
        async with contextlib.AsyncExitStack() as stack:
            if not (address := self._address):
                _log.warning(
                    "bidwire: no cluster is known, so starting a temporary cluster on this machine"
                    " (`bidwire up` starts a lasting one)"
                )
                cluster = TemporaryCluster({"engines": [self._engine]})
                address = (await stack.enter_async_context(cluster)).address
            client = await stack.enter_async_context(AsyncClient(address, **self._options))
            await self._pool.run(client, not self._address, lambda: self._started.set_result(None))


def _way_in(client: object) -> tuple[Address | None, dict[str, Any]]:
    """The cluster's address, if one is known, and the options of a client for it."""
    if isinstance(client, Client):
        client = client._twin
    if isinstance(client, AsyncClient):
        channel = client._channel
        options = {"patience_s": channel.patience_s, "on_outage": channel._on_outage}
        return channel.address, options | {"on_transfer": client._on_transfer}
    address = find_cluster() if client is None else getattr(client, "address", None)
    if client is not None and not isinstance(address, Address):
        raise InputError(
            f"an executor's first argument is a Client or a TemporaryCluster, not {client!r}:"
            " give the others by name, as in max_workers=4"
        )
    return address, {"on_outage": lambda text: _log.warning("bidwire: %s", text)}


def _at_exit() -> None:
    """As with the standard library's pools, a program waits for its calls. Not one that Ctrl-C has ended."""
    interrupted = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt) and not hasattr(sys, "ps1")
    for session in (sessions := list(_running)):
        session.terminate() if interrupted else session.close()
    for session in sessions:
        session.join()


# With `atexit` it would run after the standard library has shut the thread pools that asyncio needs.
# These run last in, first out, and so that module has to come first.
__import__("concurrent.futures.thread")
threading._register_atexit(_at_exit)  # type: ignore[attr-defined]
