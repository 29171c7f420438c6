"""Says whose tasks are confined on this node, as which user they run, and which paths they see."""

import contextlib
import importlib.util
import os
import pwd
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

import platformdirs

from bidwire_node.engines import uv_config
from bidwire_node.keeper.view import View
from bidwire_node.settings import NodeSettings
from bidwire_shared.model.node_info import is_trusted

_SYSTEM = (
    *("/usr", "/etc", "/opt", "/sys", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32"),
    *("/snap", "/nix/store", "/gnu/store", "/run/current-system", "/run/opengl-driver"),
    *("/var/lib/dpkg", "/var/lib/ca-certificates", "/var/lib/texmf", "/var/cache/fontconfig"),
    # Names of hosts and of users. The first mostly links into /run.
    *("/etc/resolv.conf", "/var/lib/sss/mc", "/var/lib/sss/pipes/nss"),
)
# A sandbox has its own. Tasks' folders may lie in the machine's /var/tmp, so no flag opens that.
_REPLACED = ("/proc", "/dev", "/run", "/var/tmp")
_PACKAGES = ("bidwire", "bidwire_node", "bidwire_requester", "bidwire_shared")
_PRIVATE_VARIABLES = (
    *("BIDWIRE_HOME", "BIDWIRE_CREDENTIALS", "CREDENTIALS_DIRECTORY", "XDG_RUNTIME_DIR"),
    *("BIDWIRE_REQUESTER_CONFIG", "AWS_SHARED_CREDENTIALS_FILE", "AWS_CONFIG_FILE", "NETRC"),
)
_SOCKET_VARIABLES = ("SSH_AUTH_SOCK", "DOCKER_HOST", "CONTAINER_HOST", "DBUS_SESSION_BUS_ADDRESS")
_SOCKET_PATH = re.compile(r"^/.*|(?<=^unix://)/.*|(?<=[:,]path=)/[^,;]*")
_MOST_LINKS = 40


def is_confined(settings: NodeSettings, owner: str, untrusted: bool) -> bool:
    """`owner` and `untrusted` are the award's."""
    return untrusted and not is_trusted(owner, settings.trust)


def task_user(settings: NodeSettings, confined: bool) -> pwd.struct_passwd | None:
    """The task's account, unless that is the agent's own. Raises KeyError if the machine lacks it."""
    account = pwd.getpwnam(settings.run_as) if settings.run_as else None
    if confined and (account.pw_uid if account else os.geteuid()) == 0:
        account = pwd.getpwnam("nobody")
    return account if account and account.pw_uid != os.geteuid() else None


def confined_view(settings: NodeSettings) -> View:
    """What every confined task sees, besides its own folders. It reads the disk, so keep the answer."""
    opened = list(_opened(settings))
    homes = _real(_homes(settings))
    pythons = [
        prefix
        for prefix in (sys.prefix, sys.base_prefix)
        if not any(Path(home).is_relative_to(os.path.realpath(prefix)) for home in (*homes, "/"))
    ]
    system = [path for path in _SYSTEM if os.path.exists(path) and path not in opened]
    packages = _real(_packages())
    # The agent runs what lies beside its packages, and its bid hook.
    hook = filter(os.path.isfile, re.split(r"""[\s'"]+""", settings.bid_hook or ""))
    code = [
        path for path in (*map(os.path.dirname, packages), *_real(hook)) if _is_below(path, _real(opened))
    ]
    private = _real(map(str, _private(settings)))
    own_tmp = () if "/tmp" in opened else ("/tmp",)
    return View(
        open=_real(opened),
        read_only=_real([*system, *pythons, *code]),
        hidden=_real([*homes, *packages, *private, *_REPLACED, *own_tmp]),
        links=tuple(dict(link for path in (*opened, *system, *pythons) for link in _links_to(path)).items()),
    )


def _opened(settings: NodeSettings) -> Iterator[str]:
    for path in (*settings.shared_paths, *settings.allow_paths):
        if os.path.realpath(path) != "/":
            yield str(path)
        else:
            everything = (entry.path for entry in os.scandir("/") if entry.is_dir(follow_symlinks=False))
            yield from (each for each in everything if each not in (*_SYSTEM, "/tmp"))


def _homes(settings: NodeSettings) -> list[str]:
    """The agent's, and that of the owner's tasks."""
    homes = [os.environ.get("HOME", "")]
    with contextlib.suppress(KeyError):
        homes.append(pwd.getpwuid(os.geteuid()).pw_dir)
    if settings.run_as:
        homes.append(pwd.getpwnam(settings.run_as).pw_dir)
    # A service's account may name one of these, for want of a home.
    return [home for home in homes if home.startswith("/") and home not in ("/", "/usr/sbin", *_SYSTEM)]


def _packages() -> Iterator[str]:
    for name in _PACKAGES:
        if spec := importlib.util.find_spec(name):
            yield from spec.submodule_search_locations or ()


def _private(settings: NodeSettings) -> Iterator[str | Path]:
    yield from (settings.state_dir, "/etc/bidwire", platformdirs.user_state_path("bidwire"))
    yield from (*settings.private_paths, *uv_config.private_paths())
    yield from (volume.folder for volume in settings.volumes)
    yield from (os.path.expanduser(path) for path in map(os.environ.get, _PRIVATE_VARIABLES) if path)
    for name in _SOCKET_VARIABLES:
        yield from _SOCKET_PATH.findall(os.environ.get(name, ""))


def _real(paths: Iterable[str]) -> tuple[str, ...]:
    """An order is UTF-8. A path that is not cannot be sent, so neither can a rule for one below it."""
    real = (os.path.realpath(path).encode(errors="replace").decode() for path in paths)
    return tuple(path for path in dict.fromkeys(real) if path != "/")


def _is_below(path: str, folders: Iterable[str]) -> bool:
    return any(map(Path(path).is_relative_to, folders))


def _links_to(path: str) -> Iterator[tuple[str, str]]:
    for _ in range(_MOST_LINKS):
        way = (*reversed(Path(path).parents), Path(path))
        if not (link := next(filter(os.path.islink, way), None)):
            return
        target = os.path.normpath(link.parent / os.readlink(link))
        yield str(link), target
        path = str(target / Path(path).relative_to(link))
