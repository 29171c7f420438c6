"""Installs and removes a daemon's service, and passes a daemon that runs by hand to it."""

import os
import pwd
from pathlib import Path
from typing import NamedTuple

from bidwire.home import tokens
from bidwire.home.folder import home
from bidwire.up.daemons import UP, Daemon, known_daemons
from bidwire.up.environment import next_environment
from bidwire.up.last_flags import LastFlags, last_up_flags, up_path, write_flags
from bidwire.up.ownership import end_process
from bidwire.up.running_node import beside_token
from bidwire.up.service import systemd, unit_file
from bidwire.up.service.systemd import USER, Unit
from bidwire.up.supervisor import STOP_S
from bidwire.up.trial import check_start
from bidwire_shared.errors import ClusterError, InputError
from bidwire_shared.runtime.durable import sync_folder, write_whole


class Service(NamedTuple):
    """`user` is whom it runs as, if root installs it for another."""

    daemon: Daemon
    unit: Unit
    text: str
    variables: dict[str, str]
    user: int | None


def choose_daemons(kind: str | None, name: str | None) -> list[Daemon]:
    chosen = [one for one in known_daemons() if kind in (None, one.kind) and name in (None, one.name)]
    if not chosen:
        what = f"node {name!r}" if name else f"`bidwire {kind}`" if kind else "`bidwire up` or `bidwire node`"
        sudo = " Under sudo, set BIDWIRE_HOME, or leave sudo out" if "SUDO_USER" in os.environ else ""
        raise InputError(
            f"no {what} has run here for {home()}: start it once, with the flags that it should have.{sudo}",
            "not_found",
        )
    return chosen


def without_earlier_nodes(daemons: list[Daemon]) -> list[Daemon]:
    """A machine remembers each node that has run on it, also one that was since replaced or revoked."""
    if len(daemons) == 1:
        return daemons
    current = [one for one in daemons if one == UP or one.process() or unit_file.installed_unit(one)]
    if not current:
        names = ", ".join(repr(one.name) for one in daemons)
        raise InputError(f"this machine has run the nodes {names}: choose one with --name")
    return current


def describe_services(daemons: list[Daemon]) -> list[Service]:
    services: list[Service] = []
    for daemon in daemons:
        services.append(_describe(daemon, unit_file.unit_for(daemon, [one.unit for one in services])))
    return services


def _describe(daemon: Daemon, unit: Unit) -> Service:
    """It gets the variables of the daemon that runs, or else of this process."""
    process = daemon.process()
    variables = unit_file.kept_variables(next_environment(process))
    if not process and unit.environment_path.exists():
        variables = unit_file.read_environment(unit.environment_path) | variables
    if daemon.name and tokens.VARIABLE in variables:
        variables |= beside_token(daemon.name)
    owner = daemon.pid_file.parent.stat().st_uid
    user = owner if owner and unit.manager != USER else None
    return Service(daemon, unit, unit_file.unit_text(daemon, unit, variables, user), variables, user)


def install_services(daemons: list[Daemon]) -> list[Service]:
    """Returns once each serves. Nothing is written or stopped until all have been checked."""
    systemd.require_systemd()
    services = describe_services(daemons)
    for service in services:
        _check(service)
    if any(service.unit.manager == USER for service in services):
        systemd.keep_user_manager()
    for service in services:
        _install(service)
    return services


def remove_service(daemon: Daemon) -> Unit | None:
    """The daemon stops, and its tasks run on."""
    if unit := unit_file.installed_unit(daemon):
        unit.do("disable", "--now")
        for path in (unit.path, unit.environment_path):
            path.unlink(missing_ok=True)
        systemd.systemctl(unit.manager, "daemon-reload")
    return unit


def start_up_service(unit: Unit, flags: LastFlags) -> None:
    """Start a cluster's stopped service with these flags. A start that fails changes nothing."""
    before = last_up_flags()
    unit.do("stop")
    write_flags(up_path(), flags)
    try:
        check_start(UP, next_environment(None))
        _start(UP, unit)
    except BaseException:
        write_flags(up_path(), before)
        unit.do("stop")
        raise


def _start(daemon: Daemon, unit: Unit) -> None:
    """The daemon must not be running by hand."""
    unit.do("start")
    failures = unit.show("NRestarts")
    polls = 0

    def has_failed() -> bool:
        nonlocal polls
        polls += 1  # Asking systemd takes a process.
        return polls % 20 == 0 and (unit.show("NRestarts") != failures or unit.has_stopped())

    daemon.wait_until_serving(None, has_failed, f"`{unit.journal_command}`")


def _check(service: Service) -> None:
    daemon, unit = service.daemon, service.unit
    if unit.manager != systemd.own_manager():
        raise ClusterError(f"{daemon} has the system's service {unit.name}: only root can install it again")
    process = daemon.process()
    if process and (other := systemd.running_unit(process.pid)) and other != unit:
        command = f"systemctl {USER}" if other.manager == USER else "systemctl"
        raise ClusterError(
            f"{daemon} is already run by {other.name}. To replace that, run `{command} disable --now"
            f" {other.name}`, remove its file, and try again",
            "other_service",
        )
    try:
        account = pwd.getpwuid(service.user) if service.user else None
    except KeyError:
        raise ClusterError(
            f"{home()} belongs to uid {service.user}, which has no account: make one"
        ) from None
    own_home = account.pw_dir if account else os.path.expanduser("~")
    check_start(daemon, service.variables | {"HOME": own_home}, account)


def _install(service: Service) -> None:
    daemon, unit = service.daemon, service.unit
    unit.path.parent.mkdir(parents=True, exist_ok=True)
    private = unit_file.environment_text(unit_file.private_variables(service.variables))
    changed = _write(unit.environment_path, private) | _write(unit.path, service.text)
    unit.path.chmod(0o644)
    systemd.systemctl(unit.manager, "daemon-reload")
    unit.do("enable")
    # A power cut must not undo it.
    for folder in (*unit.path.parent.glob("*.target.wants"), *unit.path.parents[:3]):
        sync_folder(folder)
    process = daemon.process()
    if process and not changed and systemd.running_unit(process.pid) == unit and daemon.serving():
        return
    unit.do("stop")
    if process := daemon.process():
        end_process(process, 4 * STOP_S)
    _start(daemon, unit)


def _write(path: Path, text: str) -> bool:
    """Whether that changed it."""
    if changed := not path.exists() or path.read_bytes() != os.fsencode(text):
        write_whole(path, os.fsencode(text))
    return changed
