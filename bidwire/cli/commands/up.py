"""`bidwire up`: run NATS, a requester and a node on this machine."""

import os
from typing import TYPE_CHECKING, Any

import click

from bidwire.cli.display.output import say
from bidwire.cli.flags.daemon import requester_flags
from bidwire.cli.flags.node import NODE_FLAGS, UpCommand, node_arguments, node_flags, node_parameters
from bidwire.cli.flags.remembered import MergedFlags, reset_flags
from bidwire.up.daemons import UP
from bidwire.up.detach import fork_to_background
from bidwire.up.last_flags import NO_FLAGS, last_up_flags
from bidwire.up.service.unit_file import installed_unit
from bidwire.up.supervisor import become_supervisor, hold_signals
from bidwire_shared.errors import InputError
from bidwire_shared.runtime.daemon_log import (
    LogFormat,
    configure_logging,
    fill_standard_streams,
    flush_logs,
    log,
)

if TYPE_CHECKING:
    from bidwire.up.start import Started


@click.command(cls=UpCommand)
@click.option("--detach", "-d", is_flag=True, help="Return once the cluster is ready, and leave it running.")
@click.option("--no-node", is_flag=True, help="Start only NATS and the requester.")
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    metavar="N",
    help="The port of NATS; 0 takes a free one. Default: the last one, else 4222, else any.",
)
@click.option(
    "--listen",
    metavar="HOST",
    help="Listen here, with TLS, for other machines to join; 0.0.0.0 is everywhere. Default: loopback.",
)
@requester_flags
@node_flags
@reset_flags
# For a service or a restart: stay in this process, log there, and leave the cluster known when it stops.
@click.option("--lasting", type=click.Choice(["log", "stderr"]), hidden=True)
def up(detach: bool, reset: bool, lasting: str | None, **_: Any) -> None:
    """Start NATS, a requester and a node on this machine, and restart any that dies.

    Other commands then find this cluster by themselves. Its state lasts, under BIDWIRE_HOME.
    Only you can use it, and those whom you `bidwire invite`.
    Ctrl-C stops the cluster and leaves its tasks running, for the next `up` to take back.
    Flags are remembered: the next `up` has them too, but for those that it is given anew.

    \b
    Examples:
      bidwire up --detach
      bidwire up --cpu 8 --gpus 2xT4:16GiB
      bidwire up --detach --listen 0.0.0.0
    """
    merged = MergedFlags(click.get_current_context(), NO_FLAGS if reset else last_up_flags())
    given, log_format = merged.parameters, merged.parameters["log_format"]
    if given["no_node"] and (flag := next((one for one in merged.typed if one in NODE_FLAGS), None)):
        advice = ". It is remembered: add --unset no-node" if "--no-node" in merged.remembered else ""
        raise InputError(f"{flag} describes the node, and --no-node starts none{advice}")
    fill_standard_streams()
    if detach and _start_as_service(merged):
        return
    # Both come before the imports, since a library may start threads.
    let_go = fork_to_background() if detach else None
    stops = hold_signals()
    merged.announce(as_json=log_format == "json" and not detach)

    from bidwire.home.folder import home
    from bidwire.up.start import UpOptions, start_cluster
    from bidwire_node.settings import node_settings
    from bidwire_requester.server.config_file import load_config

    load_config(given["config"])
    if given["config"]:
        os.environ["BIDWIRE_REQUESTER_CONFIG"] = str(given["config"])  # The node hides it from tasks.
    node = None if given["no_node"] else node_settings(home() / "nodes", **node_parameters(given))
    for_requester = [f"--config={given['config']}"] if given["config"] else []
    if given["metrics_port"]:
        for_requester += [
            f"--metrics-port={given['metrics_port']}",
            f"--metrics-host={given['metrics_host']}",
        ]
    options = UpOptions(
        detached=detach or lasting == "log",
        lasting=detach or lasting is not None,
        port=given["port"],
        listen=given["listen"],
        requester_arguments=for_requester,
        log_format=log_format,
        node=node,
        node_arguments=node_arguments(given),
        flags=merged.record(),
        reset=reset,
    )
    started = start_cluster(options, stops)
    _announce(started, log_format, as_log=not detach)
    if let_go and started.log:
        let_go(started.log)
    become_supervisor(started.folder, started.lock.fd, started.processes)


def _start_as_service(merged: MergedFlags) -> bool:
    """False if there is no service to start."""
    if not (unit := installed_unit(UP)) or UP.process():
        return False
    from bidwire.up.service.install import start_up_service

    merged.announce(as_json=False)
    start_up_service(unit, merged.record())
    say(f"the cluster is up, run by {unit.name}. Its log: {unit.journal_command}")
    return True


def _announce(started: "Started", log_format: LogFormat, as_log: bool) -> None:
    if not as_log:
        for warning in started.warnings:
            say(warning)
        say(f"the cluster is up at {started.public_url}, and logs to {started.log}")
        return
    configure_logging(log_format)
    for warning in started.warnings:
        log.warning(warning)
    log.info("the cluster is up", url=started.public_url)
    flush_logs()
