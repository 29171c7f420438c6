"""`bidwire backup`: write this machine's cluster to one file."""

import signal
from pathlib import Path

import click

from bidwire.cli.display.output import json_flag, print_json, say
from bidwire.up.backup.take import take_backup
from bidwire_shared.model.units import format_size


@click.command()
@click.argument("file", type=click.Path(path_type=Path))
@json_flag
def backup(file: Path, as_json: bool) -> None:
    """Write the cluster that `up` started here to FILE, while it runs or after it has stopped.

    The file has the jobs, logs, files, secrets and settings, and everyone's credentials, so only you
    can read it. It replaces an earlier backup of that name once it is whole.

    \b
    Example:
      bidwire backup /mnt/safe/cluster.backup
    """
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that it cleans up.
    size = take_backup(file)
    if as_json:
        print_json({"file": str(file.absolute()), "size_bytes": size})
    else:
        say(f"wrote {file} ({format_size(size)}). It holds the cluster's keys, so keep it secret")
