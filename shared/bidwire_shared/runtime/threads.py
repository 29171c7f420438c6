"""Runs blocking work in a thread that a cancellation, anyio's or asyncio's, can stop."""

import asyncio
import contextlib
import threading
from collections.abc import Callable
from typing import TypeVar, TypeVarTuple

import anyio

_T = TypeVar("_T")
_Args = TypeVarTuple("_Args")

# Work that has not reached a checkpoint by then hangs on a disk or a server, and is left behind.
_STOP_S = 3.0
_current = threading.local()


class _Stopped(BaseException):
    pass


def checkpoint() -> None:
    """Long work calls this between its steps. It raises once the caller of `in_thread` is cancelled."""
    if (stop := getattr(_current, "stop", None)) and stop.is_set():
        raise _Stopped


async def in_thread(work: Callable[[*_Args], _T], *args: *_Args) -> _T:
    """When cancelled, it waits for the work to stop, so that the caller can clear up after it."""
    loop, stop, ended = asyncio.get_running_loop(), threading.Event(), asyncio.Event()
    results: list[_T] = []
    errors: list[BaseException] = []

    def run() -> None:
        _current.stop = stop
        try:
            results.append(work(*args))
        except BaseException as error:
            errors.append(error)
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(ended.set)

    # Not a pool's thread, which the interpreter would wait for at exit.
    threading.Thread(target=run, daemon=True).start()
    try:
        await ended.wait()
    except BaseException:
        stop.set()
        with anyio.move_on_after(_STOP_S, shield=True):
            await ended.wait()
        raise
    if errors:
        raise errors.pop()
    return results.pop()
