"""Lets in only requests that name this machine, come from our own pages, and carry the token.

There is no cookie, since a browser sends one to every port of localhost, and `bidwire forward` may have put
someone's task on one of those.
"""

import hmac
import re
import secrets
import time
from urllib.parse import parse_qsl, unquote, urlencode

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from bidwire.web.routing import failure

_LINK_S = 60
# Any port, since `ssh -L` may give it another.
_OWN_HOST = re.compile(r"(localhost|127\.0\.0\.1|\[::1\])(:[0-9]{1,5})?")
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


class Token:
    def __init__(self) -> None:
        self.text = secrets.token_hex(24)

    def link(self, address: str) -> str:
        """An address that serves this one GET for a minute. A browser's download can carry no header."""
        path, _, query = address.partition("?")
        pairs = [*parse_qsl(query), ("expires", str(int(time.time()) + _LINK_S))]
        return f"{path}?{urlencode([*pairs, ('signature', self._sign(unquote(path), pairs))])}"

    def admits(self, request: Request) -> bool:
        query = request.query_params
        given = request.headers.get("authorization", "").partition(" ")[2]
        if hmac.compare_digest(given.encode(), self.text.encode()):
            return True
        signed = self._sign(request.scope["path"], [it for it in query.multi_items() if it[0] != "signature"])
        return (
            request.method == "GET"
            and hmac.compare_digest(query.get("signature", "").encode(), signed.encode())
            and int(query["expires"]) >= time.time()
        )

    def _sign(self, path: str, pairs: list[tuple[str, str]]) -> str:
        return hmac.new(self.text.encode(), ascii((path, pairs)).encode(), "sha256").hexdigest()


class Guard:
    """The pages themselves hold no data, so only /api needs the token."""

    def __init__(self, app: ASGIApp, token: Token) -> None:
        self._app, self._token = app, token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        await (self._refusal(Request(scope)) or self._app)(scope, receive, send_with_headers)

    def _refusal(self, request: Request) -> Response | None:
        headers, is_api = request.headers, request.scope["path"].startswith("/api")
        host = headers.get("host", "").lower()
        if not _OWN_HOST.fullmatch(host):
            return failure(403, "wrong_host", "this server answers only to localhost and 127.0.0.1")
        from_elsewhere = is_api and headers.get("sec-fetch-site") in ("cross-site", "same-site")
        if from_elsewhere or headers.get("origin") not in (None, f"http://{host}"):
            return failure(403, "wrong_origin", "another site's page may not use this server")
        if is_api and not self._token.admits(request):
            message = "send the token that `bidwire web` printed, as the header `Authorization: Bearer TOKEN`"
            return failure(401, "no_token", message, {"WWW-Authenticate": "Bearer"})
        return None
