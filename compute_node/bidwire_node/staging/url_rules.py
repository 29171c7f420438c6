"""Which addresses a node's owner has opened with `--allow-url`."""

import ipaddress
import re
from collections.abc import Iterable
from ipaddress import IPv4Address, IPv6Address
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from bidwire_shared.errors import InputError
from bidwire_shared.model.file_check import shown_address

_PORTS = {"http": 80, "https": 443}
_HOST = re.compile(r"\*|(\*\.)?[\w.-]+|[0-9a-f:.]+")
# Where clouds hand out a machine's credentials, besides the link-local addresses.
_METADATA = frozenset(
    map(ipaddress.ip_address, ("fd00:ec2::254", "fd20:ce::254", "100.100.100.200", "168.63.129.16"))
)
_NAT64 = ipaddress.ip_network("64:ff9b::/96")


class Place(NamedTuple):
    """An address or a rule. A rule without a `scheme` covers HTTP and HTTPS, and without a `port` all."""

    scheme: str
    host: str
    port: int | None
    path: str

    @property
    def authority(self) -> str:
        """The host and port, as an HTTP or HTTPS address has them."""
        host = f"[{self.host}]" if ":" in self.host else self.host
        return host if self.port == _PORTS[self.scheme] else f"{host}:{self.port}"


def place_of(address: str) -> Place:
    if address.startswith("s3://"):
        bucket, _, key = address.removeprefix("s3://").partition("/")
        return Place("s3", bucket, None, f"/{key}")
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        host = (parts.hostname or "").rstrip(".").encode("idna").decode()
        if _HOST.fullmatch(host) and parts.scheme in ("", *_PORTS):
            return Place(parts.scheme, host, parts.port or _PORTS.get(parts.scheme), unquote(parts.path))
    except ValueError:
        pass
    raise InputError(f"{shown_address(address)} is not an HTTP, HTTPS or S3 address")


class UrlRules:
    """The checks raise an `InputError` that says what the owner would have to allow."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self._rules = [_rule(pattern) for pattern in patterns]
        self.any_s3 = any(rule.scheme == "s3" for rule in self._rules)
        self.any_http = any(rule.scheme != "s3" for rule in self._rules)

    def check(self, address: str, unfinished: bool = False) -> None:
        """An `unfinished` address is what precedes a sweep's placeholder. It passes if some ending would."""
        if not unfinished or "/" in address.partition("://")[2]:
            self._covering(address, unfinished)

    def check_redirect(self, address: str) -> None:
        """The job's author never typed this address, so the refusal spells out the rule that it lacks."""
        place = place_of(address)
        if any(_covers(rule, place, False) for rule in self._rules):
            return
        fix = f"--allow-url {place.scheme}://{place.authority}"
        if place.host.endswith(".hf.co"):
            fix = "--allow-url '*.hf.co', since Hugging Face serves its files from many such hosts"
        raise InputError(
            f"the server redirects, and the node's --allow-url does not cover {shown_address(address)}:"
            f" add {fix}"
        )

    def check_peer(self, address: str, peer: str) -> None:
        """Whether the node may connect to `peer`, which is what the address's host resolved to."""
        ip, hosts = _unwrapped(peer), {rule.host for rule in self._covering(address, False)}
        if ip.is_link_local or ip in _METADATA:
            kind = None if str(ip) in hosts else "a link-local or cloud metadata address"
        else:
            kind = None if ip.is_global or hosts != {"*"} else "a private address"
        if kind:
            raise InputError(
                f"{shown_address(address)} leads to {ip}, {kind}, which the node's --allow-url does not name"
            )

    def _covering(self, address: str, unfinished: bool) -> list[Place]:
        place = place_of(address)
        if rules := [rule for rule in self._rules if _covers(rule, place, unfinished)]:
            return rules
        raise InputError(f"the node's --allow-url does not cover {shown_address(address)}")


def _rule(pattern: str) -> Place:
    try:
        rule = place_of(pattern)
        if _HOST.fullmatch(rule.host.lower()) and not re.search(r"[?#@]", pattern):
            path = rule.path.removesuffix("/*").rstrip("/")
            if "*" not in path:
                return rule._replace(path=path)
    except InputError:
        pass
    raise InputError(
        f"--allow-url: cannot read {shown_address(pattern)}: write a host, *.example.com, *,"
        " https://host/folder or s3://bucket/prefix"
    )


def _covers(rule: Place, place: Place, unfinished: bool) -> bool:
    if place.scheme not in ((rule.scheme,) if rule.scheme else _PORTS) or rule.port not in (None, place.port):
        return False
    if not (place.host.endswith(rule.host[1:]) if rule.host.startswith("*") else place.host == rule.host):
        return False
    # Servers differ in what they take for a step upwards.
    if rule.path and re.search(r"[/\\]\.\.([/\\;]|$)", unquote(place.path)):
        return False
    return f"{place.path}/".startswith(f"{rule.path}/") or (unfinished and rule.path.startswith(place.path))


def _unwrapped(peer: str) -> IPv4Address | IPv6Address:
    """The IPv4 address that an IPv6 one stands for, if any."""
    ip = ipaddress.ip_address(peer.partition("%")[0])
    if isinstance(ip, IPv4Address):
        return ip
    return IPv4Address(ip.packed[-4:]) if ip in _NAT64 else ip.ipv4_mapped or ip.sixtofour or ip
