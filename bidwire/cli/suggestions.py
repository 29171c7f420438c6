"""What the shell's Tab key offers for an argument: files, or names from the cluster if it answers quickly."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from functools import partial

import click
from click.shell_completion import CompletionItem

from bidwire.cli.session import with_client
from bidwire.client.async_client import AsyncClient
from bidwire_shared.errors import BidwireError

Names = Callable[[AsyncClient, str], Awaitable[list[str]]]

_TIMEOUT_S = 2.0
_NEWEST_JOBS = 200
# A shell pastes a suggestion into the command line as it is, and others choose some of these names.
_PLAIN_WORD = re.compile(r"\w[\w.+-]*")


async def _jobs(client: AsyncClient, typed: str) -> list[str]:
    """The caller's job names. Ids follow once something is typed, or for a job without a name."""
    jobs = await client.jobs(limit=_NEWEST_JOBS)
    own = [job.name or job.id for job in jobs if job.owner == client.identity]
    return own + [job.id for job in jobs if typed]


async def _nodes(client: AsyncClient, _: str) -> list[str]:
    return [node.name for node in await client.nodes()]


async def _pools(client: AsyncClient, _: str) -> list[str]:
    return [pool.name for pool in await client.pools()]


def _from_cluster(names: Names, ctx: click.Context, typed: str) -> list[CompletionItem]:
    try:
        found = with_client(ctx.params, lambda client: asyncio.wait_for(names(client, typed), _TIMEOUT_S))
    except (BidwireError, OSError):  # A timeout is an OSError too.
        return []
    return [
        CompletionItem(name)
        for name in dict.fromkeys(found)
        if name.startswith(typed) and _PLAIN_WORD.fullmatch(name)
    ]


def _files(_: click.Context, typed: str) -> list[CompletionItem]:
    return [CompletionItem(typed, type="file")]


_BY_WORD: dict[str, Callable[[click.Context, str], list[CompletionItem]]] = {
    "JOB": partial(_from_cluster, _jobs),
    "NODE": partial(_from_cluster, _nodes),
    "POOL": partial(_from_cluster, _pools),
    **dict.fromkeys(("FILE", "DIR", "PATH", "COMMAND"), _files),
}


def add_suggestions(command: click.Command) -> None:
    """The word that stands for an argument in the help decides, so that no command has to say more."""
    for parameter in command.params:
        word = re.search("[A-Z]+", parameter.metavar or parameter.human_readable_name)
        if word and word[0] in _BY_WORD:
            parameter.shell_complete = _BY_WORD[word[0]]  # type: ignore[method-assign, assignment]
