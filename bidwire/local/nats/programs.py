"""Choose which of this machine's nats-server programs to run."""

import os
import shutil
import subprocess
import sys

from bidwire_shared.errors import ClusterError
from bidwire_shared.transport.server_version import Version, parse_version, why_unfit

_ANSWER_S = 60.0
_INSTALL = (
    "Get a current one with `make setup` in Bidwire's source folder (Debian), `brew install nats-server`"
    " or `conda install -c conda-forge nats-server`, or name one in BIDWIRE_NATS_SERVER"
)


def find_server() -> str:
    """The best there is, for a cluster that need not last. A lone one is not even run, which saves time."""
    programs = _programs()
    return programs[0] if len(programs) == 1 else min(programs, key=_rank)


def lasting_server(on_network: bool) -> str:
    """The best there is, or a refusal if that is not fit to keep jobs."""
    program = find_server()
    if reason := why_unfit(version_of(program), on_network):
        named = ", which now names this one" if os.environ.get("BIDWIRE_NATS_SERVER") else ""
        raise ClusterError(f"{program} is {reason}. {_INSTALL}{named}", "unfit_nats_server")
    return program


def version_of(program: str) -> Version:
    try:
        said = subprocess.run([program, "-v"], capture_output=True, timeout=_ANSWER_S, check=False).stdout
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ClusterError(f"cannot run {program}: {error}. {_INSTALL}", "no_nats_server") from None
    if version := parse_version(said.decode(errors="replace").partition("nats-server: v")[2]):
        return version
    raise ClusterError(f"{program} is not nats-server. {_INSTALL}", "no_nats_server")


def _programs() -> list[str]:
    """The one named by BIDWIRE_NATS_SERVER, else those on PATH, beside the interpreter and in /usr/sbin."""
    if named := os.environ.get("BIDWIRE_NATS_SERVER"):
        if found := shutil.which(os.path.expanduser(named)):
            return [os.path.abspath(found)]
        raise ClusterError(f"BIDWIRE_NATS_SERVER names {named!r}, which is not a program", "no_nats_server")
    programs: dict[str, str] = {}
    for folder in (*os.get_exec_path(), os.path.dirname(sys.executable), "/usr/sbin"):
        if found := shutil.which("nats-server", path=folder):
            programs.setdefault(os.path.realpath(found), os.path.abspath(found))
    if not programs:
        raise ClusterError(f"a cluster on this machine needs nats-server. {_INSTALL}", "no_nats_server")
    return list(programs.values())


def _rank(program: str) -> int:
    """Fit for a network, fit for this machine alone, unfit, and broken."""
    try:
        version = version_of(program)
    except ClusterError:
        return 3
    return sum(why_unfit(version, on_network) is not None for on_network in (True, False))
