"""`bidwire revoke`: cut off a node or a client."""

import click

from bidwire.cli.display.output import say
from bidwire.home.folder import up_folder
from bidwire.local.access.credential_issuer import LocalIssuer
from bidwire.local.nats.accounts import member_name
from bidwire.up.plan import read_plan
from bidwire_shared.errors import InputError


@click.command()
@click.argument("name")
def revoke(name: str) -> None:
    """End the credentials of a node or a client, and close its connections at once.

    A node's tasks move elsewhere once it counts as lost. A client's jobs go on.
    Run it on the machine that ran `up`.

    \b
    Example:
      bidwire revoke gpu-1
    """
    name, issuer, plan = member_name(name), LocalIssuer(up_folder()), read_plan(up_folder())
    # The supervisor would only let its own node in again.
    own_node = plan is not None and plan.node_name == name
    gone = issuer.remove_member(name, "client" if own_node else None)
    for member in gone:
        say(f"revoked the {member.role} {name}")
    if gone:
        return
    if own_node:
        raise InputError(f"{name!r} is the node that `up` runs: use `bidwire drain`, or `up --no-node`")
    if name == issuer.access_list().builtin.owner_name:
        raise InputError(f"{name!r} started this cluster, and has no token to revoke")
    raise InputError(f"no node or client is named {name!r}: `bidwire invite list` shows them", "not_found")
