"""`bidwire install-service`: have systemd run this machine's `up` or node."""

import os
import sys

import click

from bidwire.cli.display.output import json_flag, print_json, say, write_bytes
from bidwire.up.daemons import Daemon
from bidwire.up.service.install import (
    Service,
    choose_daemons,
    describe_services,
    install_services,
    remove_service,
    without_earlier_nodes,
)
from bidwire.up.service.unit_file import private_variables
from bidwire_shared.errors import InputError


@click.command("install-service")
@click.argument("kind", type=click.Choice(["up", "node"]), required=False, metavar="[up|node]")
@click.option("--name", metavar="NAME", help="Only the node of this name.")
@click.option("--print", "only_print", is_flag=True, help="Print the unit, and change nothing.")
@click.option("--remove", is_flag=True, help="Stop the service and remove it. Tasks run on.")
@json_flag
def install_service(
    kind: str | None, name: str | None, only_print: bool, remove: bool, as_json: bool
) -> None:
    """Have systemd run this machine's `up` and its nodes, now and after each reboot.

    They keep their flags, their jobs and their running tasks. Root gets a unit of the system, and
    anyone else a unit of their own. It is safe to repeat.

    \b
    Examples:
      bidwire up --detach --listen 0.0.0.0 && bidwire install-service
      bidwire install-service node --print
    """
    if only_print and remove:
        raise InputError("--print changes nothing, and --remove does: keep one")
    daemons = choose_daemons(kind, name)
    if remove:
        _remove(daemons, as_json)
        return
    current = without_earlier_nodes(daemons)
    services = describe_services(current) if only_print else install_services(current)
    for daemon in daemons:
        if daemon not in current:
            say(f"left out {daemon}, which does not run: --name installs it")
    if as_json:
        print_json([_document(service) for service in services])
    elif only_print:
        _print(services)
    else:
        for daemon, unit, *_ in services:
            say(f"{unit.name} runs {daemon}, now and after a reboot. Its log: {unit.journal_command}")


def _document(service: Service) -> dict[str, object]:
    daemon, unit = service.daemon, service.unit
    return {
        "kind": daemon.kind,
        "name": daemon.name,
        "unit": unit.name,
        "path": str(unit.path),
        "text": service.text,
    }


def _print(services: list[Service]) -> None:
    for service in services:
        say(f"this would be {service.unit.path}")
        if names := private_variables(service.variables):
            say(f"{service.unit.environment_path} would hold {', '.join(names)}")
        write_bytes(sys.stdout, os.fsencode(service.text))


def _remove(daemons: list[Daemon], as_json: bool) -> None:
    removed = [(daemon, unit) for daemon in daemons if (unit := remove_service(daemon))]
    if as_json:
        print_json({"removed": [unit.name for _, unit in removed]})
        return
    for daemon, unit in removed:
        say(f"stopped and removed {unit.name}. Tasks run on, for `bidwire {daemon.kind}` to take back")
    if not removed:
        say("no service was installed")
