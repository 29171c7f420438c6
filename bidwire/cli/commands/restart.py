"""`bidwire restart`: restart this machine's daemons on the code now installed."""

import click

from bidwire.cli.display.output import json_flag, print_json, say
from bidwire.up.restart import restart_daemons
from bidwire_shared.version import VERSION


@click.command()
@json_flag
def restart(as_json: bool) -> None:
    """Restart this machine's `up` and nodes on the code now installed, and wait until they serve again.

    No task stops. Each daemon keeps its flags, and its service or terminal. If the new code cannot
    start, the old daemons run on.

    \b
    Example:
      pip install --upgrade . && bidwire restart
    """
    restarted = restart_daemons(say)
    if as_json:
        print_json({"restarted": restarted, "version": VERSION})
    else:
        say(f"restarted {' and '.join(map(str, restarted))}, on version {VERSION}")
