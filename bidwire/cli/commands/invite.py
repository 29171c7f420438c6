"""`bidwire invite`: make a token with which another machine joins the cluster of `up`."""

from typing import Literal

import click

from bidwire.cli.display.output import json_flag, print_json, print_result, print_table, say
from bidwire.home.folder import up_folder
from bidwire.local.access.credential_issuer import LocalIssuer
from bidwire.local.nats.accounts import member_name
from bidwire.local.nats.listening import url_for_tokens

_address_flag = click.option(
    "--address",
    metavar="HOST[:PORT]",
    help="Where the other machine reaches this one. Default: that of `up --listen`.",
)


@click.group()
def invite() -> None:
    """Print a token that lets a node or a client join the cluster that `up` started here.

    The token is a secret. Inviting a name again prints the same one; `bidwire revoke` ends it.

    \b
    Examples:
      bidwire invite node gpu-1 | ssh gpu-1 bidwire join -
      bidwire invite client ada --admin
      bidwire invite list
    """


@invite.command()
@click.argument("name")
@_address_flag
@json_flag
def node(name: str, address: str | None, as_json: bool) -> None:
    """Print a token for `bidwire node --join`.

    \b
    Example:
      bidwire invite node gpu-1
    """
    _invite("node", name, False, address, as_json)


@invite.command()
@click.argument("name")
@click.option("--admin", is_flag=True, help="Let it manage the cluster and others' jobs.")
@_address_flag
@json_flag
def client(name: str, admin: bool, address: str | None, as_json: bool) -> None:
    """Print a token for `bidwire join`. A client can run commands on every node.

    \b
    Example:
      bidwire invite client ada
    """
    _invite("client", name, admin, address, as_json)


@invite.command("list")
@json_flag
def list_members(as_json: bool) -> None:
    """List the nodes and clients that have credentials.

    \b
    Example:
      bidwire invite list --json
    """
    members = sorted(
        (one.role, one.name, one.admin) for one in LocalIssuer(up_folder()).access_list().members
    )
    if as_json:
        print_json([{"name": name, "role": role, "admin": admin} for role, name, admin in members])
    else:
        print_table(("NAME", "ROLE"), [(name, "admin" if admin else role) for role, name, admin in members])


def _invite(role: Literal["node", "client"], name: str, admin: bool, at: str | None, as_json: bool) -> None:
    issuer = LocalIssuer(up_folder())
    url = url_for_tokens(issuer.access_list().public_url, at)
    access, member = issuer.add_member(role, member_name(name), admin, invited=True)
    token = access.token(member).at(url)
    described = {"token": token.encode(), "name": token.name, "role": role, "admin": admin, "url": url}
    print_result(as_json, described, token.encode())
    if token.address().is_loopback and not at:
        say("this token works only on this machine: for others, start the cluster with `up --listen HOST`")
    elif access.public_url != access.url and not at:
        say(f"the token names {url}: if the other machine reaches this one elsewhere, give --address")
