"""Gives a build the node's uv settings: whole if it runs as the agent, and else without their credentials."""

import contextlib
import netrc
import os
import re
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote, urlsplit

from bidwire_node.engines.uv_config import config_files, has_login
from bidwire_shared.errors import ClusterError
from bidwire_shared.files.toml_text import toml_text

if TYPE_CHECKING:
    from bidwire_node.staging.environments.relay import Relay

# These would put the environment elsewhere, or have it depend on the agent's folders.
_OURS = re.compile(
    r"UV_(PROJECT(_ENVIRONMENT)?|WORKING_DIR(ECTORY)?|SYSTEM_PYTHON|LINK_MODE|(NO_)?COMPILE_BYTECODE|VENV_CLEAR"
    r"|NO_EDITABLE|LOCKED|FROZEN|ENV_FILE)"
)
_FOR_CREDENTIALS = ("NETRC", "SSH_AUTH_SOCK", "GIT_SSH_COMMAND", "XDG_CONFIG_DIRS", "SSL_CLIENT_CERT")
_SECRET_NAME = re.compile(r"TOKEN|SECRET|PASSW|CREDENTIAL|USERNAME|_KEY")
_OF_THE_AGENT = re.compile(r"UV_(\w+_DIR|CONFIG_FILE|NO_CONFIG)")
_INDEX_VARIABLES = ("UV_INDEX", "UV_DEFAULT_INDEX", "UV_INDEX_URL", "UV_EXTRA_INDEX_URL", "UV_FIND_LINKS")
_INDEX_KEYS = ("index-url", "extra-index-url", "find-links")
_INDEX_IN_VARIABLE = re.compile(r"(?:([\w.-]+)=)?([^\s,]+)")


def agents_settings(login: dict[str, str]) -> dict[str, str]:
    """The variables of a build that has the agent's rights anyway."""
    own = {name: value for name, value in os.environ.items() if name[:3] == "UV_" or name in _FOR_CREDENTIALS}
    return {name: value for name, value in (login | own).items() if not _OURS.fullmatch(name)}


def without_secrets(message: str, env: dict[str, str], secrets: Iterable[str]) -> str:
    values = [value for name, value in env.items() if _SECRET_NAME.search(name) and "USERNAME" not in name]
    values += (login for value in env.values() for login in re.findall(r"://[^/\s:]*:([^/\s]+)@", value))
    for value in sorted(filter(None, (*values, *secrets)), key=len, reverse=True):
        message = message.replace(value, "****")
    return re.sub(r"://[^/\s]+@", "://****@", message)


class RelayedSettings:
    """For a build that runs as another user, or confined. An index that has a login goes through `relay`.

    `local` gains the real path of each index or folder of wheels that the settings name on the node's disk.
    """

    def __init__(self, login: dict[str, str], relay: "Relay") -> None:
        self._login, self._relay = login, relay
        self._agents = agents_settings(login)
        self.local: list[str] = []

    def write(self, folder: Path) -> dict[str, str]:
        """Puts its uv.toml files there, and returns its variables. Blocks."""
        env = {name: value for name, value in self._login.items() if not name.startswith("UV_")}
        for name, value in self._agents.items():
            if name in _INDEX_VARIABLES:
                value = _INDEX_IN_VARIABLE.sub(self._in_variable, value)  # noqa: PLW2901
            is_private = _SECRET_NAME.search(name) or _OF_THE_AGENT.fullmatch(name) or has_login(value)
            if name.startswith("UV_") and not is_private:
                env[name] = value
        for variable, file in zip(("XDG_CONFIG_HOME", "XDG_CONFIG_DIRS"), config_files(), strict=True):
            # Also an empty one, or uv would go on to /etc/uv.
            (place := folder / variable.lower() / "uv").mkdir(parents=True)
            (place / "uv.toml").write_text(toml_text(self._table(_read(file), file.parent) if file else {}))
            env[variable] = str(place.parent)
        direct = ",".join(filter(None, (env.get("NO_PROXY") or env.get("no_proxy"), "127.0.0.1")))
        return env | {"NO_PROXY": direct, "no_proxy": direct}

    def _in_variable(self, found: re.Match[str]) -> str:
        return f"{found[1]}=" * bool(found[1]) + self._address(found[2], None, found[1] or "")

    def _table(self, table: dict[str, Any], base: Path) -> dict[str, Any]:
        kept: dict[str, Any] = {}
        for key, value in table.items():
            if key == "pip" and isinstance(value, dict):
                kept[key] = self._table(value, base)
            elif key == "index":
                kept[key] = [self._index(index, base) for index in value]
            elif key in _INDEX_KEYS:
                kept[key] = (
                    self._address(value, base)
                    if isinstance(value, str)
                    else [self._address(url, base) for url in value]
                )
            elif not has_login(str(value)):
                kept[key] = value
        return kept

    def _index(self, index: dict[str, Any], base: Path) -> dict[str, Any]:
        kept = {key: value for key, value in index.items() if key not in ("authenticate", "publish-url")}
        return kept | {"url": self._address(index.get("url", ""), base, index.get("name", ""))}

    def _local(self, url: str, base: Path | None) -> str:
        """A relative path starts at `base`, the folder of the node's own file."""
        path = unquote(urlsplit(url).path) if url.startswith("file:") else url
        path = os.path.join(base or "", path)
        if not (url and os.path.isabs(path) and os.path.exists(path)):
            return url
        self.local.append(real := os.path.realpath(path))
        return Path(real).as_uri()

    def _address(self, url: str, base: Path | None, name: str = "") -> str:
        """uv looks for a login in the same order."""
        parts, prefix = urlsplit(url), f"UV_INDEX_{re.sub(r'[^A-Za-z0-9]', '_', name).upper()}"
        if parts.scheme not in ("http", "https"):
            return self._local(url, base)
        logins = [
            (self._agents.get(f"{prefix}_USERNAME", ""), self._agents.get(f"{prefix}_PASSWORD", "")),
            (unquote(parts.username or ""), unquote(parts.password or "")),
        ]
        with contextlib.suppress(OSError, netrc.NetrcParseError):
            file = netrc.netrc(os.environ.get("NETRC") or os.path.expanduser("~/.netrc"))
            logins += [(found[0], found[2])] if (found := file.authenticators(parts.hostname or "")) else []
        login = next((its for its in logins if its[1]), None) or next(filter(any, logins), None)
        bare = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
        return self._relay.address_of(bare, *login) if login else url


def _read(file: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(file.read_text())
    except ValueError as error:
        raise ClusterError(f"the node's {file} is not valid TOML: {error}", "build_failed") from None
