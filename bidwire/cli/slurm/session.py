"""What the commands share: their client, their output, and the meaning of `--user`."""

import asyncio
import contextlib
import re
import sys
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

from bidwire.client.async_client import AsyncClient
from bidwire.slurm.runtime.arguments import Option
from bidwire_shared.protocol.subjects import subject_id
from bidwire_shared.runtime.host_id import user_name
from bidwire_shared.text import printable

Result = TypeVar("Result")
# Slurm's own commands wait for their controller too, and its tools give up on a job at the first error.
_PATIENCE_S = 20.0


def with_client(work: Callable[[AsyncClient], Awaitable[Result]]) -> Result:
    async def session() -> Result:
        async with AsyncClient(patience_s=_PATIENCE_S) as client:
            return await work(client)

    return asyncio.run(session())


def show(lines: Iterable[str]) -> None:
    text = "".join(f"{line}\n" for line in lines)
    sys.stdout.buffer.write(text.encode(sys.stdout.encoding, "backslashreplace"))
    sys.stdout.buffer.flush()


def tell(command: str, text: str) -> None:
    with contextlib.suppress(OSError):
        print(f"{command}: {printable(text)}", file=sys.stderr)


def listed(options: Iterable[Option], *names: str) -> list[str]:
    """The values of an option that takes a list, and may be repeated."""
    return [item for option in options if option.name in names for item in items_in(option.value)]


def items_in(text: str) -> list[str]:
    """Commas part them, except in brackets, as in an array's `ID_[1,3]`."""
    return re.findall(r"(?:\[[^\]]*\]|[^,])+", text)


def owners(client: AsyncClient, users: Iterable[str]) -> set[str]:
    """`$USER` is the caller, whatever name they were invited under."""
    return {client.identity if user == user_name() else subject_id(user) for user in users}
