"""`bidwire revoke`: cut off a node or a client."""

import asyncio

import click

from bidwire.cli.display.output import say
from bidwire.cli.flags.token import is_own_node
from bidwire.client.async_client import PATIENCE_S
from bidwire.home.folder import up_folder
from bidwire.local.access.credential_issuer import LocalIssuer
from bidwire.local.access.delivery import deliver_changes, stop_tasks
from bidwire.local.nats.accounts import member_name
from bidwire_shared.errors import InputError
from bidwire_shared.model.units import format_duration, parse_duration, plural


@click.command()
@click.argument("name")
@click.option("--role", type=click.Choice(["node", "client"]), help="Only this one, if both have the name.")
@click.option("--keep-jobs", is_flag=True, help="Let a client's jobs go on, and keep its secrets.")
@click.option(
    "--grace",
    default="30s",
    metavar="DURATION",
    help="The most that a node's tasks get to stop. Default: 30s.",
)
def revoke(name: str, role: str | None, keep_jobs: bool, grace: str) -> None:
    """End the credentials of a node or a client, and close its connections.

    A client's jobs are cancelled. A node's tasks are stopped first, and run again elsewhere at no cost in
    retries. Run it on the machine that ran `up`. It works while the cluster is down too.

    \b
    Example:
      bidwire revoke gpu-1
    """
    name, grace_s, issuer = member_name(name), parse_duration(grace), LocalIssuer(up_folder())
    access = issuer.access_list()
    # The supervisor would only let its own node in again.
    is_node = role != "client" and access.member("node", name) and not is_own_node(name)
    is_client = role != "node" and access.member("client", name)
    if is_client:
        # A token in the owner's name shares the owner's jobs, which are not the token's to take along.
        _revoke_client(issuer, name, keep_jobs or name == access.builtin.owner_name)
    elif role != "client" and is_own_node(name):
        raise InputError(f"{name!r} is the node that `up` runs: use `bidwire drain`, or `up --no-node`")
    elif not is_node and role != "node" and name == access.builtin.owner_name:
        raise InputError(f"{name!r} started this cluster, and has no token to revoke: see `bidwire renew`")
    elif not is_node:
        raise InputError(
            f"no {role or 'node or client'} is named {name!r}: `bidwire invite list` shows them", "not_found"
        )
    if is_node:
        _revoke_node(issuer, name, grace_s)


def _revoke_client(issuer: LocalIssuer, name: str, keep_jobs: bool) -> None:
    issuer.remove_member(name, "client", keep_jobs)
    is_delivered = asyncio.run(deliver_changes(issuer, PATIENCE_S))
    fate = "are cancelled" if is_delivered else "will be cancelled as soon as the cluster is back"
    say(f"revoked the client {name}: its jobs {'go on' if keep_jobs else fate}")


def _revoke_node(issuer: LocalIssuer, name: str, grace_s: float) -> None:
    def on_wait(running: int) -> None:
        say(f"stopping {plural(running, 'task')} on {name}, within {format_duration(grace_s)}")

    is_idle = asyncio.run(stop_tasks(issuer, name, grace_s, PATIENCE_S, on_wait))
    issuer.remove_member(name, "node")
    asyncio.run(deliver_changes(issuer))
    say(f"revoked the node {name}")
    if not is_idle:
        say(
            "it could not be told to stop its tasks, so they may still run there."
            " Its agent kills them when it next reaches the cluster"
        )
