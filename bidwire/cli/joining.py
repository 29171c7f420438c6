"""How `bidwire node` finds and joins its cluster, with or without --join."""

import os
import sys
from collections.abc import Mapping
from typing import Any, NoReturn

import anyio
import click

from bidwire.home import tokens
from bidwire.home.discovery import given_credentials, keep_token, token_path
from bidwire.home.folder import home
from bidwire.home.tokens import Token
from bidwire.local.access.daemon_address import node_address, node_cluster
from bidwire_node.settings import NodeSettings, node_settings
from bidwire_shared.errors import InputError
from bidwire_shared.transport.address import Address
from bidwire_shared.transport.connection import try_entering

_VARIABLE = "BIDWIRE_NODE_JOIN"

join_flag = click.option(
    "--join",
    metavar="TOKEN",
    envvar=_VARIABLE,
    help="Join with a token from `bidwire invite node`, a file that holds one, or - for stdin. It is kept.",
)


def join_as_node(
    join: str | None,
    token: Token | None,
    url: str | None,
    credentials: str | None,
    prefix: str | None,
    flags: Mapping[str, Any],
) -> tuple[Address, NodeSettings]:
    """`token` is what `join` gave. As a word of the command line, it makes this process start again."""
    if join and credentials:
        raise InputError("--join and --credentials both say who this node is: keep one")
    given = token.address() if token else given_credentials(credentials)
    # A bid hook or a container engine would inherit them.
    for variable in (_VARIABLE, tokens.VARIABLE):
        os.environ.pop(variable, None)
    name = flags.get("name")
    address = node_cluster(url, given, prefix, name and name.strip())
    if name is None and address.credentials.role == "node":
        name = address.name
    settings = node_settings(home() / "nodes", **{**flags, "name": name})
    address = node_address(address, settings.name, may_admit=given is None)
    if join and token:
        anyio.run(try_entering, address)
        keep_token(token := token.at(address.url))
        if tokens.is_token(join) and any(word.endswith(join) for word in sys.orig_argv):
            _start_again_without(join, token)
    return address, settings


def _start_again_without(secret: str, token: Token) -> NoReturn:
    """Every user of the machine can read a process's arguments, for as long as it runs."""
    path = str(token_path(token))
    os.execv(sys.executable, [sys.executable, *(word.replace(secret, path) for word in sys.orig_argv[1:])])
