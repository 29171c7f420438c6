"""`bidwire join`: keep a token, so that later commands use its cluster."""

import asyncio
import os

import click

from bidwire.cli.display.output import say
from bidwire.home import tokens
from bidwire.home.discovery import keep_token, named_url, recorded_cluster
from bidwire.home.folder import home
from bidwire_shared.errors import InputError
from bidwire_shared.transport.connection import try_entering


@click.command()
@click.argument("token", required=False)
@click.option("--url", metavar="URL", help="Reach the cluster here, and not at the token's address.")
def join(token: str | None, url: str | None) -> None:
    """Use the cluster that a token from `bidwire invite` names, from now on.

    TOKEN is the token, a file that holds it, or - for standard input. Default: $BIDWIRE_TOKEN.
    Nothing is kept unless the cluster accepts it. After a node's token, run `bidwire node`:
    one that is running already takes a renewed token up by itself.

    \b
    Examples:
      bidwire join bidwire1-...
      ssh head bidwire invite client ada | bidwire join -
    """
    if token:
        given = tokens.given_token(token)
    elif text := os.environ.get(tokens.VARIABLE):
        given = tokens.parse_token(text, tokens.VARIABLE)
    else:
        raise InputError(
            f"give a token from `bidwire invite`, or a file that holds one, or {tokens.VARIABLE}"
        )
    if own := recorded_cluster():
        raise InputError(
            f"commands use the cluster that `up` started at {own}, for {home()}:"
            " stop it with `bidwire down`, or set another BIDWIRE_HOME to join from"
        )
    given = given.at(named_url(url) if url else given.url)
    address = given.address()
    asyncio.run(try_entering(address))
    keep_token(given)
    part = "an admin" if given.admin else f"a {given.role}"
    then = ". `bidwire node` now runs it" if given.role == "node" else ""
    say(f"joined the cluster at {address} as {given.name}, {part}{then}")
    if (named := named_url(None)) and not address.is_at(named):
        say("BIDWIRE_URL names another cluster, and commands will use that one until it is unset")
