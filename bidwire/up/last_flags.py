"""The flags that `up` and each node last started with, as they are stored."""

import ipaddress
from pathlib import Path
from urllib.parse import urlsplit

import msgspec

from bidwire.home.folder import home, private_folder, up_folder
from bidwire.home.stored import Versioned, read_stored
from bidwire.local.access.access_list import AccessList
from bidwire.local.access.credential_issuer import LocalIssuer
from bidwire.local.nats.nats_server import HOST
from bidwire.up.plan import read_plan
from bidwire_node.settings import folder_name
from bidwire_shared.runtime.durable import write_whole

VERSION = 1

# Each flag with its values. A switch has none.
Flags = dict[str, list[str]]


class LastFlags(Versioned, frozen=True):
    """`variables` has what the environment said, so that only a change to it overrides `flags`."""

    flags: Flags = {}
    variables: Flags = {}


NO_FLAGS = LastFlags(VERSION)


def up_path() -> Path:
    return up_folder() / "flags.json"


def node_path(name: str) -> Path:
    return home() / "node-flags" / f"{folder_name(name)}.json"


def read_flags(path: Path) -> LastFlags | None:
    return read_stored(path, LastFlags, VERSION, "start with --reset and all the flags that you want")


def write_flags(path: Path, flags: LastFlags) -> None:
    """The same flags are not written again, so that a plain restart needs no disk space."""
    data = msgspec.json.encode(flags)
    if not (path.exists() and path.read_bytes() == data):
        private_folder(path.parent)
        write_whole(path, data)


def remembered_nodes() -> list[str]:
    """The names of this host's nodes. Other hosts may share the home."""
    found = ((path, read_flags(path)) for path in sorted((home() / "node-flags").glob("*.json")))
    names = ((path, name) for path, last in found if last for name in last.flags.get("--name", []))
    return [name for path, name in names if path == node_path(name)]


def last_up_flags() -> LastFlags:
    return read_flags(up_path()) or _from_plan()


def _from_plan() -> LastFlags:
    """Before there was a file of flags, the plan and the access list recorded them."""
    plan, access = read_plan(up_folder()), LocalIssuer(up_folder()).stored_access_list()
    if plan is None:
        return NO_FLAGS
    flags: Flags = {}
    for flag, equals, value in (word.partition("=") for word in plan.flags):
        flags.setdefault(flag, []).extend([value] if equals else [])
    if "--state-dir" in flags and plan.node_state_dir:
        flags["--state-dir"] = [plan.node_state_dir]
    if plan.log_format != "text":
        flags["--log-format"] = [plan.log_format]
    if access and access.has_tls:
        server = plan.children[0].command if plan.children else []
        bound = server[server.index("--addr") + 1] if server else None
        flags["--listen"] = [bound if bound in ("0.0.0.0", "::") else _listen_of(access)]
    return LastFlags(VERSION, flags)


def _listen_of(access: AccessList) -> str:
    own, public = (str(urlsplit(url).hostname) for url in (access.url, access.public_url))
    try:
        return "0.0.0.0" if own == HOST and not ipaddress.ip_address(public).is_loopback else public
    except ValueError:
        return public
