"""The client's calls that reach into a running task."""

import math
import os
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from bidwire.client.arguments import task_index, whole_number
from bidwire.client.forwarding import AsyncForward
from bidwire.client.job_handle import JobRef, name_of
from bidwire.client.job_queries import JobQueries
from bidwire.client.streams import AsyncStream
from bidwire.jobfile.terminals import callers_terminal
from bidwire_shared.errors import InputError
from bidwire_shared.model.job import MAX_TASKS
from bidwire_shared.protocol.streams import Command, Console, Copy, Port, Target

# A task that was submitted just now has this long to start.
START_S = 5.0
_MAX_PORT = 65535
_MAX_PATH = 4096


class StreamCalls(JobQueries):
    """A part of `AsyncClient`. Without `task`, a call means the job's one running task."""

    _streams: set[AsyncStream | AsyncForward]

    async def exec(
        self,
        job: JobRef,
        command: str | Sequence[str],
        *,
        task: int | None = None,
        rank: int = 0,
        stdin: bool = False,
        tty: bool = False,
    ) -> AsyncStream:
        """Start a command in the task's folder, environment and limits. A string runs through `sh -c`."""
        argv = ("/bin/sh", "-c", command) if isinstance(command, str) else tuple(command)
        if not argv:
            raise InputError("there is no command to run: give the program, and its arguments")
        for word in argv:
            _check_text("the command", word)
        target = Command(argv, bool(stdin), callers_terminal() if tty else None)
        return await self._stream(job, task, rank, target, START_S)

    async def attach(self, job: JobRef) -> AsyncStream:
        """The terminal of a job with `tty`, or the input of one with `stdin`. It waits for its start."""
        return await self._stream(job, None, 0, Console(), math.inf)

    async def connect(self, job: JobRef, port: int, *, task: int | None = None, rank: int = 0) -> AsyncStream:
        """One connection to a TCP port on the task's loopback."""
        return await self._stream(job, task, rank, _port(port), START_S)

    async def forward(
        self,
        job: JobRef,
        remote: int,
        local: int = 0,
        *,
        task: int | None = None,
        rank: int = 0,
        on_error: Callable[[str], None] | None = None,
    ) -> AsyncForward:
        """Once the task runs, serve its port `remote` on this machine's loopback. `local` 0 is any free port.

        `on_error` is told why a connection failed. Without it, that is a warning.
        """
        local = whole_number("the local port", local, 0, _MAX_PORT)
        forward = AsyncForward(local, on_error or warnings.warn, self._streams.discard)
        self._streams.add(forward)
        try:
            async with await self._route(job, task, rank, _port(remote), math.inf) as trial:
                route = trial.route
            connect = partial(self.connect, route.job, remote, task=route.task, rank=rank)
            await forward._serve(route, connect, partial(self.wait, route.job, tasks=route.task))
        except BaseException:
            await forward.close()
            raise
        return forward

    async def cp(
        self,
        job: JobRef,
        path: str,
        dest: str | os.PathLike[str] = ".",
        *,
        task: int | None = None,
        rank: int = 0,
    ) -> Path:
        """Copy a file or folder that the running task can read to `dest` or into it, and give its path."""
        return await self._copy(job, path, Path(dest), task, rank, warnings.warn)

    async def _copy(
        self, job: JobRef, path: str, dest: Path, task: int | None, rank: int, warn: Callable[[str], None]
    ) -> Path:
        from bidwire.client.copying import place_for, receive_copy

        _check_text("the path", path)
        if not 0 < len(path) <= _MAX_PATH:
            raise InputError(f"give a path of 1 to {_MAX_PATH} characters: . is the task's whole folder")
        place = place_for(path, dest)
        async with await self._stream(job, task, rank, Copy(path), START_S) as stream:
            await receive_copy(stream, path, place, warn)
        return place

    async def _stream(
        self, job: JobRef, task: int | None, rank: int, target: Target, wait_s: float
    ) -> AsyncStream:
        stream = await self._route(job, task, rank, target, wait_s)
        try:
            await stream._begin()
        except BaseException:
            await stream.close()
            raise
        return stream

    async def _route(
        self, job: JobRef, task: int | None, rank: int, target: Target, wait_s: float
    ) -> AsyncStream:
        task, rank = (
            None if task is None else task_index(task),
            whole_number("a rank", rank, 0, MAX_TASKS - 1),
        )
        stream = AsyncStream(self._channel, self._streams.discard)
        await stream._open(name_of(job), task, rank, target, wait_s)
        self._streams.add(stream)
        return stream


def _port(number: int) -> Port:
    return Port(whole_number("the task's port", number, 1, _MAX_PORT))


def _check_text(what: str, text: str) -> None:
    if not isinstance(text, str) or "\0" in text or text.encode(errors="replace").decode() != text:
        raise InputError(f"{what} must be text in UTF-8 with no NUL, and {ascii(text)[:100]} is not")
