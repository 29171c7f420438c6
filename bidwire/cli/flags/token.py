"""What `invite` and `renew` share: their flags, and how they print a token."""

import math
from datetime import UTC, datetime

import click

from bidwire.cli.display.output import local_time, print_result, say
from bidwire.home.folder import up_folder
from bidwire.local.access.access_list import AccessList
from bidwire.local.nats.accounts import Member
from bidwire.up.plan import read_plan
from bidwire_shared.errors import InputError
from bidwire_shared.model.units import parse_duration


def _lifetime(_context: click.Context, _flag: click.Parameter, text: str | None) -> float | None:
    """Infinite for `never`."""
    if text is None:
        return None
    seconds = math.inf if text.strip().lower() == "never" else parse_duration(text)
    if seconds < 1:
        raise InputError("--expires is how long the token lasts, at least 1s: write such as 30d, or never")
    return seconds


address_flag = click.option(
    "--address",
    metavar="HOST[:PORT]",
    help="Where the other machine reaches this one. Default: that of `up --listen`.",
)
expires_flag = click.option(
    "--expires",
    "lifetime_s",
    metavar="DURATION",
    callback=_lifetime,
    help="End the token after this long, such as 30d, or never. Default: as before, or else never.",
)


def is_own_node(name: str) -> bool:
    """Whether `up` runs this node, and so lets it in by itself."""
    plan = read_plan(up_folder())
    return plan is not None and plan.node_name == name


def check_may_expire(role: str, name: str, lifetime_s: float | None) -> None:
    if role == "node" and lifetime_s not in (None, math.inf) and is_own_node(name):
        raise InputError(f"{name!r} is the node that `up` runs, and has no token to expire")


def expiry_of(member: Member) -> datetime | None:
    return datetime.fromtimestamp(member.expires_at, UTC) if member.expires_at else None


def print_token(access: AccessList, member: Member, url: str, is_chosen: bool, as_json: bool) -> None:
    """`url` `is_chosen` if --address gave it."""
    token, expiry = access.token(member).at(url), expiry_of(member)
    described = {"token": token.encode(), "name": token.name, "role": token.role, "admin": token.admin}
    print_result(as_json, described | {"url": url, "expires_at": expiry}, token.encode())
    if expiry:
        say(f"it expires at {local_time(expiry)}")
    if token.address().is_loopback and not is_chosen:
        say("this token works only on this machine: for others, start the cluster with `up --listen HOST`")
    elif access.public_url != access.url and not is_chosen:
        say(f"the token names {url}: if the other machine reaches this one elsewhere, give --address")
