"""`bidwire down`: stop the cluster that `up` started."""

import click

from bidwire.cli.display.output import say
from bidwire.home.folder import home
from bidwire.up.daemons import UP, known_daemons
from bidwire.up.service.unit_file import installed_unit
from bidwire.up.stop import stop_cluster


@click.command()
@click.option("--force", is_flag=True, help="Stop even while tasks run, and kill those of its nodes.")
def down(force: bool) -> None:
    """Stop the cluster that `up` started. Its jobs and logs are kept for the next `up`.

    It refuses while tasks run. Those that --force kills count as lost, so the next `up` runs them
    again unless their job has `on_lost: fail`. Agents of the `local` autoscale provider stop too;
    other nodes that `up` did not start are left alone.

    \b
    Example:
      bidwire down --force
    """
    if stop_cluster(force):
        say("the cluster is down")
    else:
        say(f"no cluster was up for {home()}")
        for daemon in known_daemons():
            if daemon.name and (process := daemon.process()):
                its = installed_unit(daemon)
                how = f"systemd runs it as {its.name}" if its else f"`kill {process.pid}` stops it"
                say(f"{daemon} runs here, and `down` leaves it alone: {how}")
    if unit := installed_unit(UP):
        say(f"{unit.name} starts it again at a reboot, or with `bidwire up --detach`")
