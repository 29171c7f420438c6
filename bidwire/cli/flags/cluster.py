"""The flags that say which cluster a command talks to."""

import click

from bidwire.cli.flags import combined

CLUSTER_GROUP = {"Which cluster": "--local --url --credentials --prefix"}
# The parameters `url`, `credentials` and `prefix`, each None unless given.
cluster_flags = combined(
    click.option(
        "--url",
        metavar="URL",
        help="The cluster, as nats://HOST:PORT. Default: $BIDWIRE_URL, else that of `up` or `join`.",
    ),
    click.option(
        "--credentials",
        metavar="FILE",
        help="A file with a token, Bidwire's JSON, NATS .creds or an nkey seed."
        " Default: $BIDWIRE_CREDENTIALS.",
    ),
    click.option(
        "--prefix", metavar="NAME", help="Tells apart clusters that share a NATS. Default: $BIDWIRE_PREFIX."
    ),
)
