"""`python -m bidwire.cli.trial NAME` does what a node does before it starts. An empty NAME is `up`."""

import importlib
import sys
from typing import Any

import anyio
import click

from bidwire.cli.commands.node import node
from bidwire.cli.commands.up import up
from bidwire.cli.flags.node import node_parameters
from bidwire.cli.flags.remembered import MergedFlags
from bidwire.home.discovery import given_credentials
from bidwire.home.folder import home, up_folder
from bidwire.local.access.credential_issuer import LocalIssuer
from bidwire.local.access.daemon_address import node_address, node_cluster
from bidwire.local.nats import listening, nats_server
from bidwire.local.nats.programs import lasting_server
from bidwire.up.daemons import UP
from bidwire.up.last_flags import NO_FLAGS, LastFlags, last_up_flags, node_path, read_flags
from bidwire_node.settings import node_settings
from bidwire_requester.server.config_file import load_config
from bidwire_shared.errors import BidwireError
from bidwire_shared.transport.address import is_loopback
from bidwire_shared.transport.connection import try_entering

_NODE = ("bidwire_node.keeper.__main__", "uvloop")
_HEAD = ("bidwire.up.start", "bidwire.cli.commands.requester", "bidwire_requester.server.service")


def try_up() -> None:
    for module in (*_HEAD, *_NODE):
        importlib.import_module(module)
    given = _parameters(up, last_up_flags())
    load_config(given["config"])
    if not given["no_node"]:
        node_settings(home() / "nodes", **node_parameters(given))
    ip = nats_server.HOST if given["listen"] is None else listening.resolve(given["listen"])
    lasting_server(on_network=not is_loopback(ip))
    LocalIssuer(up_folder()).stored_access_list()


def try_node(name: str) -> None:
    """A node that cannot enter its cluster exits, where the one that runs would wait."""
    for module in _NODE:
        importlib.import_module(module)
    given = _parameters(node, read_flags(node_path(name)) or NO_FLAGS)
    node_settings(home() / "nodes", **node_parameters(given))
    identity = given_credentials(given["credentials"])
    address = node_cluster(given["url"], identity, given["prefix"], name)
    if UP.process() or not LocalIssuer(up_folder()).is_at(address.url):
        anyio.run(try_entering, node_address(address, name, may_admit=identity is None))


def _parameters(command: click.Command, last: LastFlags) -> dict[str, Any]:
    return MergedFlags(command.make_context(command.name, []), last).parameters


if __name__ == "__main__":
    try:
        try_node(sys.argv[1]) if sys.argv[1] else try_up()
    except (BidwireError, click.ClickException) as error:
        sys.exit(f"bidwire: error: {error.message}")
