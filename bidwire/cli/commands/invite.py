"""`bidwire invite`: make a token with which another machine joins the cluster of `up`."""

import asyncio
from datetime import UTC, datetime
from typing import Literal

import click

from bidwire.cli.display.output import json_flag, local_time, print_json, print_table, say
from bidwire.cli.flags.token import address_flag, check_may_expire, expires_flag, expiry_of, print_token
from bidwire.home.folder import up_folder
from bidwire.local.access.credential_issuer import LocalIssuer
from bidwire.local.access.delivery import deliver_changes
from bidwire.local.nats.accounts import Member, member_name
from bidwire.local.nats.listening import url_for_tokens


class _RoleFirst(click.Group):
    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] not in self.commands and not ctx.resilient_parsing:
            ctx.fail(
                "Say `invite client NAME` for a person, `invite node NAME` for a machine, or `invite list`."
            )
        return super().resolve_command(ctx, args)


@click.group(cls=_RoleFirst)
def invite() -> None:
    """Print a token that lets a node or a client join the cluster that `up` started here.

    The token is a secret. Inviting a name again prints the same one. `bidwire renew` replaces it, and
    `bidwire revoke` ends it.

    \b
    Examples:
      bidwire invite node gpu-1 | ssh gpu-1 bidwire join -
      bidwire invite client ada --expires 90d
      bidwire invite list
    """


@invite.command()
@click.argument("name")
@expires_flag
@address_flag
@json_flag
def node(name: str, lifetime_s: float | None, address: str | None, as_json: bool) -> None:
    """Print a token for `bidwire node --join`. It binds to the first machine that uses it.

    \b
    Example:
      bidwire invite node gpu-1
    """
    _invite("node", name, False, lifetime_s, address, as_json)


@invite.command()
@click.argument("name")
@click.option("--admin", is_flag=True, help="Let it manage the cluster and others' jobs.")
@expires_flag
@address_flag
@json_flag
def client(name: str, admin: bool, lifetime_s: float | None, address: str | None, as_json: bool) -> None:
    """Print a token for `bidwire join`. A client can run jobs on the nodes.

    \b
    Example:
      bidwire invite client ada
    """
    _invite("client", name, admin, lifetime_s, address, as_json)


@invite.command("list")
@json_flag
def list_members(as_json: bool) -> None:
    """List the nodes and clients that have credentials, and when those expire.

    \b
    Example:
      bidwire invite list --json
    """
    members = sorted(LocalIssuer(up_folder()).access_list().members, key=lambda one: (one.role, one.name))
    if as_json:
        print_json([_described(one) for one in members])
    else:
        rows = [(one.name, "admin" if one.admin else one.role, _expiry_cell(one)) for one in members]
        print_table(("NAME", "ROLE", "EXPIRES"), rows)


def _described(member: Member) -> dict[str, object]:
    expiry = {"expires_at": expiry_of(member), "expired": member.has_expired} if member.expires_at else {}
    return {"name": member.name, "role": member.role, "admin": member.admin, **expiry}


def _expiry_cell(member: Member) -> str:
    if expiry := expiry_of(member):
        return f"{'expired ' if member.has_expired else ''}{local_time(expiry)}"
    return "never"


def _invite(
    role: Literal["node", "client"],
    name: str,
    admin: bool,
    lifetime_s: float | None,
    at: str | None,
    as_json: bool,
) -> None:
    issuer, name = LocalIssuer(up_folder()), member_name(name)
    before = issuer.access_list()
    url = url_for_tokens(before.public_url, at)
    check_may_expire(role, name, lifetime_s)
    access, member = issuer.add_member(role, name, admin, invited=True, lifetime_s=lifetime_s)
    asyncio.run(deliver_changes(issuer))
    print_token(access, member, url, bool(at), as_json)
    revoked = [one.at for one in before.former if (one.role, one.name) == ("client", name)]
    if revoked and role == "client" and not before.member(role, name):
        say(
            f"a client named {name!r} was revoked at {local_time(datetime.fromtimestamp(revoked[-1], UTC))}."
            " This token owns that one's jobs and files, and any secrets that were kept."
            " If it is for someone else, revoke it and choose another name"
        )
