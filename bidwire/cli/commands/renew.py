"""`bidwire renew`: replace a node's, a client's or the owner's credentials."""

import asyncio

import click

from bidwire.cli.display.output import json_flag, print_result, say
from bidwire.cli.flags.token import address_flag, check_may_expire, expires_flag, print_token
from bidwire.home.folder import up_folder
from bidwire.local.access.credential_issuer import LocalIssuer
from bidwire.local.access.delivery import deliver_changes
from bidwire.local.nats.accounts import member_name
from bidwire.local.nats.listening import url_for_tokens
from bidwire_shared.errors import InputError


@click.command()
@click.argument("name", required=False)
@click.option("--role", type=click.Choice(["node", "client"]), help="Which one, if both have the name.")
@expires_flag
@address_flag
@json_flag
def renew(
    name: str | None, role: str | None, lifetime_s: float | None, address: str | None, as_json: bool
) -> None:
    """Print a new token for a node or a client, and end the old one at once.

    Without NAME, it replaces the credentials of whoever ran `up`. Jobs and tasks go on.
    Give a node its token within 15 minutes, with `bidwire join`: its running agent takes it up.
    Run it on the machine that ran `up`.

    \b
    Examples:
      bidwire renew ada --expires 90d
      bidwire renew gpu-1 | ssh gpu-1 bidwire join -
      bidwire renew
    """
    issuer = LocalIssuer(up_folder())
    access, name = issuer.access_list(), None if name is None else member_name(name)
    named = [one for one in access.members if one.name == name and role in (None, one.role)]
    if name is None or (not named and name == access.builtin.owner_name and role != "node"):
        if lifetime_s or address or role == "node":
            raise InputError("your own credentials are no token, and do not expire: give a NAME, or no flag")
        issuer.renew_owner()
        asyncio.run(deliver_changes(issuer))
        print_result(as_json, {"name": access.builtin.owner_name, "role": "client", "admin": True})
        say("your credentials are renewed: new commands use them, and those that are running are cut off")
        return
    if not named:
        raise InputError(
            f"no {role or 'node or client'} is named {name!r}: see `bidwire invite list`", "not_found"
        )
    if len(named) > 1:
        raise InputError(f"a node and a client are both named {name!r}: choose one with --role")
    if named[0].launched:
        raise InputError(f"the autoscaler launched {name!r}: `bidwire revoke` it, and another is launched")
    check_may_expire(named[0].role, name, lifetime_s)
    url = url_for_tokens(access.public_url, address)
    access, member = issuer.renew_member(named[0].role, name, lifetime_s)
    asyncio.run(deliver_changes(issuer))
    if member.invited:
        print_token(access, member, url, bool(address), as_json)
    else:
        print_result(as_json, {"name": name, "role": member.role, "admin": False})
        say(f"the credentials of {name} are renewed: it runs on this machine, and takes them up by itself")
