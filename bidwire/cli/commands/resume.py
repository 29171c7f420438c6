"""`bidwire resume`: gives a drained or suspended node tasks again."""

import click

from bidwire.cli.display.output import json_flag, print_json, print_lines
from bidwire.cli.flags.cluster import cluster_flags
from bidwire.cli.session import with_client


@click.command()
@click.argument("node")
@json_flag
@cluster_flags
def resume(node: str, as_json: bool, **cluster: str | None) -> None:
    """Give a drained or suspended node tasks again.

    \b
    Example:
      bidwire resume gpu-7
    """
    view = with_client(cluster, lambda client: client.resume(node))
    if as_json:
        print_json(view)
    else:
        print_lines(f"{view.name} is {view.state}")
