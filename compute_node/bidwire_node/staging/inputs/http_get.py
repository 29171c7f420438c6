"""One HTTP or HTTPS request, whose every redirect and peer the node's rules must allow. No proxy is used."""

import contextlib
import socket
import ssl
import string
from collections.abc import Iterator, Mapping
from email.utils import parsedate
from functools import cache
from typing import Any
from urllib.parse import quote, unquote_to_bytes, urljoin, urlsplit

import urllib3
from urllib3 import BaseHTTPResponse
from urllib3.exceptions import ConnectTimeoutError, HTTPError, IncompleteRead, NewConnectionError

from bidwire_node.staging.url_rules import UrlRules, place_of
from bidwire_shared.errors import InputError
from bidwire_shared.files import safe_paths
from bidwire_shared.model.units import quoted
from bidwire_shared.version import VERSION

_TIMEOUT = urllib3.Timeout(connect=10, read=60)
_MAX_REDIRECTS = 10
_PASSING = (408, 429, 500, 502, 503, 504)


class Passing(InputError):
    """Another try may succeed."""


@contextlib.contextmanager
def get(rules: UrlRules, address: str, headers: Mapping[str, str] = {}) -> Iterator[BaseHTTPResponse]:
    """The answer is 200, or to a request with a Range also 206 or 416."""
    rules.check(address)
    for _ in range(_MAX_REDIRECTS + 1):
        with _request(rules, address, headers) as response:
            if response.status in ((200, 206, 416) if "Range" in headers else (200,)):
                yield response
                return
            if not (location := response.get_redirect_location()):
                failure = Passing if response.status in _PASSING else InputError
                raise failure(f"the server answered {response.status} {quoted(response.reason or '')}")
        try:
            address = urljoin(address, quote(location, string.punctuation, "latin-1"))
        except ValueError:
            address = ""
        if not address.startswith(("http://", "https://")):
            raise InputError("the server redirects to something other than an HTTP or HTTPS address")
        rules.check_redirect(address)
    raise InputError(f"the server redirects more than {_MAX_REDIRECTS} times")


def _request(rules: UrlRules, address: str, headers: Mapping[str, str]) -> BaseHTTPResponse:
    """Connects to the very addresses that were checked, since a second look-up could give others."""
    place, parts = place_of(address), urlsplit(address)
    login = None if parts.username is None else f"{parts.username}:{parts.password or ''}"
    headers = {
        "Host": place.authority,
        **urllib3.make_headers(
            user_agent=f"bidwire/{VERSION}", basic_auth=login and unquote_to_bytes(login).decode("latin-1")
        ),
        **headers,
    }
    target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
    tls: Any = {"server_hostname": place.host, "ssl_context": _tls()} if place.scheme == "https" else {}

    def ask(peer: str) -> BaseHTTPResponse:
        kind = urllib3.HTTPSConnectionPool if tls else urllib3.HTTPConnectionPool
        with kind(peer, place.port, timeout=_TIMEOUT, retries=False, headers=headers, **tls) as pool:
            return pool.urlopen("GET", target, redirect=False, preload_content=False, decode_content=False)

    with _network_errors():
        found = socket.getaddrinfo(place.host, place.port, type=socket.SOCK_STREAM)
        peers = [str(entry[4][0]) for entry in found]
        for peer in peers:
            rules.check_peer(address, peer)
        for peer in peers[:-1]:
            with contextlib.suppress(ConnectTimeoutError, NewConnectionError):
                return ask(peer)
        return ask(peers[-1])


@cache
def _tls() -> ssl.SSLContext:
    return ssl.create_default_context()


def version_of(response: BaseHTTPResponse) -> str | None:
    """What changes when the content does."""
    tag, changed = response.headers.get("ETag"), _last_change(response)
    return f"{tag} {changed} {response.length_remaining}" if tag or changed else None


def validator_of(response: BaseHTTPResponse) -> str:
    """What If-Range may carry, if anything. A weak tag does not promise the same bytes."""
    if tag := response.headers.get("ETag"):
        return "" if tag.startswith("W/") or not tag.isprintable() else tag
    return response.headers["Last-Modified"] if _last_change(response) else ""


def _last_change(response: BaseHTTPResponse) -> tuple[int, ...] | None:
    """A file that changed this second may change again within it."""
    changed, now = (parsedate(response.headers.get(name)) for name in ("Last-Modified", "Date"))
    return changed if changed and now and changed < now else None


def body_of(response: BaseHTTPResponse) -> Iterator[bytes]:
    with _network_errors():
        while block := response.read1(safe_paths.BLOCK_BYTES, decode_content=False):
            yield block


@contextlib.contextmanager
def _network_errors() -> Iterator[None]:
    try:
        yield
    except (HTTPError, OSError) as error:
        # urllib3's own messages may hold the address, with its signature.
        match error.__cause__ or error.__context__ or error:
            case ssl.SSLCertVerificationError(verify_message=why):
                raise InputError(f"the server's certificate is not trusted ({why})") from None
            case IncompleteRead(expected=missing):
                raise Passing(f"the connection closed {missing:,} bytes before the end") from None
            case OSError() as cause:
                raise Passing(safe_paths.describe(cause)) from None
            case cause:
                name = type(cause).__name__
                raise Passing(f"the server's answer is broken or cut short ({name})") from None
