"""The environment in which a daemon starts again: its own, with the programs that are now installed."""

import contextlib
import os

import psutil

from bidwire.home.folder import home
from bidwire.local.nats.programs import version_of
from bidwire_shared.errors import ClusterError
from bidwire_shared.transport.server_version import why_unfit

_SERVER = "BIDWIRE_NATS_SERVER"


def next_environment(process: psutil.Process | None) -> dict[str, str]:
    """This process chooses Bidwire's code, may name a server, and adds to PATH. It gives all if none runs."""
    daemon = process or psutil.Process()
    try:
        environment, folder = dict(daemon.environ()), daemon.cwd()
    except psutil.Error as error:
        raise ClusterError(f"cannot look at a daemon ({error}): do this as the user who runs it") from None
    code = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    path = filter(os.path.isabs, [*os.get_exec_path(environment), *os.get_exec_path()])
    server = _absolute(os.environ.get(_SERVER, ""), os.getcwd())
    chosen = {
        "BIDWIRE_HOME": str(home()),
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, code)),
        "PATH": os.pathsep.join(dict.fromkeys(path)),
        _SERVER: server or _unless_outdated(_absolute(environment.get(_SERVER, ""), folder)),
    }
    return {name: value for name, value in (environment | chosen).items() if value or name not in chosen}


def _absolute(program: str, folder: str) -> str:
    return os.path.join(folder, os.path.expanduser(program)) if os.sep in program else program


def _unless_outdated(server: str) -> str:
    """An upgrade may have removed it, or may need a newer one, which `up` then looks for."""
    with contextlib.suppress(ClusterError):
        if server and not why_unfit(version_of(server), on_network=False):
            return server
    return ""
