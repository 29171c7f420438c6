"""Lets a build use the node's private indexes without having their credentials.

It serves on loopback for one build, adds the login to each request, and passes on only an index's pages and
the packages that those list: a login to a code host opens far more than its index.
"""

import base64
import contextlib
import html
import http.client
import re
import secrets
import shutil
import threading
import urllib.error
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple
from urllib.parse import urljoin, urlsplit

_TIMEOUT_S = 120.0
_LINK = re.compile(r"""(?i)(\bhref\s*=\s*)(["'])(.*?)\2""")
_PAGE = re.compile(r"/?(\w[\w.-]*/?)?")
_PACKAGE = re.compile(r"\.(whl|zip|tgz|tar\.(gz|bz2|xz))\Z")
_PASSED_BACK = ("Content-Type", "Content-Range", "Accept-Ranges", "Content-Encoding")


class _Index(NamedTuple):
    origin: str
    path: str
    authorization: str
    # The paths of the packages that its pages have listed.
    listed: set[str]


class _Redirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, request: urllib.request.Request, *others: Any) -> Any:
        """The login follows to the same server only."""
        following = super().redirect_request(request, *others)
        login = request.get_header("Authorization")
        if following:
            following.method = request.get_method()
            if login and urlsplit(following.full_url)[:2] == urlsplit(request.full_url)[:2]:
                following.add_unredirected_header("Authorization", login)
        return following


class Relay:
    """Serves from the first call of `address_of` until `close`."""

    def __init__(self) -> None:
        self._server: ThreadingHTTPServer | None = None
        # By the secret first part of their paths here.
        self._indexes: dict[str, _Index] = {}

    def address_of(self, url: str, username: str, password: str) -> str:
        """`url` has no login in it."""
        if not self._server:
            relay = self

            class Handler(BaseHTTPRequestHandler):
                def do_GET(self) -> None:
                    with contextlib.suppress(OSError, http.client.HTTPException):
                        relay._serve(self)

                do_HEAD = do_GET

                def log_message(self, *_: Any) -> None:
                    pass

            self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler, bind_and_activate=False)
            # uv opens fifty connections at once.
            self._server.request_queue_size = 128
            self._server.server_bind()
            self._server.server_activate()
            threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()
        parts, token = urlsplit(url), secrets.token_hex(16)
        login = base64.b64encode(f"{username}:{password}".encode()).decode()
        origin = f"{parts.scheme}://{parts.netloc}"
        self._indexes[token] = _Index(origin, parts.path.rstrip("/"), f"Basic {login}", set())
        return self._base(token) + parts.path

    def in_real_names(self, message: str) -> str:
        for token, index in self._indexes.items():
            message = message.replace(self._base(token), index.origin)
        return message

    def close(self) -> None:
        """Blocks for a moment."""
        if self._server:
            self._server.shutdown()
            self._server.server_close()

    def _base(self, token: str) -> str:
        assert self._server
        return f"http://127.0.0.1:{self._server.server_port}/{token}"

    def _serve(self, asked: BaseHTTPRequestHandler) -> None:
        token, slash, rest = asked.path[1:].partition("/")
        index, (path, mark, query) = self._indexes.get(token), (slash + rest).partition("?")
        is_package = index and path.removesuffix(".metadata") + mark + query in index.listed
        is_page = index and re.fullmatch(f"{re.escape(index.path)}(?![^/]){_PAGE.pattern}", slash + rest)
        if not (index and (is_package or is_page)):
            return asked.send_error(404)
        request = urllib.request.Request(index.origin + slash + rest, method=asked.command)
        request.add_unredirected_header("Authorization", index.authorization)
        request.add_header("Accept", "*/*" if is_package else "text/html")
        if is_package and (part := asked.headers["Range"]):
            request.add_header("Range", part)
        try:
            response = urllib.request.build_opener(_Redirects).open(request, timeout=_TIMEOUT_S)
        except urllib.error.HTTPError as refusal:
            refusal.close()
            return asked.send_error(refusal.code)
        except (OSError, ValueError, http.client.HTTPException):
            return asked.send_error(502)
        with response:
            page = None if is_package else self._relinked(token, response.url, response.read())
            asked.send_response(response.status)
            for name in (*_PASSED_BACK, "Content-Length") if page is None else _PASSED_BACK:
                if value := response.headers[name]:
                    asked.send_header(name, value)
            asked.end_headers()
            if page is None:
                shutil.copyfileobj(response, asked.wfile)
            else:
                asked.wfile.write(page)
        return None

    def _relinked(self, token: str, url: str, page: bytes) -> bytes:
        index = self._indexes[token]

        def relink(found: re.Match[str]) -> str:
            link = urljoin(url, html.unescape(found[3]))
            if link.startswith(f"{index.origin}/") and _PACKAGE.search(urlsplit(link).path):
                link = link.removeprefix(index.origin)
                index.listed.add(link.partition("#")[0])
                link = self._base(token) + link
            return f'{found[1]}"{html.escape(link)}"'

        return _LINK.sub(relink, page.decode(errors="replace")).encode()
