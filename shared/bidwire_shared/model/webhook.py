"""A job's webhook, and the addresses that the cluster allows. No error quotes more than a webhook's host."""

import contextlib
import re
from collections.abc import Iterable
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from bidwire_shared.errors import InputError

MAX_ADDRESS = 2048
_PORTS = {"http": 80, "https": 443}
# Printable ASCII but for the backslash, which some servers take for a slash.
_PLAIN = re.compile(r"[!-\[\]-~]+")
_HOST = re.compile(r"[a-z0-9_-]{1,63}(\.[a-z0-9_-]{1,63})*|[0-9a-f:.]+")


class Webhook(NamedTuple):
    """`login` is USER:PASSWORD."""

    scheme: str
    host: str
    port: int
    path: str
    query: str = ""
    login: str = ""

    @property
    def origin(self) -> str:
        """The part that is no secret."""
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{self.scheme}://{host}" + ("" if self.port == _PORTS[self.scheme] else f":{self.port}")


def parse_webhook(address: str) -> Webhook:
    if len(address) > MAX_ADDRESS:
        raise InputError(f"a webhook's address may have at most {MAX_ADDRESS:,} characters")
    with contextlib.suppress(ValueError):
        parts = urlsplit(address)
        host = (parts.hostname or "").removesuffix(".")
        if _PLAIN.fullmatch(address) and parts.scheme in _PORTS and _HOST.fullmatch(host) and parts.port != 0:
            login = "" if parts.username is None else f"{parts.username}:{parts.password or ''}"
            return Webhook(
                parts.scheme, host, parts.port or _PORTS[parts.scheme], parts.path, parts.query, login
            )
    raise InputError(
        "a webhook's address starts with https:// or http:// and a host, and is ASCII without spaces:"
        " write one such as https://ntfy.sh/TOPIC"
    )


def parse_allowed(address: str) -> Webhook:
    rule = parse_webhook(address)
    if rule.query or rule.login or "*" in rule.path:
        raise InputError(f"for {rule.origin}, give at most the start of a path: no query, login or *")
    return rule._replace(path=rule.path.rstrip("/"))


def check_allowed(address: str, rules: Iterable[Webhook]) -> Webhook:
    hook = parse_webhook(address)
    # Servers differ in what they take for a step upwards.
    climbs = ".." in unquote(unquote(hook.path))
    on_host = [rule for rule in rules if rule.origin == hook.origin]
    if any(not rule.path or (f"{hook.path}/".startswith(f"{rule.path}/") and not climbs) for rule in on_host):
        return hook
    raise InputError(
        f"this cluster does not post to {'that path on ' * bool(on_host)}{hook.origin}: its owner can put"
        f' allow_notify = ["{hook.origin}"] in the file that `bidwire up --config` names, and restart it',
        "forbidden",
    )
