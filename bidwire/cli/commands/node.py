"""`bidwire node`: runs a compute node in the foreground."""

import os
import sys
from functools import partial
from pathlib import Path
from typing import Any

import anyio
import click
from msgspec.structs import replace

from bidwire.cli.flags.cluster import cluster_flags
from bidwire.cli.flags.daemon import log_format_flag
from bidwire.cli.flags.node import NodeCommand, node_flags, node_parameters
from bidwire.cli.flags.remembered import MergedFlags, reset_flags
from bidwire.home import tokens
from bidwire.home.discovery import given_credentials, keep_token, token_path
from bidwire.home.folder import home
from bidwire.local.access.daemon_address import node_address, node_cluster
from bidwire.local.access.refused_node import run_while_admitted
from bidwire.up.last_flags import (
    NO_FLAGS,
    VERSION,
    LastFlags,
    node_path,
    read_flags,
    remembered_nodes,
    write_flags,
)
from bidwire.up.running_node import RunningNode
from bidwire_node.agent.daemon import run_agent
from bidwire_node.settings import NodeSettings, node_settings
from bidwire_shared.errors import ClusterError, InputError
from bidwire_shared.runtime.daemon import run_daemon
from bidwire_shared.runtime.daemon_log import configure_logging, log
from bidwire_shared.transport.address import Address
from bidwire_shared.transport.connection import try_entering

_JOIN_VARIABLE = "BIDWIRE_NODE_JOIN"
_CLUSTER_FLAGS = ("--url", "--credentials", "--prefix")


@click.command(cls=NodeCommand)
@click.option(
    "--join",
    metavar="TOKEN",
    envvar=_JOIN_VARIABLE,
    help="Join with a token from `bidwire invite node`, a file that holds one, or - for stdin. It is kept.",
)
@node_flags
@cluster_flags
@log_format_flag
@reset_flags
# Whatever started this node gives it all its flags, each time.
@click.option("--managed", is_flag=True, hidden=True)
def node(join: str | None, reset: bool, managed: bool, **typed: Any) -> None:
    """Run a node on this machine, in the foreground.

    Each flag that describes the node also has a variable: --max-job-cpu is BIDWIRE_NODE_MAX_JOB_CPU.
    SIGTERM stops the node's agent and leaves its tasks running.
    Flags are remembered for each name, and a plain `bidwire node` starts the same node again.

    \b
    Examples:
      bidwire node --join gpu-1.token --shared-path /projects
      bidwire node --name b --label zone=eu --cpu 8 --memory 32GiB
    """
    token = tokens.given_token(join) if join else None
    running = RunningNode(keeps_token=token is not None)
    if token:
        os.environ.pop("BIDWIRE_CREDENTIALS", None)  # The token takes their place, from now on too.
    identity = token.address() if token else given_credentials(typed["credentials"])
    managed = managed or Path(typed["state_dir"] or "").is_relative_to(home() / "launched")
    name = None if managed else _name(typed["name"], identity, reset)
    last = (read_flags(node_path(name)) if name and not reset else None) or NO_FLAGS
    if token or os.environ.get(tokens.VARIABLE):  # It says where its cluster is, which may be another.
        kept = {flag: values for flag, values in last.flags.items() if flag not in _CLUSTER_FLAGS}
        last = LastFlags(VERSION, kept, last.variables)
    merged = MergedFlags(click.get_current_context(), last)
    given = merged.parameters
    try:
        address, settings = _join(join, token, given)
    finally:
        merged.announce(as_json=given["log_format"] == "json")
    configure_logging(given["log_format"])

    def remember() -> None:
        try:
            write_flags(node_path(settings.name), merged.record({"--name": [settings.name]}))
            if name and name != settings.name:
                node_path(name).unlink(missing_ok=True)
        except (OSError, ClusterError) as error:
            log.warning("cannot store the flags: give them again next time", cause=str(error))
        running.serves(settings.name)

    # Only once the cluster has taken the node, so that a start that fails changes nothing.
    agent = partial(run_agent, settings=settings, ready=(lambda: None) if managed else remember)
    run_daemon(partial(run_while_admitted, agent, address, settings.state_dir))
    running.restart_if_requested()


def _name(asked: str | None, identity: Address | None, reset: bool) -> str | None:
    """The node whose flags apply."""
    if asked and asked.strip():
        return asked.strip()
    if identity and identity.credentials.role == "node" and identity.name:
        return identity.name
    names, host = remembered_nodes(), os.uname().nodename
    if host in names:
        return host
    if len(names) > 1 and not reset:
        raise InputError(
            f"this machine has run the nodes {', '.join(map(repr, names))}: choose one with --name"
        )
    return names[0] if len(names) == 1 else None


def _join(
    join: str | None, token: tokens.Token | None, flags: dict[str, Any]
) -> tuple[Address, NodeSettings]:
    """`token` is what `join` gave. As a word of the command line, it makes this process start again."""
    if join and flags["credentials"]:
        raise InputError("--join and --credentials both say who this node is: keep one")
    identity = token.address() if token else given_credentials(flags["credentials"])
    # A bid hook or a container engine would inherit them.
    for variable in (_JOIN_VARIABLE, tokens.VARIABLE):
        os.environ.pop(variable, None)
    name = flags["name"]
    address = node_cluster(flags["url"], identity, flags["prefix"], name and name.strip())
    if name is None and address.credentials.role == "node":
        name = address.name
    settings = node_settings(home() / "nodes", **node_parameters(flags | {"name": name}))
    if join and os.path.isfile(path := os.path.expanduser(join)):
        settings = replace(settings, private_paths=(*settings.private_paths, Path(path).absolute()))
    address = node_address(address, settings.name, may_admit=identity is None)
    if join and token:
        try:
            anyio.run(try_entering, address)
        except ClusterError as error:
            if error.code == "refused" and token_path(token).exists():
                return address, settings  # It has run here before, so there may be a newer token, or tasks.
            raise
        keep_token(token := token.at(address.url))
        # Every user of the machine can read a process's arguments, for as long as it runs.
        if tokens.is_token(join) and any(word.endswith(join) for word in sys.orig_argv):
            words = [word.replace(join, str(token_path(token))) for word in sys.orig_argv[1:]]
            os.execv(sys.executable, [sys.executable, *words])
    return address, settings
