"""`bidwire drain`: stops giving a node new tasks."""

import click

from bidwire.cli.display.output import json_flag, print_json, print_lines
from bidwire.cli.flags.cluster import cluster_flags
from bidwire.cli.session import with_client
from bidwire_shared.model.units import plural


@click.command()
@click.argument("node")
@click.option("--evict", is_flag=True, help="Also queue its running tasks again, at no cost in retries.")
@json_flag
@cluster_flags
def drain(node: str, evict: bool, as_json: bool, **cluster: str | None) -> None:
    """Stop giving a node new tasks, until `bidwire resume`.

    Its running tasks finish. A drain survives restarts.

    \b
    Example:
      bidwire drain gpu-7 --evict
    """
    view = with_client(cluster, lambda client: client.drain(node, evict=evict))
    if as_json:
        print_json(view)
    else:
        left = "being stopped" if evict else "left to finish"
        print_lines(f"{view.name} is {view.state}, with {plural(view.running, 'task')} {left}")
