"""`bidwire doctor`: checks the cluster, and names each fix."""

from typing import Any

import click

from bidwire.cli.display.output import json_flag, print_json, print_lines
from bidwire.cli.flags.cluster import cluster_flags
from bidwire.cli.session import with_client
from bidwire.client.async_client import AsyncClient
from bidwire.client.doctor import unreachable
from bidwire_shared.errors import ClusterError


@click.command()
@json_flag
@cluster_flags
def doctor(as_json: bool, **cluster: Any) -> None:
    """Check the server, disks, clocks, versions, nodes, GPUs and confinement, and name each fix.

    It exits with 1 if it finds trouble. A note is worth knowing, and needs no fix.

    \b
    Example:
      bidwire doctor
    """
    try:
        findings = with_client(cluster, AsyncClient.doctor)
    except ClusterError as error:
        findings = [unreachable(error)]
    if as_json:
        print_json(findings)
    for each in () if as_json else findings:
        print_lines(f"{each.level:8} {each.check:12} {each.text}")
        if each.fix:
            print_lines(f"{'':21} fix: {each.fix}")
    if any(each.level == "trouble" for each in findings):
        click.get_current_context().exit(1)
