"""Joins a stream to a task's own terminal or input, or to a further command in the task."""

import asyncio
import contextlib
import termios
from pathlib import Path

import anyio

from bidwire_node.keeper.call_link import KeeperCall, call_keeper
from bidwire_node.keeper.processes.stdio import resize
from bidwire_node.keeper.streams.calls import Accepted, Attach, Exec, Finished, InputEnded
from bidwire_node.streams.output import send_output
from bidwire_shared.protocol.streams import (
    CHUNK_BYTES,
    Command,
    Console,
    Copy,
    Data,
    End,
    Eof,
    Opened,
    Resize,
    Ticket,
)
from bidwire_shared.runtime.descriptors import write
from bidwire_shared.transport.stream_link import StreamLink
from bidwire_shared.wire import clip

# Less is then on its way, so Ctrl-C shows sooner.
_TERMINAL_CHUNK_BYTES = 8 * 1024
_EOF_AGAIN_S = 0.25
# It runs as the task does, so it has just the task's rights. A pipe or a device might never end.
_COPY = """PATH=$PATH:/usr/bin:/bin; export LC_ALL=C COPYFILE_DISABLE=1
if [ -d "$0" ]; then cd "$0" && printf d && exec tar -cf - .
elif [ -f "$0" ]; then printf f%-10.10s "$(ls -lLd "$0" 2>/dev/null)" && exec cat "$0"
elif [ -e "$0" ]; then echo "it is neither a file nor a folder" >&2
else echo "there is no such file or folder, or it is hidden from the task" >&2; fi
exit 2"""


async def serve_process(
    link: StreamLink, state_dir: Path, ticket: Ticket, target: Command | Copy | Console
) -> End:
    async with call_keeper(state_dir, _call_for(ticket, target)) as call:
        if isinstance(answer := await call.answer(), Accepted):
            await link.send(Opened(answer.offset))
            answer = await _pump(link, call, answer.is_terminal)
    message = f"{ticket.task} {answer.message}" if answer.code else answer.message
    return End(answer.exit_code, answer.code, clip(message))


def _call_for(ticket: Ticket, target: Command | Copy | Console) -> Exec | Attach:
    if isinstance(target, Console):
        return Attach(ticket.seq, target.terminal, target.seen)
    if isinstance(target, Copy):
        path = target.path if target.path.startswith("/") else f"./{target.path}"
        return Exec(ticket.seq, ("/bin/sh", "-c", _COPY, path), with_secrets=False)
    return Exec(ticket.seq, target.argv, target.stdin, target.terminal, ticket.by_owner)


async def _pump(link: StreamLink, call: KeeperCall, is_terminal: bool) -> Finished:
    over: asyncio.Future[Finished] = asyncio.Future()
    size = _TERMINAL_CHUNK_BYTES if is_terminal else CHUNK_BYTES

    async def feed() -> None:
        await _feed(link, call.fds.get(0), is_terminal)
        if not is_terminal:
            call.send(InputEnded())
        if 0 in call.fds:
            call.close_stream(0)

    async with anyio.create_task_group() as inputs:
        inputs.start_soon(feed)
        async with anyio.create_task_group() as outputs:
            for number in call.fds.keys() & {1, 2}:
                outputs.start_soon(send_output, link, call.fds[number], over, number == 2, size)
            finished = await call.answer()
            assert isinstance(finished, Finished)
            over.set_result(finished)
        inputs.cancel_scope.cancel()
    return over.result()


async def _feed(link: StreamLink, fd: int | None, is_terminal: bool) -> None:
    """Until the input ends, or the process will take no more of it."""
    with contextlib.suppress(OSError, termios.error):
        while not isinstance(item := await link.receive(), Eof):
            if fd is not None and isinstance(item, Data):
                await write(fd, item.data)
            elif fd is not None and isinstance(item, Resize):
                resize(fd, item.terminal)
        # A terminal's end of input is a key, which is lost if the program changes modes before it reads it.
        while is_terminal and fd is not None:
            await write(fd, termios.tcgetattr(fd)[6][termios.VEOF])
            await anyio.sleep(_EOF_AGAIN_S)
