"""Joins a stream to this process's standard input and output."""

import asyncio
import contextlib
import math
import os
import select
import signal
import stat
import time
from collections.abc import Awaitable, Callable
from typing import NoReturn

import click

from bidwire.cli.display.output import say
from bidwire.cli.display.raw_terminal import Modes, raw_terminal
from bidwire.cli.interruption import Left
from bidwire.client.async_client import AsyncJob
from bidwire.client.streams import OUTAGES, AsyncStream
from bidwire.jobfile.terminals import callers_terminal
from bidwire_shared.errors import BidwireError, ClusterError
from bidwire_shared.protocol.streams import CHUNK_BYTES, STREAM_LOST, TASK_ENDED, Console
from bidwire_shared.runtime.descriptors import readable, waiting_bytes

# Ctrl-\, which leaves `run` too. A program such as vim may have the terminal report it in another way.
_LEAVING_KEYS = (b"\x1c", b"\x1b[27;5;92~", b"\x1b[92;5u")
_ATTACH_AGAIN_S = 30.0
_PAUSE_S = 0.25

task_flag = click.option(
    "--task", type=int, metavar="N", help="Which task. Default: the job's one running task."
)
rank_flag = click.option(
    "--rank", type=int, default=0, metavar="R", help="Which node of a task across nodes."
)


async def join(stream: AsyncStream, with_input: bool = True) -> None:
    """Until no more comes."""
    await _with_input(_print(stream, Modes(), follow=False), _send_input(stream) if with_input else None)


async def join_terminal(stream: AsyncStream, ends_input: bool = True) -> None:
    """Raises `Left`. Without `ends_input`, the end of a piped input is not passed on as Ctrl-D."""
    loop, resized = asyncio.get_running_loop(), asyncio.Event()

    async def send_sizes() -> NoReturn:
        while True:
            await resized.wait()
            resized.clear()
            size = callers_terminal()
            with contextlib.suppress(ClusterError):
                await stream.resize(size.columns, size.rows)

    sizing = asyncio.create_task(send_sizes())
    loop.add_signal_handler(signal.SIGWINCH, resized.set)
    try:
        with raw_terminal() as modes:
            keys = _send_keys(stream) if os.isatty(0) else _send_input(stream, ends_input)
            await _with_input(_print(stream, modes, follow=True), keys)
    finally:
        sizing.cancel()
        loop.remove_signal_handler(signal.SIGWINCH)


async def use_terminal(job: AsyncJob, on_attached: Callable[[], Awaitable[None]], ends_input: bool) -> bool:
    """Stay on the job's terminal until its task ends. False if that was before we came."""
    seen, deadline = None, -math.inf
    while True:
        size = callers_terminal() if any(map(os.isatty, range(3))) else None
        try:
            stream = await job.client._stream(job, None, 0, Console(size, seen), math.inf)
        except ClusterError as error:
            if error.code == TASK_ENDED:
                return seen is not None
            if error.code not in (STREAM_LOST, "node_silent", *OUTAGES) or time.monotonic() > deadline:
                raise _with_way_back(error, job) from None
            await asyncio.sleep(_PAUSE_S)
            continue
        async with stream:
            await on_attached()
            if stream.offset > (seen or 0) and (ends_input or seen is not None):
                say(f"some earlier output is only in `bidwire logs {job.id}`")
            try:
                await join_terminal(stream, ends_input)
                return True
            except ClusterError as error:
                if error.code != STREAM_LOST:
                    raise _with_way_back(error, job) from None
                say(f"{error} (attaching again)")
        seen, deadline = stream.offset, time.monotonic() + _ATTACH_AGAIN_S


def _with_way_back(error: ClusterError, job: AsyncJob) -> ClusterError:
    if error.code in (TASK_ENDED, "node_lost"):
        return error
    return ClusterError(f"{error}. While the task runs, `bidwire attach {job.id}` returns to it", error.code)


async def give_input(job: AsyncJob) -> None:
    """All of this standard input, or as much as the job's task reads."""
    try:
        async with await job.attach() as stream:
            await join(stream)
    except OSError as error:
        raise ClusterError(f"cannot read standard input: {error.strerror}", "system") from None
    except ClusterError as error:
        if error.code != TASK_ENDED:
            raise ClusterError(f"cannot pass the whole input to job {job.id}: {error}", error.code) from None


async def warn_of_unread_input() -> None:
    """Once there is data on standard input, of which it takes none."""
    mode = os.fstat(0).st_mode
    if stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode):
        await _input_is_ready()
    elif not stat.S_ISREG(mode):
        return
    with contextlib.suppress(OSError):
        if waiting_bytes(0):
            say("there is data on standard input, which the task does not get: pass it on with -i")


async def _with_input(printing: Awaitable[None], sending: Awaitable[None] | None) -> None:
    """Until the printing is done, or either fails."""

    async def send() -> None:
        # If the stream has broken, the printing says so after the last of the output.
        with contextlib.suppress(BidwireError):
            if sending:
                await sending
        await asyncio.Future()

    tasks = [asyncio.ensure_future(printing), asyncio.create_task(send())]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    for task in done:
        task.result()


async def _print(stream: AsyncStream, modes: Modes, follow: bool) -> None:
    # It brings anyio, which a plain `run` starts without.
    from bidwire_shared.runtime.threads import in_thread

    while piece := await stream.read():
        if follow:
            modes.note(piece.data)
        # On a thread, so that a stalled reader such as `less` does not silence this end.
        await in_thread(_write, 1 if piece.stream == "stdout" else 2, piece.data)


def _write(fd: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(fd, rest) :]
        except BlockingIOError:  # Another program has made it so.
            select.select([], [fd], [])


async def _send_input(stream: AsyncStream, with_end: bool = True) -> None:
    while data := await _read_input():
        await stream.write(data)
    if with_end:
        await stream.write_eof()


async def _send_keys(stream: AsyncStream) -> None:
    """The keys are read on while the task takes none, so that there is always a way out."""
    typed: asyncio.Queue[bytes] = asyncio.Queue()

    async def read() -> NoReturn:
        with contextlib.suppress(OSError):
            while (keys := await _read_input()) and not any(key in keys for key in _LEAVING_KEYS):
                typed.put_nowait(keys)
        raise Left

    async def send() -> NoReturn:
        while True:
            await stream.write(await typed.get())

    await _with_input(read(), send())


async def _read_input() -> bytes:
    """Standard input is shared with other programs, so it stays as it is, and is read only when ready."""
    while True:
        await _input_is_ready()
        with contextlib.suppress(BlockingIOError):
            return os.read(0, CHUNK_BYTES)


async def _input_is_ready() -> None:
    try:
        await readable(0)
    except OSError:  # A file is always ready, and cannot be watched.
        await asyncio.sleep(0)
