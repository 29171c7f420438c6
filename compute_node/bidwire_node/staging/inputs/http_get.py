"""One HTTP or HTTPS request, whose every redirect and peer the node's rules must allow."""

import base64
import contextlib
import socket
import ssl
import string
from collections.abc import Iterator, Mapping
from email.utils import parsedate
from functools import cache
from http.client import HTTPConnection, HTTPException, HTTPResponse
from urllib.parse import quote, unquote_to_bytes, urljoin, urlsplit

from bidwire_node.staging.url_rules import UrlRules, place_of
from bidwire_shared.errors import InputError
from bidwire_shared.files import safe_paths
from bidwire_shared.model.units import quoted
from bidwire_shared.version import VERSION

_CONNECT_S = 10.0
_SILENCE_S = 60.0
_MAX_REDIRECTS = 10
_REDIRECTS = (301, 302, 303, 307, 308)
_PASSING = (408, 429, 500, 502, 503, 504)


class Passing(InputError):
    """Another try may succeed."""


@contextlib.contextmanager
def get(rules: UrlRules, address: str, headers: Mapping[str, str] = {}) -> Iterator[HTTPResponse]:
    """The answer is 200, or to a request with a Range also 206 or 416."""
    rules.check(address)
    for _ in range(_MAX_REDIRECTS + 1):
        place = place_of(address)
        connection = HTTPConnection(place.host, place.port)
        connection.default_port = 443 if place.scheme == "https" else 80
        with contextlib.closing(connection):
            with _network_errors():
                connection.sock = _connect(rules, address)
                connection.request("GET", _request_path(address), headers={**_headers(address), **headers})
                response = connection.getresponse()
            with response:
                if response.status in ((200, 206, 416) if "Range" in headers else (200,)):
                    yield response
                    return
                if response.status not in _REDIRECTS or not (location := response.headers["Location"]):
                    failure = Passing if response.status in _PASSING else InputError
                    raise failure(f"the server answered {response.status} {quoted(response.reason)}")
        try:
            address = urljoin(address, quote(location, string.punctuation, "latin-1"))
        except ValueError:
            address = ""
        if not address.startswith(("http://", "https://")):
            raise InputError("the server redirects to something other than an HTTP or HTTPS address")
        rules.check_redirect(address)
    raise InputError(f"the server redirects more than {_MAX_REDIRECTS} times")


def _connect(rules: UrlRules, address: str) -> socket.socket:
    """Connects to the very addresses that were checked, since a second look-up could give others."""
    place = place_of(address)
    peers = [
        str(found[4][0]) for found in socket.getaddrinfo(place.host, place.port, type=socket.SOCK_STREAM)
    ]
    for peer in peers:
        rules.check_peer(address, peer)
    for peer in peers[:-1]:
        with contextlib.suppress(OSError):
            connected = socket.create_connection((peer, place.port), _CONNECT_S)
            break
    else:
        connected = socket.create_connection((peers[-1], place.port), _CONNECT_S)
    connected.settimeout(_SILENCE_S)
    return _tls().wrap_socket(connected, server_hostname=place.host) if place.scheme == "https" else connected


@cache
def _tls() -> ssl.SSLContext:
    return ssl.create_default_context()


def _request_path(address: str) -> str:
    """Spaces and accents are encoded as a browser would, and what is encoded already stays."""
    parts = urlsplit(address)
    return quote((parts.path or "/") + (f"?{parts.query}" if parts.query else ""), string.punctuation)


def _headers(address: str) -> dict[str, str]:
    headers, parts = {"User-Agent": f"bidwire/{VERSION}"}, urlsplit(address)
    if parts.username is not None:
        pair = unquote_to_bytes(f"{parts.username}:{parts.password or ''}")
        headers["Authorization"] = f"Basic {base64.b64encode(pair).decode()}"
    return headers


def version_of(response: HTTPResponse) -> str | None:
    """What changes when the content does."""
    tag, changed = response.headers["ETag"], _last_change(response)
    return f"{tag} {changed} {response.length}" if tag or changed else None


def validator_of(response: HTTPResponse) -> str:
    """What If-Range may carry, if anything. A weak tag does not promise the same bytes."""
    if tag := response.headers["ETag"]:
        return "" if tag.startswith("W/") or not tag.isprintable() else tag
    return response.headers["Last-Modified"] if _last_change(response) else ""


def _last_change(response: HTTPResponse) -> tuple[int, ...] | None:
    """A file that changed this second may change again within it."""
    changed, now = parsedate(response.headers["Last-Modified"]), parsedate(response.headers["Date"])
    return changed if changed and now and changed < now else None


def body_of(response: HTTPResponse) -> Iterator[bytes]:
    with _network_errors():
        while block := response.read1(safe_paths.BLOCK_BYTES):
            yield block
    if response.length:
        raise Passing(f"the connection closed {response.length:,} bytes before the end")


@contextlib.contextmanager
def _network_errors() -> Iterator[None]:
    try:
        yield
    except ssl.SSLCertVerificationError as error:
        raise InputError(f"the server's certificate is not trusted ({error.verify_message})") from None
    except OSError as error:
        raise Passing(safe_paths.describe(error)) from None
    except (HTTPException, ValueError) as error:
        raise Passing(f"the server's answer is broken or cut short ({type(error).__name__})") from None
