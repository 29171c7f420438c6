"""Run a long-lived coroutine until it is told to stop."""

import asyncio
import faulthandler
import gc
import os
import signal
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress

import anyio

from bidwire_shared.errors import bare_errors

_LOOK_S = 5.0
_STUCK_LOOKS = 60
_STUCK_CODE = 125


def run_daemon(main: Callable[[], Awaitable[None]]) -> None:
    """Return when `main` does, or once SIGTERM or SIGINT has cancelled it and it has cleaned up."""
    gc.freeze()  # Spares every collection, and the exit, a walk through all that was imported.
    # A full collection stops a requester with a large queue for half a second, so keep them rare.
    gc.set_threshold(20_000, 10, 50)
    with bare_errors():
        anyio.run(_until_signalled, main, backend_options={"use_uvloop": True})


async def _until_signalled(main: Callable[[], Awaitable[None]]) -> None:
    # The receiver stays open while `main` cleans up, so a second signal cannot cut that short.
    with _exiting_if_stuck(), anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
        async with anyio.create_task_group() as tasks:

            async def stop_on_signal() -> None:
                await anext(signals)
                tasks.cancel_scope.cancel()

            tasks.start_soon(stop_on_signal)
            await main()
            tasks.cancel_scope.cancel()


@contextmanager
def _exiting_if_stuck() -> Iterator[None]:
    """Whatever runs a daemon restarts one that has exited, but cannot see that its loop has stopped."""
    loop, answered, ended = asyncio.get_running_loop(), threading.Event(), threading.Event()

    def watch() -> None:
        # Looks are counted, not time, so that a process which was suspended does not pass for stuck.
        missed = 0
        while not ended.wait(_LOOK_S):
            missed = 0 if answered.is_set() else missed + 1
            if missed >= _STUCK_LOOKS:
                faulthandler.dump_traceback()
                os._exit(_STUCK_CODE)
            answered.clear()
            with suppress(RuntimeError):  # The loop has just closed.
                loop.call_soon_threadsafe(answered.set)

    threading.Thread(target=watch, name="watchdog", daemon=True).start()
    try:
        yield
    finally:
        ended.set()
