"""Where the server of `bidwire up` listens, and the addresses at which it is reached."""

import ipaddress
import os
import socket
import sys
from urllib.parse import urlsplit

import psutil

from bidwire.local.nats.ipv4_only import SOCKET_CALL
from bidwire.local.nats.nats_server import HOST, url_of
from bidwire_shared.errors import ClusterError, InputError

_USUAL_PORT = 4222


def resolve(listen: str) -> str:
    """The IP address to bind."""
    host = listen.strip().strip("[]")
    if "/" in host or host.count(":") == 1 or "]" in host:
        raise InputError(f"--listen takes a host alone, such as 0.0.0.0, not {listen!r}: the port is --port")
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
        ip = str(min(found, key=lambda one: one[0] != socket.AF_INET)[4][0])
        _bind(ip, 0)
    except (OSError, UnicodeError):
        raise InputError(
            f"--listen {listen!r} is no address of this machine: give one of"
            f" {', '.join(_own_addresses() or [HOST])}, or 0.0.0.0 for all"
        ) from None
    if ip == "0.0.0.0" and not (sys.platform == "linux" and os.uname().machine in SOCKET_CALL):
        raise InputError(
            "on this system, --listen 0.0.0.0 would take every IPv6 address too: give one of"
            f" {', '.join(_own_addresses() or [HOST])}, or :: for all of both kinds"
        )
    return ip


def choose_port(ip: str, wanted: int | None, earlier: int | None) -> int:
    """The earlier port where that is allowed, since other nodes keep trying it."""
    liked = filter(None, (earlier, _USUAL_PORT if wanted is None else None))
    for port in [wanted] if wanted else [*liked, 0]:
        try:
            return _bind(ip, port)
        except OSError as error:
            cause = os.strerror(error.errno or 0)
    raise ClusterError(
        f"cannot listen on port {port}: {cause}. Choose another with --port, or --port 0 for a free one",
        "port_unavailable",
    )


def urls(listen: str | None, ip: str, port: int) -> tuple[str, str]:
    """For this machine, and for tokens. Only with `listen` does the server insist on TLS."""
    if listen is None:
        return url_of(port), url_of(port)
    if ipaddress.ip_address(ip).is_unspecified:
        return _tls_url(HOST, port), _tls_url(next(iter(_own_addresses()), HOST), port)
    return _tls_url(ip, port), _tls_url(listen.strip().strip("[]"), port)


def url_for_tokens(public_url: str, address: str | None) -> str:
    """`address` is HOST or HOST:PORT, in place of the cluster's own."""
    if address is None:
        return public_url
    own, typed = urlsplit(public_url), address.strip().rpartition("://")[2]
    try:
        parts = urlsplit(f"//[{typed}]" if typed.count(":") > 1 and "[" not in typed else f"//{typed}")
        if parts.hostname and parts.port != 0 and not (parts.path.strip("/") or set(typed) & set("@, ?#")):
            return f"{own.scheme}://{_bracketed(parts.hostname)}:{parts.port or own.port}"
    except ValueError:
        pass
    raise InputError(f"--address takes HOST or HOST:PORT, not {address!r}")


def _bind(ip: str, port: int) -> int:
    with socket.create_server((ip, port), family=socket.AF_INET6 if ":" in ip else socket.AF_INET) as trial:
        return int(trial.getsockname()[1])


def _own_addresses() -> list[str]:
    """In the order of their interfaces, where a machine's own come before the bridges of its containers."""
    up = {name for name, stats in psutil.net_if_stats().items() if stats.isup}
    found = [one for name, some in psutil.net_if_addrs().items() if name in up for one in some]
    ips = [ipaddress.ip_address(one.address) for one in found if one.family == socket.AF_INET]
    return [str(ip) for ip in ips if not (ip.is_loopback or ip.is_link_local)]


def _tls_url(host: str, port: int) -> str:
    return f"tls://{_bracketed(host)}:{port}"


def _bracketed(host: str) -> str:
    return f"[{host}]" if ":" in host else host
