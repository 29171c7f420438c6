"""Runs blocking work in a thread that a cancellation, anyio's or asyncio's, can stop."""

import asyncio
import contextlib
import os
import queue
import threading
import time
from collections.abc import Callable
from typing import TypeVar, TypeVarTuple

import anyio

_T = TypeVar("_T")
_Args = TypeVarTuple("_Args")

# Work that has not reached a checkpoint by then hangs on a disk or a server, and is left behind.
_STOP_S = 3.0
# Starting a thread costs more than most work takes, so some stay for more.
_MAX_IDLE = 8
# For how long `briefly` holds up the event loop.
_BRIEF_S = 0.002
_current = threading.local()
_idle: list[queue.SimpleQueue[Callable[[], Callable[[], None]]]] = []
os.register_at_fork(after_in_child=_idle.clear)


class _Stopped(BaseException):
    pass


def checkpoint() -> None:
    """Long work calls this between its steps. It raises once the caller of `in_thread` is cancelled."""
    if (must_stop := getattr(_current, "must_stop", None)) and must_stop():
        raise _Stopped


async def briefly(work: Callable[[*_Args], _T], *args: *_Args) -> _T:
    """As `in_thread`, for work that mostly costs less than a thread does, and that cannot hang.

    It is tried on the event loop first. If that takes long it starts afresh, so it must be safe to repeat.
    """
    until = time.monotonic() + _BRIEF_S
    _current.must_stop = lambda: time.monotonic() > until
    try:
        with contextlib.suppress(_Stopped):
            return work(*args)
    finally:
        _current.must_stop = None
    return await in_thread(work, *args)


def _serve(inbox: queue.SimpleQueue[Callable[[], Callable[[], None]]]) -> None:
    """Each piece of work gives what tells its caller, whose next piece then finds this thread idle."""
    stays = True
    while stays:
        tell = inbox.get()()
        if stays := len(_idle) < _MAX_IDLE:
            _idle.append(inbox)
        tell()


async def in_thread(work: Callable[[*_Args], _T], *args: *_Args) -> _T:
    """When cancelled, it waits for the work to stop, so that the caller can clear up after it."""
    loop, stop, ended = asyncio.get_running_loop(), threading.Event(), asyncio.Event()
    results: list[_T] = []
    errors: list[BaseException] = []

    def tell() -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(ended.set)

    def run() -> Callable[[], None]:
        _current.must_stop = stop.is_set
        try:
            results.append(work(*args))
        except BaseException as error:
            errors.append(error)
        return tell

    try:
        inbox = _idle.pop()
    except IndexError:
        # Not one of the library's pools, whose threads the interpreter would wait for at exit.
        threading.Thread(target=_serve, args=(inbox := queue.SimpleQueue(),), daemon=True).start()
    inbox.put(run)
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
