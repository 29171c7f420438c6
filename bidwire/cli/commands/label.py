"""`bidwire label`: sets or removes a node's labels."""

import click

from bidwire.cli.display.output import print_result
from bidwire.cli.session import client_command
from bidwire.client.async_client import AsyncClient
from bidwire_shared.model.node_description import OWN_LABELS, parse_labels


@click.command()
@click.argument("node")
@click.argument("labels", metavar="[KEY=VALUE]...", nargs=-1)
@click.option("--remove", metavar="KEY", multiple=True, help="Remove this label. Repeatable.")
@client_command
async def label(
    client: AsyncClient, node: str, labels: tuple[str, ...], remove: tuple[str, ...], as_json: bool
) -> None:
    """Set or remove a node's labels, while it runs.

    A change survives restarts, until the node is started with another --label for that key.

    \b
    Example:
      bidwire label gpu-7 zone=eu --remove rack
    """
    if not labels and not remove:
        raise click.UsageError("give KEY=VALUE or --remove KEY. `bidwire nodes` shows the labels")
    view = await client.label(node, parse_labels(labels), remove=remove)
    shown = ",".join(f"{key}={value}" for key, value in view.labels.items() if key not in OWN_LABELS)
    print_result(as_json, view, f"{view.name}: {shown or 'no labels'}")
